"""Packed weights in bytes that the caller owns.

Each matrix takes one row of bytes, which holds all of it, so copying a row moves an expert:

    [ packed codes and scales | zeros | global scale, 16 bytes | label, 112 bytes ]

The label is the arrangement as text. It lets wrap_packed() take nothing on trust.
"""

import json

import torch
from torch import Tensor

from narrowmm._native.checks import check_shape, check_type
from narrowmm._native.formats import FORMATS, PACKED_MARKS, round_up
from narrowmm._tensor.arrangement import Arrangement
from narrowmm._tensor.qtensor import QTensor

_FOOTER_BYTES = 128
_LABEL_BYTES = 112
_ALIGNMENT_BYTES = 16


def row_bytes(matrix_bytes: int) -> int:
    return round_up(matrix_bytes, _FOOTER_BYTES) + _FOOTER_BYTES


def has_aligned_rows(rows: Tensor) -> bool:
    steps = [step for step, count in zip(rows.stride()[:-1], rows.shape, strict=False) if count > 1]
    apart = rows.stride(-1) == 1 and all(step >= rows.shape[-1] for step in steps)
    return apart and not any(number % _ALIGNMENT_BYTES for number in (rows.data_ptr(), *steps))


def check_bytes(function: str, argument: str, rows: Tensor) -> None:
    check_type(function, argument, rows, Tensor)
    if rows.dtype != torch.uint8 or rows.ndim == 0:
        raise ValueError(
            f"{function}: {argument} is {rows.dtype} {list(rows.shape)}, expected torch.uint8 "
            "[..., packed_size()]"
        )
    if not has_aligned_rows(rows):
        raise ValueError(
            f"{function}: {argument} has strides {list(rows.stride())} and offset "
            f"{rows.storage_offset()}, expected separate, contiguous rows that start at multiples "
            f"of {_ALIGNMENT_BYTES} bytes"
        )


def labelled(rows: Tensor, arrangement: Arrangement, matrix_bytes: int) -> QTensor:
    """Writes the footers of `rows`, and returns the weights that are yet to be written there."""
    fields = [arrangement.format, arrangement.block_columns, arrangement.layout, arrangement.size]
    fields += [arrangement.row_phase, arrangement.column_phase, matrix_bytes]
    label = json.dumps(fields).encode().ljust(_LABEL_BYTES)
    rows[..., matrix_bytes:] = 0
    rows[..., -_LABEL_BYTES:].copy_(torch.tensor(list(label), dtype=torch.uint8, device="cpu"))
    return _view(rows, arrangement, matrix_bytes)


def wrap_packed(data: Tensor) -> QTensor:
    """The weights that pack(w, out=data) left in these bytes. Copies nothing.

    `data` may be a copy of those bytes, on any device, with its matrices selected or reordered.
    Bytes from a version with another layout are refused. That check waits for the device.
    """
    check_bytes("wrap_packed", "data", data)
    if data.is_meta or data.numel() == 0:
        raise ValueError("wrap_packed: data holds no bytes, expected some from pack(w, out=data)")
    labels = data[None, ..., -_LABEL_BYTES:].cpu().flatten(0, -2)
    try:
        fields = json.loads(bytes(labels[0].tolist()))
        format, width, layout, (rows, columns), row_phase, column_phase, matrix_bytes = fields
        arrangement = Arrangement(
            FORMATS[format].name, width, layout, "linear", (rows, columns), row_phase, column_phase
        )
        mark, expected = PACKED_MARKS[layout], row_bytes(matrix_bytes)
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            "wrap_packed: data does not end with a label of this version of narrowmm, expected "
            "bytes from pack(w, out=data); pack the weights anew"
        ) from None
    check_shape("wrap_packed", "data", data.shape, (*data.shape[:-1], expected))
    if (labels != labels[0]).any():
        raise ValueError(
            "wrap_packed: the matrices in data differ in format, shape or layout, expected all to "
            "be packed alike; wrap each kind by itself"
        )
    # The two lowest bits of a mark are the row's own.
    if (data[..., matrix_bytes - 1] >> 2 != mark >> 2).any():
        raise ValueError(
            "wrap_packed: data was packed by a version of narrowmm with another layout; pack the "
            "weights anew"
        )
    return _view(data, arrangement, matrix_bytes)


def _view(rows: Tensor, arrangement: Arrangement, matrix_bytes: int) -> QTensor:
    parts = {"data": rows[..., :matrix_bytes]}
    if FORMATS[arrangement.format].has_global_scale:
        parts["global_scale"] = rows[..., -_FOOTER_BYTES:].view(torch.float32)[..., 0]
    return QTensor._of(arrangement, parts)
