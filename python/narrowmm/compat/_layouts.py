"""The upstream helpers that put weights into the layouts of the trtllm kernels, at load time."""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn.functional import pad

from narrowmm.compat._views import checked

_IndexCache = dict[Hashable, Tensor]


def _row_numbers(name: str, matrix: Tensor, multiple: int) -> Tensor:
    if matrix.dim() != 2 or matrix.shape[0] % multiple:
        raise ValueError(
            f"{name} has shape {list(matrix.shape)}, "
            f"expected a matrix whose rows are a multiple of {multiple}"
        )
    return torch.arange(matrix.shape[0])


def stored_rows(rows: int, run: int) -> Tensor:
    """Where each row goes when rows are shuffled within runs of 16 or 32; 0 shuffles nothing."""
    numbers = torch.arange(rows)
    return numbers.view(-1, run // 8, 8).mT.flatten() if run else numbers


def get_reorder_rows_for_gated_act_gemm_row_indices(x: Tensor) -> Tensor:
    """The source of each row once the two halves of `x` are interleaved."""
    return _row_numbers("x", x, 2).view(2, -1).T.flatten()


def get_shuffle_matrix_a_row_indices(input_tensor: Tensor, epilogue_tile_m: int) -> Tensor:
    """The source of each row once `input_tensor` is shuffled."""
    run = 16 if epilogue_tile_m % 128 else 32
    return _row_numbers("input_tensor", input_tensor, run).view(-1, 8, run // 8).mT.flatten()


def get_shuffle_matrix_sf_a_row_indices(
    input_tensor: Tensor, epilogue_tile_m: int, num_elts_per_sf: int = 16
) -> Tensor:
    """The same for linear block scales, which move with their rows."""
    if num_elts_per_sf not in (16, 32):
        raise ValueError(f"num_elts_per_sf is {num_elts_per_sf}, expected 16 or 32")
    return get_shuffle_matrix_a_row_indices(input_tensor, epilogue_tile_m)


def reorder_rows_for_gated_act_gemm(x: Tensor) -> Tensor:
    """Turns [up; gate] into up 0, gate 0, up 1, gate 1 and so on."""
    return x[get_reorder_rows_for_gated_act_gemm_row_indices(x)]


def shuffle_matrix_a(input_tensor: Tensor, epilogue_tile_m: int) -> Tensor:
    """Shuffles rows within runs of 32 (epilogue tile 128) or 16 (tile 64)."""
    return input_tensor[get_shuffle_matrix_a_row_indices(input_tensor, epilogue_tile_m)]


def shuffle_matrix_sf_a(
    input_tensor: Tensor, epilogue_tile_m: int, num_elts_per_sf: int = 16
) -> Tensor:
    """Shuffles the rows of linear block scales, and lays them out as 128x4."""
    rows = get_shuffle_matrix_sf_a_row_indices(input_tensor, epilogue_tile_m, num_elts_per_sf)
    return block_scale_interleave(input_tensor[rows])


def block_scale_interleave(unswizzled_sf: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Linear scales [R, C] or [B, R, C] as one flat tensor in 128x4, each matrix zero-padded."""
    if unswizzled_sf.dim() not in (2, 3):
        raise ValueError(
            f"unswizzled_sf has shape {list(unswizzled_sf.shape)}, expected [R, C] or [B, R, C]"
        )
    tiled = tile_scales(unswizzled_sf, 128)
    if out is None:
        return tiled
    return checked("block_scale_interleave", "out", out, (tiled.dtype,), tiled.shape).copy_(tiled)


def tile_scales(scales: Tensor, tile_rows: int) -> Tensor:
    """Into the flat 128x4 or 8x4 layout."""
    rows, columns = scales.shape[-2:]
    padded = pad(scales, (0, -columns % 4, 0, -rows % tile_rows))
    tiles = padded.unflatten(-1, (-1, 4)).flatten(0, -3)
    run = min(tile_rows, 32)
    return tiles.unflatten(0, (-1, tile_rows // run, run)).transpose(1, 3).flatten()


def convert_to_block_layout(input_tensor: Tensor, blockK: int) -> Tensor:
    """[N, K] as [K / blockK, N, blockK]. The kernels take blocks of 128 bytes."""
    if input_tensor.dim() != 2 or blockK <= 0 or input_tensor.shape[1] % blockK:
        raise ValueError(
            f"input_tensor has shape {list(input_tensor.shape)}, "
            f"expected a matrix whose columns are a multiple of blockK = {blockK}"
        )
    return torch.stack(input_tensor.split(blockK, dim=1))


def _maybe_get_cached_w3_w1_permute_indices(
    _cache_permute_indices: _IndexCache,
    dst_w3_w1_weight: Tensor,
    epilogue_tile_m: int,
    num_elts_per_sf: int | None = None,
    is_gated_act_gemm: bool = True,
) -> Tensor:
    """The source of each row of the first GEMM's weights, scales or bias, on their device."""
    matrix = dst_w3_w1_weight
    key = (len(matrix), matrix.device, epilogue_tile_m, num_elts_per_sf, is_gated_act_gemm)
    if key not in _cache_permute_indices:
        rows = get_shuffle_matrix_sf_a_row_indices(matrix, epilogue_tile_m, num_elts_per_sf or 16)
        if is_gated_act_gemm:
            rows = get_reorder_rows_for_gated_act_gemm_row_indices(matrix)[rows]
        _cache_permute_indices[key] = rows.to(matrix.device)
    return _cache_permute_indices[key]


def get_w2_permute_indices_with_cache(
    _cache_permute_indices: _IndexCache,
    dst_w2_weight: Tensor,
    epilogue_tile_m: int,
    num_elts_per_sf: int | None = None,
    is_gated_act_gemm: bool | None = None,
) -> Tensor:
    """The same for the second GEMM, whose rows do not depend on `is_gated_act_gemm`."""
    return _maybe_get_cached_w3_w1_permute_indices(
        _cache_permute_indices, dst_w2_weight, epilogue_tile_m, num_elts_per_sf, False
    )
