"""What the calls that have a backward share."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from narrowmm._native.call import Arguments, describe
from narrowmm._native.checks import check_device, check_shape, check_type

NewOutput = Callable[[Arguments], Tensor]

LAUNCH_OPTIONS = ("max_sms", "dependent_launch")
ACTIVATION_OPTIONS = ("activation", "alpha", "beta", "limit", "activation_input_scale")


def only(arguments: Arguments, names: Iterable[str]) -> dict[str, Any]:
    return {name: arguments[name] for name in names if arguments.get(name) is not None}


def constants(function: str, arguments: Arguments, names: Iterable[str]) -> tuple[Any, ...]:
    """The text that describes these arguments, and then their tensors, which autograd can keep."""
    (text, tensors, _), _ = describe(function, only(arguments, names))
    return text, *tensors


def deliver(function: str, name: str, target: Tensor, value: Tensor) -> Tensor:
    """Writes `value` to an output of the caller's, which so takes part in autograd."""
    check_type(function, name, target, Tensor)
    check_device(function, name, target, value.device)
    if target.numel() != value.numel() or target.shape[-1:] != value.shape[-1:]:
        check_shape(function, name, target.shape, value.shape)
    return target.copy_(value.reshape(target.shape))
