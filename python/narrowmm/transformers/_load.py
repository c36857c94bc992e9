"""Opens a checkpoint as a transformers model whose quantised weights are never expanded."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from transformers import GenerationConfig

from narrowmm._checkpoint.reader import Reader
from narrowmm._native.checks import check_choice
from narrowmm._native.formats import FORMATS
from narrowmm._tensor.precision import AUTO, SIXTEEN_BIT
from narrowmm.transformers._convert import plain_linears, shared_scales
from narrowmm.transformers._options import Options, naming
from narrowmm.transformers._placement import one_device, place
from narrowmm.transformers._reading import read_experts, read_linear
from narrowmm.transformers._stored_model import StoredModel
from narrowmm.transformers._swap import find_experts, find_linears, put_experts, put_linear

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
    search: bool = True,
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
        quantize, linear, skip, group_size, act_format, search, options: as for narrowmm.convert.
        device_map, revision, token, cache_dir, local_files_only, attn_implementation, max_memory,
            offload_folder: as for from_pretrained. narrowmm's own layers cannot be offloaded.
    """
    # A permission that is never needed, and two things that load does anyway.
    for habit in ("trust_remote_code", "low_cpu_mem_usage", "use_safetensors"):
        options.pop(habit, None)
    dtype = options.pop("torch_dtype", None) or dtype
    check_choice("load", "dtype", dtype, (None, AUTO, *_DTYPES, *_DTYPES.values()))
    options |= {"quantize": quantize, "linear": linear, "skip": skip, "search": search}
    chosen = Options("load", group_size=group_size, act_format=act_format, **options)
    device = one_device(device, device_map)
    hub: Any = {"token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}
    reader = Reader.open(name, function="load", device=device, revision=revision, **hub)
    if device is not None or device_map is None:
        device_map = {"": reader.device}

    stored = StoredModel(reader)
    own_dtype = stored.skeleton.config.dtype
    if dtype is None:
        dtype = own_dtype if own_dtype == torch.float16 else torch.bfloat16
    dtype = (own_dtype or torch.bfloat16) if dtype == AUTO else _DTYPES.get(str(dtype), dtype)
    model = stored.with_placeholders(dtype, attn_implementation=attn_implementation)
    experts = find_experts(model)
    fresh = [key for key in find_linears(model) if key not in stored.linears] if linear else []
    if not (experts or stored.linears or fresh):
        raise ValueError(
            f"load: {name} has no experts and nothing quantised; linear=True converts its linear "
            "layers"
        )
    chosen.check_skip(experts + fresh)
    fresh = plain_linears(model, fresh, chosen)
    scales = shared_scales(model, fresh, chosen)
    sizes = dict.fromkeys([*experts, *stored.linears, *fresh], 0)
    if isinstance(device_map, str):
        sizes = {key: _bytes(stored, model, key, chosen.of(key)) for key in sizes}
    cast = dtype if dtype != own_dtype and dtype in SIXTEEN_BIT.values() else None
    for key, reader.device in place(model, sizes, device_map, max_memory, offload_folder).items():
        module = model.get_submodule(key)
        with naming("load"):
            if key in experts:
                put_experts(model, key, read_experts(stored, key, module, chosen.of(key), cast))
            else:
                put_linear(model, key, read_linear(stored, key, module, chosen, scales.get(key)))

    if generation := reader.files.json("generation_config.json", required=False):
        model.generation_config = GenerationConfig.from_dict(generation)
    model.config.name_or_path = model.name_or_path = os.fspath(name)
    # save_pretrained fetches the tokenizer with these. A token would end up in pickles.
    model._narrowmm_hub = hub | {
        "revision": reader.files.revision,
        "token": False if token is False else None,
    }
    return model


def _bytes(stored: StoredModel, model: Any, key: str, chosen: Options) -> int:
    """What the module will take, or a little more."""
    format = chosen.precision.weights
    if key in stored.tensors and (format is None or key in stored.linears):
        files = stored.reader.files
        return sum(files.view(name).nbytes for name in stored.tensors[key] if name in files.names)
    values: int = sum(parameter.numel() for parameter in model.get_submodule(key).parameters())
    return values * (FORMATS[format or "bf16"].bits + 1) // 8  # the extra bit is for scales
