"""Quantised matrices."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowmm._native.call import Composite, run
from narrowmm._native.checks import check_device, check_int, check_shape, check_type
from narrowmm._native.formats import (
    FORMATS,
    WHOLE_ROW,
    Format,
    check_size,
    float_format,
    member_of,
    quantized_format,
)
from narrowmm._tensor.arrangement import MATRIX_DIMS, Arrangement, logical_shape
from narrowmm._tensor.indexing import narrowed_index, select
from narrowmm._tensor.parts import check_matrix, checked_parts


class QTensor(Composite):
    """Matrices [..., N, K] in a narrow format: (code - zero point) * block scale * global scale.

    Wraps a checkpoint's tensors without copying them; docs/api.md lists each format's shapes. If
    one has to be converted, as 16-bit scales of an FP8 format are, all are copied. INT4 keeps its
    scales in their own type, and takes int8 `zero_points` from -8 to 7, one for each scale.
    `row_phase` and `column_phase` say how far into its first scale block a shard starts.
    """

    _arrangement: Arrangement
    _parts: dict[str, Tensor]
    _is_single: bool  # one matrix, with no leading dimensions
    _is_stand_in = False  # a copy, where the caller asked for a view that its tensors cannot give

    def __init__(
        self,
        format: str,
        data: Tensor,
        scales: Tensor | None = None,
        global_scale: Tensor | float | None = None,
        *,
        zero_points: Tensor | None = None,
        group_size: int | None = None,
        row_phase: int = 0,
        column_phase: int = 0,
    ) -> None:
        family = quantized_format("QTensor", "format", format)
        scale_dtype = getattr(scales, "dtype", None)
        info, width = member_of("QTensor", family, group_size, scale_dtype, zero_points is not None)
        check_int("QTensor", "row_phase", row_phase, 0, info.block_rows - 1)
        check_int("QTensor", "column_phase", column_phase, 0, max(width - 1, 0))
        arrangement = Arrangement(info.name, width, row_phase=row_phase, column_phase=column_phase)
        parts = checked_parts("QTensor", arrangement, data, scales, global_scale, zero_points)
        self._set(arrangement, parts)
        for name, given in (("scales", scales), ("global_scale", global_scale)):
            if isinstance(given, Tensor) and given.dtype.itemsize != parts[name].dtype.itemsize:
                self._is_stand_in = True

    @classmethod
    def _of(cls, arrangement: Arrangement, parts: dict[str, Tensor]) -> "QTensor":
        """Any view that C++ can describe, unchecked until it is used."""
        self = object.__new__(cls)
        self._set(arrangement, parts)
        return self

    def _set(self, arrangement: Arrangement, parts: dict[str, Tensor]) -> None:
        self._arrangement = arrangement
        self._parts = parts
        self._tensors = tuple(parts.values())
        # Tokens' specs leave out what their data shows, so that one serves every token count.
        shown = arrangement.size is None or (
            arrangement.layout == "row_major"
            and arrangement.step == 1
            and arrangement.size == logical_shape(arrangement.plain(), parts["data"])[-2:]
        )
        self._spec = ",".join([*parts, arrangement.spec(sized=not shown)])
        self._is_single = parts["data"].ndim == MATRIX_DIMS[arrangement.layout]

    def _map(self, function: Callable[[Tensor], Tensor]) -> "QTensor":
        parts = {name: function(part) for name, part in self._parts.items()}
        return QTensor._of(self._arrangement, parts)

    @property
    def _info(self) -> Format:
        return FORMATS[self._arrangement.format]

    @property
    def format(self) -> str:
        return self._info.family

    @property
    def data(self) -> Tensor:
        return self._parts["data"]

    @property
    def scales(self) -> Tensor | None:
        """The block scales. None if the format has none, or if pack() put them into `data`."""
        return self._parts.get("scales")

    @property
    def global_scale(self) -> Tensor | None:
        return self._parts.get("global_scale")

    @property
    def zero_points(self) -> Tensor | None:
        """None if there are none, or if pack() put them into `data`."""
        return self._parts.get("zero_points")

    @property
    def metadata(self) -> Tensor | None:
        """The kept positions of sparse weights."""
        return self._parts.get("metadata")

    @property
    def group_size(self) -> int | None:
        """None if `format` tells it, and -1 for a whole row."""
        columns = self._arrangement.block_columns or WHOLE_ROW
        is_fixed = not self._info.takes_group_size and self._info.name == self.format
        return None if is_fixed else columns

    @property
    def row_phase(self) -> int:
        return self._arrangement.row_phase

    @property
    def column_phase(self) -> int:
        return self._arrangement.column_phase

    @property
    def layout(self) -> str:
        """Either "packed", for the private result of pack(), or one of `narrowmm.layouts`."""
        return "packed" if self._arrangement.is_packed() else self._arrangement.layout

    @property
    def shape(self) -> torch.Size:
        """[..., N, K], in elements."""
        return torch.Size(logical_shape(self._arrangement, self.data))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._tensors)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "QTensor":
        """The same matrices on `device`."""
        check_type("QTensor.to", "device", device, torch.device, str, int)
        return self._map(lambda part: part.to(device, non_blocking=non_blocking))

    def clone(self) -> "QTensor":
        """A contiguous copy."""
        return self._map(lambda part: part.clone(memory_format=torch.contiguous_format))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, rounded once to FP32, BF16 or FP16."""
        float_format("dequantize", "dtype", dtype)
        check_size("dequantize", "the QTensor", self.shape)
        out = self.data.new_empty(self.shape, dtype=dtype)
        return run("dequantize", {"x": self, "out": out})

    def narrow(self, dim: int, start: int, length: int) -> "QTensor":
        """A view of part of one dimension. It may cut a scale block."""
        return self[narrowed_index(self.shape, dim, start, length)]

    def __getitem__(self, index: Any) -> "QTensor":
        """Selects matrices, and slices rows and columns. Never requantises."""
        result = QTensor._of(*select(self._arrangement, self._parts, index))
        result._is_stand_in = self._is_stand_in or result.format != self.format
        return result

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return self._arrangement._asdict(), self._parts

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Tensor]]) -> None:
        fields, parts = state
        self._set(Arrangement(**fields), parts)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        layout = "" if self.layout == "row_major" else f", layout={self.layout!r}"
        return f"QTensor({self.format!r}, shape={list(self.shape)}, device='{self.device}'{layout})"


