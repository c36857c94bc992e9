"""Swaps the experts and linear layers of a loaded model."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe
from transformers.pytorch_utils import Conv1D

from narrowmm._checkpoint.projections import stacked
from narrowmm._checkpoint.writing.experts import quantize_expert, shares_a_scale
from narrowmm._layers.moe import MoE
from narrowmm._tensor.precision import format_of
from narrowmm._tensor.qtensor import QTensor
from narrowmm.transformers._formula import Formula
from narrowmm.transformers._modules import ModelLinear
from narrowmm.transformers._options import Options, naming
from narrowmm.transformers._probe import has_hooks, is_plain_linear, probe_experts
from narrowmm.transformers._swap import (
    find_experts,
    find_linears,
    holder_of,
    put_experts,
    put_linear,
)
from narrowmm.transformers._weights import layer_arguments

_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)


@torch.no_grad()
def convert_model(model: Any, options: Options) -> None:
    with naming("convert"):
        experts = find_experts(model)
    linears = find_linears(model) if options.linear else []
    if not experts and not linears:
        advice = "" if options.linear else "; linear=True converts its linear layers"
        raise ValueError(f"convert: {type(model).__name__} has no experts to convert{advice}")
    options.check_skip(experts + linears)
    linears = plain_linears(model, linears, options)
    # Trying a sliver of each first leaves the model whole if any is refused.
    formulas = {}
    for name in experts + linears:
        with naming("convert", name):
            _check_replaceable(model, name)
            if name in experts:
                formulas[name] = probe_experts(model.get_submodule(name))
                converted_experts(
                    model.get_submodule(name), formulas[name], options.of(name), trial=True
                )
            else:
                converted_linear(model.get_submodule(name), options, trial=True)
    for name in experts:
        with naming("convert", name):
            put_experts(
                model,
                name,
                converted_experts(model.get_submodule(name), formulas[name], options.of(name)),
            )
    scales = shared_scales(model, linears, options)
    for name in linears:
        with naming("convert", name):
            linear = converted_linear(model.get_submodule(name), options, scale=scales.get(name))
            put_linear(model, name, linear)


def plain_linears(model: Any, names: list[str], options: Options) -> list[str]:
    """Those to convert. The others compute what they did before."""
    names = [name for name in names if not options.skips(name)]
    others = [name for name in names if not is_plain_linear(model.get_submodule(name))]
    if others:
        warnings.warn(
            f"{options.function}: linear layers that have hooks, or do more than multiply by their "
            f"weight, stay as they are: {', '.join(others[:3])} ({len(others)} in all)",
            stacklevel=2,
        )
    return [name for name in names if name not in others]


def shared_scales(model: Any, names: list[str], options: Options) -> dict[str, Tensor]:
    """One global scale for linear layers that vLLM runs as one matrix, as for gate and up."""
    groups: dict[tuple[str, int], list[str]] = {}
    for name in names if shares_a_scale(options.precision) else ():
        holder, _, own = name.rpartition(".")
        for number in (number for number, joined in enumerate(_JOINED) if own in joined):
            groups.setdefault((holder, number), []).append(name)
    scales: dict[str, Tensor] = {}
    for group in groups.values():
        largest = [model.get_submodule(name).weight.abs().max().float().cpu() for name in group]
        rounded = options.precision.apply(torch.stack(largest)[:, None].repeat(1, 2))
        assert isinstance(rounded, QTensor)
        scales |= dict.fromkeys(group, rounded._parts["global_scale"])
    return scales


def converted_linear(
    module: Any,
    options: Options,
    device: Any = None,
    trial: bool = False,
    scale: Tensor | None = None,
) -> ModelLinear:
    rows = slice(16 if trial else None)
    weight = (module.weight.T if isinstance(module, Conv1D) else module.weight)[rows]
    weight = weight.to(device).contiguous()
    scale = None if scale is None else scale.to(weight.device)
    tensors = {"weight": options.precision.apply(weight, scale)}
    if module.bias is not None:
        tensors["bias"] = module.bias[rows].to(device)
    act_format = options.precision.activations(format_of(tensors["weight"]))
    arguments = _all_shared_or_none(tensors, module)
    return ModelLinear(**arguments, act_format=act_format, **options.linear_options(act_format))


def converted_experts(experts: Any, formula: Formula, options: Options, trial: bool = False) -> MoE:
    precision = options.precision
    arguments = layer_arguments(experts, formula)
    if trial:
        arguments |= {k: v[:1] for k, v in arguments.items() if isinstance(v, Tensor | QTensor)}
    roles = [role for role in ("gate", "up", "down") if arguments[role] is not None]
    if isinstance(down := arguments["down"], QTensor):
        if precision.weights not in (None, down.format):
            raise ValueError(
                f"{options.argument} is {precision.weights!r}, expected None: the weights are in "
                f"{down.format}"
            )
    elif shares_a_scale(precision):
        matrices = ({role: arguments[role][e] for role in roles} for e in range(len(down)))
        each = [quantize_expert(expert, precision) for expert in matrices]
        arguments |= {role: stacked([expert.pop(role) for expert in each]) for role in roles}
    else:
        for role in roles:
            weights = arguments[role]
            rows_apart = weights.stride(-1) != 1
            arguments[role] = precision.apply(weights.contiguous() if rows_apart else weights)
    arguments["act_format"] = precision.activations(*(format_of(arguments[r]) for r in roles))
    if isinstance(experts, Llama4TextExperts):
        arguments["scale_on_input"] = True
    return MoE(**_all_shared_or_none(arguments, experts), **options.run)


def _all_shared_or_none(arguments: dict[str, Any], original: nn.Module) -> dict[str, Any]:
    """Whoever still holds the original's tensors must not be able to change half of the result."""
    theirs = {parameter.untyped_storage().data_ptr() for parameter in original.parameters()}
    shared = {
        name: [part.untyped_storage().data_ptr() in theirs for part in _tensors(value)]
        for name, value in arguments.items()
    }
    if all(all(parts) for parts in shared.values()):
        return arguments
    return {name: v.clone() if any(shared[name]) else v for name, v in arguments.items()}


def _tensors(value: object) -> tuple[Tensor, ...]:
    if isinstance(value, QTensor):
        return value._tensors
    return (value,) if isinstance(value, Tensor) else ()


def _check_replaceable(model: nn.Module, name: str) -> None:
    module = model.get_submodule(name)
    if not name:
        raise ValueError(f"a {type(module).__name__} cannot replace itself; pass what holds it")
    if has_hooks(module):
        raise ValueError("it has a hook or a forward of its own, which would be lost; remove that")
    holder = holder_of(model, name)
    if hasattr(holder, "parameter_name"):
        raise ValueError(
            "an adapter changes its weights on each call; convert first, then add the adapter"
        )
    if isinstance(module, Llama4TextExperts) and not isinstance(holder, Llama4TextMoe):
        raise ValueError("it is not in a Llama4TextMoe, whose forward narrowmm replaces too")
    for parameter in module.parameters():
        if parameter.is_meta or type(parameter.data) is not Tensor:
            raise ValueError("its weights are offloaded or distributed, expected plain tensors")
