"""A GEMM's gradients: those of x through weights of any format, and of plain weights and biases."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from narrowmm._functions.gradients.parts import (
    ACTIVATION_OPTIONS,
    LAUNCH_OPTIONS,
    NewOutput,
    constants,
    only,
)
from narrowmm._native.backward import refuse_frozen, tracked_in
from narrowmm._native.call import Arguments, run
from narrowmm._tensor.qtensor import QTensor

_EPILOGUE = (*ACTIVATION_OPTIONS, "output_scale")
_GATE = {"w": "gate", "bias": "gate_bias", "channel_scale": "gate_channel_scale"}


def track_gemm(new_output: NewOutput, arguments: Arguments) -> Any:
    """The `track` of a dense or batched GEMM."""
    out, w = arguments.get("out"), arguments["w"]
    # Unless autograd sees the result being written, it takes `out` for what it held before.
    written = {"out": torch.empty_like(out)} if isinstance(out, Tensor) else {}
    with torch.no_grad():
        y = run("gemm", {**arguments, **written}, new_output)
    if isinstance(out, QTensor):
        return y
    tracked = tracked_in({**arguments, "out": None})
    reordered = isinstance(w, QTensor) and (w._arrangement.step, w._arrangement.shuffle) != (1, 0)
    learned = ("x", "w", "gate") if reordered else ("x", "w", "gate", "bias", "gate_bias")
    frozen = [name for name in tracked if name not in learned]
    if frozen:
        y = refuse_frozen(y, [*tracked.values()], frozen)
    elif only(arguments, _EPILOGUE):
        y = _track_epilogue(y, arguments)
    else:
        y = track_product(y, arguments)
    return y if out is None else out.copy_(y)


def track_product(y: Tensor, arguments: Arguments) -> Tensor:
    """`y`, the result of a GEMM with no activation, with a backward."""
    x, w = arguments["x"], arguments["w"]
    names = ("w", "channel_scale", "batch_invariant", *LAUNCH_OPTIONS)
    return _Product.apply(
        y,
        x if isinstance(x, Tensor) else None,
        w if isinstance(w, Tensor) and w.requires_grad else None,
        arguments.get("bias"),
        arguments.get("token_scale"),
        arguments.get("channel_scale"),
        w.shape[:-2].numel(),
        *constants("gemm_backward", arguments, names),
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        y: Tensor,
        x: Tensor | None,
        w: Tensor | None,
        bias: Tensor | None,
        token_scale: Tensor | None,
        channel_scale: Tensor | None,
        batches: int,
        text: str,
        *weights: Tensor,
    ) -> Tensor:
        ctx.batches, ctx.text = batches, text
        ctx.kinds = [
            (each.shape, each.dtype) if each is not None and each.requires_grad else None
            for each in (x, w, bias)
        ]
        ctx.save_for_backward(None if w is None else x, token_scale, channel_scale, *weights)
        return y.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, token_scale, channel_scale, *weights = ctx.saved_tensors
        x_kind, w_kind, bias_kind = ctx.kinds
        rows, channels = gradient.shape[:-1].numel() // max(ctx.batches, 1), gradient.shape[-1]
        gradient = gradient.reshape(ctx.batches, rows, channels)
        of_x = of_w = of_bias = None
        if bias_kind is not None:
            of_bias = _summed_to(gradient.sum(1, dtype=torch.float32), *bias_kind)
        if token_scale is not None and rows != 0:
            gradient = gradient * token_scale.reshape(-1, rows, 1).float()
        if x_kind is not None:
            shape, dtype = x_kind
            shared = shape[:-1].numel() != ctx.batches * rows
            size = (ctx.batches, rows, shape[-1])
            out = gradient.new_empty(size, dtype=torch.float32 if shared else dtype)
            start = (ctx.text, tuple(weights), ())
            run("gemm_backward", {"gradient": gradient.bfloat16(), "out": out}, start=start)
            of_x = _summed_to(out, shape, dtype)
        if w_kind is not None:
            if channel_scale is not None:
                gradient = gradient * channel_scale.reshape(-1, 1, channels).float()
            tokens = x.reshape(x.shape[:-1].numel() // rows if rows else 1, rows, x.shape[-1])
            of_w = _summed_to(gradient.mT @ tokens.to(gradient.dtype), *w_kind)
        return None, of_x, of_w, of_bias, *[None] * (4 + len(weights))


def _summed_to(by_batch: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """The gradient of a tensor that has a part for each batch, or one for all."""
    whole = by_batch if by_batch.numel() == shape.numel() else by_batch.sum(0)
    return whole.to(dtype).reshape(shape)


def _track_epilogue(y: Tensor, arguments: Arguments) -> Tensor:
    """The GEMM keeps nothing of what its activation takes, so that is computed again."""
    common = only(arguments, ("x", "token_scale", "batch_invariant", "fast_accum", *LAUNCH_OPTIONS))

    def sums(projection: Arguments) -> Tensor:
        out = y.new_empty(y.shape, dtype=torch.float32)
        with torch.no_grad():
            run("gemm", {**common, **projection, "out": out})
        return track_product(out, {**common, **projection})

    gate = {name: arguments.get(key) for name, key in _GATE.items()}
    return _Epilogue.apply(
        y,
        None if gate["w"] is None else sums(gate),
        sums(only(arguments, _GATE)),
        arguments["w"].shape[:-2].numel(),
        *constants("activation_backward", arguments, _EPILOGUE),
    )


class _Epilogue(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        y: Tensor,
        gate: Tensor | None,
        up: Tensor,
        batches: int,
        text: str,
        *numbers: Tensor,
    ) -> Tensor:
        ctx.batches, ctx.text = batches, text
        ctx.save_for_backward(gate, up, *numbers)
        return y.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, *numbers = ctx.saved_tensors
        *leading, channels = up.shape
        size = (ctx.batches, up.shape[:-1].numel() // max(ctx.batches, 1))
        out = up.new_empty((*size, channels if gate is None else 2 * channels))
        given = {"gate_values": gate, "up_values": up, "gradient": gradient}
        arguments = {
            name: each.reshape(*size, channels) for name, each in given.items() if each is not None
        }
        run("activation_backward", arguments | {"out": out}, start=(ctx.text, tuple(numbers), ()))
        out = out.view(*leading, out.shape[-1])
        of_gate = None if gate is None else out[..., :channels]
        return None, of_gate, out[..., -channels:], *[None] * (2 + len(numbers))
