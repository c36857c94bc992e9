"""E4M3 codes with a scale for the matrix, for each row, or for each block.

The scales multiply, also those named `weight_scale_inv`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from narrowmm._checkpoint.schemes.mxfp8 import Mxfp8
from narrowmm._checkpoint.settings import Section
from narrowmm._checkpoint.stored import (
    DATA,
    EXPONENTS,
    FLOATS,
    SCALES,
    Declared,
    Module,
    Stored,
    as_numbers,
    divided,
    widened,
)
from narrowmm._native.formats import ceil_div
from narrowmm._tensor.qtensor import Operand, QTensor

_SIZES = (128, 64, 32)  # of square blocks
BLOCKS = (*([size, size] for size in _SIZES), [1, 128], [1, 32])


class Fp8(Stored):
    format: str

    @staticmethod
    def recognises(module: Module) -> bool:
        is_fp8 = module.dtype(*DATA) == torch.float8_e4m3fn
        has_scales = module.dtype(*SCALES) in (*FLOATS, *EXPONENTS)
        return is_fp8 and has_scales and not Mxfp8.recognises(module)

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.data, self._scales = module.need(*DATA), module.need(*SCALES)
        self.format = "fp8"
        self.check_shape(self.data, self.oriented(self.data), *self.shape[-2:])
        *batch, rows, columns = self.shape
        grid = list(self._grid().shape)
        declared = module.declared.details.get("block")
        is_single = grid in ([], [1], batch, [*batch, 1], [*batch, 1, 1])
        is_single |= module.has_halves and grid in ([*batch, 2], [*batch, 2, 1])
        self._restart = 0  # the row at which the up half starts blocks of its own, if it does
        if is_single and not declared:
            return
        for size in (
            _SIZES if declared is None else [size for size in _SIZES if declared == [size] * 2]
        ):
            across = ceil_div(columns, size)
            is_whole = grid == [*batch, ceil_div(rows, size), across]
            is_split = module.has_halves and grid == [*batch, 2 * ceil_div(rows // 2, size), across]
            if is_whole or is_split:
                self.format, self._restart = "fp8_block", 0 if is_whole else rows // 2
                self.group_size = None if size == _SIZES[0] else size
                return
        if grid in ([*batch, rows], [*batch, rows, 1]):
            self.format = "fp8_row"
        elif grid == [*batch, rows, ceil_div(columns, 128)] and declared in (None, [1, 128]):
            self.format = "fp8_group"
        elif not is_single:
            self.refuse_shape(self._scales)

    def widened_rows(self, rows: range) -> range:
        if not self._restart:
            return super().widened_rows(rows)
        first = self._restart if rows.start >= self._restart else 0
        tall = widened(range(rows.start - first, rows.stop - first), self.block[0], self._restart)
        return range(tall.start + first, tall.stop + first)

    def read_blocks(self, expert: int | None, rows: range, columns: range) -> Operand:
        codes = self.copy(self.oriented(self.data), expert, rows, columns)
        if self.format == "fp8":
            return QTensor("fp8", codes, None, self.multiplier(self._scales, expert, rows))
        grid, (block_rows, block_columns) = self._grid(), self.block
        if self.format == "fp8_row":
            grid = grid.reshape(*self.shape[:-1], 1)
        if rows.start >= self._restart > 0:
            shift = -self._restart % block_rows
            rows = range(rows.start + shift, rows.stop + shift)
        across = divided(columns, block_columns) if block_columns else range(1)
        scales = as_numbers(self.copy(grid, expert, divided(rows, block_rows), across)).float()
        return QTensor(
            self.format, codes, self.finite(self._scales, scales), group_size=self.group_size
        )

    def _grid(self) -> Tensor:
        scales = self.files.view(self._scales)
        if scales.ndim == len(self.shape) + 2:  # ModelOpt's [blocks, 1, blocks, 1]
            scales = scales.squeeze((-1, -3))
        is_matrix = scales.ndim == len(self.shape)
        return scales.mT if self.module.transposed and is_matrix else scales


def _declare(config: Section) -> Callable[[str], Declared]:
    config.choice("fmt", None, "e4m3", "float8_e4m3fn", "e4m3fn")
    config.choice("scale_fmt", None, "float", "float32", "fp32", "ue8m0")
    is_dynamic = config.choice("activation_scheme", None, "dynamic", "static") == "dynamic"
    block = config.choice("weight_block_size", None, *BLOCKS)
    # NVIDIA's DeepSeek-V4 keeps these settings, and names the modules that it calibrated anew.
    others = tuple(name + "." for name in config.section("quantized_layers").values)
    return lambda stem: Declared(
        "fp8", True, is_dynamic and not f"{stem}.".startswith(others), {"block": block}
    )


SCHEME = Fp8
METHODS = {"fp8": _declare, "fbgemm_fp8": _declare}
