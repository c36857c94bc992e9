"""Keeping the one copy of a layer's weights in the engine's own parameters.

The engine moves an expert by copying its row of each parameter, and sleeps and reloads by
rewriting them in place. So the kernels read nothing else. 8-bit and 16-bit weights stay as they
were loaded. 4-bit ones are packed into the parameter that held their codes.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module

from narrowmm._native.formats import round_up
from narrowmm._serving.schemes import Parameters, Rows, Scheme
from narrowmm._tensor.packed_bytes import wrap_packed
from narrowmm._tensor.packing import pack, packed_size
from narrowmm._tensor.qtensor import Operand, QTensor

# Gives a layer's parameter new values, in the memory that it has if they fit.
Replace = Callable[[Module, str, Tensor], None]

_STEMS = ("w13_", "w2_")
_EXPERTS_AT_ONCE = 8  # bounds the scratch memory of packing


@dataclass(frozen=True)
class Storage:
    """Where a layer's projections and biases lie among its parameters."""

    scheme: Scheme
    gated: bool
    interleaved: bool  # gate has the even rows, and not the upper half
    biases: tuple[str | None, str | None]  # the names of those to add, for w13 and for w2

    def __post_init__(self) -> None:
        if self.interleaved and not self.scheme.may_interleave:
            raise ValueError("gate and up take turns, which is not read in this scheme")

    @property
    def names(self) -> list[str]:
        """Of the parameters that enter the result."""
        weights = [stem + name for stem in _STEMS for name in self.scheme.names]
        return weights + [name for name in self.biases if name]

    @property
    def unread(self) -> list[str]:
        return [stem + name for stem in _STEMS for name in self.scheme.unread]

    def check_names(
        self, held: Collection[str], biases: Collection[str], differs: Callable[[str], Exception]
    ) -> None:
        """Of a layer's parameters. A ValueError leaves one that has unknown ones to the engine."""
        if missing := set(self.names).difference(held):
            raise differs(f"its experts have no parameter {min(missing)}")
        if unknown := set(held).difference(self.names, self.unread, biases):
            raise ValueError(f"narrowmm does not know its parameter {min(unknown)}")

    def loaded(self, parameters: Parameters, experts: slice = slice(None)) -> dict[str, Operand]:
        """The projections, while the parameters are as the loaders left them."""
        return {
            projection: self.scheme.read(
                rows, *(parameters[stem + name][experts] for name in self.scheme.names)
            )
            for stem in _STEMS
            for projection, rows in self._projections(stem, self.interleaved).items()
        }

    def loaded_biases(self, parameters: Parameters) -> dict[str, Tensor]:
        return self._biases(parameters, self.interleaved)

    def is_packed(self, parameters: Parameters) -> bool:
        return parameters[_STEMS[0] + self.scheme.codes].ndim == 2

    def served(self, parameters: Parameters) -> tuple[dict[str, Operand], dict[str, Tensor]]:
        """Views of the projections and of their biases, after prepare()."""
        if not self.is_packed(parameters):
            return self.loaded(parameters), self.loaded_biases(parameters)
        weights: dict[str, Operand] = {
            projection: wrap_packed(rows(parameters[stem + self.scheme.codes]))
            for stem in _STEMS
            for projection, rows in self._projections(stem, interleaved=False).items()
        }
        return weights, self._biases(parameters, interleaved=False)

    def prepare(self, layer: Module, replace: Replace) -> None:
        """Packs freshly loaded weights, if they are of 4 bits."""
        parameters = parameters_of(layer)
        sizes = {
            projection: packed_size(w)
            for projection, w in self.loaded(parameters, slice(1)).items()
            if isinstance(w, QTensor) and w._info.is_packable
        }
        if not sizes:
            return
        codes = parameters[_STEMS[0] + self.scheme.codes]
        packed: dict[str, Tensor] = {}
        targets: dict[str, Tensor] = {}
        for stem in _STEMS:
            projections = self._projections(stem, interleaved=False)
            width = sum(sizes[projection] for projection in projections)
            packed[stem] = codes.new_empty((len(codes), width), dtype=torch.uint8)
            targets |= {projection: rows(packed[stem]) for projection, rows in projections.items()}
        for first in range(0, len(codes), _EXPERTS_AT_ONCE):
            experts = slice(first, first + _EXPERTS_AT_ONCE)
            for projection, w in self.loaded(parameters, experts).items():
                pack(w, out=targets[projection][experts])
        for stem in _STEMS:
            name, blocks = stem + self.scheme.codes, [stem + each for each in self.scheme.blocks]
            replace(layer, name, packed[stem])
            empty_into(layer, name, parameters[name].nbytes, blocks)
        if self.interleaved and self.biases[0]:  # rows with gaps would be copied on each call
            bias = parameters[self.biases[0]]
            bias.copy_(torch.cat([bias[:, 0::2], bias[:, 1::2]], 1))

    def _projections(self, stem: str, interleaved: bool) -> dict[str, Rows]:
        if stem == _STEMS[1] or not self.gated:
            return {"down" if stem == _STEMS[1] else "up": lambda whole: whole}
        if interleaved:
            return {"gate": lambda both: both[:, 0::2], "up": lambda both: both[:, 1::2]}
        return {"gate": lambda both: both.chunk(2, 1)[0], "up": lambda both: both.chunk(2, 1)[1]}

    def _biases(self, parameters: Parameters, interleaved: bool) -> dict[str, Tensor]:
        return {
            f"{projection}_bias": rows(parameters[name])
            for stem, name in zip(_STEMS, self.biases, strict=True)
            if name
            for projection, rows in self._projections(stem, interleaved).items()
        }


def empty_into(layer: Module, packed: str, start: int, names: list[str]) -> None:
    """Frees the named scales and zero points, which are among the bytes of `packed` now.

    An engine may reload by viewing each parameter's memory in its first shape again. So each
    becomes an empty view into the packed bytes, where it has room after the first `start`.
    """
    memory = layer.get_parameter(packed).untyped_storage()
    for name in names:
        parameter = layer.get_parameter(name)
        start = round_up(start, 16)
        end = start + parameter.nbytes
        if end <= memory.nbytes():
            offset, shape = start // parameter.itemsize, (len(parameter), 0)
            parameter.data = parameter.data.new_empty(0).set_(memory, offset, shape, (1, 1))
            start = end


def plain(parameter: Tensor) -> Tensor:
    """An engine's parameters have classes of their own, which slow each call on them."""
    return parameter.data.as_subclass(Tensor)


def parameters_of(layer: Module) -> dict[str, Tensor]:
    """Those of its experts."""
    return {
        name: plain(parameter)
        for name, parameter in layer.named_parameters(recurse=False)
        if name.startswith(_STEMS)
    }
