"""The formats that a model's weights and activations take when a caller names only one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from narrowmm._native.checks import check_choice
from narrowmm._native.formats import FORMATS, QUANTIZED, member_of
from narrowmm._tensor.qtensor import Operand, QTensor
from narrowmm._tensor.quantize import quantize

SIXTEEN_BIT = {"bf16": torch.bfloat16, "fp16": torch.float16}
AUTO = "auto"


@dataclass(frozen=True)
class Precision:
    weights: str | None = None  # None keeps them as they are
    act_format: str | None = AUTO
    group_size: int | None = None
    search: bool = False  # in the formats that have one

    def check(self, function: str, argument: str) -> "Precision":
        if self.weights is not None:
            check_choice(function, argument, self.weights, (*SIXTEEN_BIT, *QUANTIZED))
        if self.act_format is not None:
            check_choice(function, "act_format", self.act_format, (AUTO, *QUANTIZED))
        if self.group_size is not None:
            if self.weights not in QUANTIZED:
                raise ValueError(
                    f"{function}: group_size has no effect unless {argument} quantises"
                )
            member_of(function, FORMATS[self.weights], self.group_size)
        return self

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that are quantised together."""
        info, columns = member_of("quantize", FORMATS[self.weights or "bf16"], self.group_size)
        return info.block_rows, columns or 1

    def apply(self, weights: Tensor, global_scale: Tensor | None = None) -> Operand:
        if self.weights in QUANTIZED:
            search = self.search and FORMATS[self.weights].has_search
            return quantize(
                weights,
                self.weights,
                global_scale=global_scale,
                group_size=self.group_size,
                search=search,
            )
        if self.weights is not None:
            return weights.to(SIXTEEN_BIT[self.weights])
        return weights.bfloat16() if weights.dtype == torch.float32 else weights

    def activations(self, *formats: str | None) -> str | None:
        """The act_format for weights in these formats; None stands for 16 bits."""
        if self.act_format != AUTO:
            return self.act_format
        natural = FORMATS[formats[0] or "bf16"].natural_tokens if len(set(formats)) == 1 else None
        return natural if natural in QUANTIZED else None


def format_of(weights: Operand) -> str | None:
    return weights.format if isinstance(weights, QTensor) else None
