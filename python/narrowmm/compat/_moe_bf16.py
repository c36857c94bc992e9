"""FlashInfer's MoE calls on BF16 tokens, with BF16 or MxInt4 weights."""

from typing import Any

from torch import Tensor

from narrowmm.compat._enums import ActivationType
from narrowmm.compat._execution import Delivery, Epilogue
from narrowmm.compat._layer import Gemm, Recipe, only_tensor, run_layer
from narrowmm.compat._routing import Experts, Router, TopK, given_choices
from narrowmm.compat._tokens import (
    bf16_tokens,
)
from narrowmm.compat._weights import Weights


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
) -> Any:
    """A layer with BF16 weights."""
    function = "trtllm_bf16_moe"
    result = run_layer(
        function,
        Router(
            routing_logits,
            routing_bias,
            routing_method_type,
            n_group,
            topk_group,
            routed_scaling_factor,
            norm_topk_prob,
            routing_replay_out,
        ),
        Experts(num_experts, top_k, intermediate_size, local_expert_offset, local_num_experts),
        bf16_tokens(function, hidden_states),
        (Gemm(gemm1_weights), Gemm(gemm2_weights)),
        Recipe("bf16", use_shuffled_weight, weight_layout),
        Epilogue(activation_type, gemm1_alpha, gemm1_beta, gemm1_clamp_limit),
        Delivery(do_finalize, enable_pdl, output),
    )
    return only_tensor(result)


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
) -> Any:
    """trtllm_bf16_moe() with given experts and weights."""
    function = "trtllm_bf16_routed_moe"
    result = run_layer(
        function,
        given_choices(function, topk_ids, routing_replay_out),
        Experts(num_experts, top_k, intermediate_size, local_expert_offset, local_num_experts),
        bf16_tokens(function, hidden_states),
        (Gemm(gemm1_weights), Gemm(gemm2_weights)),
        Recipe("bf16", use_shuffled_weight, weight_layout),
        Epilogue(activation_type, gemm1_alpha, gemm1_beta, gemm1_clamp_limit),
        Delivery(do_finalize, enable_pdl, output, gemm1_lora_delta),
    )
    return only_tensor(result)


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
) -> list[Tensor]:
    """A SwiGLU layer with block-major INT4 weights."""
    function = "trtllm_mxint4_block_scale_moe"
    return run_layer(
        function,
        Router(
            routing_logits,
            routing_bias,
            routing_method_type,
            n_group,
            topk_group,
            routed_scaling_factor,
            norm_topk_prob,
            routing_replay_out,
        ),
        Experts(num_experts, top_k, intermediate_size, local_expert_offset, local_num_experts),
        bf16_tokens(function, hidden_states),
        (Gemm(gemm1_weights, gemm1_weights_scale), Gemm(gemm2_weights, gemm2_weights_scale)),
        Recipe("int4", weight_layout=2),
        Epilogue(ActivationType.Swiglu, gemm1_alpha, gemm1_beta, gemm1_clamp_limit),
        Delivery(do_finalize, enable_pdl, output),
    )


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
) -> list[Tensor]:
    """trtllm_mxint4_block_scale_moe() with given experts and weights."""
    function = "trtllm_mxint4_block_scale_routed_moe"
    return run_layer(
        function,
        topk_ids,
        Experts(num_experts, top_k, intermediate_size, local_expert_offset, local_num_experts),
        bf16_tokens(function, hidden_states),
        (Gemm(gemm1_weights, gemm1_weights_scale), Gemm(gemm2_weights, gemm2_weights_scale)),
        Recipe("int4", weight_layout=2),
        Epilogue(ActivationType.Swiglu, gemm1_alpha, gemm1_beta, gemm1_clamp_limit),
        Delivery(do_finalize, enable_pdl, output, gemm1_lora_delta),
    )
