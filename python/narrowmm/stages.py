"""A layer's stages one by one, and questions about a GEMM.

A layer is route(), sort(), two grouped_gemm() calls on the sorted tiles, and finalize().
A slot is one choice of one token: slot = token * (top_k + shared_experts) + j.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowmm._functions.gemm_arguments import Rows, Tiles, ask_gemm
from narrowmm._layers.moe import MoE
from narrowmm._native.call import run
from narrowmm._native.checks import check_int, check_type, refuse_unused
from narrowmm._native.formats import LIMITS, check_size, round_up
from narrowmm._tensor.qtensor import Operand, QTensor, default_dtype, storage_of

__all__ = [
    "ExpertRows",
    "SortedSlots",
    "Tiles",
    "experts",
    "finalize",
    "gemm_configs",
    "gemm_grid_blocks",
    "gemm_workspace_bytes",
    "prepare_gemm",
    "sort",
]


class SortedSlots(NamedTuple):
    """Slots sorted by local expert, then by slot. All are int32 tensors on the device."""

    tiles: Tiles  # for grouped_gemm's rows
    route: Tensor  # [rows], row to token; -1 in padding
    slot_to_row: Tensor  # [..., slots per token]; -1 if the expert is not local
    row_to_slot: Tensor  # [rows]; -1 in padding
    counts: Tensor  # [local and shared experts]
    padded_rows: Tensor  # [1], the rows that the live tiles span


class ExpertRows(NamedTuple):
    """A layer's result before the weighted sum: finalize(*this) completes it."""

    rows: Tensor  # [rows, H]; those that no slot names are not written
    slot_to_row: Tensor
    weights: Tensor  # FP32, with output_scale, and with what an FP16 row was divided by to fit


def sort(
    ids: Tensor,
    local_experts: int,
    *,
    tile_rows: int = 8,
    num_experts: int | None = None,
    expert_offset: int = 0,
    expert_map: Tensor | None = None,
    shared_experts: int = 0,
) -> SortedSlots:
    """Sorts ids [..., top_k] by expert; each expert's rows start at a multiple of `tile_rows`."""
    check_type("sort", "ids", ids, Tensor)
    check_int("sort", "local_experts", local_experts, 1, LIMITS["experts"])
    check_int("sort", "shared_experts", shared_experts, 0, LIMITS["shared_experts"])
    check_int("sort", "tile_rows", tile_rows, 1, LIMITS["tile_rows"])
    if ids.ndim < 2:
        raise ValueError(f"sort: ids has shape {list(ids.shape)}, expected [tokens, top_k]")
    check_int("sort", "top_k, the last dimension of ids,", ids.shape[-1], 1, LIMITS["top_k"])
    tokens = ids.numel() // ids.shape[-1]
    per_token = ids.shape[-1] + shared_experts
    batches = local_experts + shared_experts
    filled = min(batches, tokens * per_token)
    tiles = filled + (tokens * per_token - filled) // tile_rows
    check_size("sort", "the padded rows", (tiles * tile_rows, 1))
    shapes = {
        "tile_batch": (tiles,),
        "tile_limit": (tiles,),
        "live_tiles": (1,),
        "route": (tiles * tile_rows,),
        "slot_to_row": (*ids.shape[:-1], per_token),
        "row_to_slot": (tiles * tile_rows,),
        "counts": (batches,),
        "padded_rows": (1,),
    }
    outputs = {name: ids.new_empty(shape, dtype=torch.int32) for name, shape in shapes.items()}
    sizes = {"local_experts": local_experts, "shared_experts": shared_experts}
    placement = {"num_experts": num_experts, "expert_offset": expert_offset}
    inputs = {"ids": ids, "expert_map": expert_map, "tile_rows": tile_rows}
    run("sort", {**inputs, **sizes, **placement, **outputs})
    tile_batch, tile_limit, live_tiles, *others = outputs.values()
    return SortedSlots(Tiles(tile_rows, tile_batch, tile_limit, live_tiles), *others)


