"""The number formats, as the compiled library describes them."""

import json
from dataclasses import dataclass

import torch

from narrowmm._native.library import FLOAT_DTYPES, FLOAT_FORMATS, query_op

_DTYPES = {**FLOAT_DTYPES, "e4m3": torch.float8_e4m3fn, "byte": torch.uint8}


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    data_dtype: torch.dtype
    scale_dtype: torch.dtype | None
    block_rows: int
    block_columns: int  # 0 if one scale spans the row
    takes_group_size: bool
    has_global_scale: bool

    @property
    def is_float(self) -> bool:
        return self.name in FLOAT_DTYPES

    @property
    def per_item(self) -> int:
        """How many elements one item of `data` holds."""
        return 2 if self.bits == 4 else 1


def _read_formats() -> dict[str, Format]:
    formats = {}
    for fields in json.loads(query_op([], [], "", "formats")):
        fields["data_dtype"] = _DTYPES[fields["data_dtype"]]
        fields["scale_dtype"] = _DTYPES.get(fields["scale_dtype"])
        formats[fields["name"]] = Format(**fields)
    return formats


FORMATS = _read_formats()
QUANTIZED = tuple(name for name, info in FORMATS.items() if not info.is_float)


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


def block_columns(function: str, info: Format, group_size: int | None) -> int:
    """The columns under one scale, after checking `group_size`."""
    if group_size is None:
        return info.block_columns
    if not info.takes_group_size:
        raise ValueError(
            f"{function}: group_size is {group_size}, expected None: the scale blocks of "
            f"{info.name} have a fixed size"
        )
    if group_size not in (32, 64, 128):
        raise ValueError(f"{function}: group_size is {group_size!r}, expected 32, 64 or 128")
    return int(group_size)


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size
