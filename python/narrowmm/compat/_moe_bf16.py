"""FlashInfer's MoE calls on BF16 tokens, with BF16 or MxInt4 weights."""

from typing import Any

from torch import Tensor

from narrowmm.compat._arguments import Arguments
from narrowmm.compat._layer import Recipe, layer_call
from narrowmm.compat._routing import TopK
from narrowmm.compat._tokens import bf16_tokens
from narrowmm.compat._weights import Weights


def _bf16(given: Arguments) -> Recipe:
    return Recipe("bf16", bf16_tokens(given), returns_list=False)


def _mxint4(given: Arguments) -> Recipe:
    return Recipe("int4", bf16_tokens(given), weight_layout=2)


@layer_call(_bf16)
def trtllm_bf16_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    gemm1_weights: Weights,
    gemm2_weights: Weights,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None = None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = True,
    weight_layout: int = 2,
    do_finalize: bool = True,
    enable_pdl: bool | None = True,
    tune_max_num_tokens: int = 8192,
    activation_type: int = 3,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    output: Tensor | None = None,
    workspace_buffer: Tensor | None = None,
) -> Any:
    """A layer with BF16 weights."""


@layer_call(_bf16)
def trtllm_bf16_routed_moe(
    topk_ids: TopK,
    hidden_states: Tensor,
    gemm1_weights: Weights,
    gemm2_weights: Weights,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None = None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = True,
    weight_layout: int = 2,
    do_finalize: bool = True,
    enable_pdl: bool | None = True,
    gemm1_lora_delta: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    activation_type: int = 3,
    routing_replay_out: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    output: Tensor | None = None,
    workspace_buffer: Tensor | None = None,
) -> Any:
    """trtllm_bf16_moe() with given experts and weights."""


@layer_call(_mxint4)
def trtllm_mxint4_block_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    gemm1_weights: Weights,
    gemm1_weights_scale: Tensor | None,
    gemm1_alpha: Tensor | None,
    gemm1_beta: Tensor | None,
    gemm1_clamp_limit: Tensor | None,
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
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    workspace_buffer: Tensor | None = None,
) -> Any:
    """A SwiGLU layer with block-major INT4 weights."""


@layer_call(_mxint4)
def trtllm_mxint4_block_scale_routed_moe(
    topk_ids: TopK,
    hidden_states: Tensor,
    gemm1_weights: Weights,
    gemm1_weights_scale: Tensor | None,
    gemm1_alpha: Tensor | None,
    gemm1_beta: Tensor | None,
    gemm1_clamp_limit: Tensor | None,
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
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    gemm1_lora_delta: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    workspace_buffer: Tensor | None = None,
) -> Any:
    """trtllm_mxint4_block_scale_moe() with given experts and weights."""
