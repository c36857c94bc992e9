"""Checks the tensors that a caller gives for a QTensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowmm._native.checks import check_device, check_number, check_shape, check_type
from narrowmm._native.formats import (
    FORMATS,
    GROUP_SIZES,
    WHOLE_ROW,
    Format,
    check_size,
    float_format,
)
from narrowmm._tensor.arrangement import MATRIX_DIMS, Arrangement, Parts, logical_shape

# Other types in which checkpoints hold the same bytes.
_SAME_BYTES = {
    torch.uint8: (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, torch.int8),
    torch.float8_e4m3fn: (torch.uint8,),
}
_FP32 = torch.finfo(torch.float32)
_LEAST_FP32 = _FP32.smallest_normal * _FP32.eps


def checked_parts(
    function: str,
    arrangement: Arrangement,
    data: Tensor,
    scales: Tensor | None,
    global_scale: Tensor | float | None,
    zero_points: Tensor | None,
) -> Parts:
    """Views of all the given tensors, or copies of them all if one cannot be used as it is.

    With some of each, a change that the caller makes in place would join new codes to old scales.
    """
    info = FORMATS[arrangement.format]
    data = _as_stored(function, "data", data, info.data_dtype, info)
    check_matrix(function, "data", data, MATRIX_DIMS[arrangement.layout])
    *leading, rows, columns = logical_shape(arrangement, data)
    check_size(function, "data", (*leading, rows, columns))
    check_shape(function, "data", data.shape, (*leading, *arrangement.data_shape(rows, columns)))
    parts = {"data": data}

    for name, given, needed, what in (
        ("scales", scales, info.scale_dtype is not None, "block scales"),
        ("global_scale", global_scale, info.has_global_scale, "one for each matrix"),
        ("zero_points", zero_points, info.has_zero_points, "zero points"),
    ):
        if needed and given is None:
            raise ValueError(f"{function}: {name} is missing: {info.family} has {what}")
        if not needed and given is not None:
            raise ValueError(f"{function}: {name} has no effect: {info.family} has none")
    if scales is not None and info.scale_dtype is not None:
        scales = _as_stored(function, "scales", scales, info.scale_dtype, info)
        check_device(function, "scales", scales, data.device)
        expected = (*leading, *arrangement.scales_shape(rows, columns))
        if tuple(scales.shape) != expected:
            why = _explain_scales(arrangement, columns, scales)
            check_shape(function, "scales", scales.shape, expected, why)
        parts["scales"] = scales
    if global_scale is not None:
        parts["global_scale"] = per_matrix(function, "global_scale", global_scale, leading, data)
    if zero_points is not None:
        _check_zero_points(function, zero_points, parts["scales"])
        parts["zero_points"] = zero_points

    dtypes = {"scales": info.scale_dtype, "global_scale": torch.float32}
    if all(part.dtype == dtypes.get(name, part.dtype) for name, part in parts.items()) and (
        zero_points is None or _steps(zero_points) == _steps(parts["scales"])
    ):
        return parts
    return {
        name: part.to(dtype=dtypes.get(name), memory_format=torch.contiguous_format, copy=True)
        for name, part in parts.items()
    }


def per_matrix(
    function: str, argument: str, value: Tensor | float, leading: Sequence[int], like: Tensor
) -> Tensor:
    """One number for each matrix: a view of a tensor, or a new FP32 tensor of a number."""
    if not isinstance(value, Tensor):
        number = check_number(function, argument, value)
        if not _LEAST_FP32 <= number <= _FP32.max:
            raise ValueError(
                f"{function}: {argument} is {number}, expected a positive number that FP32 can hold"
            )
        return like.new_full(tuple(leading), number, dtype=torch.float32)
    float_format(function, f"the type of {argument}", value.dtype)
    check_device(function, argument, value, like.device)
    if value.numel() == 1:
        return value.reshape(()).expand(tuple(leading))
    check_shape(function, argument, value.shape, leading, ": one for each matrix, or one for all")
    return value


def check_matrix(function: str, argument: str, tensor: Tensor, dims: int) -> None:
    if tensor.ndim < dims:
        raise ValueError(
            f"{function}: {argument} has shape {list(tensor.shape)}, expected at least {dims} "
            "dimensions"
        )


def _check_zero_points(function: str, zero_points: Tensor, scales: Tensor) -> None:
    check_type(function, "zero_points", zero_points, Tensor)
    hint = "-8 to 7 like the codes; subtract 8 from unsigned ones"
    if zero_points.dtype != torch.int8:
        raise TypeError(f"{function}: zero_points is {zero_points.dtype}, expected int8, {hint}")
    check_device(function, "zero_points", zero_points, scales.device)
    check_shape(function, "zero_points", zero_points.shape, scales.shape, ": one for each scale")
    # The host never waits for a GPU's data. There, such a block decodes to NaN.
    if zero_points.is_cpu and zero_points.numel() and not torch.compiler.is_compiling():
        least, most = (int(bound) for bound in torch.aminmax(zero_points))
        if least < -8 or most > 7:
            raise ValueError(f"{function}: zero_points has {least} to {most}, expected {hint}")


def _steps(tensor: Tensor) -> list[int]:
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _as_stored(
    function: str, argument: str, tensor: Tensor, dtype: torch.dtype, info: Format
) -> Tensor:
    """A view in `dtype`, or 16-bit values that are still to be widened to it."""
    check_type(function, argument, tensor, Tensor)
    widens = dtype == torch.float32 and tensor.dtype in (torch.bfloat16, torch.float16)
    if tensor.dtype == dtype or (widens and argument == "scales"):
        return tensor
    if tensor.dtype in _SAME_BYTES.get(dtype, ()):
        return tensor.view(dtype)
    members = [each for each in FORMATS.values() if each.family == info.family]
    dtypes = dict.fromkeys(each.scale_dtype if argument == "scales" else dtype for each in members)
    expected = " or ".join(str(each) for each in dtypes)
    raise TypeError(
        f"{function}: {argument} is {tensor.dtype}, expected {expected} for {info.family}"
    )


def _explain_scales(arrangement: Arrangement, columns: int, scales: Tensor) -> str:
    info = FORMATS[arrangement.format]
    width = arrangement.block_columns
    block = f"{info.block_rows} x {width} values" if width else "row"
    text = f": {info.family} takes one scale per {block} and K is {columns}."
    count = scales.shape[-1] if scales.ndim > 1 else 0
    if not count or columns % count or columns // count == width:
        return text
    yours = columns // count
    text += f" Yours has one per {yours}"
    if info.takes_group_size or (info.block_rows > 1 and yours in GROUP_SIZES):
        return f"{text}; pass group_size={WHOLE_ROW if count == 1 else yours}."
    for other in FORMATS.values():
        if (other.bits, other.block_columns) == (info.bits, yours):
            return f"{text}; if that is right, pass format={other.family!r}."
    return f"{text}."
