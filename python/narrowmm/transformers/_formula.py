"""Recognises the function between a module's two GEMMs by evaluating it.

Models override it freely, and their flags and names do not say how. One that matches none of our
activations on a grid of values, from near zero to far beyond any clamp, is refused.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from narrowmm._functions.activation import Activation

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda z: functional.gelu(z, approximate="tanh"),
    "relu2": lambda z: z.relu().square(),
}
_GATES = {
    "swiglu": functional.silu,
    "geglu": _FUNCTIONS["gelu"],
    "geglu_tanh": _FUNCTIONS["gelu_tanh"],
}


@dataclass(frozen=True)
class Formula:
    activation: Activation
    interleaved: bool = False  # gate in the even rows, rather than in the first half


def recognise(experts: Any, width: int) -> Formula:
    """`width` is the intermediate size."""
    function = getattr(experts, "act_fn", None)
    learned = isinstance(function, torch.nn.Module) and any(True for _ in function.parameters())
    gate, up = _grid(width)
    if not learned and getattr(experts, "has_gate", True):
        for interleaved in (False, True):
            both = torch.stack((gate, up), dim=-1 if interleaved else -2).flatten(-2)
            if hasattr(experts, "_apply_gate"):
                theirs = experts._apply_gate(both)
            else:
                theirs = experts.act_fn(both[:, :width]) * both[:, width:]
            for activation in _gated_candidates(experts):
                if _same(theirs, _evaluate(activation, gate, up)):
                    return Formula(activation, interleaved)
    elif not learned:
        for kind, ours in _FUNCTIONS.items():
            if _same(experts.act_fn(up.clone()), ours(up)):
                return Formula(Activation(kind))
    raise ValueError(
        f"narrowmm does not recognise the activation of {type(experts).__name__} (act_fn is "
        f"{function!r}); expected one of {', '.join([*_GATES, *_FUNCTIONS])}, with gpt-oss's clamp "
        "or none"
    )


def _grid(width: int) -> tuple[Tensor, Tensor]:
    sizes = torch.logspace(-2, 5, 36, dtype=torch.float64, device="cpu")
    values = torch.cat((-sizes, sizes))
    pairs = torch.cartesian_prod(values, values)
    count = math.ceil(len(pairs) / width) * width
    gate, up = pairs[torch.arange(count, device="cpu") % len(pairs)].T
    return gate.reshape(-1, width), up.reshape(-1, width)


def _gated_candidates(experts: Any) -> Iterator[Activation]:
    def numbers(*names: str) -> list[float]:
        values = (getattr(experts, name, None) for name in names)
        return [float(v) for v in values if isinstance(v, int | float) and 0 < v < math.inf]

    alphas = [1.0, 1.702, *numbers("alpha", "swiglu_alpha")]
    limits = [None, *numbers("limit", "swiglu_limit")]
    for kind, alpha, beta, limit in itertools.product(_GATES, alphas, (0.0, 1.0), limits):
        yield Activation(kind, alpha=alpha, beta=beta, limit=limit)


def _evaluate(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    if activation.limit is not None:
        limit = float(activation.limit)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    alpha = activation.alpha
    return (up + activation.beta) * _GATES[activation.kind](alpha * gate) / alpha


def _same(theirs: Tensor, ours: Tensor) -> bool:
    return theirs.shape == ours.shape and torch.allclose(theirs.double(), ours, 1e-5, 1e-4)
