"""Symmetric INT4 with one signed code in each byte, as compressed-tensors stores W4A8."""

import torch
from torch import Tensor

from narrowmm._checkpoint.schemes.int4 import Int4
from narrowmm._checkpoint.stored import DATA, FLOATS, SCALES, Module


class Int4Bytes(Int4):
    @staticmethod
    def recognises(module: Module) -> bool:
        has_4_bits = module.dtype(*DATA) == torch.int8 and module.declared.details.get("bits") == 4
        return has_4_bits and module.dtype(*SCALES) in FLOATS and not module.transposed

    def take_codes(self) -> None:
        self.data, self.zero_points = self.module.need(*DATA), None
        self.check_shape(self.data, self.files.view(self.data), *self.shape[-2:])

    def read_codes(self, expert: int | None, rows: range, columns: range) -> Tensor:
        codes = (self.copy(self.files.view(self.data), expert, rows, columns) + 8).view(torch.uint8)
        if not codes.is_meta and (codes > 15).any():
            self.refuse(self.data, "has codes outside -8 to 7, but num_bits is 4")
        return codes[:, 0::2] | codes[:, 1::2] << 4


SCHEME = Int4Bytes
