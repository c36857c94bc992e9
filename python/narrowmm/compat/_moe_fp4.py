"""FlashInfer's MoE calls with NVFP4 or MXFP4 weights."""

from torch import Tensor

from narrowmm.compat._execution import Delivery, Epilogue
from narrowmm.compat._layer import Gemm, Recipe, run_layer
from narrowmm.compat._routing import Experts, Router, TopK
from narrowmm.compat._tokens import fp4_layer_tokens
from narrowmm.compat._views import CODE_BYTES
from narrowmm.compat._weights import Weights, fp4_format


def trtllm_fp4_block_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Weights,
    gemm1_weights_scale: Tensor | None,
    gemm1_bias: Tensor | None,
    gemm1_alpha: Tensor | None,
    gemm1_beta: Tensor | None,
    gemm1_clamp_limit: Tensor | None,
    gemm2_weights: Weights,
    gemm2_weights_scale: Tensor | None,
    gemm2_bias: Tensor | None,
    output1_scale_scalar: Tensor | None,
    output1_scale_gate_scalar: Tensor | None,
    output2_scale_scalar: Tensor | None,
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
    activation_type: int = 3,
    per_token_scale: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    num_fused_shared_experts: int | None = None,
) -> list[Tensor]:
    """A layer with FP4 weights, and FP4, FP8 or BF16 tokens."""
    function = "trtllm_fp4_block_scale_moe"
    gemms = (
        Gemm(gemm1_weights, gemm1_weights_scale, gemm1_bias),
        Gemm(gemm2_weights, gemm2_weights_scale, gemm2_bias),
    )
    format = _weight_format(gemms, hidden_states)
    scales = (output1_scale_scalar, output1_scale_gate_scalar, output2_scale_scalar)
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
        Experts(
            num_experts,
            top_k,
            intermediate_size,
            local_expert_offset,
            local_num_experts,
            num_fused_shared_experts,
        ),
        fp4_layer_tokens(function, hidden_states, hidden_states_scale, format),
        gemms,
        Recipe(format),
        Epilogue(
            activation_type, gemm1_alpha, gemm1_beta, gemm1_clamp_limit, scales, per_token_scale
        ),
        Delivery(do_finalize, enable_pdl, output),
    )


def trtllm_fp4_block_scale_routed_moe(
    topk_ids: TopK,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Weights,
    gemm1_weights_scale: Tensor | None,
    gemm1_bias: Tensor | None,
    gemm1_alpha: Tensor | None,
    gemm1_beta: Tensor | None,
    gemm1_clamp_limit: Tensor | None,
    gemm2_weights: Weights,
    gemm2_weights_scale: Tensor | None,
    gemm2_bias: Tensor | None,
    output1_scale_scalar: Tensor | None,
    output1_scale_gate_scalar: Tensor | None,
    output2_scale_scalar: Tensor | None,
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
    activation_type: int = 3,
    per_token_scale: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    gemm1_lora_delta: Tensor | None = None,
) -> list[Tensor]:
    """trtllm_fp4_block_scale_moe() with given experts and weights."""
    function = "trtllm_fp4_block_scale_routed_moe"
    gemms = (
        Gemm(gemm1_weights, gemm1_weights_scale, gemm1_bias),
        Gemm(gemm2_weights, gemm2_weights_scale, gemm2_bias),
    )
    format = _weight_format(gemms, hidden_states)
    scales = (output1_scale_scalar, output1_scale_gate_scalar, output2_scale_scalar)
    return run_layer(
        function,
        topk_ids,
        Experts(num_experts, top_k, intermediate_size, local_expert_offset, local_num_experts),
        fp4_layer_tokens(function, hidden_states, hidden_states_scale, format),
        gemms,
        Recipe(format),
        Epilogue(
            activation_type, gemm1_alpha, gemm1_beta, gemm1_clamp_limit, scales, per_token_scale
        ),
        Delivery(do_finalize, enable_pdl, output, gemm1_lora_delta),
    )


def _weight_format(gemms: tuple[Gemm, Gemm], hidden_states: Tensor) -> str:
    """Told by the number of scales; where padding hides that, by the tokens' usual partner."""
    for gemm in gemms:
        format = fp4_format(gemm.weights, gemm.weights_scale)
        if format is not None:
            return format
    return "nvfp4" if getattr(hidden_states, "dtype", None) in CODE_BYTES else "mxfp4"
