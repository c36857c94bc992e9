"""How a QTensor's tensors are laid out: everything about it but the tensors themselves."""

from typing import NamedTuple

from torch import Tensor

from narrowmm._native.formats import FORMATS, ceil_div, round_up
from narrowmm._native.library import literal

# For each layout, the dimensions of `data` that one matrix takes.
MATRIX_DIMS = {
    "row_major": 2,
    "column_major": 2,
    "block_major": 3,
    "packed16": 1,
    "packed8": 1,
    "sparse": 2,
}
SCALE_TILE_ROWS = {"linear": 1, "128x4": 128, "8x4": 8}

# "data", then any of "scales", "global_scale", "zero_points" and "metadata".
Parts = dict[str, Tensor]


class Arrangement(NamedTuple):
    """The fields of the C++ `Matrix` that strides cannot tell."""

    format: str  # a key of FORMATS, which tells the types of all parts
    block_columns: int  # 0 for a whole row
    layout: str = "row_major"
    scale_layout: str = "linear"
    size: tuple[int, int] | None = None  # rows and columns, unless plain data shows them
    row_phase: int = 0
    column_phase: int = 0
    # Row n is stored at first + n * step, then shuffled within runs of `shuffle` rows.
    first: int = 0
    step: int = 1
    shuffle: int = 0

    def is_plain(self) -> bool:
        """Whether this is the layout that checkpoints use."""
        linear = self.layout == "row_major" and self.scale_layout == "linear"
        return linear and self.step == 1 and self.shuffle == 0

    def is_packed(self) -> bool:
        return self.layout in ("packed16", "packed8")

    def plain(self) -> "Arrangement":
        return Arrangement(
            self.format,
            self.block_columns,
            row_phase=self.row_phase,
            column_phase=self.column_phase,
        )

    def data_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        """Of one matrix that is not packed."""
        info = FORMATS[self.format]
        rows *= self.step
        items = columns // info.per_item
        if self.layout == "column_major":
            return (columns, rows // info.per_item)
        if self.layout == "block_major":
            block_items = 128 // info.data_dtype.itemsize
            return (ceil_div(items, block_items), rows, block_items)
        return (rows, items if self.layout == "row_major" else items // 2)

    def scales_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        block_rows = FORMATS[self.format].block_rows
        rows = rows * self.step if block_rows == 1 else ceil_div(rows + self.row_phase, block_rows)
        width = self.block_columns
        columns = ceil_div(columns + self.column_phase, width) if width else 1
        if self.scale_layout == "linear":
            return (rows, columns)
        return (round_up(rows, SCALE_TILE_ROWS[self.scale_layout]) * round_up(columns, 4),)

    def spec(self, *, sized: bool = True) -> str:
        """The fields of a spec entry. Unless `sized`, the shape of the data tells the size."""
        text = "format=" + self.format
        numbers = {}
        if FORMATS[self.format].takes_group_size:
            numbers["group_size"] = self.block_columns
        if self.scale_layout != "linear":
            text += ",scale_layout=" + self.scale_layout
        if self.size is not None:
            text += ",layout=" + self.layout
            numbers.update(first=self.first, step=self.step, shuffle=self.shuffle)
            if sized:
                numbers.update(rows=self.size[0], columns=self.size[1])
        if self.row_phase or self.column_phase:
            numbers.update(row_phase=self.row_phase, column_phase=self.column_phase)
        for name, number in numbers.items():
            text += "," + name + "=" + literal(number)
        return text


def logical_shape(arrangement: Arrangement, data: Tensor) -> tuple[int, ...]:
    if arrangement.size is None:
        return (*data.shape[:-1], data.shape[-1] * FORMATS[arrangement.format].per_item)
    return (*data.shape[: data.ndim - MATRIX_DIMS[arrangement.layout]], *arrangement.size)
