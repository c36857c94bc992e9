"""One call's arguments under upstream's names, of which none can go unread."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowmm._native.checks import check_int
from narrowmm.compat._enums import number_of
from narrowmm.compat._views import checked


class Arguments:
    """Reading takes an argument out. One that is None, or not this call's, reads as `absent`."""

    def __init__(self, function: str, values: dict[str, Any]) -> None:
        self.function = function
        self._values = {name: value for name, value in values.items() if value is not None}

    def peek(self, name: str) -> Any:
        return self._values.get(name)

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self._values]

    def take(self, name: str, absent: Any = None) -> Any:
        return self._values.pop(name, absent)

    def count(self, name: str, least: int, absent: int | None = None) -> int:
        value = self._values.pop(name, absent)
        check_int(self.function, name, value, least)
        return value

    def positive(self, name: str) -> float:
        value = self.take(name)
        if not value > 0:
            raise ValueError(f"{self.function}: {name} is {value}, expected a positive number")
        return value

    def choice(self, name: str, choices: Sequence[int], absent: int | None = None) -> int:
        return number_of(self.function, name, self._values.pop(name, absent), choices)

    def floats(self, name: str, count: int) -> Tensor:
        return checked(self.function, name, self._values.pop(name), (torch.float32,), (count,))

    def put(self, name: str, value: Any) -> None:
        self._values[name] = value

    def without_effect(self, *names: str) -> None:
        """For those that upstream does not read in this call either."""
        for name in names:
            self._values.pop(name, None)

    def refuse_rest(self) -> None:
        if self._values:
            names = ", ".join(self._values)
            raise ValueError(f"{self.function}: {names} cannot be honoured here, expected None")
