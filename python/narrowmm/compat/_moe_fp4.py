"""FlashInfer's MoE calls with NVFP4 or MXFP4 weights."""

from typing import Any

from torch import Tensor

from narrowmm.compat._arguments import Arguments
from narrowmm.compat._layer import Recipe, layer_call
from narrowmm.compat._routing import TopK
from narrowmm.compat._tokens import fp4_layer_tokens
from narrowmm.compat._views import CODE_BYTES
from narrowmm.compat._weights import Weights, fp4_format


def _fp4(given: Arguments) -> Recipe:
    """The number of scales tells the format; where padding hides that, the tokens do."""
    format = (
        fp4_format(given.peek("gemm1_weights"), given.peek("gemm1_weights_scale"))
        or fp4_format(given.peek("gemm2_weights"), given.peek("gemm2_weights_scale"))
        or ("nvfp4" if getattr(given.peek("hidden_states"), "dtype", 0) in CODE_BYTES else "mxfp4")
    )
    return Recipe(format, fp4_layer_tokens(given, format))


@layer_call(_fp4)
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
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    hidden_states_scale_layout: int | None = None,
    workspace_buffer: Tensor | None = None,
    nvfp4_4over6: None = None,
    localized_weights: None = None,
    localized_streams: None = None,
    localized_sm_count: None = None,
    fc2_input_out: None = None,
) -> Any:
    """A layer with FP4 weights, and FP4, FP8 or BF16 tokens."""


@layer_call(_fp4)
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
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    num_fused_shared_experts: int | None = None,
    hidden_states_scale_layout: int | None = None,
    workspace_buffer: Tensor | None = None,
    nvfp4_4over6: None = None,
    routing_metadata: None = None,
    localized_weights: None = None,
    localized_streams: None = None,
    localized_sm_count: None = None,
    fc2_input_out: None = None,
) -> Any:
    """trtllm_fp4_block_scale_moe() with given experts and weights."""
