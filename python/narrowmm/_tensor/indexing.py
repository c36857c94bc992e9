"""Parts of a QTensor: matrices, rows and columns, with the codes and scales that they had."""

from typing import Any

import torch

from narrowmm._native.formats import FORMATS, ceil_div
from narrowmm._tensor.qtensor import QTensor

_ALL = slice(None)


def narrow(q: QTensor, dim: int, start: int, length: int) -> QTensor:
    if not -q.ndim <= dim < q.ndim:
        raise ValueError(f"narrow: dim is {dim}, expected {-q.ndim} to {q.ndim - 1}")
    size = q.shape[dim]
    first = start + size if start < 0 else start
    if first < 0 or length < 0 or first + length > size:
        raise ValueError(
            f"narrow: start is {start} and length is {length}, expected a range within the {size} "
            f"of dimension {dim}"
        )
    return select(q, (*[_ALL] * (dim % q.ndim), slice(first, first + length)))


def select(q: QTensor, index: Any) -> QTensor:
    items = list(index) if isinstance(index, tuple) else [index]
    missing = q.ndim - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0:
        raise IndexError(f"too many indices for a QTensor of shape {list(q.shape)}")
    dots = [position for position, item in enumerate(items) if item is Ellipsis]
    position = dots[0] if dots else len(items)
    items[position : position + 1] = [_ALL] * missing
    *leading, rows, columns = items
    if not isinstance(rows, slice) or not isinstance(columns, slice):
        raise TypeError(
            f"QTensor: rows and columns are indexed by {rows!r} and {columns!r}, expected slices"
        )
    if leading:
        q = q._map(lambda part: part[tuple(leading)])
    row_range = range(q.shape[-2])[rows]
    column_range = range(q.shape[-1])[columns]
    if row_range != range(q.shape[-2]):
        q = _select_rows(q, row_range)
    if column_range != range(q.shape[-1]):
        q = _select_columns(q, column_range)
    return q


def _check_sliceable(q: QTensor) -> None:
    if not q._arrangement.is_plain():
        raise ValueError(
            f"QTensor: cannot slice rows or columns of {q!r} ({q._arrangement.spec()}); slice "
            "before packing, or take narrowmm.layouts.convert(q) first"
        )


def _blocks(cut: range, phase: int, block: int) -> tuple[slice, int]:
    """The scale blocks that a contiguous cut touches, and its phase in the first."""
    start = cut.start + phase
    return slice(start // block, ceil_div(start + len(cut), block)), start % block


def _select_rows(q: QTensor, cut: range) -> QTensor:
    arrangement = q._arrangement
    rows = q.shape[-2]
    if not arrangement.is_plain() and arrangement.step == 1 and rows % 2 == 0:
        # The gate or the up half of interleaved rows, in a layout that strides cannot express.
        mappable = arrangement.layout in ("row_major", "block_major") and q.format != "fp8_block"
        if mappable and cut in (range(0, rows, 2), range(1, rows, 2)):
            half = arrangement._replace(first=cut.start, step=2, size=(rows // 2, q.shape[-1]))
            return QTensor._of(half, q._parts)
    _check_sliceable(q)
    if cut.step < 1:
        raise ValueError(f"QTensor: the row step is {cut.step}, expected a positive one")
    wanted = slice(cut.start, cut.stop, cut.step)
    parts = {**q._parts, "data": q.data[..., wanted, :]}
    block = FORMATS[q.format].block_rows
    if q.scales is not None and block == 1:
        parts["scales"] = q.scales[..., wanted, :]
    elif q.scales is not None and cut.step == 1:
        blocks, phase = _blocks(cut, arrangement.row_phase, block)
        parts["scales"] = q.scales[..., blocks, :]
        arrangement = arrangement._replace(row_phase=phase)
    elif q.scales is not None:
        # The chosen rows no longer fill whole blocks, so each gets its own copy of its scales.
        stored = torch.arange(rows, device=q.device)[wanted] + arrangement.row_phase
        parts["scales"] = q.scales[..., stored // block, :]
        arrangement = arrangement._replace(format="fp8_group", row_phase=0)
    return QTensor._of(arrangement, parts)


def _select_columns(q: QTensor, cut: range) -> QTensor:
    _check_sliceable(q)
    arrangement = q._arrangement
    per_item = FORMATS[q.format].per_item
    if cut.step != 1:
        raise ValueError(f"QTensor: the column step is {cut.step}, expected 1")
    start, stop = cut.start, cut.start + len(cut)
    if start % per_item or stop % per_item:
        raise ValueError(
            f"QTensor: columns {start} to {stop} split a byte, expected even bounds: {q.format} "
            "holds two values in each"
        )
    parts = {**q._parts, "data": q.data[..., start // per_item : stop // per_item]}
    if q.scales is not None and arrangement.block_columns:
        blocks, phase = _blocks(cut, arrangement.column_phase, arrangement.block_columns)
        parts["scales"] = q.scales[..., blocks]
        arrangement = arrangement._replace(column_phase=phase)
    return QTensor._of(arrangement, parts)
