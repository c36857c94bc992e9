"""FlashInfer's quantisers. All return scales as uint8, and all are always batch-invariant."""

import torch
from torch import Tensor

from narrowmm._native.call import run
from narrowmm._native.checks import check_choice, check_int, refuse_unused
from narrowmm._native.formats import FORMATS, check_size, round_up
from narrowmm._native.library import FLOAT_FORMATS
from narrowmm._tensor.arrangement import SCALE_TILE_ROWS, Arrangement
from narrowmm._tensor.qtensor import QTensor
from narrowmm.compat._enums import SCALE_LAYOUTS, SfLayout, number_of
from narrowmm.compat._layouts import shuffle_matrix_a, shuffle_matrix_sf_a, tile_scales
from narrowmm.compat._views import checked, one_float

_FLOATS = tuple(FLOAT_FORMATS)
# Upstream's implementations of one result.
_BACKENDS = ("auto", "cuda", "cute-dsl", "cake")
_FP32 = torch.finfo(torch.float32)


def fp4_quantize(
    input: Tensor,
    global_scale: Tensor | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    nvfp4_4over6: None = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns codes [..., K / 2] and scales [padded rows, padded blocks]: NVFP4, or MXFP4.

    NVFP4's `global_scale` encodes (2688 / amax) unless it is inversed: one value, or one a row.
    """
    function = "fp4_quantize"
    check_choice(function, "backend", backend, _BACKENDS)
    refuse_unused(function, "here", nvfp4_4over6=nvfp4_4over6)
    if sf_vec_size != (32 if sf_use_ue8m0 else 16):
        raise ValueError(
            f"{function}: sf_vec_size is {sf_vec_size}, expected 32 with UE8M0 scales, else 16"
        )
    if is_sf_8x4_layout and not is_sf_swizzled_layout:
        raise ValueError(f"{function}: is_sf_8x4_layout is set, expected is_sf_swizzled_layout too")
    layout = ("8x4" if is_sf_8x4_layout else "128x4") if is_sf_swizzled_layout else "linear"
    floats(function, "input", input)
    column_major = input.ndim > 1 and input.stride(-2) == 1 and input.stride(-1) != 1
    rows = input.mT if column_major else input
    if sf_use_ue8m0:
        data, scales = _quantize(function, rows, "mxfp4", layout, enable_pdl)
    else:
        scale = input.new_ones(1) if global_scale is None else global_scale
        scale = checked(function, "global_scale", scale, _FLOATS)
        scale = scale.to(input.device, torch.float32)
        encodes = not is_global_scale_inversed
        data, scales = _quantize(function, rows, "nvfp4", layout, enable_pdl, scale, encodes)
    return (data.mT, scales.T) if column_major else (data, scales)


def nvfp4_quantize(
    a: Tensor,
    a_global_sf: Tensor | float,
    sfLayout: int = SfLayout.layout_128x4,
    do_shuffle: bool = False,
    sf_vec_size: int = 16,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    per_token_activation: bool = False,
    expanded_idx_to_permuted_idx: Tensor | None = None,
    out_scale: Tensor | None = None,
    nvfp4_4over6: None = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, ...]:
    """fp4_quantize() to NVFP4. `do_shuffle` makes the b of mm_fp4(backend="trtllm").

    With `per_token_activation`, a row decodes by its amax times `a_global_sf` (1 / 2688), and those
    factors come third, times `out_scale`.
    """
    function = "nvfp4_quantize"
    layout = number_of(function, "sfLayout", sfLayout, (0,) if do_shuffle else (0, 1, 2))
    check_choice(function, "sf_vec_size", sf_vec_size, (16,))
    refuse_unused(function, "here", expanded_idx_to_permuted_idx=expanded_idx_to_permuted_idx)
    refuse_unused(function, "here", nvfp4_4over6=nvfp4_4over6)
    if not per_token_activation:
        refuse_unused(function, "without per_token_activation", out_scale=out_scale)
    floats(function, "a", a)
    if not isinstance(a_global_sf, Tensor) and not _FP32.tiny <= a_global_sf <= _FP32.max:
        raise ValueError(
            f"{function}: a_global_sf is {a_global_sf}, expected a positive, finite FP32 number"
        )
    scale = torch.as_tensor(a_global_sf, dtype=torch.float32, device=a.device)
    if per_token_activation:
        scale = (a.abs().amax(-1).flatten().float() * scale).clamp_min(_FP32.tiny)
    flags = (layout != 2 and not do_shuffle, layout == 1, per_token_activation)
    data, scales = fp4_quantize(a, scale, 16, False, *flags, enable_pdl, backend)
    if do_shuffle:
        data = shuffle_matrix_a(data, 128)
        scales = shuffle_matrix_sf_a(scales, 128).view(-1, round_up(scales.shape[1], 4))
        if per_token_activation:
            scale = shuffle_matrix_a(scale[:, None], 128).flatten()
    if out_scale is not None:
        scale = scale * one_float(function, "out_scale", out_scale)
    return (data, scales, scale) if per_token_activation else (data, scales)


def mxfp4_quantize(
    a: Tensor,
    backend: str = "auto",
    enable_pdl: bool | None = None,
    sfLayout: int = SfLayout.layout_128x4,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """fp4_quantize() to MXFP4."""
    layout = number_of("mxfp4_quantize", "sfLayout", sfLayout, (0, 1, 2))
    return fp4_quantize(a, None, 32, True, layout != 2, layout == 1, False, enable_pdl, backend)


def mxfp8_quantize(
    input: Tensor,
    is_sf_swizzled_layout: bool = True,
    alignment: int = 32,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    sf_swizzle_layout: int | None = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns E4M3 codes, with K padded to a multiple of `alignment`, and flat scales."""
    function = "mxfp8_quantize"
    check_choice(function, "backend", backend, _BACKENDS)
    check_int(function, "alignment", alignment, 1)
    if sf_swizzle_layout is None:
        sf_swizzle_layout = 0 if is_sf_swizzled_layout else 2
    layout = SCALE_LAYOUTS[number_of(function, "sf_swizzle_layout", sf_swizzle_layout, (0, 1, 2))]
    padding = -floats(function, "input", input).shape[-1] % alignment
    if padding:
        check_size(function, "input, padded to alignment,", (input.shape[-1] + padding,))
        input = torch.nn.functional.pad(input, (0, padding))
    data, scales = _quantize(function, input, "mxfp8", layout, enable_pdl)
    return data, scales.flatten()


def floats(function: str, name: str, value: Tensor) -> Tensor:
    """Checks a quantiser's input, before memory is taken for it."""
    check_size(function, name, checked(function, name, value, _FLOATS).shape)
    return value


def _quantize(
    function: str,
    input: Tensor,
    format: str,
    scale_layout: str,
    enable_pdl: bool | None,
    global_scale: Tensor | None = None,
    encodes: bool = False,
) -> tuple[Tensor, Tensor]:
    """All leading dimensions count as rows of one matrix."""
    info = FORMATS[format]
    if input.ndim < 2 or input.shape[-1] % info.block_columns:
        raise ValueError(
            f"{function}: input has shape {list(input.shape)}, expected [..., M, K] with K a "
            f"multiple of {info.block_columns}"
        )
    x = input.flatten(0, -2)
    rows, columns = x.shape
    per_row = global_scale is not None and global_scale.numel() != 1
    if per_row and global_scale is not None and global_scale.numel() != rows:
        raise ValueError(
            f"{function}: global_scale has shape {list(global_scale.shape)}, expected one value, "
            f"or one for each of the {rows} rows"
        )
    linear = Arrangement(format, info.block_columns)
    wanted = linear
    blocks = columns // info.block_columns
    if scale_layout != "linear":
        wanted = linear._replace(scale_layout=scale_layout)
        blocks = round_up(blocks, 4)

    # A global scale belongs to a matrix, so rows with their own are quantised as one each.
    arrangement = linear if per_row else wanted
    parts = {
        "data": x.new_empty((rows, columns // info.per_item), dtype=info.data_dtype),
        "scales": x.new_empty(arrangement.scales_shape(rows, columns), dtype=info.scale_dtype),
    }
    out = QTensor._of(arrangement, parts)
    arguments = {"x": x, "out": out, "dependent_launch": enable_pdl}
    if global_scale is not None:
        arguments |= {"out_global_scale": global_scale.flatten(), "encodes": encodes}
    if per_row:
        arguments |= {"x": x[:, None], "out": out._map(lambda part: part[:, None])}
    run("quantize", arguments)
    if arrangement != wanted:
        parts["scales"] = tile_scales(
            parts["scales"].view(torch.uint8), SCALE_TILE_ROWS[scale_layout]
        )
    scales = parts["scales"].view(torch.uint8)
    return (
        parts["data"].view(*input.shape[:-1], columns // info.per_item),
        scales.view(round_up(rows, SCALE_TILE_ROWS[scale_layout]), blocks),
    )
