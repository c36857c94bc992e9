"""The private names that pickles of version 0.1.0 hold, and what each of them is now."""

import sys
from types import ModuleType

from narrowmm._functions.activation import Activation
from narrowmm._functions.routing import Routing
from narrowmm._layers.linear import Linear
from narrowmm._layers.moe import MoE
from narrowmm._tensor.packing import unpickled

_OLD_NAMES: dict[str, dict[str, object]] = {
    "_activation": {"Activation": Activation},
    "_linear": {"Linear": Linear},
    "_moe": {"MoE": MoE},
    "_packing": {"unpickled": unpickled},
    "_routing": {"Routing": Routing},
}

for _name, _members in _OLD_NAMES.items():
    _module = ModuleType(f"narrowmm.{_name}")
    vars(_module).update(_members)
    sys.modules[_module.__name__] = _module
