"""Makes a backward raise where it has no gradient to give, rather than lose one."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_ELSEWHERE = (
    "this call. Only gemm, route, fused_moe, Linear and MoE have one, and not with rows. Detach "
    "its inputs, or call it under torch.no_grad()."
)


# An op of its own, so that torch.compile can trace the backward without running it.
@torch.library.custom_op("narrowmm::_refuse_backward", mutates_args=())
def _refuse(gradient: Tensor, reason: str) -> Tensor:
    raise RuntimeError(f"narrowmm has no backward for {reason}")


_refuse.register_fake(lambda gradient, reason: gradient.new_empty(()))


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, reason: str, *sources: Tensor) -> Tensor:
        ctx.reason = reason
        ctx.kinds = [(source.shape, source.dtype, source.device) for source in sources]
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        never = _refuse(gradient, ctx.reason)
        return None, None, *[never.to(to, dtype).expand(shape) for shape, dtype, to in ctx.kinds]


def refuse_backward(result: Tensor, inputs: Sequence[Tensor], reason: str = _ELSEWHERE) -> Tensor:
    """Returns `result`, such that a backward through it to any of `inputs` raises."""
    for tensor in inputs:
        if tensor.requires_grad and torch.is_grad_enabled():
            sources = [each for each in inputs if each.requires_grad]
            return _NoBackward.apply(result.detach(), reason, *sources)
    return result


def tracked_in(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """The arguments that require grad."""
    return {
        name: value
        for name, value in arguments.items()
        if isinstance(value, Tensor) and value.requires_grad
    }


def refuse_frozen(result: Tensor, inputs: Sequence[Tensor], names: Collection[str]) -> Tensor:
    """refuse_backward(), because the arguments `names` require a gradient that they cannot get."""
    reason = (
        f"{', '.join(names)}, which it holds frozen although it requires grad. Pass it detached, "
        "or build the module under torch.no_grad()."
    )
    return refuse_backward(result, inputs, reason)
