"""PyTorch's cuBLAS and grouped GEMMs. Formats that they lack run in BF16, and are named so."""

from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad

from narrowmm import QTensor, quantize

from .. import reference
from ..case import Operand
from ..cells import Recipe
from ..timing import Call


def _offsets(counts: torch.Tensor) -> torch.Tensor:
    return counts.cumsum(0, dtype=torch.int32)


def _to_bf16(operand: Operand) -> torch.Tensor:
    if isinstance(operand, torch.Tensor):
        return operand
    if len(operand.shape) == 2:
        return reference.decode(operand).bfloat16()
    starts = range(0, operand.shape[0], 8)
    return torch.cat([reference.decode(operand, slice(s, s + 8)).bfloat16() for s in starts])


def _row_scales(operand: QTensor) -> torch.Tensor:
    """One scale per row of an `fp8` or `fp8_row` operand."""
    if operand.scales is not None:
        return operand.scales[..., 0]
    assert operand.global_scale is not None
    return operand.global_scale[..., None].expand(operand.shape[:-1]).contiguous()


class Bf16Gemm:
    def __init__(self, weights: Operand) -> None:
        self._weights = _to_bf16(weights).mT
        self.name = "torch.mm bf16" if self._weights.dim() == 2 else "torch.grouped_mm bf16"

    def bind(self, x: Operand, counts: torch.Tensor | None) -> Call:
        if counts is None:
            return partial(torch.mm, _to_bf16(x), self._weights)
        return partial(torch._grouped_mm, _to_bf16(x), self._weights, offs=_offsets(counts))


class Fp8Gemm:
    def __init__(self, weights: QTensor, recipe: Recipe) -> None:
        self._weights = weights
        self._fast_accum = recipe.fast_accum
        self.name = "torch.scaled_mm" if len(weights.shape) == 2 else "torch.scaled_grouped_mm"

    def bind(self, x: Operand, counts: torch.Tensor | None) -> Call:
        x = quantize(x, "fp8_row") if isinstance(x, torch.Tensor) else x
        weights, data, tokens = self._weights, x.data, x.shape[0]
        options: dict[str, Any] = {"out_dtype": torch.bfloat16, "use_fast_accum": self._fast_accum}
        if counts is not None:
            operands = (data, weights.data.mT, _row_scales(x), _row_scales(weights))
            return partial(torch._scaled_grouped_mm, *operands, _offsets(counts), **options)
        if x.scales is None or weights.scales is None:
            assert x.global_scale is not None and weights.global_scale is not None
            scales = (x.global_scale, weights.global_scale)
        elif weights.format == "fp8_row":
            scales = (x.scales, weights.scales.T)
        else:  # cuBLAS takes block scales token-major, for a multiple of four tokens
            padding = (0, 0, 0, -tokens % 4)
            data = pad(data.view(torch.uint8), padding).view(data.dtype)
            scales = (pad(x.scales, padding).T.contiguous().T, weights.scales.T)
        call = partial(torch._scaled_mm, data, weights.data.T, *scales, **options)
        return lambda: call()[:tokens]


def prepare(weights: Operand, recipe: Recipe) -> Bf16Gemm | Fp8Gemm:
    if isinstance(weights, QTensor) and weights.data.is_cuda and recipe.act_format is not None:
        dense_blocks = recipe.name == "fp8_block" and len(weights.shape) == 2
        if weights.format in ("fp8", "fp8_row") or dense_blocks:
            return Fp8Gemm(weights, recipe)
    return Bf16Gemm(weights)