Operand = Tensor | QTensor


def stack(tensors: Sequence[QTensor]) -> QTensor:
    """Joins QTensors of one format and shape along a new first dimension. Never requantises."""
    if len(tensors) == 0:
        raise ValueError("stack: tensors is empty, expected at least one QTensor")
    first = tensors[0]
    for index, other in enumerate(tensors):
        name = f"tensors[{index}]"
        check_type("stack", name, other, QTensor)
        check_shape("stack", name, other.shape, first.shape)
        check_device("stack", name, other.data, first.device)
        if other._spec != first._spec:
            raise ValueError(
                f"stack: {name} is {other._arrangement.spec()}, expected "
                f"{first._arrangement.spec()} like tensors[0]"
            )
    parts = {
        name: part.new_empty((len(tensors), *part.shape)) for name, part in first._parts.items()
    }
    for name, part in parts.items():  # with out=, autocast keeps away
        torch.stack([each._parts[name].detach() for each in tensors], out=part)
    return QTensor._of(first._arrangement, parts)


def as_qtensor(function: str, argument: str, operand: Operand) -> QTensor:
    """Wraps a plain tensor, so that code for layouts need not tell the two apart."""
    if isinstance(operand, QTensor):
        return operand
    check_type(function, argument, operand, Tensor, QTensor)
    name = float_format(function, f"the type of {argument}", operand.dtype)
    check_matrix(function, argument, operand, 2)
    return QTensor._of(Arrangement(name, 0), {"data": operand})


def unwrapped(q: QTensor) -> Operand:
    """The inverse of as_qtensor()."""
    return q.data if q._info.is_float and q._arrangement.is_plain() else q


def default_dtype(x: Operand) -> torch.dtype:
    """The output type for these tokens."""
    return x.dtype if isinstance(x, Tensor) else torch.bfloat16


def storage_of(operand: Operand) -> Tensor:
    return operand.data if isinstance(operand, QTensor) else operand
