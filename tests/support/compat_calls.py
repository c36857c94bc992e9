"""Runs an `upstream.Layer` through the compatible calls."""

from narrowmm import compat
from narrowmm.compat import flashinfer


def call(layer, choices=None, **changes):
    """Returns the output, or the list of tensors if there are several."""
    stem = layer.recipe.stem
    arguments = {"routing_logits": layer.logits, "routing_bias": None} | layer.arguments | changes
    if choices is not None:
        arguments["topk_ids"] = choices
        del arguments["routing_logits"]
        if stem in ("bf16", "mxint4_block_scale"):
            del arguments["routing_bias"]
    result = getattr(flashinfer, f"trtllm_{stem}_{'' if choices is None else 'routed_'}moe")(
        **arguments
    )
    if not changes.get("do_finalize", True) or "gemm1_lora_delta" in changes:
        return result
    assert isinstance(result, list) == (stem in ("fp4_block_scale", "mxint4_block_scale"))
    return result[0] if isinstance(result, list) else result


def finalized(rows, weights, slot_to_row):
    slot_to_row = slot_to_row.view(weights.shape)
    parts = rows[slot_to_row.clamp_min(0)].double() * weights.double()[..., None]
    return parts.where(slot_to_row[..., None] >= 0, 0).sum(1)


def prepared(layer, valid_shapes=(None, None)):
    """The arguments that change once the weights are prepared."""
    changes = {}
    for gemm, valid_shape in zip(("gemm1", "gemm2"), valid_shapes, strict=True):
        held = [
            name for name in (f"{gemm}_weights_scale", f"{gemm}_bias") if name in layer.arguments
        ]
        changes |= dict.fromkeys(held)
        changes[f"{gemm}_weights"] = compat.prepare(
            layer.arguments[f"{gemm}_weights"],
            layer.arguments.get(f"{gemm}_weights_scale"),
            bias=layer.arguments.get(f"{gemm}_bias"),
            format=layer.recipe.weights,
            shuffled=layer.recipe.shuffle != 0,
            gated=gemm == "gemm1" and layer.gated,
            valid_shape=valid_shape,
        )
    return changes
