"""Weights as upstream's callers prepare them: read in place, or packed once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowmm._native.checks import check_choice, check_int, check_shape, check_type, refuse_unused
from narrowmm._native.formats import FORMATS, round_up
from narrowmm._tensor.arrangement import Arrangement
from narrowmm._tensor.packing import packed
from narrowmm._tensor.qtensor import QTensor
from narrowmm.compat._layouts import stored_rows
from narrowmm.compat._views import block_scales, check_dims, checked, codes, scale_buffer

_FORMATS = ("bf16", "fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4", "int4")
_FP4_FORMATS = ("nvfp4", "mxfp4")


class Storage(NamedTuple):
    """What a call assumes of its weights that their shapes cannot tell."""

    format: str
    shuffled: bool = True
    gated: bool = False


class Projection(NamedTuple):
    weights: QTensor
    bias: Tensor | None  # by stored row


class PreparedWeights:
    """The result of prepare(): a copy of weights, scales and bias. A pickle packs it anew."""

    __module__ = "narrowmm.compat"

    def __init__(self, storage: tuple[Any, ...], projections: Sequence[tuple[Any, ...]]) -> None:
        self._storage = Storage(*storage)
        self._projections = [Projection(*each) for each in projections]

    def __reduce__(self) -> tuple[Any, ...]:
        return PreparedWeights, ((*self._storage,), [(*each,) for each in self._projections])

    def __repr__(self) -> str:
        parts = ", ".join(repr(projection.weights) for projection in self._projections)
        return f"PreparedWeights({parts})"


Weights = Tensor | PreparedWeights


def prepare(
    weights: Tensor,
    scales: Tensor | None = None,
    *,
    format: str,
    shuffled: bool,
    gated: bool = False,
    bias: Tensor | None = None,
    valid_shape: tuple[int, int] | None = None,
) -> PreparedWeights:
    """Packs one GEMM's weights, as a compatible call takes them, into the fastest layout.

    Give the result to the call in place of the weights, with None for their scales and bias.

    Args:
        weights: [N, K], [experts, N, K] or block-major [experts, blocks, N, 128 bytes].
        scales: their block scales: in 128x4, or linear for fp8_block.
        format: bf16, fp8, fp8_block, mxfp8, mxfp4, nvfp4 or int4.
        shuffled: whether the rows went through shuffle_matrix_a().
        gated: the rows hold both up and gate, as a gated layer's gemm1_weights do.
        bias: FP32 [experts, N], in the order of the rows.
        valid_shape: for a call with valid_hidden_size or valid_intermediate_size, the (N, K) of
            one projection without its padding.
    """
    check_choice("prepare", "format", format, _FORMATS)
    check_type("prepare", "weights", weights, Tensor)
    check_type("prepare", "shuffled", shuffled, bool)
    check_type("prepare", "gated", gated, bool)
    check_dims("prepare", "weights", weights, 2, 3, 4)
    storage = Storage(format, shuffled, gated)
    for size in valid_shape or ():
        check_int("prepare", "valid_shape", size, 1)
    names = ("weights", "scales", "bias")
    views = read_weights("prepare", names, (weights, scales, bias), storage, valid_shape)
    return PreparedWeights(storage, [_pack(view, weights) for view in views])


def _pack(view: Projection, source: Tensor) -> Projection:
    weights = view.weights
    if FORMATS[weights.format].has_global_scale:  # the real one is in each call's output scales
        ones = source.new_ones(weights.shape[:-2], dtype=torch.float32)
        weights = QTensor._of(weights._arrangement, weights._parts | {"global_scale": ones})
    weights = packed(weights, None)
    if weights.data.untyped_storage().data_ptr() == source.untyped_storage().data_ptr():
        weights = weights.clone()
    if view.bias is None:
        return Projection(weights, None)
    arrangement = view.weights._arrangement
    order = stored_rows(view.bias.shape[-1], arrangement.shuffle)
    bias = view.bias.detach()[
        ..., order[arrangement.first :: arrangement.step][: weights.shape[-2]]
    ]
    return Projection(weights, bias.contiguous())


def read_size(valid: int, padded: int) -> int:
    """Upstream reads the padding up to a multiple of 128, so it holds zeros. The rest may not."""
    return min(round_up(valid, 128), padded)


def _corner(view: Projection, valid_shape: tuple[int, int]) -> Projection:
    """The rows and columns that are read, in place."""
    arrangement, parts = view.weights._arrangement, view.weights._parts
    *leading, rows, columns = view.weights.shape
    size = (read_size(valid_shape[0], rows), read_size(valid_shape[1], columns))
    if size == (rows, columns):
        return view
    if arrangement.scale_layout != "linear":  # their padded shape gives their strides
        tiled_rows = round_up(rows * arrangement.step, 128)
        parts = parts | {"scales": parts["scales"].view(*(leading or [1]), tiled_rows, -1)}
    bias = None if view.bias is None else view.bias[..., : size[0] * arrangement.step]
    return Projection(QTensor._of(arrangement._replace(size=size), parts), bias)


def read_weights(
    function: str,
    names: tuple[str, str, str],
    tensors: Sequence[Any],
    storage: Storage,
    valid_shape: tuple[int, int] | None = None,
) -> list[Projection]:
    """Up and, if gated, gate. `names` are those of the tensors: weights, scales and bias."""
    weights, scales, bias = tensors
    if isinstance(weights, PreparedWeights):
        reason = "beside prepared weights, which hold what prepare() was given"
        refuse_unused(function, reason, **{names[1]: scales, names[2]: bias})
        if weights._storage != storage:
            raise ValueError(
                f"{function}: {names[0]} was prepared with {_describe(weights._storage)}, "
                f"expected {_describe(storage)}"
            )
        return weights._projections
    views = _views(function, names, tensors, storage)
    return views if valid_shape is None else [_corner(view, valid_shape) for view in views]


def fp4_format(weights: Any, scales: Any) -> str | None:
    """The one FP4 format that gives these weights so many scales, if there is one."""
    if isinstance(weights, PreparedWeights):
        return weights._storage.format if weights._storage.format in _FP4_FORMATS else None
    if not isinstance(weights, Tensor) or not isinstance(scales, Tensor) or weights.ndim != 3:
        return None
    experts, rows, row_bytes = weights.shape
    fitting = []
    for format in _FP4_FORMATS:
        tiled = Arrangement(format, FORMATS[format].block_columns, scale_layout="128x4")
        if experts * tiled.scales_shape(rows, 2 * row_bytes)[0] == scales.numel():
            fitting.append(format)
    return fitting[0] if len(fitting) == 1 else None


def _describe(storage: Storage) -> str:
    return f"format={storage.format}, shuffled={storage.shuffled}, gated={storage.gated}"


def _views(
    function: str, names: tuple[str, str, str], tensors: Sequence[Any], storage: Storage
) -> list[Projection]:
    weights, scales, bias = tensors
    data = codes(function, names[0], weights, storage.format)
    arrangement, size = _arrangement(function, names[0], data, storage)
    leading = data.shape[:1] if data.ndim > 2 else ()
    parts = {"data": data}
    if FORMATS[storage.format].scale_dtype is None:
        refuse_unused(function, f"on {storage.format}", **{names[1]: scales})
    else:
        shape = (*leading, *arrangement.scales_shape(*size))
        if storage.format == "fp8_block":
            parts["scales"] = block_scales(function, names[1], scales, storage.format)
            check_shape(function, names[1], scales.shape, shape)
        else:
            parts["scales"] = scale_buffer(
                function, names[1], scales, storage.format, shape, "128x4"
            )
    if bias is not None:
        checked(function, names[2], bias, (torch.float32,), (*leading, size[0]))
    if not storage.gated:
        return [Projection(QTensor._of(arrangement, parts), bias)]

    half = arrangement._replace(size=(size[0] // 2, size[1]))
    if storage.format != "fp8_block":
        interleaved = [half._replace(first=first, step=2) for first in (0, 1)]
        return [Projection(QTensor._of(rows, parts), bias) for rows in interleaved]
    halves = {name: part.chunk(2, dim=-2) for name, part in parts.items()}
    return [
        Projection(
            QTensor._of(half, {name: pair[index] for name, pair in halves.items()}),
            None if bias is None else bias.chunk(2, dim=-1)[index],
        )
        for index in (0, 1)
    ]


def _arrangement(
    function: str, name: str, data: Tensor, storage: Storage
) -> tuple[Arrangement, tuple[int, int]]:
    """Of all the stored rows, with their size in elements."""
    info = FORMATS[storage.format]
    deepseek = storage.format == "fp8_block"
    shuffle = (16 if deepseek else 32) if storage.shuffled else 0
    multiple = (256 if deepseek else shuffle or 2) if storage.gated else shuffle or 1
    rows, items = data.shape[-2:]
    if rows % multiple:
        raise ValueError(
            f"{function}: {name} has shape {list(data.shape)}, expected rows in multiples of "
            f"{multiple} for {_describe(storage)}"
        )
    layout = "row_major"
    if data.ndim == 4:
        block = (*data.shape[:-1], 128 // info.data_dtype.itemsize)
        check_shape(function, name, data.shape, block, ": a block is 128 bytes wide")
        layout, items = "block_major", items * data.shape[1]
    scale_layout = "linear" if deepseek or info.scale_dtype is None else "128x4"
    size = (rows, items * info.per_item)
    arrangement = Arrangement(
        storage.format, info.block_columns, layout, scale_layout, size, shuffle=shuffle
    )
    return arrangement, size
