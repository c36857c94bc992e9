"""FlashInfer 0.7.8's trtllm MoE and FP4 calls. docs/migration.md lists what differs."""

from narrowmm.compat._enums import (
    ActivationType,
    Fp8QuantizationType,
    RoutingMethodType,
    SfLayout,
    WeightLayout,
)
from narrowmm.compat._gemm import mm_fp4
from narrowmm.compat._layouts import (
    _maybe_get_cached_w3_w1_permute_indices,
    block_scale_interleave,
    convert_to_block_layout,
    get_reorder_rows_for_gated_act_gemm_row_indices,
    get_shuffle_matrix_a_row_indices,
    get_shuffle_matrix_sf_a_row_indices,
    get_w2_permute_indices_with_cache,
    reorder_rows_for_gated_act_gemm,
    shuffle_matrix_a,
    shuffle_matrix_sf_a,
)
from narrowmm.compat._moe_bf16 import (
    trtllm_bf16_moe,
    trtllm_bf16_routed_moe,
    trtllm_mxint4_block_scale_moe,
    trtllm_mxint4_block_scale_routed_moe,
)
from narrowmm.compat._moe_fp4 import trtllm_fp4_block_scale_moe, trtllm_fp4_block_scale_routed_moe
from narrowmm.compat._moe_fp8 import (
    trtllm_fp8_block_scale_moe,
    trtllm_fp8_block_scale_routed_moe,
    trtllm_fp8_per_tensor_scale_moe,
    trtllm_fp8_per_tensor_scale_routed_moe,
)
from narrowmm.compat._quantize import fp4_quantize, mxfp4_quantize, mxfp8_quantize, nvfp4_quantize

nvfp4_block_scale_interleave = block_scale_interleave

__all__ = [
    "ActivationType",
    "Fp8QuantizationType",
    "RoutingMethodType",
    "SfLayout",
    "WeightLayout",
    "_maybe_get_cached_w3_w1_permute_indices",
    "block_scale_interleave",
    "convert_to_block_layout",
    "fp4_quantize",
    "get_reorder_rows_for_gated_act_gemm_row_indices",
    "get_shuffle_matrix_a_row_indices",
    "get_shuffle_matrix_sf_a_row_indices",
    "get_w2_permute_indices_with_cache",
    "mm_fp4",
    "mxfp4_quantize",
    "mxfp8_quantize",
    "nvfp4_block_scale_interleave",
    "nvfp4_quantize",
    "reorder_rows_for_gated_act_gemm",
    "shuffle_matrix_a",
    "shuffle_matrix_sf_a",
    "trtllm_bf16_moe",
    "trtllm_bf16_routed_moe",
    "trtllm_fp4_block_scale_moe",
    "trtllm_fp4_block_scale_routed_moe",
    "trtllm_fp8_block_scale_moe",
    "trtllm_fp8_block_scale_routed_moe",
    "trtllm_fp8_per_tensor_scale_moe",
    "trtllm_fp8_per_tensor_scale_routed_moe",
    "trtllm_mxint4_block_scale_moe",
    "trtllm_mxint4_block_scale_routed_moe",
]
