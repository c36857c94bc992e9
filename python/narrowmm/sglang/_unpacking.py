"""Giving packed parameters their first shapes and values back, in the memory that they have.

SGLang updates any tensors, in any number of calls, by running its loaders over the parameters. So
the others must keep their values, and captured graphs must find all at the same addresses.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Module

from narrowmm._layers.moe import MoE
from narrowmm._serving.schemes import Parameters
from narrowmm._serving.storage import Storage
from narrowmm._tensor.packing import plain
from narrowmm._tensor.qtensor import QTensor
from narrowmm.sglang._names import Write

_EXPERTS_AT_ONCE = 8  # bounds the scratch memory


def replace_parameter(layer: Module, name: str, values: Tensor) -> None:
    """Keeps the parameter, to which its loader is attached, and its memory if that has room."""
    parameter = layer.get_parameter(name)
    memory, start = parameter.untyped_storage(), parameter.storage_offset() * parameter.itemsize
    if start + values.nbytes <= memory.nbytes():
        place = values.new_empty(0).set_(memory, start // values.itemsize, (values.numel(),), (1,))
        values = place.view(values.shape).copy_(values)
    parameter.data = values


def unpack(layer: Module, storage: Storage, moe: MoE, write: Write, outlines: Parameters) -> None:
    """The inverse of storage.prepare(). `outlines` have the first shapes and types.

    It reads through `moe`, since memory that was released and resumed has lost its labels.
    """
    gate, up, down = moe.weights()
    for stem, projections in (("w13_", (gate, up)), ("w2_", (down,))):
        packed = [w for w in projections if isinstance(w, QTensor)]
        names = [stem + name for name in (storage.scheme.codes, *storage.scheme.blocks)]
        fresh = [torch.empty_like(outlines[name], device=packed[0].device) for name in names]
        for first in range(0, len(packed[0]), _EXPERTS_AT_ONCE):
            experts = slice(first, first + _EXPERTS_AT_ONCE)
            parts = zip(*(_parts(plain(w[experts])) for w in packed), strict=True)
            written = write(*(_joined(each, storage.interleaved) for each in parts))
            for target, values in zip(fresh, written, strict=True):
                target[experts, : values.shape[1]] = _retyped(values, target.dtype)
        for name, values in zip(names, fresh, strict=True):
            replace_parameter(layer, name, values)
    if storage.interleaved and storage.biases[0]:
        bias = layer.get_parameter(storage.biases[0]).data
        bias.copy_(_joined(bias.chunk(2, 1), interleaved=True))


def _parts(w: QTensor) -> list[Tensor]:
    return [
        part for part in (w.data.view(torch.uint8), w.scales, w.zero_points) if part is not None
    ]


def _retyped(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.flatten().contiguous().view(dtype).view(*values.shape[:-1], -1)


def _joined(halves: Sequence[Tensor], interleaved: bool) -> Tensor:
    return torch.stack(list(halves), 2 if interleaved else 1).flatten(1, 2)
