"""Calls a function of the compiled library by name, with its arguments by name.

The library's tables (src/ops/option_tables.cpp) say which arguments there are, and it checks them.
Nothing is copied, converted or launched on the way there.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from narrowmm._native.backward import refuse_backward
from narrowmm._native.checks import check_int, check_number, check_type
from narrowmm._native.library import (
    FLOAT_FORMATS,
    OPTIONS,
    call_op,
    extension,
    literal,
    query_op,
    run_on_copies,
    run_op,
)

Arguments = Mapping[str, Any]  # None stands for an absent one
Tensors = tuple[Tensor, ...]
# The text that src/torch/description.h defines, the tensors that are read, and those written.
Description = tuple[str, Tensors, Tensors]

_NOTHING: Description = ("", (), ())


def _entry(name: str, written: bool) -> tuple[str, str, bool]:
    """How an argument's entry starts, the whole entry of a plain tensor, and `written`."""
    start = f" {'>' * written}{name}:"
    return start, start + "data", written


_ENTRIES = {
    function: {name: _entry(name, option.written) for name, option in options.items()}
    for function, options in OPTIONS.items()
}

# These are not promised to last. Without one of them, every call is an op.
_count_dispatch_modes: Any = getattr(torch._C, "_len_torch_dispatch_stack", None)
_is_transforming: Any = getattr(torch._C, "_are_functorch_transforms_active", None)
_is_tracing: Any = getattr(torch._C, "_is_tracing", None)
_run_directly = (
    extension.run_directly
    if extension.has_direct_calls
    and None not in (_count_dispatch_modes, _is_transforming, _is_tracing)
    and hasattr(profiler, "_is_profiler_enabled")
    else None
)


class Composite:
    """An argument of several tensors, with the fields of its entry."""

    _spec: str
    _tensors: Tensors


def describe(
    function: str, arguments: Arguments, start: Description = _NOTHING
) -> tuple[Description, Tensor | None]:
    """Adds `arguments` to `start`. Also returns one of them that requires grad, if any does."""
    text, inputs, outputs = start
    entries = _ENTRIES[function]
    tracked = None
    for name, value in arguments.items():
        if value is None:
            continue
        entry, plain, written = entries[name]
        if isinstance(value, Composite):
            text += entry + value._spec
            if written:
                outputs += value._tensors
            else:
                inputs += value._tensors
        elif value is True or value is False or not isinstance(value, Tensor):
            text += entry + _field(function, name, value)
        elif written:
            text += plain
            outputs += (value,)
        else:
            text += plain
            inputs += (value,)
            if value.requires_grad:
                tracked = value
    return (text, inputs, outputs), tracked


def _field(function: str, name: str, value: Any) -> str:
    """For an argument that is no tensor."""
    kind = OPTIONS[function][name].kind
    if kind == "flag" and (value is True or value is False):
        return "value=1" if value else "value=0"
    if kind == "dtype":
        if value not in FLOAT_FORMATS:
            names = "torch.float32, torch.bfloat16 or torch.float16"
            raise TypeError(f"{function}: {name} is {value!r}, expected {names}")
        return "format=" + FLOAT_FORMATS[value]
    if kind in ("number", "numbers"):
        return "value=" + literal(check_number(function, name, value))
    if kind in ("count", "counts"):
        counts = value if kind == "counts" else [value]
        for count in counts:
            check_int(function, name, count, 0)
        return "value=" + "/".join([literal(count) for count in counts])
    check_type(function, name, value, {"flag": bool, "text": str}.get(kind, Tensor))
    # Texts may hold the characters that separate entries and fields.
    return "value=" + value.replace("%", "%25").replace(" ", "%20").replace(",", "%2C")


def run(
    function: str,
    arguments: Arguments,
    new_output: Callable[[Arguments], Tensor] | None = None,
    start: Description = _NOTHING,
    track: Callable[[Arguments], Any] | None = None,
) -> Any:
    """Runs `function` and returns its "out".

    If an argument requires grad, `track` runs the call instead. Without one, a backward raises.

    While nothing watches, the call skips PyTorch's dispatcher, and "gemm" and "moe" make a missing
    "out" themselves, shaped like x. Both save microseconds. Otherwise `new_output` makes it.
    """
    description, tracked = describe(function, arguments, start)
    if tracked is not None and track is not None and torch.is_grad_enabled():
        return track(arguments)
    text, inputs, outputs = description
    out: Any = False
    if not (
        is_dynamo_compiling()
        or _run_directly is None
        or has_torch_function(inputs + outputs)
        or _count_dispatch_modes()
        or _is_transforming()
        or _is_tracing()
        or profiler._is_profiler_enabled
    ):
        out = _run_directly(inputs, outputs, text, function)
    if out is False:
        out = arguments.get("out")
        if out is None and new_output is not None:
            out = new_output(arguments)
            (text, inputs, outputs), _ = describe(function, {"out": out}, description)
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            copies = run_on_copies([*inputs], [*outputs], text, function)
            for output, copy in zip(outputs, copies, strict=True):
                output.copy_(copy)
        else:
            call_op(run_op, [*inputs], [*outputs], text, function)
    elif out is None:
        out = arguments.get("out")
    return out if tracked is None or not isinstance(out, Tensor) else refuse_backward(out, inputs)


def ask(question: str, arguments: Arguments | None = None, start: Description = _NOTHING) -> Any:
    """Asks about a call without running it. Meta tensors stand for their shapes."""
    (text, inputs, outputs), _ = describe(question, arguments or {}, start)
    return json.loads(call_op(query_op, [*inputs], [*outputs], text, question))
