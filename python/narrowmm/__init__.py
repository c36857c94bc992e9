"""Low-precision GEMM and fused Mixture-of-Experts layers."""

from narrowmm import (
    _old_names,  # noqa: F401
    compat,
    layouts,
    stages,
)
from narrowmm._conversion import convert
from narrowmm._functions.activation import Activation
from narrowmm._functions.fused import fused_moe
from narrowmm._functions.gemm import gemm, grouped_gemm
from narrowmm._functions.routing import Routing, route
from narrowmm._layers.linear import Linear
from narrowmm._layers.moe import MoE
from narrowmm._native.system import version as _version
from narrowmm._native.tuning import autotune
from narrowmm._tensor.packing import pack
from narrowmm._tensor.qtensor import QTensor, stack
from narrowmm._tensor.quantize import quantize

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
