"""Turns the options that users give by name into the library's arguments."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from narrowmm._functions.activation import as_activation
from narrowmm._functions.routing import routing_arguments
from narrowmm._native.checks import check_shape
from narrowmm._native.library import OPTIONS
from narrowmm._tensor.qtensor import Operand, QTensor


def option_names(function: str, *scopes: str) -> frozenset[str]:
    """Of the "setting" options, which stay the same between calls, or those of each "call"."""
    return frozenset(name for name, option in OPTIONS[function].items() if option.scope in scopes)


def option_arguments(
    function: str, options: Mapping[str, Any], known: frozenset[str]
) -> dict[str, Any]:
    arguments = dict(options)
    for name, value in options.items():
        if name not in known:
            raise TypeError(f"{function}: there is no option {name!r}")
        if name == "routing":
            del arguments[name]
            arguments |= {} if value is None else routing_arguments(function, value)
        elif name == "activation" and value is not None:
            activation = as_activation(function, value)
            arguments |= {name: activation.kind, **activation._constants()}
    return arguments


def in_stored_order(vector: Tensor | None, w: Operand | None) -> Tensor | None:
    """Reorders one value per row as the rows of `w` are stored, which is how C++ takes them."""
    if not isinstance(w, QTensor) or not isinstance(vector, Tensor) or vector.ndim == 0:
        return vector
    step, run = w._arrangement.step, w._arrangement.shuffle
    if step == 1 and run == 0:
        return vector
    check_shape("gemm", "a bias or channel scale", vector.shape, (*vector.shape[:-1], w.shape[-2]))
    vector = vector.repeat_interleave(step, dim=-1)
    return vector.unflatten(-1, (-1, 8, run // 8)).mT.flatten(-3) if run else vector
