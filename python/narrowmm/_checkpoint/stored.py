"""What all schemes share: one module's tensors, and the reading of a part of its weight."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NoReturn

import torch
from torch import Tensor

from narrowmm._checkpoint.files import Files
from narrowmm._native.formats import FORMATS, GROUP_SIZES, WHOLE_ROW, ceil_div, member_of, round_up
from narrowmm._tensor.qtensor import Operand, QTensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)

# What producers append to a module's name. A fused parameter of transformers has no ending.
DATA = ("weight", "weight_packed", "blocks", "")
SCALES = ("weight_scale", "weight_scale_inv", "scale_inv", "scales", "scale", "qscale_weight")
# It describes the module's input, so a run that does not quantise that may leave it unread.
CALIBRATION = ("input_scale", "input_global_scale", "activation_scale")


@dataclass(frozen=True)
class Declared:
    """What the checkpoint's settings say about one module."""

    method: str | None = None  # None if they name no quantisation at all
    quantizes_tokens: bool = False
    measures_tokens: bool = False  # so that an input scale, if one is stored, is a leftover
    # What only the scheme of this method understands.
    details: Mapping[str, object] = field(default_factory=dict)
    # Why the module cannot run, if it turns out to be stored quantised.
    objection: str | None = None


@dataclass
class Module:
    """A matrix [N, K], or one for each expert, and the tensors that are stored under its name."""

    files: Files
    stem: str
    names: dict[str, str]  # by their endings
    shape: tuple[int, ...]
    declared: Declared
    transposed: bool = False
    has_halves: bool = False  # gate, then up, which may each have scales of their own
    taken: set[str] = field(default_factory=set)

    def peek(self, *endings: str) -> Tensor | None:
        name = next((self.names[end] for end in endings if end in self.names), None)
        return None if name is None else self.files.view(name)

    def dtype(self, *endings: str) -> torch.dtype | None:
        tensor = self.peek(*endings)
        return None if tensor is None else tensor.dtype

    def take(self, *endings: str) -> str | None:
        """The name of the first of these tensors that is stored, which then counts as used."""
        ending = next((end for end in endings if end in self.names), None)
        if ending is None:
            return None
        self.taken.add(ending)
        return self.names[ending]

    def need(self, *endings: str) -> str:
        name = self.take(*endings)
        if name is None:
            raise ValueError(f"{self.files.source}: tensor {self.stem}.{endings[0]} is missing")
        return name


class Stored:
    """A module's weight in one scheme. The constructor takes its tensors and checks their shapes.

    Tensors are held by name, since a view keeps its whole file mapped.
    """

    # The endings of its tensors, beyond DATA, SCALES and CALIBRATION. CODES stand in for DATA.
    ENDINGS: tuple[str, ...] = ()
    CODES: tuple[str, ...] = ()
    format: str | None = None  # None for plain floating point
    group_size: int | None = None
    data: str

    @staticmethod
    def recognises(module: Module) -> bool:
        raise NotImplementedError

    def __init__(self, module: Module) -> None:
        self.module, self.files, self.shape = module, module.files, module.shape

    def read_blocks(self, expert: int | None, rows: range, columns: range) -> Operand:
        """Copies rows and columns that start where a scale block does."""
        raise NotImplementedError

    @cached_property
    def block(self) -> tuple[int, int]:
        """The rows and columns under one scale; 0 columns stand for all."""
        info, columns = member_of(self.data, FORMATS[self.format or "bf16"], self.group_size)
        return info.block_rows, columns

    @property
    def kind(self) -> tuple[object, ...]:
        """Weights of one kind can share a stack."""
        return self.format, self.group_size

    def read(self, expert: int | None, rows: range, columns: range) -> Operand:
        """Copies these rows and columns, and at most the rest of their scale blocks."""
        block_rows, block_columns = self.block
        if block_rows > 1 and rows.step > 1:
            self.refuse(self.data, "interleaves gate and up within a block of scales")
        tall = rows if block_rows == 1 else self.widened_rows(rows)
        wide = widened(columns, max(block_columns, 1), self.shape[-1])
        window = self.read_blocks(expert, tall, wide)
        window = window.narrow(0, rows.start - tall.start, len(rows))
        return window.narrow(1, columns.start - wide.start, len(columns))

    def whole(self) -> Operand:
        return self.read(None, range(self.shape[-2]), range(self.shape[-1]))

    def widened_rows(self, rows: range) -> range:
        return widened(rows, self.block[0], self.shape[-2])

    def oriented(self, name: str) -> Tensor:
        """A view with the rows, then the columns, last."""
        tensor = self.files.view(name)
        return tensor.mT if self.module.transposed and tensor.ndim > 1 else tensor

    def copy(self, whole: Tensor, expert: int | None, rows: range, columns: range) -> Tensor:
        matrix = whole if expert is None else whole[expert]
        part = matrix[rows.start : rows.stop : rows.step, columns.start : columns.stop]
        return self.files.copy(part)

    def finite(self, name: str, scales: Tensor) -> Tensor:
        if not scales.is_meta and not scales.float().isfinite().all():
            self.refuse(name, "gives a scale that is not finite")
        return scales

    def multiplier(self, name: str, expert: int | None, rows: range) -> Tensor:
        """The one scale of an expert's matrix, or of the half that has these rows."""
        values = _per_matrix(self.files, name, self.shape)
        values = values[min(expert or 0, len(values) - 1)]
        value = values[-1 if 2 * rows.start >= self.shape[-2] else 0]
        return self.finite(
            name, _as_multiplier(self.files, name, self.finite(name, self.files.copy(value)))
        )

    def groups_of(self, scales: str, count: int) -> int:
        """The group size of integer codes with so many scales in a row."""
        inferred = WHOLE_ROW if count == 1 else self.shape[-1] / max(count, 1)
        size = self.module.declared.details.get("group_size") or inferred
        if size not in GROUP_SIZES:
            self.refuse(scales, f"has groups of {size}, expected 32, 64, 128 or whole rows")
        return GROUP_SIZES[GROUP_SIZES.index(size)]

    def check_order(self, name: str | None) -> None:
        """`name` gives each column's group, if it is stored."""
        order = None if name is None else self.files.view(name)
        # compressed-tensors fills it with -1 until it reorders.
        if order is None or order.is_meta or (order == -1).all():
            return
        usual = torch.arange(self.shape[-1], device="cpu") // (self.block[1] or self.shape[-1])
        if order.shape[-1:] != usual.shape or (order != usual).any():
            self.refuse(
                str(name),
                "belongs to an unsupported scheme: its groups are reordered (desc_act, or "
                'actorder="group")',
            )

    def check_size(self, name: str | None) -> None:
        """`name` gives the rows and columns of packed codes, if it is stored."""
        size = None if name is None else self.files.view(name)
        expected = list(self.shape[-2:])
        if size is not None and not size.is_meta and size.flatten()[-2:].tolist() != expected:
            self.refuse(str(name), f"is {size.tolist()}, but config.json gives {expected}")

    def check_multiplier(self, name: str) -> None:
        if _per_matrix(self.files, name, self.shape).shape[1] > 1 + self.module.has_halves:
            self.refuse_shape(name)

    def check_shape(self, name: str, tensor: Tensor, rows: int, columns: int) -> None:
        if tensor.shape != (*self.shape[:-2], rows, columns):
            self.refuse_shape(name)

    def refuse_shape(self, name: str) -> NoReturn:
        self.refuse(
            name,
            f"has shape {list(self.files.view(name).shape)}, which does not fit "
            f"{self.format or 'unquantised'} weights {list(self.shape)}, the shape that "
            "config.json gives",
        )

    def refuse(self, name: str, why: str) -> NoReturn:
        raise ValueError(f"{self.files.describe(name)} {why}")


