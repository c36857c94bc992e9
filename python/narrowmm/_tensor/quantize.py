"""Rounding to the narrow formats."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowmm._native.call import run
from narrowmm._native.checks import check_type, refuse_unused
from narrowmm._native.formats import (
    FORMATS,
    FP8_FORMATS,
    check_size,
    float_format,
    member_of,
    quantized_format,
    round_up,
)
from narrowmm._tensor.arrangement import Arrangement
from narrowmm._tensor.parts import check_matrix, per_matrix
from narrowmm._tensor.qtensor import QTensor


def quantize(
    x: Tensor,
    format: str,
    *,
    global_scale: Tensor | float | None = None,
    group_size: int | None = None,
    search: bool = False,
) -> QTensor:
    """Rounds matrices [..., N, K] to `format`, with the same bits on the CPU and the GPU.

    Args:
        x: FP32, BF16 or FP16.
        format: fp8, fp8_row, fp8_group, fp8_block, mxfp8, mxfp4, nvfp4, int4 or int8.
        global_scale: for fp8 and nvfp4, the multiplier that decodes: one value, or one for each
            matrix. None measures one for each matrix.
        group_size: for int4 and int8, the values under one scale: 32 (int4's default), 64, 128
            (int8's), or -1 for a row. For fp8_block, the side of a block: 32, 64 or 128 (default).
        search: for 4-bit formats, try scales near each block's usual one and keep that of least
            squared error. It takes several times as long, so it is for weights.
    """
    check_type("quantize", "x", x, Tensor)
    check_matrix("quantize", "x", x, 2)
    float_format("quantize", "the type of x", x.dtype)
    info, width = member_of("quantize", quantized_format("quantize", "format", format), group_size)
    if isinstance(global_scale, Tensor):  # the codes belong to the value that it has now
        global_scale = global_scale.detach().clone()
    return _quantize(x, Arrangement(info.name, width), global_scale, search)


def _quantize(
    x: Tensor, arrangement: Arrangement, global_scale: Tensor | float | None, search: bool = False
) -> QTensor:
    out = allocate("quantize", arrangement, x.shape, x, global_scale)
    written = {"out": out} if global_scale is None else with_given_scale(out)
    run("quantize", {"x": x, **written, "search": search or None})
    return out


def with_given_scale(out: QTensor) -> dict[str, object]:
    """The arguments for an output whose global scale is read rather than written."""
    written = {name: part for name, part in out._parts.items() if name != "global_scale"}
    return {"out": QTensor._of(out._arrangement, written), "out_global_scale": out.global_scale}


def allocate(
    function: str,
    arrangement: Arrangement,
    shape: Sequence[int],
    like: Tensor,
    global_scale: Tensor | float | None = None,
) -> QTensor:
    """An uninitialised QTensor on the device of `like`, in a layout that is not packed."""
    info = FORMATS[arrangement.format]
    check_size(function, "the result", shape)
    *leading, rows, columns = shape
    if columns % info.per_item:
        raise ValueError(
            f"{function}: the last dimension is {columns}, expected an even one: {info.family} "
            "holds two values in each byte"
        )
    # Other layouts have padding, which holds zeros.
    is_plain = arrangement.is_plain()
    new = like.new_empty if is_plain else like.new_zeros
    parts = {"data": new((*leading, *arrangement.data_shape(rows, columns)), dtype=info.data_dtype)}
    if info.scale_dtype is not None:
        size = (*leading, *arrangement.scales_shape(rows, columns))
        if info.fp8_scaling == "group" and not leading and is_plain:
            # cuBLASLt takes these scales only with the row index contiguous.
            strides = (1, round_up(rows, 4))
            parts["scales"] = like.new_empty_strided(size, strides, dtype=info.scale_dtype)
        else:
            parts["scales"] = new(size, dtype=info.scale_dtype)
    if info.has_zero_points:
        parts["zero_points"] = new(size, dtype=torch.int8)
    if not info.has_global_scale:
        refuse_unused(function, "on a format that has none", global_scale=global_scale)
    elif global_scale is None:
        parts["global_scale"] = like.new_empty(tuple(leading), dtype=torch.float32)
    else:
        given = per_matrix(function, "global_scale", global_scale, leading, like)
        parts["global_scale"] = given.float().contiguous()
    return QTensor._of(arrangement, parts)


def quantize_tokens(
    x: Tensor, format: str, scale: Tensor | float | None, column_phase: int
) -> tuple[QTensor, Tensor | None]:
    """Quantises tokens [T, K] as a layer does. Returns them, and a factor for each row or None.

    A format with a global scale takes the calibrated `scale`, or else measures one for each row.
    """
    info = FORMATS[format]
    width = info.block_columns
    arrangement = Arrangement(format, width, column_phase=column_phase % width if width else 0)
    if not info.has_global_scale or scale is not None:
        return _quantize(x, arrangement, scale), None
    if info.scale_dtype is None:
        rows = quantize(x, FP8_FORMATS["row"])
        return QTensor._of(arrangement, {"data": rows.data}), rows._parts["scales"].squeeze(-1)
    rows = _quantize(x.unsqueeze(-2), arrangement, None)
    parts = {name: rows._parts[name].squeeze(-2) for name in ("data", "scales")}
    return QTensor._of(arrangement, parts), rows.global_scale
