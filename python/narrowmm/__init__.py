"""Low-precision GEMM and fused Mixture-of-Experts layers."""

from importlib import import_module
from os import PathLike
from types import ModuleType
from typing import Any

from narrowmm import (
    _old_names,  # noqa: F401
    compat,
    layouts,
    lora,
    stages,
)
from narrowmm._conversion import convert
from narrowmm._functions.activation import Activation
from narrowmm._functions.fused import fused_moe
from narrowmm._functions.gemm import gemm, grouped_gemm
from narrowmm._functions.routing import Routing, route
from narrowmm._layers.linear import Linear
from narrowmm._layers.moe import MoE
from narrowmm._native.call import ask as _ask
from narrowmm._native.tuning import autotune
from narrowmm._tensor.packed_bytes import wrap_packed
from narrowmm._tensor.packing import pack, packed_size
from narrowmm._tensor.qtensor import QTensor, stack
from narrowmm._tensor.quantize import quantize

__version__: str = _ask("version")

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
    "lora",
    "pack",
    "packed_size",
    "quantize",
    "route",
    "stack",
    "stages",
    "wrap_packed",
]

# Pickles then name public paths, which stay when files move.
for _public in (Activation, Linear, MoE, QTensor, Routing, pack):
    _public.__module__ = __name__
stages.Tiles.__module__ = stages.__name__


def _from_checkpoint(source: str | PathLike[str], *, layer: int, **options: Any) -> MoE:
    """Reads one layer, with its router and shared experts, from a folder or a Hub name.

    Args:
        layer: the index of the decoder layer.
        device: the default is the GPU, if there is one.
        quantize, group_size: convert a 16-bit checkpoint to this format while reading it.
        act_format: the default, "auto", is FP8 for FP8 weights, and else 16 bits (None).
        tp, ep: (rank, size). Reads that share of I or of the experts; the ranks' outputs sum to
            the layer's.
        revision: a Hub branch, tag or commit.
        batch_invariant, fast_accum, max_sms, dependent_launch: as for the constructor.
    """
    from narrowmm._checkpoint.reader import load_layer  # the Hub's client is slow to import

    return load_layer(source, layer, **options)


MoE.from_checkpoint = staticmethod(_from_checkpoint)


def __getattr__(name: str) -> ModuleType:
    """Imports, on first use, the modules that are slow to import or need an optional package."""
    if name in ("distributed", "transformers"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
