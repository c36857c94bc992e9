"""Scales and constants. A module holds them as tensors, which can change under a captured graph."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from narrowmm._native.checks import check_device, check_number
from narrowmm._tensor.parts import per_matrix

_CALIBRATED = ("input_scale", "intermediate_scale")
_SMALLEST, _LARGEST = torch.finfo(torch.float32).smallest_normal, torch.finfo(torch.float32).max


def as_numbers(function: str, name: str, value: Tensor | float, shape: Sequence[int]) -> Tensor:
    """A view of a tensor, or a number as FP32 on the CPU, in this shape."""
    if not isinstance(value, Tensor):
        number = check_number(function, name, value)
        value = torch.tensor(number, dtype=torch.float64, device="cpu").float()
    return per_matrix(function, name, value, shape, like=value)


def check_calibrated(function: str, name: str, values: Tensor | float) -> None:
    """Tokens are divided by a calibrated scale, so both it and its inverse must be finite."""
    if name not in _CALIBRATED or (isinstance(values, Tensor) and values.is_meta):
        return
    for number in values.detach().flatten().tolist() if isinstance(values, Tensor) else [values]:
        if not _SMALLEST <= number <= _LARGEST:
            raise ValueError(
                f"{function}: {name} has the value {number}, expected a positive number within the "
                "normal range of FP32"
            )


def check_calibrated_on_host(function: str, options: Mapping[str, object]) -> None:
    """For a call, which must not wait for a device."""
    for name in _CALIBRATED:
        value = options.get(name)
        if isinstance(value, float | int) or (
            type(value) is Tensor and value.is_cpu and not _is_traced()
        ):
            check_calibrated(function, name, value)


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or _get_current_dispatch_mode() is not None


def held_numbers(
    function: str, name: str, value: Tensor | float, shape: Sequence[int], device: torch.device
) -> Tensor:
    """What a constructor makes of a number or a tensor, after checking it."""
    numbers = as_numbers(function, name, value, shape)
    check_calibrated(function, name, numbers)
    if not isinstance(value, Tensor):
        return numbers.clone(memory_format=torch.contiguous_format).to(device)
    check_device(function, name, value, device)
    return numbers
