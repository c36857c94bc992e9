"""Builds the module that takes the place of one of a stored model's, on the reader's device."""

from dataclasses import replace
from typing import Any

import torch

from narrowmm._checkpoint.projections import stacked
from narrowmm._checkpoint.writing.experts import read_quantized
from narrowmm._layers.moe import MoE
from narrowmm._tensor.precision import AUTO, Precision
from narrowmm.transformers._convert import converted_experts, converted_linear
from narrowmm.transformers._modules import ModelLinear
from narrowmm.transformers._options import Options
from narrowmm.transformers._probe import probe_experts
from narrowmm.transformers._stored_model import StoredModel
from narrowmm.transformers._weights import is_transposed


def read_experts(
    stored: StoredModel, key: str, module: Any, options: Options, cast: torch.dtype | None
) -> MoE:
    """`cast` is the type for 16-bit weights for which no format was asked, if not their own."""
    reader = stored.reader
    if key not in stored.tensors:
        return converted_experts(module.to(reader.device), probe_experts(module), options)
    for child in module.children():
        child.to(reader.device)
    reader.precision = precision = _with_saved_tokens(stored, key, options.precision)
    reader.options = options.run
    if key in stored.saved_experts:
        if precision.weights is not None:
            raise ValueError(f"{options.argument} is given, but {key} is already quantised")
        return _read_saved(stored, key, module)
    block = stored.experts[key]
    if precision.weights is None:
        return reader.routed(block) if cast is None else reader.routed(block).to(cast)
    experts = list(read_quantized(block, precision, reader.device, options.argument))
    return MoE(
        **_stacks(experts),
        activation=block.model.activation,
        act_format=precision.activations(precision.weights),
        scale_on_input=block.model.family.scale_on_input,
        **options.run,
    )


def read_linear(
    stored: StoredModel, key: str, module: Any, options: Options, scale: torch.Tensor | None
) -> ModelLinear:
    """`scale` is the global one to quantise with, if other layers share it."""
    reader = stored.reader
    if key not in stored.linears:
        return converted_linear(module, options, reader.device, scale=scale)
    reader.precision = _with_saved_tokens(stored, key, options.precision)
    arguments = reader.linear(stored.linears[key], tuple(module.weight.shape))
    bias = None if module.bias is None else module.bias.to(reader.device, copy=True)
    return ModelLinear(**arguments, bias=bias, **options.linear_options(arguments["act_format"]))


def _read_saved(stored: StoredModel, key: str, module: Any) -> MoE:
    reader, activation = stored.reader, probe_experts(module).activation
    _, hidden, width = (module.down_proj.mT if is_transposed(module) else module.down_proj).shape
    experts = []
    for stems in stored.saved_experts[key]:
        parts = {}
        for role in list(stems)[not activation.gated :]:
            read = reader.linear(
                stems[role], (hidden, width) if role == "down" else (width, hidden)
            )
            parts[role] = read["weight"]
            if module.has_bias:
                bias = reader.files.view(stems[role] + ".bias")
                parts[role + "_bias"] = reader.files.copy(bias).to(reader.device)
        experts.append(parts)
    options = {"activation": activation, "act_format": read["act_format"], **reader.options}
    return MoE(**_stacks(experts), **options)


def _stacks(experts: list[dict[str, Any]]) -> dict[str, Any]:
    """Empties `experts` as it goes, so that only one projection is ever held twice."""
    names = list(experts[0])
    return {"gate": None} | {name: stacked([each.pop(name) for each in experts]) for name in names}


def _with_saved_tokens(stored: StoredModel, key: str, precision: Precision) -> Precision:
    """A model that narrowmm saved says where its tokens' format was not the default."""
    saved = stored.notes.section("act_formats").get(key, str)
    if saved is None or precision.act_format != AUTO:
        return precision
    return replace(precision, act_format=saved).check(stored.notes.where, "quantize")
