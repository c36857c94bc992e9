"""Quantised matrices."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowmm._native import eager as _eager
from narrowmm._native.checks import check_device, check_int, check_number, check_shape, check_type
from narrowmm._native.formats import FORMATS, Format, block_columns, float_format, quantized_format
from narrowmm._tensor.arrangement import MATRIX_DIMS, Arrangement

# Other types in which checkpoints hold the same bytes.
_SAME_BYTES = {
    torch.uint8: (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu),
    torch.float8_e4m3fn: (torch.uint8,),
}


class QTensor:
    """Matrices [..., N, K] in a narrow format: value = code * block scale * global scale.

    Wraps a checkpoint's tensors without copying them; docs/api.md lists each format's shapes.
    `row_phase` and `column_phase` say how far into its first scale block a shard starts.
    """

    _arrangement: Arrangement
    _parts: dict[str, Tensor]
    _tensors: tuple[Tensor, ...]
    _spec: str
    _is_single: bool  # one matrix, with no leading dimensions

    def __init__(
        self,
        format: str,
        data: Tensor,
        scales: Tensor | None = None,
        global_scale: Tensor | float | None = None,
        *,
        group_size: int | None = None,
        row_phase: int = 0,
        column_phase: int = 0,
    ) -> None:
        info = quantized_format("QTensor", "format", format)
        width = block_columns("QTensor", info, group_size)
        _check_phase("row_phase", row_phase, info.block_rows)
        _check_phase("column_phase", column_phase, width)
        arrangement = Arrangement(format, width, row_phase=row_phase, column_phase=column_phase)
        self._set(arrangement, checked_parts("QTensor", arrangement, data, scales, global_scale))

    @classmethod
    def _of(cls, arrangement: Arrangement, parts: dict[str, Tensor]) -> "QTensor":
        """Any view that C++ can describe, unchecked until it is used.

        `parts` holds "data", then any of "scales", "global_scale" and "metadata".
        """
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
    def format(self) -> str:
        return self._arrangement.format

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
    def metadata(self) -> Tensor | None:
        """The kept positions of sparse weights."""
        return self._parts.get("metadata")

    @property
    def group_size(self) -> int | None:
        return self._arrangement.block_columns if FORMATS[self.format].takes_group_size else None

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
        out = self.data.new_empty(self.shape, dtype=dtype)
        _eager.run("dequantize", self._tensors, (out,), "x:" + self._spec + " >out:data")
        return out

    def narrow(self, dim: int, start: int, length: int) -> "QTensor":
        """A view of part of one dimension. It may cut a scale block."""
        from narrowmm._tensor.indexing import narrow

        return narrow(self, dim, start, length)

    def __getitem__(self, index: Any) -> "QTensor":
        """Selects matrices, and slices rows and columns. Never requantises."""
        from narrowmm._tensor.indexing import select

        return select(self, index)

    def __reduce__(self) -> tuple[Any, ...]:
        from narrowmm._tensor.packing import pickled

        return pickled(self)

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
    parts = {name: torch.stack([each._parts[name] for each in tensors]) for name in first._parts}
    return QTensor._of(first._arrangement, parts)


def as_qtensor(function: str, argument: str, operand: Operand) -> QTensor:
    """Wraps a plain tensor, so that code for layouts need not tell the two apart."""
    if isinstance(operand, QTensor):
        return operand
    check_type(function, argument, operand, Tensor, QTensor)
    name = float_format(function, f"the type of {argument}", operand.dtype)
    _check_matrix(function, argument, operand, 2)
    return QTensor._of(Arrangement(name, 0), {"data": operand})


def unwrapped(q: QTensor) -> Operand:
    """The inverse of as_qtensor()."""
    return q.data if FORMATS[q.format].is_float and q._arrangement.is_plain() else q


def logical_shape(arrangement: Arrangement, data: Tensor) -> tuple[int, ...]:
    if arrangement.size is None:
        return (*data.shape[:-1], data.shape[-1] * FORMATS[arrangement.format].per_item)
    return (*data.shape[: data.ndim - MATRIX_DIMS[arrangement.layout]], *arrangement.size)


def checked_parts(
    function: str,
    arrangement: Arrangement,
    data: Tensor,
    scales: Tensor | None,
    global_scale: Tensor | float | None,
) -> dict[str, Tensor]:
    info = FORMATS[arrangement.format]
    data = _with_dtype(function, "data", data, info.data_dtype, info)
    _check_matrix(function, "data", data, MATRIX_DIMS[arrangement.layout])
    *leading, rows, columns = logical_shape(arrangement, data)
    check_shape(function, "data", data.shape, (*leading, *arrangement.data_shape(rows, columns)))
    parts = {"data": data}

    if (scales is None) != (info.scale_dtype is None):
        problem = "is missing" if scales is None else "has no effect"
        has = "block scales" if scales is None else "no block scales"
        raise ValueError(f"{function}: scales {problem}: {info.name} has {has}")
    if scales is not None and info.scale_dtype is not None:
        scales = _with_dtype(function, "scales", scales, info.scale_dtype, info)
        check_device(function, "scales", scales, data.device)
        expected = (*leading, *arrangement.scales_shape(rows, columns))
        if tuple(scales.shape) != expected:
            why = _explain_scales(arrangement, columns, scales)
            check_shape(function, "scales", scales.shape, expected, why)
        parts["scales"] = scales

    if (global_scale is None) == info.has_global_scale:
        problem = "is missing" if global_scale is None else "has no effect"
        has = "one for each matrix" if global_scale is None else "none"
        raise ValueError(f"{function}: global_scale {problem}: {info.name} has {has}")
    if global_scale is not None:
        parts["global_scale"] = per_matrix(function, "global_scale", global_scale, leading, data)
    return parts


def per_matrix(
    function: str, argument: str, value: Tensor | float, leading: Sequence[int], like: Tensor
) -> Tensor:
    """A number, or one for each matrix, as an FP32 tensor of shape `leading`."""
    if not isinstance(value, Tensor):
        number = check_number(function, argument, value)
        if not 0 < number < float("inf"):
            raise ValueError(f"{function}: {argument} is {number}, expected a positive number")
        return like.new_full(tuple(leading), number, dtype=torch.float32)
    float_format(function, f"the type of {argument}", value.dtype)
    check_device(function, argument, value, like.device)
    if value.numel() == 1:
        return value.float().reshape(()).expand(tuple(leading)).contiguous()
    check_shape(function, argument, value.shape, leading, ": one for each matrix, or one for all")
    return value.float()


def _check_phase(argument: str, phase: int, block: int) -> None:
    check_int("QTensor", argument, phase, 0)
    if phase >= max(block, 1):
        raise ValueError(f"QTensor: {argument} is {phase}, expected less than {max(block, 1)}")


def _check_matrix(function: str, argument: str, tensor: Tensor, dims: int) -> None:
    if tensor.ndim < dims:
        raise ValueError(
            f"{function}: {argument} has shape {list(tensor.shape)}, expected at least {dims} "
            "dimensions"
        )


def _with_dtype(
    function: str, argument: str, tensor: Tensor, dtype: torch.dtype, info: Format
) -> Tensor:
    check_type(function, argument, tensor, Tensor)
    if tensor.dtype == dtype:
        return tensor
    if tensor.dtype in _SAME_BYTES.get(dtype, ()):
        return tensor.view(dtype)
    if dtype == torch.float32 and tensor.dtype in (torch.bfloat16, torch.float16):
        return tensor.float()
    raise TypeError(f"{function}: {argument} is {tensor.dtype}, expected {dtype} for {info.name}")


def _explain_scales(arrangement: Arrangement, columns: int, scales: Tensor) -> str:
    info = FORMATS[arrangement.format]
    width = arrangement.block_columns
    block = f"{info.block_rows} x {width} values" if width else "row"
    text = f": {info.name} takes one scale per {block} and K is {columns}."
    count = scales.shape[-1] if scales.ndim > 1 else 0
    if not count or columns % count or columns // count == width:
        return text
    yours = columns // count
    text += f" Yours has one per {yours}"
    if info.takes_group_size:
        return f"{text}; pass group_size={yours}."
    for other in FORMATS.values():
        if (other.bits, other.block_columns) == (info.bits, yours):
            return f"{text}; if that is right, pass format={other.name!r}."
    return f"{text}."
