"""The function between a layer's two GEMMs."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from narrowmm._native.call import Call
from narrowmm._native.checks import check_choice, check_number, check_type, refuse_unused

_GATED = ("swiglu", "geglu", "geglu_tanh")
_UNGATED = ("gelu", "gelu_tanh", "relu2")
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
        check_choice("Activation", "kind", self.kind, _GATED + _UNGATED)
        constants = self._constants()
        if not self.gated:
            refuse_unused("Activation", f"on {self.kind}, which has no gate", **constants)
        for name, value in constants.items():
            if not isinstance(value, Tensor):
                check_number("Activation", name, value)
        if isinstance(self.limit, float | int) and not self.limit > 0:
            raise ValueError(f"Activation: limit is {self.limit}, expected a positive number")

    @property
    def gated(self) -> bool:
        return self.kind in _GATED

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


def add_activation(call: Call, activation: Activation | str) -> None:
    activation = as_activation(call.function, activation)
    call.text("activation", activation.kind)
    for name, value in activation._constants().items():
        call.number(name, value)
