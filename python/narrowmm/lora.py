"""Low-rank terms on a layer's experts: each computes with W + b @ a, which is never formed.

    x -- a -- b --.                                 .-- a -- b --.
    |             v                                 |            v
    '-- gate, up (+) -- activation -- intermediate -+--- down --(+)-- weighted sum

The factors next to x and to the sum are one dense product for all experts, so that no token is
copied for each of its choices. The other two run on tiles of slots that share an expert.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from narrowmm._layers.moe import MoE
from narrowmm._native.checks import check_device, check_shape, check_type
from narrowmm._native.formats import float_format
from narrowmm.stages import sort

__all__ = ["run"]

Factors = tuple[Tensor, Tensor]

_PLACEMENT = ("num_experts", "expert_offset", "expert_map", "shared_experts")
_MOST_TILE_ROWS = 64


def run(
    layer: MoE,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    gate: Factors | None = None,
    up: Factors | None = None,
    down: Factors | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns layer(x, ids=ids, weights=weights), with b @ a added to the experts' weights.

    Args:
        x, ids, weights: [T, H] in BF16 or FP16, and [T, top_k].
        gate, up, down: (a, b), of [E, rank, inputs] and [E, outputs, rank], with any scale already
            in one of them. They are rounded to the type of x. Gate and up may share one `a`.
    """
    given = {"gate": gate, "up": up, "down": down}
    terms = {role: term for role, term in given.items() if term is not None}
    _check(layer, x, ids, weights, terms)
    options = layer._options()
    with torch.autocast(x.device.type, enabled=False):
        slots = _Slots(layer, ids, x.dtype, {key: options.get(key) for key in _PLACEMENT})
        before, after = _slot_weights(options, weights, slots.chosen)
        extras: dict[str, Any] = {}
        for role, (a, b) in terms.items():
            if role != "down":
                if not (role == "up" and gate is not None and a is gate[0]):
                    reduced = _scaled(slots.from_tokens(x, a), before)
                extras[role + "_addend"] = slots.by_expert(reduced, b)
        if down is None:
            return layer(x, ids=ids, weights=weights, out_dtype=out_dtype, **extras)
        inner = x.new_empty((*after.shape, layer.intermediate_size))
        y = layer(
            x, ids=ids, weights=weights, out_dtype=out_dtype, saved_intermediate=inner, **extras
        )
        term = slots.to_tokens(_scaled(slots.by_expert(inner, down[0]), after), down[1])
        return (y + term).to(y.dtype)


