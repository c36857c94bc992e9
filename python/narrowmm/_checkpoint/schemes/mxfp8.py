"""E4M3 codes with a power of two for every 32."""

from collections.abc import Callable

import torch

from narrowmm._checkpoint.settings import Section
from narrowmm._checkpoint.stored import DATA, EXPONENTS, SCALES, BlockScaled, Declared, Module
from narrowmm._native.formats import ceil_div


class Mxfp8(BlockScaled):
    format = "mxfp8"

    @staticmethod
    def recognises(module: Module) -> bool:
        scales = module.peek(*SCALES)
        if module.dtype(*DATA) != torch.float8_e4m3fn or scales is None:
            return False
        grid = tuple(scales.shape[:-3:-1] if module.transposed else scales.shape[-2:])
        return scales.dtype in EXPONENTS and grid == (
            module.shape[-2],
            ceil_div(module.shape[-1], 32),
        )


def _declare(config: Section) -> Callable[[str], Declared]:
    return lambda stem: Declared("mxfp8")


SCHEME = Mxfp8
METHODS = {"mxfp8": _declare}
