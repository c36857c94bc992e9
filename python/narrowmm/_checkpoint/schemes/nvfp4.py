"""E2M1 codes, two in a byte, with an E4M3 scale for every 16 and an FP32 one for the matrix."""

import torch
from torch import Tensor

from narrowmm._checkpoint.stored import DATA, SCALES, BlockScaled, Module


class Nvfp4(BlockScaled):
    ENDINGS = ("weight_scale_2", "weight_global_scale")
    format = "nvfp4"

    @staticmethod
    def recognises(module: Module) -> bool:
        is_bytes = module.dtype(*DATA) in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
        return is_bytes and module.dtype(*SCALES) == torch.float8_e4m3fn

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._global_scale = module.need(*self.ENDINGS)
        self.check_multiplier(self._global_scale)

    def global_scale(self, expert: int | None, rows: range) -> Tensor:
        return self.multiplier(self._global_scale, expert, rows)


SCHEME = Nvfp4
