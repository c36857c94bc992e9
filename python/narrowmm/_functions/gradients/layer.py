"""A layer's gradients: those of its tokens, its addends, and whatever its weights come from.

The call stops before the weighted sum, so that the backward has the experts' outputs as they were.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from narrowmm._functions.gradients.parts import (
    ACTIVATION_OPTIONS,
    LAUNCH_OPTIONS,
    NewOutput,
    constants,
    deliver,
    only,
)
from narrowmm._functions.gradients.route import track_logits, track_weights
from narrowmm._native.backward import refuse_backward, refuse_frozen, tracked_in
from narrowmm._native.call import Arguments, run
from narrowmm._native.checks import check_choice, check_int, check_type
from narrowmm._native.formats import LIMITS, check_size
from narrowmm._tensor.qtensor import QTensor, as_qtensor
from narrowmm._tensor.quantize import quantize_tokens

_ROUTER = ("router", "router_bias")
_LEARNED = ("x", "logits", "weights", "gate_addend", "up_addend", *_ROUTER)
_SAVED = ("saved_gate", "saved_up", "saved_intermediate")
_WRITTEN = ("out", "chosen_ids", "chosen_weights", *_SAVED)
# What the backward reads of the layer itself.
_CONSTANTS = (
    *("gate", "up", "down", "expert_scale", "batch_invariant"),
    *("shared_experts", "expert_offset", "num_experts", "expert_map"),
    *ACTIVATION_OPTIONS,
    *LAUNCH_OPTIONS,
)


def track_layer(new_output: NewOutput, arguments: Arguments, detached: Arguments) -> Tensor:
    """The `track` of a layer. `detached` stands for what required grad when a module took it."""
    given = {name: value for name, value in arguments.items() if value is not None}
    if only(given, ("logits", "ids", "weights", "rows")):
        given = _without(given, *_ROUTER)
    tracked = tracked_in(_without(given, *_WRITTEN)) | dict(detached)
    frozen = [name for name in tracked if name not in _LEARNED or name in detached]
    stage = given.get("last_stage")
    if tracked and not (frozen or "rows" in given or stage is not None):
        return _track(new_output, given)
    with torch.no_grad():
        y = run("moe", given, new_output)
    if frozen:
        y = refuse_frozen(y, [*tracked.values()], frozen)
        return given["out"].copy_(y) if "out" in given else y
    return track_logits(y, given) if stage == "router" else refuse_backward(y, [*tracked.values()])


def _without(arguments: Arguments, *names: str) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in names}


def _track(new_output: NewOutput, given: dict[str, Any]) -> Tensor:
    # The caller's config and workspace were chosen for another chain of kernels.
    call = _without(given, *_WRITTEN, "out_dtype", "config", "workspace")
    out, out_dtype = given.get("out"), given.get("out_dtype")
    for name, target in only(given, _WRITTEN).items():
        check_type("moe", name, target, Tensor)
    if out is not None and out_dtype is not None:
        check_choice("moe", "the type of out", out.dtype, (out_dtype,))
    y = new_output(call | {"out_dtype": out_dtype if out is None else out.dtype})
    if "router" in call:
        call["logits"] = _logits(call, y)
    kept = _outputs(call, y, given)
    with torch.no_grad():
        run("moe", _without(call, *_ROUTER) | kept | {"last_stage": "experts"})
        places = {"slot_to_row": kept["slot_to_row"], "weights": kept["slot_weights"]}
        run("finalize", places | {"rows": kept["out"], "out": y})

    weights = call.get("weights")
    if weights is None:
        weights = track_weights(kept["chosen_weights"], call["logits"], kept["chosen_ids"], call)
    y, *intermediate = _attach(y, call, kept, weights)
    results = kept | {"out": y}
    if intermediate:
        results["saved_intermediate"] = intermediate[0]
    if "chosen_weights" in given:
        results["chosen_weights"] = _unless_padded(weights.reshape(kept["chosen_ids"].shape), call)
    for name, target in only(given, _WRITTEN).items():
        deliver("moe", name, target, results[name])
    return y if out is None else out


def _unless_padded(weights: Tensor, call: Arguments) -> Tensor:
    padding = call.get("padding")
    return weights if padding is None else weights.masked_fill(padding.bool().reshape(-1, 1), 0)


def _logits(call: Arguments, y: Tensor) -> Tensor:
    router = call["router"]
    check_type("moe", "router", router, Tensor)
    out = y.new_empty((*y.shape[:-1], *router.shape[:1]), dtype=torch.float32)
    alone = _without(call, "padding", "gate_addend", "up_addend")
    with torch.no_grad():
        run("moe", alone | {"out": out, "last_stage": "router"})
    return track_logits(out, call)


def _outputs(call: Arguments, y: Tensor, given: Arguments) -> dict[str, Tensor]:
    """What the forward writes on its way to `y`."""
    ids, shared = call.get("ids"), call.get("shared_experts", 0)
    top_k = ids.shape[-1] if isinstance(ids, Tensor) and ids.ndim else call.get("top_k", 1)
    check_int("moe", "top_k", top_k, 1, LIMITS["top_k"])
    check_int("moe", "shared_experts", shared, 0, LIMITS["shared_experts"])
    tokens, channels = y.shape[:-1].numel(), as_qtensor("moe", "up", call["up"]).shape[-2]
    slots = tokens * (top_k + shared)
    check_size("moe", "the activation's inputs", (slots, 2 * channels))
    # A value that rounds across a limit would get a slope of 1 for one of 0.
    exact = only(given, ("limit", "saved_gate", "saved_up"))
    values = ((slots, channels), torch.float32 if exact else torch.bfloat16)
    kinds = {
        "out": ((slots, y.shape[-1]), y.dtype if y.dtype == torch.bfloat16 else torch.float32),
        "slot_to_row": ((tokens, top_k + shared), torch.int32),
        "slot_weights": ((tokens, top_k + shared), torch.float32),
        "chosen_ids": ((tokens, top_k), torch.int32),
        "chosen_weights": ((tokens, top_k), torch.float32),
        "saved_up": values,
    }
    if "gate" in call or "saved_gate" in given:
        kinds["saved_gate"] = values
    if "saved_intermediate" in given:
        kinds["saved_intermediate"] = ((slots, channels), given["saved_intermediate"].dtype)
    return {name: y.new_empty(shape, dtype=dtype) for name, (shape, dtype) in kinds.items()}


class _Kept(NamedTuple):
    """What the backward reads of one call, by the library's names."""

    ids: Tensor
    row_of_slot: Tensor
    weight_of_slot: Tensor
    gate_values: Tensor | None
    up_values: Tensor
    input_weights: Tensor | None
    # The routing weights' gradient is `factors` times a dot product with one of these two.
    expert_rows: Tensor | None
    x: Tensor | None
    factors: Tensor | None


