"""Weights that are not quantised."""

import torch

from narrowmm._checkpoint.stored import DATA, FLOATS, Module, Stored
from narrowmm._tensor.qtensor import Operand


class Plain(Stored):
    @staticmethod
    def recognises(module: Module) -> bool:
        return module.dtype(*DATA) in FLOATS

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.data = module.need(*DATA)
        self.check_shape(self.data, self.oriented(self.data), *self.shape[-2:])
        self._is_fp16 = module.dtype(*DATA) == torch.float16

    @property
    def kind(self) -> tuple[object, ...]:
        return None, self._is_fp16

    def read_blocks(self, expert: int | None, rows: range, columns: range) -> Operand:
        return self.copy(self.oriented(self.data), expert, rows, columns)


SCHEME = Plain
