"""Builds the arguments of a compiled op. The files in src/torch/ list each function's roles."""

import json
from typing import Any, Self

import torch
from torch import Tensor

from narrowmm._native import eager as _eager
from narrowmm._native.checks import check_int, check_number, check_type
from narrowmm._native.library import call_op, literal, query_op
from narrowmm._tensor.qtensor import Operand, QTensor


class Call:
    """Named operands, passed as they are: nothing is copied, converted or launched here."""

    def __init__(self, function: str) -> None:
        self.function = function
        self.spec = ""
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []

    def read(self, role: str, operand: Operand | None) -> Self:
        """Adds an input. None adds nothing."""
        return self if operand is None else self._add(role, "", operand, self.inputs)

    def write(self, role: str, operand: Operand | None) -> Self:
        """Adds an operand that the call writes."""
        return self if operand is None else self._add(role, ">", operand, self.outputs)

    def _add(self, role: str, mark: str, operand: Operand, tensors: list[Tensor]) -> Self:
        if isinstance(operand, QTensor):
            self.spec += " " + mark + role + ":" + operand._spec
            tensors += operand._tensors
        else:
            check_type(self.function, role, operand, Tensor)
            self.spec += " " + mark + role + ":data"
            tensors.append(operand)
        return self

    def text(self, role: str, value: str | None) -> Self:
        """Adds a name, such as a format or a config."""
        if value is not None:
            check_type(self.function, role, value, str)
            # Configs may hold the characters that separate a spec's entries and fields.
            escaped = value.replace("%", "%25").replace(" ", "%20").replace(",", "%2C")
            self.spec += " " + role + ":value=" + escaped
        return self

    def count(self, role: str, value: int | None, least: int = 0) -> Self:
        if value is not None:
            check_int(self.function, role, value, least)
            self.spec += " " + role + ":value=" + literal(value)
        return self

    def flag(self, role: str, value: bool | None) -> Self:
        if value is not None:
            check_type(self.function, role, value, bool)
            self.spec += " " + role + (":value=1" if value else ":value=0")
        return self

    def number(self, role: str, value: Tensor | float | None) -> Self:
        """Adds a number, or an FP32 tensor with one value or with one for each batch."""
        if isinstance(value, Tensor):
            return self.read(role, value)
        if value is not None:
            self.spec += " " + role + ":value=" + literal(check_number(self.function, role, value))
        return self

    def run(self, function: str) -> None:
        _eager.run(function, tuple(self.inputs), tuple(self.outputs), self.spec)

    def query(self, function: str) -> Any:
        """Asks about a call without running it. Meta tensors stand for their shapes."""
        return json.loads(call_op(query_op, self.inputs, self.outputs, self.spec, function))


def default_dtype(x: Operand) -> torch.dtype:
    """The output type for these tokens."""
    return x.dtype if isinstance(x, Tensor) else torch.bfloat16


def storage_of(operand: Operand) -> Tensor:
    return operand.data if isinstance(operand, QTensor) else operand
