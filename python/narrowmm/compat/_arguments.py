"""One call's arguments under upstream's names, of which none can go unread."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowmm._native.checks import check_int
from narrowmm.compat._enums import number_of
from narrowmm.compat._views import checked


class Arguments:
    """Reading takes an argument out. One that this call does not have reads as `absent`."""

    def __init__(self, function: str, values: dict[str, Any]) -> None:
        self.function = function
        self._values = values

    def peek(self, name: str) -> Any:
        return self._values.get(name)

    def take(self, name: str, absent: Any = None) -> Any:
        return self._values.pop(name, absent)

    def count(self, name: str, least: int, if_none: int | None = None) -> int:
        value: Any = self.take(name)
        value = if_none if value is None else value
        check_int(self.function, name, value, least)
        return value

    def positive(self, name: str) -> float:
        value = self.take(name)
        if not value > 0:
            raise ValueError(f"{self.function}: {name} is {value}, expected a positive number")
        return value

    def choice(self, name: str, choices: Sequence[int], absent: int | None = None) -> int:
        return number_of(self.function, name, self.take(name, absent), choices)

    def floats(self, name: str, count: int) -> Tensor | None:
        value = self.take(name)
        if value is None:
            return None
        return checked(self.function, name, value, (torch.float32,), (count,))

    def put(self, name: str, value: Any) -> None:
        self._values[name] = value

    def without_effect(self, *names: str) -> None:
        """For those that upstream does not read in this call either."""
        for name in names:
            self.take(name)

    def refuse_rest(self) -> None:
        for name, value in self._values.items():
            if value is not None:
                raise ValueError(
                    f"{self.function}: {name} is given, expected None: narrowmm cannot honour it "
                    "in this call"
                )
