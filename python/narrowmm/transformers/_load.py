"""Opens a checkpoint as a transformers model whose quantised weights are never expanded."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationConfig

from narrowmm._checkpoint.reader import Reader
from narrowmm._native.checks import check_choice
from narrowmm._native.formats import FORMATS
from narrowmm._tensor.precision import AUTO, SIXTEEN_BIT, Precision
from narrowmm.transformers._convert import converted_linear, plain_linears
from narrowmm.transformers._modules import ModelLinear
from narrowmm.transformers._options import Options, naming
from narrowmm.transformers._placement import one_device, place
from narrowmm.transformers._stored_model import StoredModel
from narrowmm.transformers._swap import find_linears, put_experts, put_linear

_DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32")}


@torch.no_grad()
def load(
    name: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    device_map: Any = None,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    linear: bool = False,
    skip: Iterable[str | int] = (),
    group_size: int | None = None,
    act_format: str | None = AUTO,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    attn_implementation: str | None = None,
    max_memory: dict[Any, Any] | None = None,
    offload_folder: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """Returns the model in a folder or on the Hub, as from_pretrained would, ready for generate().

    The experts, and all linear layers that the checkpoint holds quantised, run on narrowmm.

    Args:
        device: for the whole model. The default is the GPU, if there is one.
        dtype: for everything that is not quantised. "auto" is the config's; so is the default,
            except that it takes BF16 for FP32.
        quantize, linear, skip, group_size, act_format, options: as for narrowmm.convert.
        device_map, revision, token, cache_dir, local_files_only, attn_implementation, max_memory,
            offload_folder: as for from_pretrained. narrowmm's own layers cannot be offloaded.
    """
    options.pop("trust_remote_code", None)  # a permission that is never needed
    dtype = options.pop("torch_dtype", None) or dtype
    check_choice("load", "dtype", dtype, (None, AUTO, *_DTYPES, *_DTYPES.values()))
    options |= {"quantize": quantize, "linear": linear, "skip": skip}
    chosen = Options("load", group_size=group_size, act_format=act_format, **options)
    device = one_device(device, device_map)
    hub = {"token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}
    reader = Reader.open(name, function="load", device=device, revision=revision, **hub)
    if device is not None or device_map is None:
        device_map = {"": reader.device}

    stored = StoredModel(reader)
    own_dtype = stored.skeleton.config.dtype
    if dtype is None:
        dtype = own_dtype if own_dtype == torch.float16 else torch.bfloat16
    dtype = (own_dtype or torch.bfloat16) if dtype == AUTO else _DTYPES.get(str(dtype), dtype)
    model = stored.with_placeholders(dtype, attn_implementation=attn_implementation)
    fresh = [key for key in find_linears(model) if key not in stored.linears] if linear else []
    if not (stored.tensors or fresh):
        raise ValueError(
            f"load: {name} has no experts and nothing quantised; linear=True converts its linear "
            "layers"
        )
    chosen.check_skip([*stored.experts, *fresh])
    fresh = plain_linears(model, fresh, chosen)
    sizes = {key: _bytes(stored, model, key, chosen) for key in (*stored.tensors, *fresh)}
    for key, reader.device in place(model, sizes, device_map, max_memory, offload_folder).items():
        if key in fresh:
            with naming("load", key):
                module = converted_linear(model.get_submodule(key), chosen, reader.device)
            put_linear(model, key, module)
        elif key in stored.linears:
            _read_linear(stored, model, key, chosen)
        else:
            _read_experts(stored, model, key, chosen, None if dtype == own_dtype else dtype)

    if generation := reader.files.json("generation_config.json", required=False):
        model.generation_config = GenerationConfig.from_dict(generation)
    model.config.name_or_path = model.name_or_path = os.fspath(name)
    return model


def _read_experts(stored: StoredModel, model: Any, key: str, chosen: Options, cast: Any) -> None:
    reader = stored.reader
    reader.precision = _with_saved_tokens(reader, key, chosen.precision_of(key))
    reader.options = chosen.run_options(key)
    layer = reader.routed(stored.experts[key])
    if cast in SIXTEEN_BIT.values() and reader.precision.weights not in SIXTEEN_BIT:
        layer = layer.to(cast)
    for child in model.get_submodule(key).children():
        child.to(reader.device)
    put_experts(model, key, layer)


def _read_linear(stored: StoredModel, model: Any, key: str, chosen: Options) -> None:
    reader, original = stored.reader, model.get_submodule(key)
    reader.precision = _with_saved_tokens(reader, key, chosen.precision)
    arguments = reader.linear(stored.linears[key], tuple(original.weight.shape))
    bias = None if original.bias is None else original.bias.to(reader.device, copy=True)
    with naming("load", key):
        options = chosen.linear_options(arguments["act_format"])
        put_linear(model, key, ModelLinear(**arguments, bias=bias, **options))


def _with_saved_tokens(reader: Reader, key: str, precision: Precision) -> Precision:
    """A model that narrowmm saved says where its tokens' format was not the default."""
    saved = reader.settings.section("narrowmm_act_formats").get(key, str)
    if saved is None or precision.act_format != AUTO:
        return precision
    return replace(precision, act_format=saved).check(reader.settings.where, "quantize")


def _bytes(stored: StoredModel, model: Any, key: str, chosen: Options) -> int:
    """What the module will take, or a little more."""
    format = chosen.precision_of(key).weights
    if key in stored.tensors and (format is None or key in stored.linears):
        files = stored.reader.files
        return sum(files.view(name).nbytes for name in stored.tensors[key] if name in files.names)
    values: int = sum(parameter.numel() for parameter in model.get_submodule(key).parameters())
    return values * (FORMATS[format or "bf16"].bits + 1) // 8  # the extra bit is for scales
