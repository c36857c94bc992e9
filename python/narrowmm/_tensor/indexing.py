"""Parts of a QTensor: matrices, rows and columns, with the codes and scales that they had."""

from collections.abc import Sequence
from typing import Any

import torch

from narrowmm._native.formats import FORMATS, FP8_FORMATS, ceil_div
from narrowmm._tensor.arrangement import Arrangement, Parts, logical_shape

_ALL = slice(None)
_FOR_EACH_BLOCK = ("scales", "zero_points")

View = tuple[Arrangement, Parts]


def narrowed_index(shape: Sequence[int], dim: int, start: int, length: int) -> tuple[slice, ...]:
    dims = len(shape)
    if not -dims <= dim < dims:
        raise ValueError(f"narrow: dim is {dim}, expected {-dims} to {dims - 1}")
    size = shape[dim]
    first = start + size if start < 0 else start
    if first < 0 or length < 0 or first + length > size:
        raise ValueError(
            f"narrow: start is {start} and length is {length}, expected a range within the {size} "
            f"of dimension {dim}"
        )
    return (*[_ALL] * (dim % dims), slice(first, first + length))


def select(arrangement: Arrangement, parts: Parts, index: Any) -> View:
    shape = logical_shape(arrangement, parts["data"])
    items = list(index) if isinstance(index, tuple) else [index]
    missing = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0:
        raise IndexError(f"too many indices for a QTensor of shape {list(shape)}")
    dots = [position for position, item in enumerate(items) if item is Ellipsis]
    position = dots[0] if dots else len(items)
    items[position : position + 1] = [_ALL] * missing
    *leading, rows, columns = items
    if not isinstance(rows, slice) or not isinstance(columns, slice):
        raise TypeError(
            f"QTensor: rows and columns are indexed by {rows!r} and {columns!r}, expected slices"
        )
    if leading:
        parts = {name: part[tuple(leading)] for name, part in parts.items()}
    all_rows, all_columns = range(shape[-2]), range(shape[-1])
    if all_rows[rows] != all_rows:
        arrangement, parts = _select_rows(arrangement, parts, all_rows[rows])
    if all_columns[columns] != all_columns:
        arrangement, parts = _select_columns(arrangement, parts, all_columns[columns])
    return arrangement, parts


def _check_sliceable(arrangement: Arrangement) -> None:
    if not arrangement.is_plain():
        raise ValueError(
            f"QTensor: cannot slice rows or columns in the layout {arrangement.layout}, with "
            f"{arrangement.scale_layout} scales and a shuffle of {arrangement.shuffle}; slice "
            "before packing, or take narrowmm.layouts.convert(q) first"
        )


def _blocks(cut: range, phase: int, block: int) -> tuple[slice, int]:
    """The scale blocks that a contiguous cut touches, and its phase in the first."""
    start = cut.start + phase
    return slice(start // block, ceil_div(start + len(cut), block)), start % block


def _cut(parts: Parts, codes: tuple[slice, slice], blocks: tuple[Any, slice]) -> Parts:
    indices = {"data": codes, **dict.fromkeys(_FOR_EACH_BLOCK, blocks)}
    return {
        name: part[(..., *indices[name])] if name in indices else part
        for name, part in parts.items()
    }


def _select_rows(arrangement: Arrangement, parts: Parts, cut: range) -> View:
    rows, columns = logical_shape(arrangement, parts["data"])[-2:]
    block = FORMATS[arrangement.format].block_rows
    if not arrangement.is_plain() and arrangement.step == 1 and rows % 2 == 0:
        # The gate or the up half of interleaved rows, in a layout that strides cannot express.
        mappable = arrangement.layout in ("row_major", "block_major") and block == 1
        if mappable and cut in (range(0, rows, 2), range(1, rows, 2)):
            return arrangement._replace(first=cut.start, step=2, size=(rows // 2, columns)), parts
    _check_sliceable(arrangement)
    if cut.step < 1:
        raise ValueError(f"QTensor: the row step is {cut.step}, expected a positive one")
    wanted = slice(cut.start, cut.stop, cut.step)
    if block == 1 or cut.step == 1:
        blocks, phase = _blocks(cut, arrangement.row_phase, block) if block > 1 else (wanted, 0)
        return arrangement._replace(row_phase=phase), _cut(parts, (wanted, _ALL), (blocks, _ALL))
    by_rows = FORMATS[FP8_FORMATS["group"]]
    if by_rows.block_columns != arrangement.block_columns:
        raise ValueError(
            f"QTensor: the row step is {cut.step}, expected 1: no format has scales for single "
            f"rows of blocks of {block}"
        )
    # The chosen rows no longer fill whole blocks, so each gets its own copy of its scales. The
    # codes are copied too, or a later change to the source would join new codes to old scales.
    stored = torch.arange(rows, device=parts["data"].device)[wanted] + arrangement.row_phase
    parts = _cut(parts, (wanted, _ALL), (stored // block, _ALL))
    parts["data"] = parts["data"].clone(memory_format=torch.contiguous_format)
    return arrangement._replace(format=by_rows.name, row_phase=0), parts


def _select_columns(arrangement: Arrangement, parts: Parts, cut: range) -> View:
    _check_sliceable(arrangement)
    info = FORMATS[arrangement.format]
    if cut.step != 1:
        raise ValueError(f"QTensor: the column step is {cut.step}, expected 1")
    start, stop = cut.start, cut.start + len(cut)
    if start % info.per_item or stop % info.per_item:
        raise ValueError(
            f"QTensor: columns {start} to {stop} split a byte, expected even bounds: {info.family} "
            "holds two values in each"
        )
    width = arrangement.block_columns
    blocks, phase = _blocks(cut, arrangement.column_phase, width) if width else (_ALL, 0)
    items = slice(start // info.per_item, stop // info.per_item)
    return arrangement._replace(column_phase=phase), _cut(parts, (_ALL, items), (_ALL, blocks))
