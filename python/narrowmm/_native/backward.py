"""Makes a backward through our results raise, rather than lose gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


# An op of its own, so that torch.compile can trace the backward without running it.
@torch.library.custom_op("narrowmm::_refuse_backward", mutates_args=())
def _refuse(gradient: Tensor) -> Tensor:
    raise RuntimeError(
        "narrowmm has no backward: it is for inference. Detach its inputs, or call it under "
        "torch.no_grad() or torch.inference_mode()."
    )


_refuse.register_fake(lambda gradient: gradient.new_empty(()))


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, source: Tensor) -> Tensor:
        ctx.shape = source.shape
        ctx.dtype = source.dtype
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _refuse(gradient).to(ctx.dtype).expand(ctx.shape)


def refuse_backward(result: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """Returns `result`, such that a backward through it raises rather than losing gradients."""
    for tensor in inputs:
        if tensor.requires_grad and torch.is_grad_enabled():
            return _NoBackward.apply(result, tensor)
    return result
