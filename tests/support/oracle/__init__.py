"""Float64 references, written from the definitions. Nothing here imports narrowmm.

Every function runs on the device of its arguments.
"""

from .formats import QUANTIZED_FORMATS, Quantized, decode, quantize, round_trip, values
from .gradients import differentiable_moe
from .layer import activate, gemm, grouped_gemm, moe
from .routing import ROUTING_METHODS, route

__all__ = [
    "QUANTIZED_FORMATS",
    "ROUTING_METHODS",
    "Quantized",
    "activate",
    "decode",
    "differentiable_moe",
    "gemm",
    "grouped_gemm",
    "moe",
    "quantize",
    "round_trip",
    "route",
    "values",
]