def finalize(
    rows: Tensor,
    slot_to_row: Tensor,
    weights: Tensor | None = None,
    *,
    out_features: int | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Sums weights[token, j] * rows[slot_to_row[token, j]] over j, in order and in FP32.

    An index outside `rows` is skipped. Only the first `out_features` columns are written.
    """
    check_type("finalize", "rows", rows, Tensor)
    check_type("finalize", "slot_to_row", slot_to_row, Tensor)
    if out is not None:
        check_type("finalize", "out", out, Tensor)
        if out_dtype not in (None, out.dtype):
            raise TypeError(f"finalize: out is {out.dtype}, expected out_dtype, {out_dtype}")
        refuse_unused("finalize", "with out, whose width counts", out_features=out_features)
    else:
        columns = rows.shape[-1] if out_features is None else out_features
        check_int("finalize", "out_features", columns, 0)
        shape = (*slot_to_row.shape[:-1], columns)
        check_size("finalize", "the output", shape)
        out = rows.new_empty(shape, dtype=out_dtype)
    arguments = {"rows": rows, "slot_to_row": slot_to_row, "weights": weights, "out": out}
    return run("finalize", arguments)


def experts(
    layer: MoE,
    x: Operand,
    logits: Tensor | None = None,
    *,
    ids: Tensor | None = None,
    weights: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    tile_rows: int = 8,
) -> ExpertRows:
    """Runs `layer` on x [T, H], and stops before the weighted sum.

    The rows are sorted by expert, then by slot. Their number is a multiple of `tile_rows`.
    """
    check_type("experts", "layer", layer, MoE)
    check_type("experts", "x", x, Tensor, QTensor)
    check_int("experts", "tile_rows", tile_rows, 1, LIMITS["tile_rows"])
    for name, _ in layer.named_children():
        raise ValueError(f"experts: the layer has {name}, which finalize() would leave out")
    if ids is not None:
        check_type("experts", "ids", ids, Tensor)
    if x.ndim != 2 or (ids is not None and ids.ndim != 2):
        shapes = [list(each.shape) for each in (x, ids) if each is not None]
        raise ValueError(f"experts: x and ids have shapes {shapes}, expected [T, H] and [T, top_k]")
    arguments = layer._with_choices({"x": x, "logits": logits, "ids": ids, "weights": weights})
    routing = layer.routing
    top_k = ids.shape[1] if ids is not None else 1 if routing is None else routing.top_k
    check_int("experts", "top_k", top_k, 1, LIMITS["top_k"])
    slots = (x.shape[0], top_k + len(layer._weight("up")) - layer.local_experts)
    shape = (round_up(slots[0] * slots[1], tile_rows), layer.out_features)
    check_size("experts", "the rows", shape)
    like = storage_of(x)
    slot_to_row = like.new_empty(slots, dtype=torch.int32)
    slot_weights = like.new_empty(slots, dtype=torch.float32)
    arguments |= {"last_stage": "experts", "slot_to_row": slot_to_row, "slot_weights": slot_weights}
    arguments["out"] = like.new_empty(shape, dtype=out_dtype or default_dtype(x))
    return ExpertRows(layer._run(arguments), slot_to_row, slot_weights)


def gemm_configs(x: Operand, w: Operand, rows: Rows | None = None, **options: Any) -> list[str]:
    """The valid values of `config`, best first by the cost model.

    This and the next three take the arguments of gemm(), or with `rows` those of grouped_gemm().
    Meta tensors stand for their shapes; if all are meta, the answer is for an H100.
    """
    return ask_gemm("gemm_configs", x, w, rows, **options)


def gemm_workspace_bytes(x: Operand, w: Operand, rows: Rows | None = None, **options: Any) -> int:
    """Enough scratch for any config and any row counts on the device."""
    return ask_gemm("gemm_workspace_bytes", x, w, rows, **options)


def gemm_grid_blocks(x: Operand, w: Operand, rows: Rows | None = None, **options: Any) -> int:
    """The thread blocks that the main kernel launches; 0 on the CPU."""
    return ask_gemm("gemm_grid_blocks", x, w, rows, **options)


def prepare_gemm(x: Operand, w: Operand, rows: Rows | None = None, **options: Any) -> None:
    """Compiles and loads the call's kernels, and runs none."""
    ask_gemm("prepare_gemm", x, w, rows, **options)
