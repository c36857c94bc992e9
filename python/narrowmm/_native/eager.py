"""Runs a compiled function: directly if nothing watches, which saves microseconds, else as an op.

`src/torch/direct.cpp` is the other half. It declines tensors that need PyTorch's dispatcher.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from narrowmm._native.library import PATH, call_op, gemm_op, moe_op, refuse_backward, run_op

Tensors = tuple[Tensor, ...]

# These are not promised to last. Without one of them, every call is an op.
_count_dispatch_modes: Any = getattr(torch._C, "_len_torch_dispatch_stack", None)
_is_transforming: Any = getattr(torch._C, "_are_functorch_transforms_active", None)
_is_tracing: Any = getattr(torch._C, "_is_tracing", None)


def _load_direct_function() -> Any:
    needed = (_count_dispatch_modes, _is_transforming, _is_tracing)
    if None in needed or not hasattr(profiler, "_is_profiler_enabled"):
        return None
    make = ctypes.PyDLL(str(PATH)).narrowmm_direct_function
    make.argtypes, make.restype = [ctypes.py_object, ctypes.c_ssize_t], ctypes.c_void_p
    address = make(Tensor, object.__basicsize__)
    return None if address is None else ctypes.cast(address, ctypes.py_object).value


_run_directly = _load_direct_function()


def run(
    function: str, inputs: Tensors, outputs: Tensors, spec: str, watched: Sequence[Tensor] = ()
) -> Any:
    """Returns refuse_backward() of the first output. Without one, "gemm" and "moe" allocate it."""
    result: Any = False
    if not (
        is_dynamo_compiling()
        or _run_directly is None
        or has_torch_function(inputs + outputs)
        or _count_dispatch_modes()
        or _is_transforming()
        or _is_tracing()
        or profiler._is_profiler_enabled
    ):
        result = _run_directly(inputs, outputs, spec, function)
    if outputs:
        if result is False:
            call_op(run_op, [*inputs], [*outputs], spec, function)
        result = outputs[0]
    elif result is False:
        result = call_op(gemm_op if function == "gemm" else moe_op, [*inputs], spec)
    return refuse_backward(result, watched) if watched else result
