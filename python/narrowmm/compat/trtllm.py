"""TensorRT-LLM's `torch.ops.trtllm` calls. docs/migration.md lists what differs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from narrowmm._native.checks import check_choice
from narrowmm.compat import _quantize
from narrowmm.compat._arguments import Arguments
from narrowmm.compat._gemm import fp4_bmm, fp4_gemm
from narrowmm.compat._layer import Recipe, layer_call
from narrowmm.compat._layouts import (
    block_scale_interleave,
    reorder_rows_for_gated_act_gemm,
    shuffle_matrix_a,
    shuffle_matrix_sf_a,
)
from narrowmm.compat._runners import FP4BmmRunner, FP4GemmRunner
from narrowmm.compat._tokens import block_scaled_tokens
from narrowmm.compat._weights import Weights

__all__ = [
    "FP4BmmRunner",
    "FP4GemmRunner",
    "block_scale_interleave",
    "fp4_bmm",
    "fp4_gemm",
    "fp4_quantize",
    "fp8_block_scale_moe_runner",
    "reorder_rows_for_gated_act_gemm",
    "shuffle_matrix_a",
    "shuffle_matrix_sf_a",
]

# FlashInfer's id of each of TensorRT-LLM's routing methods, whose MiniMax2 is 5.
_METHODS = (0, 1, 2, 3, 4, 7, 6)


def fp4_quantize(
    input: Tensor,
    globalScale: Tensor | None,
    sfVecSize: int,
    sfUseUE8M0: bool = False,
    isSfSwizzledLayout: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns codes [..., K / 2] and flat uint8 scales. `globalScale` encodes: 2688 / amax."""
    check_choice("fp4_quantize", "sfVecSize", sfVecSize, (32,) if sfUseUE8M0 else (16,))
    if globalScale is None and not sfUseUE8M0:
        raise ValueError("fp4_quantize: globalScale is None, expected a tensor for NVFP4")
    input = _quantize.floats("fp4_quantize", "input", input)
    data, scales = _quantize.fp4_quantize(
        input.contiguous(), globalScale, sfVecSize, sfUseUE8M0, isSfSwizzledLayout
    )
    return data, scales.flatten()


def _deepseek(given: Arguments) -> Recipe:
    """Also puts TensorRT-LLM's routing arguments into FlashInfer's terms."""
    given.choice("act_type", (0,))
    given.without_effect("use_dp")
    ids, weights = given.take("topk_ids"), given.take("topk_weights")
    if ids is not None and weights is not None:
        given.put("topk_ids", (ids, weights))
        given.without_effect("routing_logits")
    elif ids is None and weights is None and given.peek("routing_logits") is not None:
        method = _METHODS[given.choice("routing_method_type", range(len(_METHODS)))]
        given.put("routing_method_type", method)
    else:
        raise ValueError(
            f"{given.function}: expected routing_logits, or both topk_weights and topk_ids"
        )
    x = block_scaled_tokens(given, "fp8_block")
    return Recipe("fp8_block", x, shuffled=False, returns_list=False)


def _in_either_order(runner: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Upstream has two signatures: the later one has num_fused_shared_experts after top_k."""
    names = tuple(inspect.signature(runner).parameters)
    place, required = names.index("n_group"), names.index("topk_weights")

    @functools.wraps(runner)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        # In the later order each argument stands one place on. So a number stands where the
        # earlier has topk_weights, or the earlier would be given its last argument twice.
        if len(args) > required:
            is_later = isinstance(args[required], int)
        else:
            is_later = len(args) > place and names[len(args) - 1] in kwargs
        if not is_later:
            return runner(*args, **kwargs)
        rest = (*args[:place], *args[place + 1 :])
        return runner(*rest, num_fused_shared_experts=args[place], **kwargs)

    return call


@_in_either_order
@layer_call(_deepseek)
def fp8_block_scale_moe_runner(
    routing_logits: Tensor | None,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor,
    gemm1_weights: Weights,
    gemm1_weights_scale: Tensor | None,
    gemm2_weights: Weights,
    gemm2_weights_scale: Tensor | None,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int,
    topk_weights: Tensor | None = None,
    topk_ids: Tensor | None = None,
    act_type: int = 0,
    gemm1_clamp_limit: Tensor | float | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    use_dp: bool = False,
    *,
    num_fused_shared_experts: int | None = None,
) -> Any:
    """A SwiGLU layer in DeepSeek's block FP8, on unshuffled [up; gate] weights.

    Given `topk_ids` and `topk_weights` replace the logits. `num_fused_shared_experts` may also
    follow `top_k`.
    """