class BlockScaled(Stored):
    """Codes and block scales that lie as our own format's do."""

    format: str

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.data, self.scales = module.need(*DATA), module.need(*SCALES)
        # gpt-oss stores [..., N, K / 32, 16], although its 16-bit weights are transposed.
        self._is_in_blocks = self.data.endswith("blocks")
        module.transposed &= not self._is_in_blocks
        rows, columns = self.shape[-2:]
        self.check_shape(self.data, self._codes(), rows, ceil_div(columns, self._per_item))
        blocks = ceil_div(columns, self.block[1])
        self.check_shape(self.scales, self.oriented(self.scales), rows, blocks)

    def read_blocks(self, expert: int | None, rows: range, columns: range) -> Operand:
        codes = self.copy(self._codes(), expert, rows, divided(columns, self._per_item))
        scales = self.copy(
            self.oriented(self.scales), expert, rows, divided(columns, self.block[1])
        )
        self.finite(self.scales, as_numbers(scales))
        return QTensor(self.format, codes, scales, self.global_scale(expert, rows))

    def global_scale(self, expert: int | None, rows: range) -> Tensor | None:
        return None

    @property
    def _per_item(self) -> int:
        return FORMATS[self.format].per_item

    def _codes(self) -> Tensor:
        codes = self.oriented(self.data).view(FORMATS[self.format].data_dtype)
        return codes.flatten(-2) if self._is_in_blocks and codes.ndim > 2 else codes


def input_scales(module: Module) -> Tensor | None:
    """The calibrated scale of each matrix's input, or None unless all can be used.

    An expert that no token reached while calibrating has no scale, or zero, or NaN.
    """
    name = module.take(*CALIBRATION)
    if name is None or module.declared.measures_tokens:
        return None
    stored = module.files.copy(_per_matrix(module.files, name, module.shape))
    scales = _as_multiplier(module.files, name, stored)
    is_usable = scales.isfinite() & (scales >= torch.finfo(torch.float32).tiny)
    if not scales.is_meta and not is_usable.all():
        return None
    return scales.amax(1).expand(module.shape[:-2] or 1)


def as_numbers(scales: Tensor) -> Tensor:
    """Scales that are stored as bytes are powers of two."""
    return scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales


def widened(cut: range, block: int, size: int) -> range:
    """The whole blocks that a cut touches."""
    return range(cut.start - cut.start % block, min(round_up(cut.stop, block), size))


def divided(cut: range, block: int) -> range:
    return cut if block == 1 else range(cut.start // block, ceil_div(cut.stop, block))


def _per_matrix(files: Files, name: str, shape: tuple[int, ...]) -> Tensor:
    """A view with a row for each matrix, or one for all."""
    values = as_numbers(files.view(name))
    count = shape[0] if len(shape) > 2 and values.numel() > 1 else 1
    if not values.numel() or (count > 1 and values.shape[0] != count):
        raise ValueError(
            f"{files.describe(name)} has shape {list(values.shape)}, expected one value per matrix"
        )
    return values.reshape(count, -1)


def _as_multiplier(files: Files, name: str, values: Tensor) -> Tensor:
    """compressed-tensors' global scales divide."""
    values = values.float()
    if not name.endswith("global_scale"):
        return values
    listed = files.multipliers.get(name)
    if not isinstance(listed, float):
        return 1 / values
    exact = values.new_tensor(listed)
    return torch.where(1 / exact == values, exact, 1 / values)
