"""The function between a layer's two GEMMs."""

from dataclasses import KW_ONLY, dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from narrowmm._native.call import ask
from narrowmm._native.checks import check_choice, check_number, check_type, refuse_unused

# Each says whether it is `gated`, which `constants` it takes, and which must be `positive`.
KINDS = {fields["name"]: SimpleNamespace(**fields) for fields in ask("activations")}
_DEFAULTS = {"alpha": 1.0, "beta": 0.0, "limit": None}


@dataclass(frozen=True, eq=False)
class Activation:
    """An activation, with its constants in real units: numbers, or FP32 tensors [experts].

    swiglu, geglu and geglu_tanh give (clamp(up, -limit, limit) + beta) * z * F(alpha * z), where
    z = min(gate, limit) and F is the sigmoid, the normal distribution function, or its tanh form.
    gelu, gelu_tanh and relu2 have no gate and take no constants.
    """

    kind: str = "swiglu"
    _: KW_ONLY
    alpha: Tensor | float = 1.0
    beta: Tensor | float = 0.0
    limit: Tensor | float | None = None

    def __post_init__(self) -> None:
        check_choice("Activation", "kind", self.kind, tuple(KINDS))
        kind = KINDS[self.kind]
        for name, value in self._constants().items():
            if name not in kind.constants:
                refuse_unused("Activation", f"on {self.kind}", **{name: value})
            if isinstance(value, Tensor):
                continue
            number = check_number("Activation", name, value)
            if name in kind.positive and not number > 0:
                raise ValueError(f"Activation: {name} is {value}, expected a positive number")
            if name != "limit" and not abs(number) <= torch.finfo(torch.float32).max:
                raise ValueError(f"Activation: {name} is {value}, expected a finite number")

    @property
    def gated(self) -> bool:
        return KINDS[self.kind].gated

    def _constants(self) -> dict[str, Tensor | float]:
        """Those that differ from their defaults."""
        given = {"alpha": self.alpha, "beta": self.beta, "limit": self.limit}
        return {
            name: value
            for name, value in given.items()
            if value is not None and (isinstance(value, Tensor) or value != _DEFAULTS[name])
        }


def as_activation(function: str, activation: Activation | str) -> Activation:
    check_type(function, "activation", activation, Activation, str)
    return Activation(activation) if isinstance(activation, str) else activation
