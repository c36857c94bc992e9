"""Low-precision GEMM and fused Mixture-of-Experts layers."""

from narrowmm import compat, layouts, stages
from narrowmm._activation import Activation
from narrowmm._conversion import convert
from narrowmm._fused import fused_moe
from narrowmm._gemm import gemm, grouped_gemm
from narrowmm._linear import Linear
from narrowmm._moe import MoE
from narrowmm._packing import pack
from narrowmm._qtensor import QTensor, stack
from narrowmm._quantize import quantize
from narrowmm._routing import Routing, route
from narrowmm._system import version as _version
from narrowmm._tuning import autotune

__version__ = _version()

__all__ = [
    "Activation",
    "Linear",
    "MoE",
    "QTensor",
    "Routing",
    "autotune",
    "compat",
    "convert",
    "fused_moe",
    "gemm",
    "grouped_gemm",
    "layouts",
    "pack",
    "quantize",
    "route",
    "stack",
    "stages",
]
