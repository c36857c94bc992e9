"""The private names that pickles of version 0.1.0 hold, and what each of them is now."""

import sys
from types import ModuleType
from typing import Any

from torch import Tensor

from narrowmm._functions.activation import Activation
from narrowmm._functions.fused import fused_moe
from narrowmm._functions.gemm import gemm, grouped_gemm
from narrowmm._functions.gemm_arguments import Tiles
from narrowmm._functions.routing import Routing, route
from narrowmm._layers.linear import Linear
from narrowmm._layers.moe import MoE
from narrowmm._native.tuning import TuningResult
from narrowmm._tensor.arrangement import Arrangement
from narrowmm._tensor.packing import pack, packed, packed_for
from narrowmm._tensor.qtensor import QTensor, stack
from narrowmm._tensor.quantize import quantize


def _unpickled(arrangement: dict[str, Any], parts: dict[str, Tensor], layout: str) -> QTensor:
    w = QTensor._of(Arrangement(**arrangement), parts)
    return w if layout == w._arrangement.layout else packed(w, packed_for(layout))


_OLD_NAMES: dict[str, dict[str, object]] = {
    "_activation": {"Activation": Activation},
    "_fused": {"fused_moe": fused_moe},
    "_gemm": {"gemm": gemm, "grouped_gemm": grouped_gemm},
    "_gemm_call": {"Tiles": Tiles},
    "_linear": {"Linear": Linear},
    "_moe": {"MoE": MoE},
    "_packing": {"pack": pack, "unpickled": _unpickled},
    "_qtensor": {"QTensor": QTensor, "stack": stack},
    "_quantize": {"quantize": quantize},
    "_routing": {"Routing": Routing, "route": route},
    "_shared_expert": {"MoEWithSharedExpert": MoE, "SharedExpert": MoE},
    "_tuning": {"TuningResult": TuningResult},
}

for _name, _members in _OLD_NAMES.items():
    _module = ModuleType(f"narrowmm.{_name}")
    vars(_module).update(_members)
    sys.modules[_module.__name__] = _module
