"""Symmetric INT8, with a scale for each group or row.

compressed-tensors may pack four codes into a word, each as its value plus 128.
"""

import torch
from torch import Tensor

from narrowmm._checkpoint.stored import DATA, FLOATS, SCALES, Module, Stored, divided
from narrowmm._native.formats import ceil_div, round_up
from narrowmm._tensor.qtensor import Operand, QTensor


class Int8(Stored):
    ENDINGS = ("weight_g_idx", "weight_shape")
    format = "int8"

    @staticmethod
    def recognises(module: Module) -> bool:
        dtype, bits = module.dtype(*DATA), module.declared.details.get("bits")
        has_codes = (dtype == torch.int32 and bits == 8) or (dtype == torch.int8 and bits != 4)
        return has_codes and module.dtype(*SCALES) in FLOATS and not module.transposed

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.data, self._scales = module.need(*DATA), module.need(*SCALES)
        self._is_packed = module.dtype(*DATA) == torch.int32
        self._scale_dtype = module.dtype(*SCALES)
        rows, columns = self.shape[-2:]
        self.check_shape(
            self.data, self._codes(), rows, round_up(columns, 4 if self._is_packed else 1)
        )
        self.group_size = self.groups_of(self._scales, self._grid().shape[-1])
        self._width = self.block[1] or columns
        self.check_shape(self._scales, self._grid(), rows, ceil_div(columns, self._width))
        self.check_order(module.take("weight_g_idx"))
        self.check_size(module.take("weight_shape"))

    @property
    def kind(self) -> tuple[object, ...]:
        return *super().kind, self._scale_dtype

    def read_blocks(self, expert: int | None, rows: range, columns: range) -> Operand:
        codes = self.copy(self._codes(), expert, rows, columns)
        if self._is_packed:
            codes ^= -128
        scales = self.copy(self._grid(), expert, rows, divided(columns, self._width))
        self.finite(self._scales, scales)
        return QTensor(self.format, codes, scales, group_size=self.group_size)

    def _codes(self) -> Tensor:
        return torch.atleast_1d(self.files.view(self.data)).view(torch.int8)

    def _grid(self) -> Tensor:
        scales = self.files.view(self._scales)
        if scales.numel() == 1:
            return scales.reshape(()).expand(*self.shape[:-1], 1)
        return scales[..., None] if scales.ndim < len(self.shape) else scales


SCHEME = Int8
