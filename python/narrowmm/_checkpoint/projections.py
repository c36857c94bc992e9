"""Finds a layer's gate, up and down matrices under each family's names, and reads their shards."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowmm._checkpoint.families import Architecture
from narrowmm._checkpoint.files import Files
from narrowmm._checkpoint.matrices import Stored, find_data, widened
from narrowmm._checkpoint.schemes import Scheme
from narrowmm._tensor.precision import Precision
from narrowmm._tensor.qtensor import Operand, QTensor, stack

ROLES = ("gate", "up", "down")
_ONE_BY_ONE = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_FUSED = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear", "output_linear"),
    ("mlp1_weight", "mlp2_weight"),
)


@dataclass(frozen=True)
class Projection:
    """One expert's gate, up or down: some rows and columns of a stored matrix."""

    stored: Stored
    expert: int | None
    rows: range
    columns: range

    def shard(self, role: str, cut: range) -> tuple[range, range]:
        """The rows and columns, counted from this projection's first, for a cut of I."""
        rows, columns = range(len(self.rows)), range(len(self.columns))
        return (rows, cut) if role == "down" else (cut, columns)

    def read(self, rows: range, columns: range, precision: Precision, to: torch.device) -> Operand:
        if self.stored.format is not None:
            return self._read(rows, columns).to(to)
        # Whole blocks are quantised, so that shards hold the same scales as the whole would.
        block_rows, block_columns = precision.block
        tall = widened(rows, block_rows, len(self.rows))
        wide = widened(columns, block_columns, len(self.columns))
        values = self._read(tall, wide)
        assert isinstance(values, Tensor)
        window = precision.apply(values.to(to))
        window = window.narrow(0, rows.start - tall.start, len(rows))
        return window.narrow(1, columns.start - wide.start, len(columns))

    def _read(self, rows: range, columns: range) -> Operand:
        stored_rows = self.rows[rows.start : rows.stop]
        return self.stored.read(
            self.expert, stored_rows, self.columns[columns.start : columns.stop]
        )


Expert = dict[str, Projection]


def stacked(matrices: Sequence[Operand]) -> Operand:
    quantized = [matrix for matrix in matrices if isinstance(matrix, QTensor)]
    if quantized:
        return stack(quantized)
    return torch.stack([matrix for matrix in matrices if isinstance(matrix, Tensor)])


class Block:
    """The tensors under one MoE block's name."""

    def __init__(self, files: Files, scheme: Scheme, model: Architecture, prefix: str) -> None:
        self.files, self.scheme, self.model, self.prefix = files, scheme, model, prefix
        self._fused_names = next((names for names in _FUSED if self._has(names[0])), None)

    def routed(self, ids: range) -> list[Expert]:
        model = self.model
        if self._fused_names is None:
            return [self._separate(f"experts.{id}.", model.intermediate) for id in ids]
        width, hidden = model.intermediate, model.hidden
        first, second = self._fused_names
        gate_up = self._find(first, (model.experts, 2 * width, hidden), model.transposed)
        down = self._find(second, (model.experts, hidden, width), model.transposed)
        gate_rows, up_rows = self._halves()
        return [
            {
                "gate": Projection(gate_up, id, gate_rows, range(hidden)),
                "up": Projection(gate_up, id, up_rows, range(hidden)),
                "down": Projection(down, id, range(hidden), range(width)),
            }
            for id in ids
        ]

    def shared(self) -> Expert:
        """All shared experts, as the one wide expert that is stored."""
        width = self.model.shared_experts * self.model.intermediate
        return self._separate(self.model.shared_name + ".", width)

    def router(self) -> tuple[str, Stored]:
        stem = next(filter(self._has, ("router", "router.layer")), "gate")
        return stem, self._find(stem, (self.model.experts, self.model.hidden))

    def biases(self, ids: range, cut: range) -> dict[str, Tensor]:
        model = self.model
        first, second = (name.removesuffix("_weight") for name in self._fused_names or _FUSED[0])
        gate_up = self.vector(first + "_bias", model.experts, 2 * model.intermediate)
        parts = {"down": self.vector(second + "_bias", model.experts, model.hidden)}
        for role, half in zip(("gate", "up"), self._halves(), strict=True):
            rows = half[cut.start : cut.stop]
            parts[role] = gate_up[:, rows.start : rows.stop : rows.step]
        return {role: self.files.copy(part[ids.start : ids.stop]) for role, part in parts.items()}

    def vector(self, name: str, *shape: int) -> Tensor:
        values = self.files.view(self.prefix + name)
        if values.shape != shape:
            raise ValueError(
                f"{self.files.describe(self.prefix + name)} has shape {list(values.shape)}, "
                f"expected {list(shape)} from config.json"
            )
        return values

    def _halves(self) -> tuple[range, range]:
        rows = range(2 * self.model.intermediate)
        if self.model.interleaved:
            return rows[0::2], rows[1::2]
        return rows[: self.model.intermediate], rows[self.model.intermediate :]

    def _has(self, stem: str) -> bool:
        return find_data(self.files, self.prefix + stem) is not None

    def _find(self, stem: str, shape: tuple[int, ...], transposed: bool = False) -> Stored:
        return Stored.find(self.files, self.scheme, self.prefix + stem, shape, transposed)

    def _separate(self, prefix: str, width: int) -> Expert:
        known = (names for names in _ONE_BY_ONE if any(self._has(prefix + n) for n in names))
        expert = {}
        for role, name in zip(ROLES, next(known, _ONE_BY_ONE[0]), strict=True):
            shape = (self.model.hidden, width) if role == "down" else (width, self.model.hidden)
            stored = self._find(prefix + name, shape)
            expert[role] = Projection(stored, None, range(shape[0]), range(shape[1]))
        return expert
