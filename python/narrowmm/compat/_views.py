"""Checks upstream's tensors under their own names."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowmm._native.checks import check_shape
from narrowmm._native.formats import FORMATS

CODE_BYTES = (torch.uint8, torch.float4_e2m1fn_x2)
# Upstream types scale bytes as any of these, whatever they hold.
_SCALE_BYTES = (torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu)


def checked(
    function: str,
    name: str,
    value: Any,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int] | None = None,
) -> Tensor:
    if not isinstance(value, Tensor) or value.dtype not in dtypes:
        given = value.dtype if isinstance(value, Tensor) else type(value).__name__
        expected = " or ".join([str(dtype) for dtype in dtypes])
        raise TypeError(f"{function}: {name} is {given}, expected a tensor of {expected}")
    if shape is not None:
        check_shape(function, name, value.shape, shape)
    return value


def one_float(function: str, name: str, value: Any) -> Tensor:
    if checked(function, name, value, (torch.float32,)).numel() != 1:
        raise ValueError(f"{function}: {name} has shape {list(value.shape)}, expected one value")
    return value.flatten()


def check_dims(function: str, name: str, tensor: Tensor, *dims: int) -> None:
    if tensor.ndim not in dims:
        expected = " or ".join([str(count) for count in dims])
        raise ValueError(
            f"{function}: {name} has shape {list(tensor.shape)}, expected {expected} dimensions"
        )


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the bytes that they span meet."""
    starts, ends = [], []
    for tensor in (first, second):
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        items = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
        starts.append(tensor.data_ptr())
        ends.append(tensor.data_ptr() + items * tensor.itemsize)
    return not first.is_meta and max(starts) < min(ends)


def codes(function: str, name: str, value: Any, format: str) -> Tensor:
    dtype = FORMATS[format].data_dtype
    return checked(function, name, value, CODE_BYTES if dtype == torch.uint8 else (dtype,))


def block_scales(function: str, name: str, value: Any, format: str) -> Tensor:
    dtype = FORMATS[format].scale_dtype
    assert dtype is not None
    return checked(function, name, value, _SCALE_BYTES if dtype in _SCALE_BYTES else (dtype,))


def scale_buffer(
    function: str, name: str, value: Any, format: str, shape: Sequence[int], layout: str
) -> Tensor:
    """Scales that upstream reads as flat memory, whatever their shape, viewed as `shape`."""
    scales = block_scales(function, name, value, format)
    count = math.prod(shape)
    if scales.numel() != count:
        raise ValueError(
            f"{function}: {name} has shape {list(scales.shape)}, expected {count} {format} scales "
            f"in the {layout} layout"
        )
    if not scales.is_contiguous():
        if scales.ndim != 2 or not scales.T.is_contiguous() or layout == "linear":
            raise ValueError(
                f"{function}: {name} has strides {list(scales.stride())}, expected it contiguous"
            )
        scales = scales.T
    return scales if scales.shape == tuple(shape) else scales.view(shape)
