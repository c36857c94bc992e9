"""Other libraries' weight and scale layouts, and structured sparsity.

Every function that takes weights takes them in any of these layouts, for one matrix [N, K]:

    row_major      data [N, K]: K-major, as checkpoints store it
    column_major   data [K, N]: MN-major
    block_major    data [row bytes / 128, N, 128 bytes]
    sparse         data [N, K / 2] and metadata [N, K / 8]: 2:4. For 4-bit values the same in
                   pairs (4:8), with metadata [N, K / 16]

Rows may be shuffled within runs of 16 or 32, and scales may be tiled as "128x4" or "8x4".
"""

from torch import Tensor

from narrowmm._native.checks import check_choice, check_shape, check_type, refuse_unused
from narrowmm._native.formats import FORMATS, member_of
from narrowmm._tensor.arrangement import MATRIX_DIMS, SCALE_TILE_ROWS, Arrangement
from narrowmm._tensor.packing import rearranged
from narrowmm._tensor.parts import checked_parts
from narrowmm._tensor.qtensor import Operand, QTensor, as_qtensor, unwrapped
from narrowmm._tensor.sparse import compress, prune

__all__ = ["compress", "convert", "prune", "wrap"]

_DENSE = ("row_major", "column_major", "block_major")


def convert(
    w: Operand, *, layout: str = "row_major", scale_layout: str = "linear", shuffle: int = 0
) -> Operand:
    """Copies `w` into another layout, unchanged in value.

    The defaults give the layout of checkpoints, so convert(w) unpacks, unshuffles and expands.
    """
    q = as_qtensor("convert", "w", w)
    check_choice("convert", "layout", layout, _DENSE)
    size = (q.shape[-2], q.shape[-1])
    arrangement = _arrange("convert", q._arrangement.plain(), layout, scale_layout, shuffle, size)
    return unwrapped(rearranged(q, arrangement))


def wrap(
    format: str,
    data: Tensor,
    scales: Tensor | None = None,
    global_scale: Tensor | float | None = None,
    *,
    size: tuple[int, int],
    layout: str = "row_major",
    scale_layout: str = "linear",
    shuffle: int = 0,
    metadata: Tensor | None = None,
    zero_points: Tensor | None = None,
    group_size: int | None = None,
) -> QTensor:
    """Like QTensor(), for tensors that are already in another layout.

    `size` is (N, K). `format` may also be "bf16" or "fp16". Tiled scales may have any shape.
    """
    check_choice("wrap", "format", format, list({each.family: None for each in FORMATS.values()}))
    scale_dtype, has_zeros = getattr(scales, "dtype", None), zero_points is not None
    info, width = member_of("wrap", FORMATS[format], group_size, scale_dtype, has_zeros)
    check_choice("wrap", "layout", layout, (*_DENSE, "sparse"))
    check_type("wrap", "data", data, Tensor)
    base = Arrangement(info.name, width)
    rows, columns = size
    arrangement = _arrange("wrap", base, layout, scale_layout, shuffle, (rows, columns))
    leading = data.shape[: -MATRIX_DIMS[layout]]
    check_shape("wrap", "data", data.shape, (*leading, *arrangement.data_shape(rows, columns)))
    if scale_layout != "linear" and isinstance(scales, Tensor):
        expected = (*leading, *arrangement.scales_shape(rows, columns))
        if scales.numel() == leading.numel() * expected[-1]:
            scales = scales.reshape(expected)
        if isinstance(zero_points, Tensor) and zero_points.numel() == scales.numel():
            zero_points = zero_points.reshape(scales.shape)
    parts = checked_parts("wrap", arrangement, data, scales, global_scale, zero_points)
    if layout != "sparse":
        refuse_unused("wrap", "on dense weights", metadata=metadata)
    elif not isinstance(metadata, Tensor):
        raise TypeError(f"wrap: metadata is {metadata!r}, expected a Tensor for sparse weights")
    else:
        expected = (*leading, rows, columns // (8 * info.per_item))
        check_shape("wrap", "metadata", metadata.shape, expected)
        parts["metadata"] = metadata
    return QTensor._of(arrangement, parts)


def _arrange(
    function: str,
    base: Arrangement,
    layout: str,
    scale_layout: str,
    shuffle: int,
    size: tuple[int, int],
) -> Arrangement:
    info = FORMATS[base.format]
    tileable = info.scale_dtype is not None and info.block_rows == 1 and base.block_columns
    check_choice(
        function, "scale_layout", scale_layout, list(SCALE_TILE_ROWS) if tileable else ["linear"]
    )
    check_choice(function, "shuffle", shuffle, (0, 16, 32) if layout in _DENSE else (0,))
    multiple = shuffle or (info.per_item if layout == "column_major" else 1)
    if size[0] % multiple:
        raise ValueError(f"{function}: N is {size[0]}, expected a multiple of {multiple}")
    arrangement = base._replace(layout=layout, scale_layout=scale_layout, shuffle=shuffle)
    return arrangement if arrangement.is_plain() else arrangement._replace(size=size)
