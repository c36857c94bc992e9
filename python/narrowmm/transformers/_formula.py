"""Recognises the function between a module's two GEMMs by evaluating it.

Models override it freely, and their flags and names do not say how. One that matches none of our
activations on a grid of values, from near zero to far beyond any clamp, is refused.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from narrowmm._functions.activation import Activation

_UNGATED: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda z: functional.gelu(z, approximate="tanh"),
    "relu2": lambda z: z.relu().square(),
}
_GATES = {"swiglu": functional.silu, "geglu": _UNGATED["gelu"], "geglu_tanh": _UNGATED["gelu_tanh"]}


@dataclass(frozen=True)
class Formula:
    activation: Activation
    interleaved: bool = False  # gate in the even rows, rather than in the first half
    # What the module held when it was probed.
    act_fn: Any = None
    apply_gate: Any = None
    numbers: tuple[tuple[str, float | None], ...] = ()


def gate_function(experts: Any) -> Any:
    """What stands behind the module's _apply_gate, if it has one."""
    method = getattr(experts, "_apply_gate", None)
    return method.__func__ if isinstance(method, MethodType) else method


def recognise(experts: Any, width: int) -> Formula:
    """`width` is the intermediate size."""
    gate, up = _grid(width)
    if getattr(experts, "has_gate", True):
        theirs = {}
        for interleaved in (False, True):
            both = torch.stack((gate, up), dim=-1 if interleaved else -2).flatten(-2)
            if hasattr(experts, "_apply_gate"):
                theirs[interleaved] = experts._apply_gate(both)
            else:
                theirs[interleaved] = experts.act_fn(both[:, :width]) * both[:, width:]
        for activation in _gated_candidates(experts):
            expected = evaluate(activation, gate, up)
            for interleaved, values in theirs.items():
                if _same(values, expected):
                    return Formula(activation, interleaved)
    else:
        for kind, ours in _UNGATED.items():
            if _same(experts.act_fn(up.clone()), ours(up)):
                return Formula(Activation(kind))
    raise ValueError(
        f"narrowmm does not recognise the activation of {type(experts).__name__} (act_fn is "
        f"{getattr(experts, 'act_fn', None)!r}); expected one that nm.Activation describes"
    )


def evaluate(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    """The definition of `activation`, in the type of its arguments. Ungated kinds read `up`."""
    kind, alpha = activation.kind, activation.alpha
    limit = math.inf if activation.limit is None else float(activation.limit)
    if kind in _UNGATED:
        return _UNGATED[kind](up)
    if kind == "situ":
        bounded = up if activation.limit is None else limit * torch.tanh(up / limit)
        return alpha * torch.tanh(gate / alpha) * torch.sigmoid(gate) * bounded
    up = up.clamp(-limit, limit)
    if kind == "swiglu_step":
        return functional.silu(gate).clamp(max=limit) * up
    return (up + activation.beta) * _GATES[kind](alpha * gate.clamp(max=limit)) / alpha


def is_same_function(first: Activation, second: Activation) -> bool:
    gate, up = _grid(1)
    return _same(evaluate(first, gate, up), evaluate(second, gate, up))


def _grid(width: int) -> tuple[Tensor, Tensor]:
    sizes = torch.logspace(-2, 5, 36, dtype=torch.float64, device="cpu")
    values = torch.cat((-sizes, sizes))
    pairs = torch.cartesian_prod(values, values)
    count = math.ceil(len(pairs) / width) * width
    gate, up = pairs[torch.arange(count, device="cpu") % len(pairs)].T
    return gate.reshape(-1, width), up.reshape(-1, width)


def _gated_candidates(experts: Any) -> Iterator[Activation]:
    held = sorted(
        {
            float(value)
            for module in experts.modules()
            for name, value in vars(module).items()
            if re.search("alpha|beta|limit|cap", name)
            and isinstance(value, int | float)
            and 0 < value < math.inf
        }
    )
    limits = [None, *held]
    for kind, alpha, beta, limit in itertools.product(_GATES, [1.0, 1.702, *held], (0, 1), limits):
        yield Activation(kind, alpha=alpha, beta=float(beta), limit=limit)
    for limit in held:
        yield Activation("swiglu_step", limit=limit)
    for alpha, limit in itertools.product(held, limits):
        yield Activation("situ", alpha=alpha, limit=limit)


def _same(theirs: Tensor, ours: Tensor) -> bool:
    return theirs.shape == ours.shape and torch.allclose(theirs.double(), ours, 1e-5, 1e-4)
