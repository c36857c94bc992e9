"""From routing weights back to the logits, and from those to the router and its tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from narrowmm._functions.gradients.parts import constants
from narrowmm._native.call import Arguments, run


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, logits: Tensor, ids: Tensor, text: str) -> Tensor:
        ctx.text = text
        ctx.save_for_backward(logits, ids)
        return weights.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        logits, ids = ctx.saved_tensors
        out = gradient.new_empty(logits.shape)
        arguments = {"logits": logits, "ids": ids, "gradient": gradient, "out": out}
        run("route_backward", arguments, start=(ctx.text, (), ()))
        return None, out.to(logits.dtype), None, None


def track_weights(weights: Tensor, logits: Tensor, ids: Tensor, routing: Arguments) -> Tensor:
    """`weights`, which `routing` made of `logits`, with a backward."""
    (text,) = constants("route_backward", routing, ("method", "top_k", "routing_scale"))
    return _Weights.apply(weights, logits, ids, text)


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, x: Tensor, router: Tensor, bias: Tensor | None) -> Tensor:
        ctx.x_dtype = x.dtype
        ctx.save_for_backward(x if router.requires_grad else None, router, bias)
        return logits.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, router, bias = ctx.saved_tensors
        rows = gradient.reshape(-1, gradient.shape[-1])
        of_x = of_router = of_bias = None
        if ctx.needs_input_grad[1]:
            of_x = (gradient @ router.float()).to(ctx.x_dtype)
        if ctx.needs_input_grad[2]:
            of_router = (rows.T @ x.reshape(-1, x.shape[-1]).float()).to(router.dtype)
        if bias is not None and bias.requires_grad:
            of_bias = rows.sum(0).to(bias.dtype).reshape(bias.shape)
        return None, of_x, of_router, of_bias


def track_logits(logits: Tensor, arguments: Arguments) -> Tensor:
    """`logits`, which the router among a layer's `arguments` made of its x, with a backward."""
    x, padding = arguments["x"], arguments.get("padding")
    if padding is not None:  # whatever such a token holds must not reach the router's gradient
        x = x.masked_fill(padding.bool().reshape(*x.shape[:-1], 1), 0)
    return _Logits.apply(logits, x, arguments["router"], arguments.get("router_bias"))
