"""Swaps the experts and linear layers of a loaded model."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe
from transformers.pytorch_utils import Conv1D

from narrowmm._layers.moe import MoE
from narrowmm._tensor.precision import Precision, format_of
from narrowmm._tensor.qtensor import QTensor
from narrowmm.transformers._modules import (
    ModelLinear,
    find_experts,
    holder_of,
    put_experts,
    refuse_saving,
)
from narrowmm.transformers._weights import layer_arguments

# A router's rounding changes which experts run, and it is small: it stays as it is.
_ROUTER_WORDS = {"gate", "router", "shared_expert_gate"}


@torch.no_grad()
def convert_model(model: Any, precision: Precision, linear: bool) -> None:
    swaps = dict.fromkeys(find_experts(model), _layer)
    if linear:
        swaps |= dict.fromkeys(find_linears(model), converted_linear)
    if not swaps:
        advice = "" if linear else "; linear=True converts its linear layers"
        raise ValueError(f"convert: {type(model).__name__} has no experts to convert{advice}")
    # Trying a sliver of each first leaves the model whole if any is refused.
    for name, build in swaps.items():
        try:
            _check_loaded(model.get_submodule(name))
            build(model, name, precision, trial=True)
        except (TypeError, ValueError) as error:
            raise type(error)(f"convert: {name}: {error}") from None
    for name, build in swaps.items():
        module = build(model, name, precision)
        if isinstance(module, MoE):
            put_experts(model, name, module)
        else:
            model.set_submodule(name, module)
    model.save_pretrained = refuse_saving


def find_linears(model: Any) -> list[str]:
    """All plain linear layers but the routers and the output embedding."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return [
        name
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D)
        and module is not head
        and not _ROUTER_WORDS & set(name.split("."))
    ]


def converted_linear(model: Any, name: str, precision: Precision, trial: bool = False) -> nn.Module:
    module = model.get_submodule(name)
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    rows = slice(16 if trial else None)
    weight = precision.apply(weight[rows].contiguous())
    bias = None if module.bias is None else module.bias[rows]
    linear = ModelLinear(weight, bias, act_format=precision.activations(format_of(weight)))
    return linear.train(module.training)


def _layer(model: Any, name: str, precision: Precision, trial: bool = False) -> nn.Module:
    arguments = layer_arguments(model.get_submodule(name))
    if trial:
        tensors = {k: v for k, v in arguments.items() if isinstance(v, Tensor | QTensor)}
        arguments |= {key: value[:1] for key, value in tensors.items()}
    roles = [role for role in ("gate", "up", "down") if arguments[role] is not None]
    for role in roles:
        weights = arguments[role]
        if isinstance(weights, Tensor):
            rows_apart = weights.stride(-1) != 1
            arguments[role] = precision.apply(weights.contiguous() if rows_apart else weights)
        elif precision.weights not in (None, weights.format):
            raise ValueError(
                f"weights is {precision.weights!r}, expected None: they are in {weights.format}"
            )
    arguments["act_format"] = precision.activations(*(format_of(arguments[r]) for r in roles))
    if isinstance(holder_of(model, name), Llama4TextMoe):
        arguments["scale_on_input"] = True
    return MoE(**arguments)


def _check_loaded(module: nn.Module) -> None:
    for parameter in module.parameters():
        if parameter.is_meta or type(parameter.data) is not Tensor:
            raise ValueError("its weights are offloaded or distributed, expected plain tensors")
