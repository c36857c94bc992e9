"""Runs the experts of transformers' models on narrowmm.

Importing this module makes `experts_implementation="narrowmm"` available.
"""

from narrowmm.transformers._formula import Formula
from narrowmm.transformers._load import load
from narrowmm.transformers._methods import wrap_methods as _wrap_methods
from narrowmm.transformers._modules import Experts, Llama4Block, ModelLinear
from narrowmm.transformers._registry import register as _register
from narrowmm.transformers._stored_model import widen_inputs
from narrowmm.transformers._swap import fetch_inputs

__all__ = ["Experts", "ModelLinear", "load"]

# Pickles of models name these, and must outlive the private modules that define them.
for _held in (Experts, ModelLinear, Llama4Block, Formula, fetch_inputs, widen_inputs):
    _held.__module__ = __name__

_register()
_wrap_methods()
