"""TensorRT-LLM's `torch.ops.trtllm` calls. docs/migration.md lists what differs."""

from torch import Tensor

from narrowmm._native.checks import check_choice
from narrowmm.compat import _quantize
from narrowmm.compat._enums import ActivationType, number_of
from narrowmm.compat._execution import Delivery, Epilogue
from narrowmm.compat._gemm import fp4_bmm, fp4_gemm
from narrowmm.compat._layer import Gemm, Recipe, run_layer
from narrowmm.compat._layouts import (
    block_scale_interleave,
    reorder_rows_for_gated_act_gemm,
    shuffle_matrix_a,
    shuffle_matrix_sf_a,
)
from narrowmm.compat._routing import Experts, Router, TopK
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
    data, scales = _quantize.fp4_quantize(
        input.contiguous(), globalScale, sfVecSize, sfUseUE8M0, isSfSwizzledLayout
    )
    return data, scales.flatten()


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
    *,
    gemm1_clamp_limit: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    use_dp: bool = False,
) -> Tensor:
    """A SwiGLU layer in DeepSeek's block FP8, on unshuffled [up; gate] weights.

    Given `topk_ids` and `topk_weights` replace the logits. The order of the arguments after
    `act_type` differs between upstream's releases, so they are taken by name only.
    """
    function = "fp8_block_scale_moe_runner"
    number_of(function, "act_type", act_type, (0,))
    selection: Router | TopK
    if topk_ids is not None and topk_weights is not None:
        selection = (topk_ids, topk_weights)
    elif topk_ids is not None or topk_weights is not None or routing_logits is None:
        raise ValueError(f"{function}: expected routing_logits, or both topk_weights and topk_ids")
    else:
        method = _METHODS[
            number_of(function, "routing_method_type", routing_method_type, range(len(_METHODS)))
        ]
        selection = Router(
            routing_logits, routing_bias, method, n_group, topk_group, routed_scaling_factor
        )
    return run_layer(
        function,
        selection,
        Experts(num_experts, top_k, intermediate_size, local_expert_offset, local_num_experts),
        block_scaled_tokens(function, hidden_states, hidden_states_scale, "fp8_block"),
        (Gemm(gemm1_weights, gemm1_weights_scale), Gemm(gemm2_weights, gemm2_weights_scale)),
        Recipe("fp8_block", use_shuffled_weight=False),
        Epilogue(ActivationType.Swiglu, gemm1_clamp_limit=gemm1_clamp_limit),
        Delivery(True, None, output),
    )[0]
