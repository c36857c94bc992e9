"""The number formats, as the compiled library describes them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from narrowmm._native.call import ask
from narrowmm._native.library import FLOAT_DTYPES, FLOAT_FORMATS

_DTYPES = {
    **FLOAT_DTYPES,
    "e4m3": torch.float8_e4m3fn,
    "byte": torch.uint8,
    "signed_byte": torch.int8,
}
WHOLE_ROW = -1  # as a group size, in the convention of GPTQ
GROUP_SIZES = (32, 64, 128, WHOLE_ROW)


@dataclass(frozen=True)
class Format:
    name: str
    family: str  # the name for users, which leaves out the scales' type, blocks and zero points
    bits: int
    data_dtype: torch.dtype
    scale_dtype: torch.dtype | None
    block_rows: int
    block_columns: int  # 0 if one scale spans the row
    takes_group_size: bool
    has_global_scale: bool
    has_zero_points: bool
    has_search: bool
    is_packable: bool
    has_packed8: bool
    tokens: tuple[str, ...]  # that weights in this format can meet
    natural_tokens: str  # that they do, unless a user chooses
    # For codes that FP8 tensor cores take: "tensor", "row", "group" or "block" shares a scale.
    fp8_scaling: str

    @property
    def is_float(self) -> bool:
        return self.name in FLOAT_DTYPES

    @property
    def per_item(self) -> int:
        """How many elements one item of `data` holds."""
        return 2 if self.bits == 4 else 1


def _read_format(fields: dict[str, Any]) -> Format:
    fields["data_dtype"] = _DTYPES[fields["data_dtype"]]
    fields["scale_dtype"] = _DTYPES.get(fields["scale_dtype"])
    fields["tokens"] = tuple(fields["tokens"])
    return Format(**fields)


_LISTED = ask("formats")
FORMATS: dict[str, Format] = {each["name"]: _read_format(each) for each in _LISTED["formats"]}
QUANTIZED = tuple(dict.fromkeys(each.family for each in FORMATS.values() if not each.is_float))
FP8_FORMATS = {each.fp8_scaling: each.family for each in FORMATS.values() if each.fp8_scaling}
PACKED8_TOKENS: str = _LISTED["packed8_tokens"]
# For each packed layout, the last byte of a matrix, without its lowest bit.
PACKED_MARKS: dict[str, int] = _LISTED["packed_marks"]
# The most "rows", "columns", "depth" (a GEMM's K), "batches", "experts", "top_k",
# "shared_experts" and "tile_rows".
LIMITS: dict[str, int] = _LISTED["limits"]


def check_size(function: str, argument: str, shape: Sequence[int]) -> None:
    """Refuses [..., columns] past the limits. Call it before taking memory for that shape."""
    # Tracing takes no memory, and a comparison would narrow a dynamic size. C++ checks the call.
    if torch.compiler.is_compiling() or not len(shape):
        return
    if math.prod(shape[:-1]) > LIMITS["rows"] or shape[-1] > LIMITS["columns"]:
        raise ValueError(
            f"{function}: {argument} has shape {list(shape)}, expected at most {LIMITS['rows']} "
            f"rows in all and {LIMITS['columns']} columns"
        )


def quantized_format(function: str, argument: str, name: str) -> Format:
    if not isinstance(name, str) or name not in QUANTIZED:
        raise ValueError(
            f"{function}: {argument} is {name!r}, expected one of {', '.join(QUANTIZED)}. "
            "BF16 and FP16 need no format: pass plain tensors."
        )
    return FORMATS[name]


def float_format(function: str, argument: str, dtype: torch.dtype) -> str:
    if dtype not in FLOAT_FORMATS:
        raise TypeError(
            f"{function}: {argument} is {dtype!r}, expected torch.float32, torch.bfloat16 or "
            "torch.float16"
        )
    return FLOAT_FORMATS[dtype]


def member_of(
    function: str,
    family: Format,
    group_size: int | None,
    scale_dtype: torch.dtype | None = None,
    has_zero_points: bool = False,
) -> tuple[Format, int]:
    """The format of that family for such scales, or else the nearest, and its columns per scale."""
    members = [each for each in FORMATS.values() if each.family == family.family]
    if group_size is not None:
        _check_group_size(function, family, group_size, [each.block_columns for each in members])
        members = [
            each for each in members if each.takes_group_size or each.block_columns == group_size
        ]
    members = [each for each in members if each.has_zero_points == has_zero_points] or members
    info = next((each for each in members if each.scale_dtype == scale_dtype), members[0])
    if group_size is None:
        return info, info.block_columns
    return info, 0 if group_size == WHOLE_ROW else int(group_size)


def _check_group_size(function: str, family: Format, group_size: int, fixed: list[int]) -> None:
    if not family.takes_group_size and len(fixed) == 1:
        raise ValueError(
            f"{function}: group_size is {group_size}, expected None: group_size has no effect on "
            f"{family.name}, whose scale blocks have a fixed size"
        )
    if group_size not in (GROUP_SIZES if family.takes_group_size else fixed):
        whole_row = f", or {WHOLE_ROW} for a whole row" if family.takes_group_size else ""
        raise ValueError(
            f"{function}: group_size is {group_size!r}, expected 32, 64 or 128{whole_row}"
        )


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size
