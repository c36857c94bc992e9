"""FlashInfer's MoE calls with FP8 weights."""

from typing import Any

from torch import Tensor

from narrowmm.compat._arguments import Arguments
from narrowmm.compat._layer import Recipe, layer_call
from narrowmm.compat._routing import TopK
from narrowmm.compat._tokens import block_scaled_tokens, per_tensor_tokens
from narrowmm.compat._weights import Weights


def _fp8_per_tensor(given: Arguments) -> Recipe:
    return Recipe("fp8", per_tensor_tokens(given), returns_list=False)


def _fp8_blocks(given: Arguments) -> Recipe:
    format = "fp8_block" if given.choice("fp8_quantization_type", (1, 2)) == 1 else "mxfp8"
    return Recipe(format, block_scaled_tokens(given, format), returns_list=False)


@layer_call(_fp8_per_tensor)
def trtllm_fp8_per_tensor_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    gemm1_weights: Weights,
    output1_scales_scalar: Tensor,
    output1_scales_gate_scalar: Tensor,
    gemm2_weights: Weights,
    output2_scales_scalar: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    use_routing_scales_on_input: bool,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    activation_type: int = 3,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    output: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    workspace_buffer: Tensor | None = None,
) -> Any:
    """A layer with one FP8 scale for each matrix."""


@layer_call(_fp8_per_tensor)
def trtllm_fp8_per_tensor_scale_routed_moe(
    topk_ids: TopK,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    gemm1_weights: Weights,
    output1_scales_scalar: Tensor,
    output1_scales_gate_scalar: Tensor,
    gemm2_weights: Weights,
    output2_scales_scalar: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    use_routing_scales_on_input: bool,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    activation_type: int = 3,
    routing_replay_out: Tensor | None = None,
    output: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    workspace_buffer: Tensor | None = None,
) -> Any:
    """trtllm_fp8_per_tensor_scale_moe() with given experts and weights."""


@layer_call(_fp8_blocks)
def trtllm_fp8_block_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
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
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = 1,
    num_fused_shared_experts: int | None = None,
    activation_type: int = 3,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    output: Tensor | None = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    *,
    gemm1_bias: Tensor | None = None,
    gemm2_bias: Tensor | None = None,
    workspace_buffer: Tensor | None = None,
) -> Any:
    """A layer in DeepSeek's block FP8 (type 1) or in MXFP8 (type 2)."""


@layer_call(_fp8_blocks)
def trtllm_fp8_block_scale_routed_moe(
    topk_ids: TopK,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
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
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    gemm1_lora_delta: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = 1,
    activation_type: int = 3,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    workspace_buffer: Tensor | None = None,
) -> Any:
    """trtllm_fp8_block_scale_moe() with given experts and weights."""
