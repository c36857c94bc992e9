"""compressed-tensors' INT4: eight codes in a word along K, with a scale for each group.

Codes and zero points are stored as their value plus 8. Zero points are packed along N.
"""

import torch
from torch import Tensor

from narrowmm._checkpoint.stored import DATA, FLOATS, SCALES, Module, Stored, divided
from narrowmm._native.formats import ceil_div
from narrowmm._tensor.qtensor import Operand, QTensor

PER_WORD = 8


class Int4(Stored):
    """Schemes that lay the same parts out otherwise say how in the three views below."""

    ENDINGS: tuple[str, ...] = ("weight_zero_point", "weight_g_idx", "weight_shape")
    format = "int4"
    zero_points: str | None

    @staticmethod
    def recognises(module: Module) -> bool:
        is_packed = module.dtype(*DATA) == torch.int32 and not module.transposed
        has_4_bits = module.declared.details.get("bits", 4) == 4
        return is_packed and has_4_bits and module.dtype(*SCALES) in FLOATS

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.scales = module.need(*SCALES)
        self._scale_dtype = module.dtype(*SCALES)
        self.take_codes()
        rows, columns = self.shape[-2:]
        groups = self.scales_view().shape[-1:].numel()
        self.group_size = self.groups_of(self.scales, groups)
        self._width = self.block[1] or columns
        self.check_shape(self.scales, self.scales_view(), rows, ceil_div(columns, self._width))
        if self.zero_points is not None:
            self.check_shape(self.zero_points, self.zeros_view(), ceil_div(rows, PER_WORD), groups)
        self.check_order(module.take("weight_g_idx", "g_idx"))

    def take_codes(self) -> None:
        """Sets `data` and `zero_points`, and checks the shape of the first."""
        module, (rows, columns) = self.module, self.shape[-2:]
        self.data, self.zero_points = module.need(*DATA), None
        self.check_shape(self.data, self.files.view(self.data), rows, ceil_div(columns, PER_WORD))
        is_packed = module.dtype("weight_zero_point") == torch.int32
        if not module.declared.details.get("is_symmetric", not is_packed):
            self.zero_points = module.need("weight_zero_point")
        self.check_size(module.take("weight_shape"))

    def scales_view(self) -> Tensor:
        """[..., N, groups]."""
        return self.files.view(self.scales)

    def zeros_view(self) -> Tensor:
        """[..., N / 8, groups], in words."""
        assert self.zero_points is not None
        return self.files.view(self.zero_points)

    def read_codes(self, expert: int | None, rows: range, columns: range) -> Tensor:
        """Two unsigned codes in each byte, the earlier column in the lower half."""
        return self.copy(
            self.files.view(self.data).view(torch.uint8), expert, rows, divided(columns, 2)
        )

    def read_zero_points(self, expert: int | None, rows: range, groups: range) -> Tensor | None:
        """Unsigned, one in each byte."""
        return (
            None
            if self.zero_points is None
            else self.unpack(self.zeros_view(), expert, rows, groups)
        )

    def unpack(self, words: Tensor, expert: int | None, rows: range, columns: range) -> Tensor:
        """Some rows and columns of a matrix whose words each hold eight rows."""
        covered = divided(rows, PER_WORD)
        part = self.copy(words, expert, covered, columns)
        if part.dtype != torch.int32:
            self.refuse(self.zero_points or self.data, f"is {part.dtype}, expected torch.int32")
        values = part.new_empty((len(covered), PER_WORD, len(columns)), dtype=torch.uint8)
        for row in range(PER_WORD):
            values[:, row] = (part >> 4 * self.place_in_word(row)) & 15
        first = covered.start * PER_WORD
        return values.flatten(0, 1)[rows.start - first : rows.stop - first : rows.step]

    def place_in_word(self, row: int) -> int:
        return row

    @property
    def kind(self) -> tuple[object, ...]:
        return *super().kind, self._scale_dtype, self.zero_points is None

    def read_blocks(self, expert: int | None, rows: range, columns: range) -> Operand:
        groups = divided(columns, self._width)
        scales = self.finite(self.scales, self.copy(self.scales_view(), expert, rows, groups))
        zeros = self.read_zero_points(expert, rows, groups)
        return QTensor(
            self.format,
            self.read_codes(expert, rows, columns).bitwise_xor_(0x88),
            scales,
            zero_points=None if zeros is None else zeros.to(torch.int8).contiguous() - 8,
            group_size=self.group_size,
        )


SCHEME = Int4
