"""Checks and translates the arguments of every compatible MoE call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowmm import stages
from narrowmm._functions.routing import Routing, route
from narrowmm._native.call import Arguments as Call
from narrowmm._native.checks import check_shape, refuse_unused
from narrowmm._tensor.qtensor import Operand
from narrowmm.compat._enums import number_of
from narrowmm.compat._execution import ACTIVATIONS, Delivery, Epilogue, Layer
from narrowmm.compat._routing import (
    Experts,
    Router,
    TopK,
    check_choices,
    read_routing,
    unpack_choices,
)
from narrowmm.compat._views import check_dims, checked
from narrowmm.compat._weights import Projection, Storage, Weights, read_weights

_GATED = (3, 4, 8)
# Each call spells these two ways.
_OUTPUT_SCALES = ("output1_{}_scalar", "output1_{}_gate_scalar", "output2_{}_scalar")


class Gemm(NamedTuple):
    weights: Weights
    weights_scale: Tensor | None = None
    bias: Tensor | None = None


class Recipe(NamedTuple):
    format: str
    use_shuffled_weight: bool = True
    weight_layout: int = 0


def run_layer(
    function: str,
    selection: Router | TopK,
    experts: Experts,
    x: Operand,
    gemms: tuple[Gemm, Gemm],
    recipe: Recipe,
    epilogue: Epilogue,
    delivery: Delivery,
) -> list[Tensor]:
    """Returns [output], or [gemm2_output, expert_weights, expanded_idx_to_permuted_idx]."""
    if delivery.gemm1_lora_delta is not None:
        raise ValueError(
            f"{function}: gemm1_lora_delta is given, expected None: LoRA is not offered"
        )
    experts.check(function)
    activation = number_of(function, "activation_type", epilogue.activation_type, list(ACTIVATIONS))
    epilogue = Epilogue(activation, *epilogue[1:])
    _check_epilogue(function, epilogue, recipe, experts.held(), x.shape[0])
    _check_output(function, delivery, *x.shape)
    gated = epilogue.activation_type in _GATED
    hidden, intermediate = x.shape[1], experts.intermediate_size
    first = _read(
        function, "gemm1", gemms[0], recipe, gated, (experts.held(), intermediate, hidden)
    )
    second = _read(
        function, "gemm2", gemms[1], recipe, False, (experts.held(), hidden, intermediate)
    )
    fused = delivery.do_finalize and epilogue.per_token_scale is None

    layer = Layer(function, x, first, second[0], experts, epilogue, delivery)
    call = Call(function)
    if isinstance(selection, Router):
        routing = read_routing(function, selection, experts, x.shape[0])
        if fused and selection.routing_replay_out is None:
            add_routing(call.read("logits", selection.routing_logits), routing)
            return [layer.run_fused(call)]
        ids, weights = _route(selection, routing)
    else:
        check_choices(function, selection, (x.shape[0], experts.top_k))
        if fused and isinstance(selection, Tensor):
            return [layer.run_fused(call.read("ids", selection).flag("packed_ids", True))]
        ids, weights = unpack_choices(selection)
    if fused:
        return [layer.run_fused(call.read("ids", ids).read("weights", weights))]

    if experts.shared():
        weights = torch.nn.functional.pad(weights, (0, experts.shared()), value=1.0)
    rows, slot_to_row = layer.run_stages(ids, weights)
    if delivery.do_finalize:
        return [stages.finalize(rows, slot_to_row, weights, out=delivery.output)]
    returned = weights.bfloat16() if isinstance(selection, Router) else weights
    return [rows, returned, slot_to_row.flatten()]


def only_tensor(result: list[Tensor]) -> Any:
    """For the calls that return a finalised output bare."""
    return result[0] if len(result) == 1 else result


def _check_epilogue(
    function: str, epilogue: Epilogue, recipe: Recipe, experts: int, tokens: int
) -> None:
    per_expert = {
        "gemm1_alpha": epilogue.gemm1_alpha,
        "gemm1_beta": epilogue.gemm1_beta,
        "gemm1_clamp_limit": epilogue.gemm1_clamp_limit,
    }
    if epilogue.activation_type not in _GATED:
        refuse_unused(function, "on an activation without a gate", **per_expert)
    for name, scales in zip(_OUTPUT_SCALES, epilogue.output_scales, strict=True):
        per_expert[name.format("scales" if recipe.format == "fp8" else "scale")] = scales
    for name, values in per_expert.items():
        if values is not None:
            checked(function, name, values, (torch.float32,), (experts,))
    if epilogue.per_token_scale is not None:
        checked(function, "per_token_scale", epilogue.per_token_scale, (torch.float32,), (tokens,))


def _check_output(function: str, delivery: Delivery, tokens: int, hidden: int) -> None:
    if delivery.output is None:
        return
    if not delivery.do_finalize:
        refuse_unused(function, "with do_finalize=False", output=delivery.output)
    shape = checked(function, "output", delivery.output, (torch.bfloat16,)).shape
    if len(shape) != 2 or shape[0] != tokens or shape[1] > hidden:
        raise ValueError(
            f"{function}: output has shape {list(shape)}, expected [{tokens}, {hidden} or fewer]"
        )


def _read(
    function: str, name: str, gemm: Gemm, recipe: Recipe, gated: bool, shape: tuple[int, int, int]
) -> list[Projection]:
    block_major = number_of(function, "weight_layout", recipe.weight_layout, (0, 2)) == 2
    names = (f"{name}_weights", f"{name}_weights_scale", f"{name}_bias")
    if isinstance(gemm.weights, Tensor):
        check_dims(function, names[0], gemm.weights, 4 if block_major else 3)
    storage = Storage(recipe.format, bool(recipe.use_shuffled_weight), gated)
    why = ": from local_num_experts, intermediate_size and the width of hidden_states"
    projections = read_weights(function, names, *gemm, storage)
    subject = f"each half of {names[0]}" if gated else names[0]
    check_shape(function, f"{subject}, in elements,", projections[0].weights.shape, shape, why)
    return projections


def _route(router: Router, routing: Routing) -> tuple[Tensor, Tensor]:
    ids, weights = route(router.routing_logits, routing)
    if router.routing_replay_out is not None:
        router.routing_replay_out[: ids.shape[0]] = ids
    return ids, weights
