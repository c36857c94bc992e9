"""E2M1 codes, two in a byte, with a power of two for every 32. DeepSeek-V4 calls the bytes int8."""

from collections.abc import Callable

import torch

from narrowmm._checkpoint.settings import Section
from narrowmm._checkpoint.stored import DATA, EXPONENTS, SCALES, BlockScaled, Declared, Module


class Mxfp4(BlockScaled):
    format = "mxfp4"

    @staticmethod
    def recognises(module: Module) -> bool:
        is_bytes = module.dtype(*DATA) in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
        return is_bytes and module.dtype(*SCALES) in EXPONENTS


def _declare(config: Section) -> Callable[[str], Declared]:
    return lambda stem: Declared("mxfp4")


SCHEME = Mxfp4
METHODS = {"mxfp4": _declare}
