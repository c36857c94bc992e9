"""Opens a checkpoint as a transformers model whose quantised weights are never expanded."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, GenerationConfig

from narrowmm._checkpoint.matrices import COMPANIONS, Stored, find_data
from narrowmm._checkpoint.reader import Reader
from narrowmm._native.checks import check_choice
from narrowmm._tensor.precision import AUTO, SIXTEEN_BIT, Precision
from narrowmm._tensor.qtensor import QTensor
from narrowmm.transformers._modules import ModelLinear
from narrowmm.transformers._swap import find_experts, put_experts, put_linear

_MODEL_TYPES = {"kimi_k2": "deepseek_v3", "llama4": "llama4_text"}
_EXPERT_NAMES = (".experts.", ".input_linear.", ".output_linear.")
# Calibration for a quantised KV cache, which transformers does not have.
_CACHE_SCALES = (".k_scale", ".v_scale", ".q_scale", ".k_bias", ".v_bias")


def load(
    name: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    act_format: str | None = AUTO,
    revision: str | None = None,
    attn_implementation: str | None = None,
) -> Any:
    """Returns the causal language model in a folder or on the Hub, ready for generate().

    The experts, and all linear layers that the checkpoint holds quantised, run on narrowmm. Of a
    multimodal model, only the text model is loaded.

    Args:
        dtype: BF16 or FP16, for everything that is not quantised. The default is the config's.
        device, quantize, group_size, act_format, revision: as for MoE.from_checkpoint. `quantize`
            converts the routed experts only.
        attn_implementation: as for from_pretrained.
    """
    check_choice("load", "dtype", dtype, (None, *SIXTEEN_BIT.values()))
    reader = Reader.open(
        name,
        device=device,
        quantize=quantize,
        group_size=group_size,
        act_format=act_format,
        revision=revision,
    )
    config = _text_config(reader)
    dtype = dtype or (torch.float16 if config.dtype == torch.float16 else torch.bfloat16)
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.device("meta"):
        skeleton = model_class(config)
    experts = find_experts(skeleton)
    state, linears = _other_weights(reader, skeleton)
    for key in [*experts, *linears]:
        # One value that poses as the whole weight, until its module is replaced.
        for ending, parameter in skeleton.get_submodule(key).named_parameters():
            if ending != "bias":
                state[f"{key}.{ending}"] = torch.zeros((), dtype=dtype).expand(parameter.shape)
    model, report = model_class.from_pretrained(
        None,
        config=_text_config(reader),
        state_dict=state,
        dtype=dtype,
        attn_implementation=attn_implementation,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        missing = sorted(report["missing_keys"])
        raise ValueError(f"{name}: {len(missing)} tensors are missing: {', '.join(missing[:5])}")
    for key, stored in linears.items():
        put_linear(model, key, _linear(reader, stored, model.get_submodule(key).bias))
    for key in experts:
        layer = reader.routed(reader.block(int(key.split(".")[2])))
        put_experts(model, key, layer.to(dtype))
    if generation := reader.files.json("generation_config.json", required=False):
        model.generation_config = GenerationConfig.from_dict(generation)
    model.config.name_or_path = model.name_or_path = os.fspath(name)
    return model.to(reader.device).eval()


def _text_config(reader: Reader) -> Any:
    settings = reader.settings
    if "model_type" not in settings.values:
        raise ValueError(
            f'{settings.where} has no "model_type": load needs a model in transformers\' layout'
        )
    values = dict(settings.whole.get("text_config") or settings.whole)
    for key in ("model_type", "quantization_config", "auto_map"):
        values.pop(key, None)
    model_type = settings.values["model_type"]
    return AutoConfig.for_model(_MODEL_TYPES.get(model_type, model_type), **values)


def _text_tensors(reader: Reader, layers: int) -> Iterator[tuple[str, str]]:
    """The text model's tensors but its experts': names in the model and in the checkpoint."""
    body = reader.layers_prefix().removesuffix("layers.")
    for name in reader.files.names:
        key = "model." + name.removeprefix(body)
        if "lm_head." in name:
            key = name[name.index("lm_head.") :]
        elif not name.startswith(body):
            continue
        # DeepSeek stores a layer for speculative decoding after the last one.
        is_extra = key.startswith("model.layers.") and int(key.split(".")[2]) >= layers
        is_expert = any(part in key for part in _EXPERT_NAMES)
        if not (is_extra or is_expert or key.endswith(_CACHE_SCALES)):
            yield key, name


def _other_weights(reader: Reader, skeleton: Any) -> tuple[dict[str, Tensor], dict[str, Stored]]:
    """The plain tensors, mapped from their files, and the quantised linear layers."""
    files = reader.files
    modules = dict(skeleton.named_modules())
    state, linears = {}, {}
    for key, name in _text_tensors(reader, skeleton.config.num_hidden_layers):
        stem, _, ending = name.rpartition(".")
        if ending in COMPANIONS:
            continue
        tensor = files.view(name)
        if (tensor.is_floating_point() and tensor.itemsize > 1) or find_data(files, stem) != name:
            state[key] = tensor
            continue
        key = key.rpartition(".")[0]
        module = modules.get(key)
        # Only routers have another name in the model than in the checkpoint.
        shape = module.weight.shape if module else (reader.model.experts, reader.model.hidden)
        stored = Stored.find(files, reader.scheme, stem, tuple(shape), transposed=False)
        if type(module) is nn.Linear:
            linears[key] = stored
        else:
            state[key + ".weight"] = _whole(stored).dequantize()
    return state, linears


def _whole(stored: Stored) -> QTensor:
    weight = stored.read(None, range(stored.shape[0]), range(stored.shape[1]))
    assert isinstance(weight, QTensor)
    return weight


def _linear(reader: Reader, stored: Stored, bias: Tensor | None) -> ModelLinear:
    precision = Precision(act_format=reader.precision.act_format)
    act_format = reader.activations(precision, stored.format)
    scale = stored.read_input_scale(None) if act_format == stored.format else None
    return ModelLinear(
        _whole(stored).to(reader.device),
        None if bias is None else bias.to(reader.device),
        act_format=act_format,
        input_scale=None if scale is None else scale.to(reader.device),
    )
