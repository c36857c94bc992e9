"""Runs an `upstream.Layer` through the compatible calls."""

from narrowmm import compat
from narrowmm.compat import flashinfer


def call(layer, choices=None, **changes):
    """Returns the output, or the list of three tensors if it is not finalised."""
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
    if not changes.get("do_finalize", True):
        return result
    assert isinstance(result, list) == (stem in ("fp4_block_scale", "mxint4_block_scale"))
    return result[0] if isinstance(result, list) else result


def prepared(layer):
    """The arguments that change once the weights are prepared."""
    changes = {}
    for gemm in ("gemm1", "gemm2"):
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
        )
    return changes
