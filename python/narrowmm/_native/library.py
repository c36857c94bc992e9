"""Loads the extension module, and teaches PyTorch's tracing and autograd about its ops."""

import importlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

try:
    extension: Any = importlib.import_module("narrowmm.lib.extension")
except ModuleNotFoundError as error:
    raise ImportError("narrowmm is not built: install it with pip, or run scripts/build") from error

run_op = torch.ops.narrowmm._run.default
query_op = torch.ops.narrowmm._query.default

FLOAT_FORMATS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
FLOAT_DTYPES = {name: dtype for dtype, name in FLOAT_FORMATS.items()}


class Option(NamedTuple):
    """A row of one of the library's tables."""

    kind: str  # flag, count, counts, number, numbers, text, dtype, tensor or matrix
    scope: str  # who may give it: users as a "setting" or to each "call", or only we, "internal"
    written: bool


# For each function, its arguments.
OPTIONS = {
    function: {name: Option(*row) for name, row in rows.items()}
    for function, rows in json.loads(query_op([], [], "", "options")).items()
}


def call_op(op: Callable[..., Any], *arguments: Any) -> Any:
    """Calls one of our ops, so that its errors have the types that a direct call gives them."""
    try:
        return op(*arguments)
    except RuntimeError as error:
        try:
            extension.raise_last_error(str(error))
        except BaseException as ours:
            raise ours from None
        raise


def literal(number: float) -> str:
    """A number as a description holds it. While tracing, this fixes a symbolic one to its value."""
    if is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        number = guard_scalar(number)
    return f"{number}"


@torch.library.register_fake(run_op)
def _refuse_mixed_meta(
    inputs: list[Tensor], outputs: list[Tensor], description: str, function: str
) -> None:
    """One meta tensor sends a call here, where the others' results would be left unwritten."""
    devices = {tensor.device.type for tensor in inputs + outputs}
    if "meta" in devices and len(devices) > 1:
        raise ValueError(f"narrowmm: the tensors are on {sorted(devices)}, expected one device")


# An autograd kernel would cost every call microseconds; run() looks at its arguments instead.
_registrations = torch.library.Library("narrowmm", "FRAGMENT")
for _op in (run_op, query_op):
    _registrations.impl(_op, torch.library.fallthrough_kernel, "Autograd")


@torch.library.custom_op("narrowmm::_run_on_copies", mutates_args=())
def run_on_copies(
    inputs: list[Tensor], outputs: list[Tensor], description: str, function: str
) -> list[Tensor]:
    """For torch.jit.trace, which would drop an op that only writes into a list of tensors."""
    copies = [output.clone() for output in outputs]
    call_op(run_op, inputs, copies, description, function)
    return copies
