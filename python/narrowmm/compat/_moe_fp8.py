"""FlashInfer's MoE calls with FP8 weights."""

from typing import Any

from torch import Tensor

from narrowmm.compat._enums import number_of
from narrowmm.compat._execution import Delivery, Epilogue
from narrowmm.compat._layer import Gemm, Recipe, only_tensor, run_layer
from narrowmm.compat._routing import Experts, Router, TopK, given_choices
from narrowmm.compat._tokens import (
    block_scaled_tokens,
    per_tensor_tokens,
)
from narrowmm.compat._weights import Weights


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
) -> Any:
    """A layer with one FP8 scale for each matrix."""
    function = "trtllm_fp8_per_tensor_scale_moe"
    scales = (output1_scales_scalar, output1_scales_gate_scalar, output2_scales_scalar)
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
        per_tensor_tokens(function, hidden_states),
        (Gemm(gemm1_weights), Gemm(gemm2_weights)),
        Recipe("fp8"),
        Epilogue(
            activation_type,
            output_scales=scales,
            use_routing_scales_on_input=use_routing_scales_on_input,
        ),
        Delivery(do_finalize, enable_pdl, output),
    )
    return only_tensor(result)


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
) -> Any:
    """trtllm_fp8_per_tensor_scale_moe() with given experts and weights."""
    function = "trtllm_fp8_per_tensor_scale_routed_moe"
    scales = (output1_scales_scalar, output1_scales_gate_scalar, output2_scales_scalar)
    result = run_layer(
        function,
        given_choices(function, topk_ids, routing_replay_out),
        Experts(num_experts, top_k, intermediate_size, local_expert_offset, local_num_experts),
        per_tensor_tokens(function, hidden_states),
        (Gemm(gemm1_weights), Gemm(gemm2_weights)),
        Recipe("fp8"),
        Epilogue(
            activation_type,
            output_scales=scales,
            use_routing_scales_on_input=use_routing_scales_on_input,
        ),
        Delivery(do_finalize, enable_pdl, output),
    )
    return only_tensor(result)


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
) -> Any:
    """A layer in DeepSeek's block FP8 (type 1) or in MXFP8 (type 2)."""
    function = "trtllm_fp8_block_scale_moe"
    format = _block_format(function, fp8_quantization_type)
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
        Experts(
            num_experts,
            top_k,
            intermediate_size,
            local_expert_offset,
            local_num_experts,
            num_fused_shared_experts,
        ),
        block_scaled_tokens(function, hidden_states, hidden_states_scale, format),
        (Gemm(gemm1_weights, gemm1_weights_scale), Gemm(gemm2_weights, gemm2_weights_scale)),
        Recipe(format, use_shuffled_weight, weight_layout),
        Epilogue(activation_type, gemm1_alpha, gemm1_beta, gemm1_clamp_limit),
        Delivery(do_finalize, enable_pdl, output),
    )
    return only_tensor(result)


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
) -> Any:
    """trtllm_fp8_block_scale_moe() with given experts and weights."""
    function = "trtllm_fp8_block_scale_routed_moe"
    format = _block_format(function, fp8_quantization_type)
    result = run_layer(
        function,
        topk_ids,
        Experts(num_experts, top_k, intermediate_size, local_expert_offset, local_num_experts),
        block_scaled_tokens(function, hidden_states, hidden_states_scale, format),
        (Gemm(gemm1_weights, gemm1_weights_scale), Gemm(gemm2_weights, gemm2_weights_scale)),
        Recipe(format, use_shuffled_weight, weight_layout),
        Epilogue(activation_type, gemm1_alpha, gemm1_beta, gemm1_clamp_limit),
        Delivery(do_finalize, enable_pdl, output, gemm1_lora_delta),
    )
    return only_tensor(result)


def _block_format(function: str, fp8_quantization_type: int) -> str:
    number = number_of(function, "fp8_quantization_type", fp8_quantization_type, (1, 2))
    return "fp8_block" if number == 1 else "mxfp8"
