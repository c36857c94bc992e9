"""A layer's stages one by one, and questions about a GEMM.

A layer is route(), sort(), two grouped_gemm() calls on the sorted tiles, and finalize().
A slot is one choice of one token: slot = token * (top_k + shared_experts) + j.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowmm._functions.gemm import grouped_gemm
from narrowmm._functions.gemm_arguments import Rows, Tiles, ask_gemm
from narrowmm._functions.routing import route
from narrowmm._layers.moe import MoE
from narrowmm._native.call import run
from narrowmm._native.checks import check_int, check_type, refuse_unused
from narrowmm._native.formats import FORMATS, LIMITS, check_size
from narrowmm._tensor.qtensor import Operand, QTensor, default_dtype, storage_of
from narrowmm._tensor.quantize import quantize_tokens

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
    weights: Tensor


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
    arguments: dict[str, Any] = {
        "local_experts": local_experts,
        "shared_experts": shared_experts,
        "tile_rows": tile_rows,
    }
    for name, limit in zip(arguments, ("experts", "shared_experts", "tile_rows"), strict=True):
        least = 0 if name == "shared_experts" else 1
        check_int("sort", name, arguments[name], least, LIMITS[limit])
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
    arguments |= {"num_experts": num_experts, "expert_offset": expert_offset}
    run("sort", arguments | {"ids": ids, "expert_map": expert_map} | outputs)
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
    """Runs `layer` on x [T, H] stage by stage, and stops before the weighted sum."""
    check_type("experts", "layer", layer, MoE)
    check_type("experts", "x", x, Tensor, QTensor)
    options: Any = layer._options()
    if ids is None or weights is None:
        refuse_unused("experts", "without both ids and weights", ids=ids, weights=weights)
        ids, weights = route(layer.router_logits(x) if logits is None else logits, layer.routing)  # type: ignore[arg-type]
    else:
        refuse_unused("experts", "with ids and weights", logits=logits)
    if x.ndim != 2 or ids.shape != weights.shape or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"experts: x has shape {list(x.shape)}, ids {list(ids.shape)} and weights "
            f"{list(weights.shape)}, expected [T, H], [T, top_k] and [T, top_k]"
        )
    placement = _pick(options, "num_experts", "expert_offset", "expert_map", "shared_experts")
    slots = sort(ids, layer.local_experts, tile_rows=tile_rows, **placement)
    weights = torch.nn.functional.pad(weights, (0, options.get("shared_experts", 0)), value=1.0)

    gate, up, down = layer.weights()
    common = _pick(options, "batch_invariant", "fast_accum", "max_sms", "dependent_launch")
    dtype = default_dtype(x)
    act_format = layer.act_format
    token_scale = None
    if act_format is not None and isinstance(x, Tensor):
        phase = layer._weight("up").column_phase
        x, token_scale = quantize_tokens(x, act_format, options.get("input_scale"), phase)
    row_source = slots.route
    if options.get("scale_on_input"):
        # A GEMM scales the rows of its input, so each slot gets its own.
        x, row_source = _repeat_rows(x, weights.shape[-1]), slots.row_to_slot
        token_scale = (weights if token_scale is None else weights * token_scale[:, None]).flatten()
        weights = torch.ones_like(weights)

    # Rows outside the tiles are quantised too, so they must hold numbers.
    shape = (len(row_source), layer.intermediate_size)
    hidden = storage_of(x).new_zeros(shape, dtype=dtype)
    scale = options.get("intermediate_scale")
    grouped_gemm(
        x,
        up,
        slots.tiles,
        route=row_source,
        gate=gate,
        bias=options.get("up_bias"),
        gate_bias=options.get("gate_bias"),
        activation=options["activation"],
        token_scale=token_scale,
        out=hidden,
        **common,
    )
    middle: Operand = hidden
    token_scale = None
    if act_format is not None:
        if scale is not None:
            batch = slots.tiles.batch.clamp(0, len(scale) - 1)
            token_scale = scale[batch].repeat_interleave(tile_rows)
            hidden = hidden / token_scale[:, None]
        given = 1.0 if scale is not None and FORMATS[act_format].has_global_scale else None
        phase = layer._weight("down").column_phase
        middle, measured = quantize_tokens(hidden, act_format, given, phase)
        token_scale = measured if token_scale is None else token_scale
    rows = grouped_gemm(
        middle,
        down,
        slots.tiles,
        bias=options.get("down_bias"),
        token_scale=token_scale,
        out_dtype=out_dtype or dtype,
        **common,
    )
    return ExpertRows(rows[:, : layer.out_features], slots.slot_to_row, weights)


def _pick(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _repeat_rows(x: Operand, times: int) -> Operand:
    if isinstance(x, Tensor):
        return x.repeat_interleave(times, dim=0)
    return x._map(lambda part: part.repeat_interleave(times, dim=0) if part.ndim else part)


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
