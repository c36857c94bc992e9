"""Runs the experts of transformers' models on narrowmm.

Importing this module makes `experts_implementation="narrowmm"` available.
"""

from narrowmm.transformers._load import load
from narrowmm.transformers._methods import wrap_methods as _wrap_methods
from narrowmm.transformers._registry import register as _register

__all__ = ["load"]

_register()
_wrap_methods()
