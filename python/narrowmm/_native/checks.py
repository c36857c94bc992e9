"""Checks of Python types and of shapes. Those of a whole call are in C++."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor


def check_type(function: str, argument: str, value: object, *expected: type) -> None:
    if not isinstance(value, expected):
        names = " or ".join(kind.__name__ for kind in expected)
        raise TypeError(f"{function}: {argument} is a {type(value).__name__}, expected {names}")


def check_int(function: str, argument: str, value: Any, least: int, most: int = 2**31 - 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{function}: {argument} is {value!r}, expected an int")
    if not least <= value <= most:
        raise ValueError(f"{function}: {argument} is {value}, expected {least} to {most}")


def check_number(function: str, argument: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, float | int | Real):
        raise TypeError(f"{function}: {argument} is {value!r}, expected a number")
    return float(value)


def check_choice(function: str, argument: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        names = ", ".join(str(choice) for choice in choices)
        raise ValueError(f"{function}: {argument} is {value!r}, expected one of {names}")


def check_shape(
    function: str, argument: str, shape: Sequence[int], expected: Sequence[int], why: str = ""
) -> None:
    if tuple(shape) != tuple(expected):
        raise ValueError(
            f"{function}: {argument} has shape {list(shape)}, expected {list(expected)}{why}"
        )


def check_device(function: str, argument: str, tensor: Tensor, expected: torch.device) -> None:
    if tensor.device != expected:
        raise ValueError(f"{function}: {argument} is on {tensor.device}, expected {expected}")


def refuse_unused(function: str, reason: str, **arguments: object) -> None:
    """Raises for the first of `arguments` that is not None."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{function}: {name} has no effect {reason}; leave it out")