class _Slots:
    """The tokens' choices, and products of each with its own expert's matrix."""

    def __init__(
        self, layer: MoE, ids: Tensor, dtype: torch.dtype, placement: dict[str, Any]
    ) -> None:
        count = len(layer._weight("up"))
        self._tile_rows = rows = min(_MOST_TILE_ROWS, 8 * (1 + ids.numel() // (16 * count)))
        placement = {key: value for key, value in placement.items() if value is not None}
        order = sort(ids, layer.local_experts, tile_rows=rows, **placement)
        tiles = order.tiles.batch
        live = torch.arange(len(tiles), device=ids.device) < order.tiles.live
        self._row_to_slot = torch.where(live[:, None], order.row_to_slot.view(-1, rows), -1).ravel()
        self._slot_to_row = order.slot_to_row.ravel()
        # Choosing is a product with a one-hot matrix: exact, and its gradient has a fixed order.
        self._of_tile = (tiles[:, None] == torch.arange(count, device=ids.device)).to(dtype)
        chosen = _rows(self._of_tile, self._slot_to_row // rows)
        self.chosen = chosen.view(*order.slot_to_row.shape, count)  # [T, slots, E]

    def from_tokens(self, x: Tensor, a: Tensor) -> Tensor:
        """[T, H] and [E, rank, H] give [T, slots, rank]."""
        return self.chosen @ (x @ a.to(x.dtype).flatten(0, 1).T).unflatten(1, a.shape[:2])

    def to_tokens(self, values: Tensor, b: Tensor) -> Tensor:
        """[T, slots, rank] and [E, H, rank] give [T, H], summed over the slots."""
        return (self.chosen.mT @ values).flatten(1) @ b.to(values.dtype).mT.flatten(0, 1)

    def by_expert(self, values: Tensor, w: Tensor) -> Tensor:
        """[T, slots, K] and [E, N, K] give [T, slots, N]."""
        matrices = (self._of_tile @ w.to(values.dtype).flatten(1)).unflatten(1, w.shape[1:])
        rows = _Reordered.apply(values.flatten(0, 1), self._row_to_slot, self._slot_to_row)
        rows = rows.unflatten(0, (len(matrices), self._tile_rows)) @ matrices.mT
        result: Tensor = _Reordered.apply(rows.flatten(0, 1), self._slot_to_row, self._row_to_slot)
        return result.unflatten(0, values.shape[:2])


class _Reordered(torch.autograd.Function):
    """No row is taken twice, so the gradient is the inverse order, and needs no atomic sums."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return _rows(values, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _rows(gradient, *ctx.saved_tensors), None, None


def _rows(values: Tensor, indices: Tensor) -> Tensor:
    """The index -1 gives zeros."""
    # Not in place: torch.compile then drops the gradient of the Function that returns this.
    return torch.where(indices[:, None] < 0, 0, values.index_select(0, indices.clamp(min=0)))


def _scaled(values: Tensor, weights: Tensor | None) -> Tensor:
    return values if weights is None else (values * weights[..., None]).to(values.dtype)


def _slot_weights(
    options: Mapping[str, Any], weights: Tensor, chosen: Tensor
) -> tuple[Tensor | None, Tensor]:
    """What the layer multiplies each slot's input by, if anything, and its output."""
    shared = (0, options.get("shared_experts", 0))
    before, after = None, weights.float()
    if options.get("scale_on_input"):
        before, after = pad(after, shared, value=1), torch.ones_like(after)
    after = pad(after * options.get("output_scale", 1), shared, value=1)
    if "expert_scale" in options:
        after = after * (chosen * options["expert_scale"].float()).sum(-1)
    return before, after


def _check(
    layer: MoE, x: Tensor, ids: Tensor, weights: Tensor, terms: Mapping[str, Factors]
) -> None:
    function = "lora.run"
    check_type(function, "layer", layer, MoE)
    if "latent_in" in layer._modules:
        raise ValueError(f"{function}: the layer has latent_in, which the terms would pass by")
    for name, tensor in (("x", x), ("ids", ids), ("weights", weights)):
        check_type(function, name, tensor, Tensor)
        check_device(function, name, tensor, layer._weight("up").device)
    if x.dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"{function}: x is {x.dtype}, expected BF16 or FP16")
    check_shape(function, "x", x.shape, (x.shape[:-1].numel(), layer.hidden_size))
    check_shape(function, "ids", ids.shape, (len(x), *ids.shape[-1:]))
    check_shape(function, "weights", weights.shape, ids.shape)
    for role, term in terms.items():
        if role not in layer._weights:
            raise ValueError(f"{function}: {role} was given, but the layer has no {role}")
        if not isinstance(term, tuple | list) or len(term) != 2:
            raise TypeError(f"{function}: {role} is a {type(term).__name__}, expected (a, b)")
        for name, factor in zip((f"{role}'s a", f"{role}'s b"), term, strict=True):
            check_type(function, name, factor, Tensor)
            float_format(function, f"the type of {name}", factor.dtype)
            check_device(function, name, factor, x.device)
        count, outputs, inputs = layer._weight(role).shape
        outputs = layer.out_features if role == "down" else outputs
        rank = term[0].shape[-2:-1]
        check_shape(function, f"{role}'s a", term[0].shape, (count, *rank, inputs))
        check_shape(function, f"{role}'s b", term[1].shape, (count, outputs, *rank))