def _attach(y: Tensor, call: Arguments, kept: Arguments, weights: Tensor) -> tuple[Tensor, ...]:
    on_input, slot_weights = call.get("scale_on_input", False), kept["slot_weights"]
    with torch.no_grad():
        token_scale = call.get("token_scale")
        token_scale = None if token_scale is None else token_scale.float().reshape(-1, 1)
        input_weights = None
        if on_input:
            input_weights = pad(kept["chosen_weights"], (0, call.get("shared_experts", 0)), value=1)
        if token_scale is not None:
            each = torch.ones_like(slot_weights) if input_weights is None else input_weights
            input_weights = each * token_scale
        saved = _Kept(
            ids=kept["chosen_ids"],
            row_of_slot=kept["slot_to_row"],
            weight_of_slot=slot_weights,
            gate_values=kept.get("saved_gate"),
            up_values=kept["saved_up"],
            input_weights=input_weights,
            expert_rows=kept["out"].bfloat16() if weights.requires_grad and not on_input else None,
            x=_as_multiplied(call) if weights.requires_grad and on_input else None,
            factors=token_scale if on_input else None,
        )
    return _Layer.apply(
        y,
        kept.get("saved_intermediate"),
        call["x"] if isinstance(call["x"], Tensor) else None,
        weights,
        call.get("gate_addend"),
        call.get("up_addend"),
        1.0 if on_input else call.get("output_scale", 1.0),
        *saved,
        *constants("moe_backward", call, _CONSTANTS),
    )


def _as_multiplied(call: Arguments) -> Tensor:
    """A copy of the tokens as the first GEMM saw them."""
    x, format = call["x"], call.get("act_format")
    if isinstance(x, QTensor):
        return x.dequantize()
    if format is None:
        return x.clone()
    phase = as_qtensor("moe", "up", call["up"]).column_phase
    rounded, scale = quantize_tokens(
        x.reshape(-1, x.shape[-1]), format, call.get("input_scale"), phase
    )
    return rounded.dequantize() if scale is None else rounded.dequantize() * scale[:, None]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        y: Tensor,
        intermediate: Tensor | None,
        x: Tensor | None,
        weights: Tensor,
        gate_addend: Tensor | None,
        up_addend: Tensor | None,
        weight_scale: float,
        *rest: Any,  # a _Kept, and then constants()
    ) -> tuple[Tensor, ...]:
        count = len(_Kept._fields)
        ctx.weight_scale, ctx.text = weight_scale, rest[count]
        ctx.kinds = [
            (each.shape, each.dtype) if each is not None and each.requires_grad else None
            for each in (x, weights, gate_addend, up_addend)
        ]
        ctx.save_for_backward(*rest[:count], *rest[count + 1 :])
        return (y.detach(),) if intermediate is None else (y.detach(), intermediate.detach())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, *added: Tensor) -> tuple[Tensor | None, ...]:
        tensors, count = ctx.saved_tensors, len(_Kept._fields)
        kept = _Kept(*tensors[:count])
        x_kind, weights_kind, gate_kind, up_kind = ctx.kinds
        slots, channels = kept.up_values.shape
        of_x = of_weights = of_sums = None
        if x_kind is not None:
            of_x = gradient.new_empty(x_kind[0], dtype=x_kind[1])
        if weights_kind is not None:
            of_weights = torch.empty_like(kept.weight_of_slot)
        if kept.x is not None or any(kind is not None for kind in (x_kind, gate_kind, up_kind)):
            columns = channels if kept.gate_values is None else 2 * channels
            of_sums = gradient.new_empty((slots, columns), dtype=torch.bfloat16)
        arguments = _without(dict(zip(_Kept._fields, kept, strict=True)), "factors") | {
            "gradient": gradient.bfloat16(),
            "intermediate_gradient": added[0] if added else None,
            "sums_gradient": of_sums,
            "x_gradient": of_x,
            "slot_weights_gradient" if kept.x is None else "input_weights_gradient": of_weights,
        }
        run("moe_backward", arguments, start=(ctx.text, tuple(tensors[count:]), ()))

        if of_weights is not None:
            of_weights = of_weights[:, : kept.ids.shape[1]]
            of_weights = of_weights * (ctx.weight_scale if kept.factors is None else kept.factors)
        of_gate, of_up = (None, None) if of_sums is None else _halves(of_sums, channels)
        rest = [
            None if each is None or kind is None else each.to(kind[1]).reshape(kind[0])
            for each, kind in ((of_weights, weights_kind), (of_gate, gate_kind), (of_up, up_kind))
        ]
        return None, None, of_x, *rest, *[None] * (2 + len(tensors))


def _halves(sums: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    return sums[:, :channels], sums[:, -channels:]
