"""Loads the compiled ops, and teaches PyTorch's tracing and autograd about them.

Every op takes its tensors as lists and everything else as one string, the spec, which C++ parses
once and remembers. `src/torch/spec.h` defines it and `_call.Call` writes it.
"""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

PATH = Path(__file__).parents[1] / "lib" / "libnarrowmm_torch.so"
if not PATH.exists():
    raise ImportError(f"{PATH} is missing: install narrowmm with pip, or run scripts/build")
torch.ops.load_library(str(PATH))

gemm_op = torch.ops.narrowmm._gemm.default
moe_op = torch.ops.narrowmm._moe.default
run_op = torch.ops.narrowmm._run.default
query_op = torch.ops.narrowmm._query.default
_last_refusal = ctypes.CDLL(str(PATH)).narrowmm_last_refusal
_last_refusal.restype = ctypes.c_char_p

FLOAT_FORMATS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
FLOAT_DTYPES = {name: dtype for dtype, name in FLOAT_FORMATS.items()}


def call_op(op: Callable[..., Any], *arguments: Any) -> Any:
    """Calls one of our ops, so that a refusal is a ValueError in every version of PyTorch."""
    try:
        return op(*arguments)
    except RuntimeError as error:
        refusal = _last_refusal().decode(errors="replace")
        if refusal and refusal == str(error):
            raise ValueError(refusal) from None
        raise


def literal(number: float) -> str:
    """A number as a spec holds it. While tracing, this fixes a symbolic one to its value."""
    if is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        number = guard_scalar(number)
    return f"{number}"


def _refuse_mixed_meta(tensors: list[Tensor]) -> None:
    """One meta tensor sends a call here, where the others' results would be left unwritten."""
    devices = {tensor.device.type for tensor in tensors}
    if "meta" in devices and len(devices) > 1:
        raise ValueError(f"narrowmm: the tensors are on {sorted(devices)}, expected one device")


def _fake_result(inputs: list[Tensor], spec: str, weights: str) -> Tensor:
    """The shape of x, with one column for each row of the operand called `weights`."""
    _refuse_mixed_meta(inputs)
    tensors = iter(inputs)
    values: dict[str, Any] = {}
    for entry in spec.split():
        role, _, fields = entry.partition(":")
        for field in fields.split(","):
            name, equals, value = field.partition("=")
            values[f"{role}.{name}"] = value if equals else next(tensors)
    stated = values.get("out_features.value", values.get(f"{weights}.rows"))
    columns = values[f"{weights}.data"].shape[-2] if stated is None else int(stated)
    x: Tensor = values["x.data"]
    default = x.dtype if x.dtype in FLOAT_FORMATS else torch.bfloat16
    dtype = FLOAT_DTYPES.get(values.get("out_format.value", ""), default)
    return x.new_empty((*x.shape[:-1], columns), dtype=dtype)


_registrations = torch.library.Library("narrowmm", "FRAGMENT")

torch.library.register_fake(
    run_op, lambda inputs, outputs, spec, function: _refuse_mixed_meta(inputs + outputs)
)
torch.library.register_fake(gemm_op, lambda inputs, spec: _fake_result(inputs, spec, "up"))
torch.library.register_fake(moe_op, lambda inputs, spec: _fake_result(inputs, spec, "down"))
for _op in (gemm_op, moe_op, run_op, query_op):
    # An autograd kernel would cost every call microseconds; refuse_backward() stands in for it.
    _registrations.impl(_op, torch.library.fallthrough_kernel, "Autograd")


# An op of its own, so that torch.compile can trace the backward without running it.
@torch.library.custom_op("narrowmm::_refuse_backward", mutates_args=())
def _refuse(gradient: Tensor) -> Tensor:
    raise RuntimeError(
        "narrowmm has no backward: it is for inference. Detach its inputs, or call it under "
        "torch.no_grad() or torch.inference_mode()."
    )


_refuse.register_fake(lambda gradient: gradient.new_empty(()))


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, source: Tensor) -> Tensor:
        ctx.shape = source.shape
        ctx.dtype = source.dtype
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _refuse(gradient).to(ctx.dtype).expand(ctx.shape)


def refuse_backward(result: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """Returns `result`, such that a backward through it raises rather than losing gradients."""
    for tensor in inputs:
        if tensor.requires_grad and torch.is_grad_enabled():
            return _NoBackward.apply(result, tensor)
    return result
