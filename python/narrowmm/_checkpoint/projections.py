"""One expert's gate, up or down matrix, and the reading of a rank's share of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowmm._checkpoint.stored import Stored, widened
from narrowmm._tensor.precision import Precision
from narrowmm._tensor.qtensor import Operand, QTensor, stack


@dataclass(frozen=True)
class Projection:
    """Some rows of a stored matrix."""

    stored: Stored
    expert: int | None  # its place in a tensor that holds all experts
    rows: range
    bias: str | None

    def read(self, role: str, cut: range, precision: Precision, to: torch.device) -> Operand:
        """The part that a cut of the intermediate size takes."""
        height, width = len(self.rows), self.stored.shape[-1]
        rows, columns = (range(height), cut) if role == "down" else (cut, range(width))
        if self.stored.format is not None:
            return self._read(rows, columns).to(to)
        # Whole blocks are quantised, so that shards hold the same scales as the whole would.
        block_rows, block_columns = precision.block
        tall, wide = widened(rows, block_rows, height), widened(columns, block_columns, width)
        values = self._read(tall, wide)
        assert isinstance(values, Tensor)
        window = precision.apply(values.to(to))
        window = window.narrow(0, rows.start - tall.start, len(rows))
        return window.narrow(1, columns.start - wide.start, len(columns))

    def read_bias(self, role: str, cut: range) -> Tensor:
        assert self.bias is not None
        whole = self.stored.files.view(self.bias)
        if whole.shape != self.stored.shape[:-1]:
            self.stored.refuse_shape(self.bias)
        rows = self.rows if role == "down" else self.rows[cut.start : cut.stop]
        own = whole if self.expert is None else whole[self.expert]
        return self.stored.files.copy(own[rows.start : rows.stop : rows.step])

    def _read(self, rows: range, columns: range) -> Operand:
        return self.stored.read(self.expert, self.rows[rows.start : rows.stop], columns)


Expert = dict[str, Projection]  # by role: gate, if it has one, up and down


def stacked(matrices: Sequence[Operand]) -> Operand:
    quantized = [matrix for matrix in matrices if isinstance(matrix, QTensor)]
    # Under autocast, torch.stack refuses narrow types.
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        if quantized:
            return stack(quantized)
        return torch.stack([matrix for matrix in matrices if isinstance(matrix, Tensor)])
