"""Reading an engine's tensors: the parameters that its loaders fill, and the tokens that it sends.

Each parameter's name starts with "w13_", for gate and up together, or with "w2_", for down. The
names here leave that start out.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowmm._layers.moe import MoE
from narrowmm._tensor.qtensor import Operand, QTensor
from narrowmm._tensor.quantize import quantize

Parameters = Mapping[str, Tensor]
# Takes, from a tensor [experts, rows, ...], the rows of one projection.
Rows = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Scheme:
    """How one kind of checkpoint holds a projection."""

    read: Callable[..., Operand]  # takes Rows, then the parameters below in their order
    codes: str
    blocks: tuple[str, ...] = ()  # scales and zero points, which packing joins to the codes
    numbers: tuple[str, ...] = ()  # one for each projection of an expert
    unread: tuple[str, ...] = ()  # those that do not enter the result
    may_interleave: bool = False  # whether gate and up may take turns, row by row
    width_unit: int = 1  # the loaders deal I out in multiples of this

    @property
    def names(self) -> tuple[str, ...]:
        return (self.codes, *self.blocks, *self.numbers)


def plain() -> Scheme:
    return Scheme(lambda rows, values: rows(values), "weight", may_interleave=True)


def fp8_by_tensor() -> Scheme:
    """Tokens' scales are measured, so that no calibrated one can clip them or go stale."""

    def read(rows: Rows, codes: Tensor, scale: Tensor) -> Operand:
        return QTensor("fp8", rows(codes), None, _own_number(rows, scale))

    return Scheme(read, "weight", numbers=("weight_scale",), unread=("input_scale",))


def fp8_by_row() -> Scheme:
    return Scheme(partial(_scaled, "fp8_row"), "weight", ("weight_scale",))


def fp8_by_block(scales: str, shape: tuple[int, ...]) -> Scheme:
    if shape not in ((128, 128), (64, 64), (32, 32)):
        raise ValueError(f"its FP8 blocks are {list(shape)}, and not squares of 128, 64 or 32")
    return Scheme(partial(_scaled, "fp8_block", group_size=shape[0]), "weight", (scales,))


def mxfp8() -> Scheme:
    return Scheme(partial(_scaled, "mxfp8"), "weight", ("weight_scale",))


def mxfp4() -> Scheme:
    read = partial(_scaled, "mxfp4")
    return Scheme(read, "weight", ("weight_scale",), may_interleave=True, width_unit=32)


def modelopt_nvfp4() -> Scheme:
    return Scheme(_nvfp4, "weight", ("weight_scale",), ("weight_scale_2",), ("input_scale",))


def compressed_nvfp4() -> Scheme:
    def read(rows: Rows, codes: Tensor, scales: Tensor, divisor: Tensor) -> Operand:
        return _nvfp4(rows, codes, scales, 1 / divisor)

    numbers, unread = ("weight_global_scale",), ("input_global_scale",)
    return Scheme(read, "weight_packed", ("weight_scale",), numbers, unread)


def compressed_int4(group_size: int, symmetric: bool) -> Scheme:
    """Codes are [N, K / 8] and zero points [N / 8, groups], in words."""

    def read(rows: Rows, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Operand:
        zeros = None if zeros is None else _nibbles(zeros.mT).mT
        return _int4(rows, codes.view(torch.uint8), scales, zeros, group_size)

    blocks = ("weight_scale",) if symmetric else ("weight_scale", "weight_zero_point")
    return Scheme(read, "weight_packed", blocks, unread=("weight_shape",))


def symmetric_gptq(group_size: int) -> Scheme:
    """Codes are [K / 8, N] in words, and scales [groups, N]."""

    def read(rows: Rows, codes: Tensor, scales: Tensor) -> Operand:
        return _int4(rows, _bytes(codes.mT), scales.mT, None, group_size)

    return Scheme(read, "qweight", ("scales",), unread=("qzeros",))


def awq(group_size: int) -> Scheme:
    """Codes are [K, N / 8] and zero points [groups, N / 8]. A word has its even rows first."""

    def unpacked(words: Tensor) -> Tensor:
        return _nibbles(words).unflatten(-1, (-1, 2, 4)).mT.flatten(-3).mT

    def read(rows: Rows, codes: Tensor, scales: Tensor, zeros: Tensor) -> Operand:
        codes = unpacked(codes)
        pairs = codes[..., 0::2] | codes[..., 1::2] << 4
        return _int4(rows, pairs, scales.mT, unpacked(zeros), group_size)

    return Scheme(read, "qweight", ("scales", "qzeros"))


def fp8_block_matrix(codes: Tensor, scales: Tensor) -> QTensor:
    return QTensor("fp8_block", codes, scales)


def nvfp4_matrix(codes: Tensor, scales: Tensor, scale: Tensor) -> QTensor:
    return QTensor("nvfp4", codes, scales, scale.view(()))


def nvfp4_outline(rows: int, columns: int) -> QTensor:
    """On the meta device."""
    codes = torch.empty((rows, columns // 2), dtype=torch.uint8, device="meta")
    scales = codes.new_empty((rows, columns // 16), dtype=torch.float8_e4m3fn)
    return nvfp4_matrix(codes, scales, codes.new_empty((), dtype=torch.float32))


def takes_sent_fp8(moe: MoE) -> bool:
    """Whether the layer would quantise its tokens as a dispatch can, which halves them."""
    return moe.act_format == "fp8_group" and moe.hidden_size % 128 == 0


def as_sent(x: Tensor) -> QTensor:
    return quantize(x, "fp8_group")


def sent_tokens(values: Tensor, scales: Tensor | None) -> Operand:
    return values if scales is None else QTensor("fp8_group", values, scales)


def _scaled(format: str, rows: Rows, codes: Tensor, scales: Tensor, **options: Any) -> Operand:
    return QTensor(format, rows(codes), rows(scales), **options)


def _nvfp4(rows: Rows, codes: Tensor, scales: Tensor, scale: Tensor) -> Operand:
    return QTensor("nvfp4", rows(codes), rows(scales), _own_number(rows, scale))


def _int4(
    rows: Rows, pairs: Tensor, scales: Tensor, zeros: Tensor | None, group_size: int
) -> Operand:
    """From codes and zero points that are stored as their value plus 8."""
    return QTensor(
        "int4",
        rows(pairs).contiguous() ^ 0x88,
        rows(scales).contiguous(),
        zero_points=None if zeros is None else rows(zeros).to(torch.int8).contiguous() - 8,
        group_size=group_size,
    )


def _own_number(rows: Rows, numbers: Tensor) -> Tensor:
    """[experts], from that or from [experts, projections]."""
    return rows(numbers.view(len(numbers), -1)).squeeze(1)


def _bytes(words: Tensor) -> Tensor:
    return words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)


def _nibbles(words: Tensor) -> Tensor:
    """The eight numbers of each word, lowest first, one in each byte."""
    pairs = _bytes(words)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
