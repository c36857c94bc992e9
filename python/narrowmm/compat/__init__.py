"""Drop-in calls for code written for FlashInfer's and TensorRT-LLM's Blackwell kernels."""

from narrowmm.compat import flashinfer, trtllm
from narrowmm.compat._weights import PreparedWeights, prepare

__all__ = ["PreparedWeights", "flashinfer", "prepare", "trtllm"]
