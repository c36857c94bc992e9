"""One stored weight: its format, told from its tensors, and the reading of a part of it."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowmm._checkpoint.files import Files
from narrowmm._checkpoint.schemes import Scheme
from narrowmm._native.formats import FORMATS, ceil_div, round_up
from narrowmm._tensor.qtensor import Operand, QTensor

# What producers append to a module's name. transformers' fused parameters take "_" for ".".
_DATA_SUFFIXES = (".weight", ".weight_packed", "_blocks", ".blocks", "")
_SCALES = ("weight_scale", "weight_scale_inv", "scale_inv", "scales")
_GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")
_INPUT_SCALES = ("input_scale", "input_global_scale", "activation_scale")
_UNSUPPORTED = ("weight_zero_point", "weight_g_idx", "pre_quant_scale")
COMPANIONS = (*_SCALES, *_GLOBAL_SCALES, *_INPUT_SCALES, *_UNSUPPORTED, "weight_shape")

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


def find_data(files: Files, stem: str) -> str | None:
    return next((stem + end for end in _DATA_SUFFIXES if stem + end in files.names), None)


def _companion(files: Files, stem: str, endings: tuple[str, ...]) -> str | None:
    names = (stem + joint + ending for ending in endings for joint in "._")
    return next((name for name in names if name in files.names), None)


def widened(cut: range, block: int, size: int) -> range:
    """The whole blocks that a cut touches."""
    return range(cut.start - cut.start % block, min(round_up(cut.stop, block), size))


@dataclass(frozen=True)
class Stored:
    """A matrix [N, K], or one for each expert, whatever the layout of its tensors."""

    files: Files
    shape: tuple[int, ...]
    transposed: bool
    format: str | None  # None for plain floating point
    group_size: int | None
    data: str
    scales: str | None
    global_scale: str | None
    input_scale: str | None

    @classmethod
    def find(
        cls, files: Files, scheme: Scheme, stem: str, shape: tuple[int, ...], transposed: bool
    ) -> "Stored":
        """Checks that the weight of the module `stem` is there, with the config's `shape`."""
        name = find_data(files, stem) or stem + ".weight"
        data = files.view(name)
        _refuse_unsupported(files, stem)
        scales = _companion(files, stem, _SCALES)
        global_scale = _companion(files, stem, _GLOBAL_SCALES)
        transposed = transposed and not name.endswith("blocks")
        format = group_size = None
        if data.dtype not in _FLOATS:
            if not scheme.is_declared and not name.endswith("blocks"):
                raise ValueError(
                    f"{files.describe(name)} is {data.dtype}, but {scheme.where} is missing"
                )
            if scales is None:
                raise ValueError(f"{files.describe(name)} is {data.dtype}, but has no scales")
            format = _format_of(files, name, scales, shape, transposed)
        if format == "fp8":
            scales, global_scale = None, scales
        if format == "nvfp4" and global_scale is None:
            raise ValueError(f"{files.describe(name)} has no {' or '.join(_GLOBAL_SCALES)}")
        if format == "int4" and scales is not None:
            count = files.view(scales).shape[-1]
            fitting = (size for size in (32, 64, 128) if ceil_div(shape[-1], size) == count)
            group_size = scheme.int4_group_size or next(fitting, 32)
        input_scale = _companion(files, stem, _INPUT_SCALES)
        stored = cls(
            files, shape, transposed, format, group_size, name, scales, global_scale, input_scale
        )
        stored._check_shapes()
        return stored

    @property
    def kind(self) -> tuple[str | None, int | None, bool]:
        """Weights of one kind can share a stack."""
        return self.format, self.group_size, self.input_scale is not None

    def read(self, expert: int | None, rows: range, columns: range) -> Operand:
        """Copies these rows and columns, and at most the rest of their scale blocks."""
        if self.format is None:
            return self._copy(self._data(), expert, rows, columns)
        info = FORMATS[self.format]
        block_rows, block_columns = self.block
        if block_rows > 1 and rows.step > 1:
            raise ValueError(f"{self.files.describe(self.data)} interleaves rows within a block")
        tall = rows if block_rows == 1 else widened(rows, block_rows, self.shape[-2])
        wide = widened(columns, max(block_columns, 1), self.shape[-1])
        data = self._copy(self._data(), expert, tall, _divided(wide, info.per_item))
        scales = global_scale = None
        if self.scales is not None:
            blocks = _divided(wide, block_columns) if block_columns else range(1)
            scales = self._copy(self._scales(), expert, _divided(tall, block_rows), blocks)
            scales = self._with_our_type(scales)
        if self.global_scale is not None:
            global_scale = self._multiplier(self.global_scale, expert)
        if self.format == "int4":
            data ^= 0x88  # stored as value + 8
        window = QTensor(self.format, data, scales, global_scale, group_size=self.group_size)
        window = window.narrow(0, rows.start - tall.start, len(rows))
        return window.narrow(1, columns.start - wide.start, len(columns))

    def read_input_scale(self, expert: int | None) -> Tensor | None:
        return None if self.input_scale is None else self._multiplier(self.input_scale, expert)

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns under one scale; 0 columns stand for all."""
        info = FORMATS[self.format or "bf16"]
        return info.block_rows, self.group_size or info.block_columns

    def _data(self) -> Tensor:
        data = self.files.view(self.data)
        if self.data.endswith("blocks") and data.ndim > 2:
            return data.flatten(-2)
        if self.format == "int4":
            data = data.view(torch.uint8)
        return data.mT if self.transposed and data.ndim > 1 else data

    def _scales(self) -> Tensor:
        assert self.scales is not None
        scales = self.files.view(self.scales)
        if self.format == "fp8_row":
            return scales.reshape(*self.shape[:-1], 1)
        return scales.mT if self.transposed and scales.ndim > 1 else scales

    def _copy(self, whole: Tensor, expert: int | None, rows: range, columns: range) -> Tensor:
        matrix = whole if expert is None else whole[expert]
        part = matrix[rows.start : rows.stop : rows.step, columns.start : columns.stop]
        return self.files.copy(part)

    def _multiplier(self, name: str, expert: int | None) -> Tensor:
        values = self.files.view(name).flatten()
        value = self.files.copy(values[expert or 0 if len(values) > 1 else 0]).float()
        return 1 / value if name.endswith("global_scale") else value

    def _with_our_type(self, scales: Tensor) -> Tensor:
        assert self.format is not None
        dtype = FORMATS[self.format].scale_dtype
        if dtype == torch.float32:
            return scales.float()
        if dtype != torch.bfloat16 or scales.dtype == dtype:
            return scales
        warnings.warn(
            f"{self.files.source}: INT4 scales are {scales.dtype}; narrowmm keeps them in BF16, "
            "which changes each by up to 0.4%",
            stacklevel=2,
        )
        return scales.to(dtype)

    def _check_shapes(self) -> None:
        *batch, rows, columns = self.shape
        items = ceil_div(columns, FORMATS[self.format or "bf16"].per_item)
        if self.format == "int4":
            items = round_up(items, 4)
        self._check_shape(self.data, self._data(), (*batch, rows, items))
        block_rows, block_columns = self.block
        if self.format and self.scales and block_columns:
            blocks = (ceil_div(rows, block_rows), ceil_div(columns, block_columns))
            self._check_shape(self.scales, self._scales(), (*batch, *blocks))
        for name in (self.global_scale, self.input_scale):
            if name is not None and self.files.view(name).numel() not in (1, *batch):
                shape = list(self.files.view(name).shape)
                raise ValueError(
                    f"{self.files.describe(name)} has shape {shape}, expected one value per matrix"
                )

    def _check_shape(self, name: str, tensor: Tensor, expected: tuple[int, ...]) -> None:
        if tensor.shape != expected:
            raise ValueError(
                f"{self.files.describe(name)} has shape {list(self.files.view(name).shape)}, which "
                f"does not fit {self.format or 'unquantised'} weights {list(self.shape)}, the "
                "shape that config.json gives"
            )


def _divided(cut: range, block: int) -> range:
    return cut if block == 1 else range(cut.start // block, ceil_div(cut.stop, block))


def _format_of(
    files: Files, data_name: str, scales_name: str, shape: tuple[int, ...], transposed: bool
) -> str:
    data, scales = files.view(data_name), files.view(scales_name)
    if data.dtype == torch.uint8 and scales.dtype == torch.float8_e4m3fn:
        return "nvfp4"
    if data.dtype == torch.uint8 and scales.dtype in _EXPONENTS:
        return "mxfp4"
    if data.dtype == torch.int32 and scales.dtype in _FLOATS and not transposed:
        return "int4"
    if data.dtype == torch.float8_e4m3fn and scales.dtype == torch.uint8:
        return "mxfp8"
    if data.dtype == torch.float8_e4m3fn and scales.dtype in (*_FLOATS, torch.float8_e8m0fnu):
        *batch, rows, columns = shape
        sizes = list(scales.shape)
        if transposed and len(sizes) == len(shape):
            sizes[-2:] = sizes[:-3:-1]
        if sizes == [*batch, ceil_div(rows, 128), ceil_div(columns, 128)]:
            return "fp8_block"
        if scales.numel() in (1, *batch):
            return "fp8"
        if sizes in ([*batch, rows], [*batch, rows, 1]):
            return "fp8_row"
    raise ValueError(
        f"{files.describe(data_name)} is {data.dtype} with {scales.dtype} scales of shape "
        f"{list(scales.shape)}: an unknown scheme for weights {list(shape)}"
    )


def _refuse_unsupported(files: Files, stem: str) -> None:
    for ending in _UNSUPPORTED:
        name = _companion(files, stem, (ending,))
        if name is None:
            continue
        values = files.view(name)
        # Some producers also save the zeros of a symmetric scheme, or groups in their own order.
        if values.is_meta or (ending == "weight_zero_point" and not values.float().any()):
            continue
        if ending == "weight_g_idx" and bool((values.diff() >= 0).all()):
            continue
        raise ValueError(
            f"{files.describe(name)} belongs to an unsupported scheme: zero points, reordered "
            "groups and smoothing scales cannot be run"
        )
