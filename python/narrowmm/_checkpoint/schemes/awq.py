"""AWQ's INT4, in its GEMM layout.

Codes are [K, N / 8], zero points [groups, N / 8] and scales [groups, N].
A word holds eight rows, the even ones first.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from narrowmm._checkpoint.schemes.int4 import PER_WORD, Int4
from narrowmm._checkpoint.settings import Section
from narrowmm._checkpoint.stored import FLOATS, SCALES, Declared, Module


class Awq(Int4):
    CODES = ("qweight",)
    ENDINGS = ("qzeros",)

    @staticmethod
    def recognises(module: Module) -> bool:
        is_packed = module.dtype("qweight") == torch.int32 and len(module.shape) == 2
        return module.declared.method == "awq" and is_packed and module.dtype(*SCALES) in FLOATS

    def take_codes(self) -> None:
        self.data, self.zero_points = self.module.need("qweight"), self.module.need("qzeros")
        rows, columns = self.shape
        self.check_shape(self.data, self.files.view(self.data), columns, rows // PER_WORD)

    def scales_view(self) -> Tensor:
        return super().scales_view().transpose(0, -1)

    def zeros_view(self) -> Tensor:
        return super().zeros_view().transpose(0, -1)

    def place_in_word(self, row: int) -> int:
        return row // 2 + row % 2 * 4

    def read_codes(self, expert: int | None, rows: range, columns: range) -> Tensor:
        codes = self.unpack(self.files.view(self.data).T, expert, rows, columns)
        return codes[:, 0::2] | codes[:, 1::2] << 4


def _declare(config: Section) -> Callable[[str], Declared]:
    if config.values.get("bits") != 4:
        config.refuse("bits", "but quant_method is 'awq', which is read in 4 bits only")
    # The other layouts order their bytes differently, some under the same shapes.
    for key in ("version", "format", "checkpoint_format"):
        config.choice(key, None, "gemm")
    config.choice("backend", None, "autoawq", "auto")
    config.choice("zero_point", None, True)
    size = None if config.values.get("dynamic") else config.get("group_size", int)
    return lambda stem: Declared("awq", details={"group_size": size})


SCHEME = Awq
METHODS = {"awq": _declare}
