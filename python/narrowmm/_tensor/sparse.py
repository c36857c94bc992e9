"""Structured sparsity: two of each four units along K are kept.

A unit is one value for 8- and 16-bit weights (2:4), and one byte, so two neighbours, for 4-bit
weights (pairwise 4:8). Four bits of metadata name the kept positions, i0 + 4 * i1 with i0 < i1.
"""

from typing import overload

import torch
from torch import Tensor

from narrowmm._native.formats import check_size
from narrowmm._tensor.qtensor import Operand, QTensor, as_qtensor, unwrapped

_BITS_AS = {1: torch.uint8, 2: torch.int16}


@overload
def prune(w: Tensor) -> Tensor: ...
@overload
def prune(w: QTensor) -> QTensor: ...
def prune(w: Operand) -> Operand:
    """Zeroes the two smallest of each four weights along K; ties keep the earlier ones.

    For 4-bit weights it zeroes the two smallest of each four pairs, by their summed magnitudes.
    """
    q = _checked("prune", w)
    units = _units(q)
    kept = _kept_positions(_magnitudes(q))
    data = torch.zeros_like(units).scatter_(-1, kept, units.gather(-1, kept))
    parts = {**_copied_scales(q), "data": data.flatten(-2).view(q.data.dtype)}
    return unwrapped(QTensor._of(q._arrangement, parts))


def compress(w: Operand) -> QTensor:
    """Keeps only the values that prune() leaves, with their positions as `metadata`.

    2:4 weights in BF16, FP16, fp8 and fp8_row run on the sparse tensor cores. The others only
    save storage: pack() expands them.
    """
    q = _checked("compress", w)
    magnitudes = _magnitudes(q)
    crowded = int(((magnitudes != 0).sum(-1) > 2).sum())
    if crowded:
        raise ValueError(
            f"compress: w has {crowded} runs of four with more than two that are not zero, "
            "expected none; call narrowmm.layouts.prune(w) first"
        )
    kept = _kept_positions(magnitudes)
    codes = (kept[..., 0] + 4 * kept[..., 1]).to(torch.uint8)
    parts = {
        **_copied_scales(q),
        "data": _units(q).gather(-1, kept).flatten(-2).view(q.data.dtype),
        "metadata": codes[..., 0::2] | (codes[..., 1::2] << 4),
    }
    arrangement = q._arrangement._replace(layout="sparse", size=(q.shape[-2], q.shape[-1]))
    return QTensor._of(arrangement, parts)


def _checked(function: str, w: Operand) -> QTensor:
    q = as_qtensor(function, "w", w)
    if q.format == "fp32":
        raise TypeError(f"{function}: w is torch.float32, expected BF16, FP16 or a QTensor")
    check_size(function, "w", q.shape)
    if q._info.has_zero_points:
        raise ValueError(
            f"{function}: w has zero points, expected none: a dropped code is not zero"
        )
    if not q._arrangement.is_plain():
        raise ValueError(f"{function}: w is {q._arrangement.spec()}, expected row-major weights")
    multiple = 8 * q._info.per_item
    if q.shape[-1] % multiple:
        raise ValueError(f"{function}: K is {q.shape[-1]}, expected a multiple of {multiple}")
    return q


def _copied_scales(q: QTensor) -> dict[str, Tensor]:
    """The parts of `q`, such that loading into a result with new data cannot change `q`."""
    return {name: part if name == "data" else part.clone() for name, part in q._parts.items()}


def _units(q: QTensor) -> Tensor:
    return q.data.detach().view(_BITS_AS[q.data.itemsize]).unflatten(-1, (-1, 4))


def _magnitudes(q: QTensor) -> Tensor:
    per_item = q._info.per_item
    return q.dequantize().abs_().unflatten(-1, (-1, 4, per_item)).sum(-1)


def _kept_positions(magnitudes: Tensor) -> Tensor:
    largest = magnitudes.argsort(dim=-1, descending=True, stable=True)[..., :2]
    return largest.sort(dim=-1).values
