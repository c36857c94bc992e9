"""Turns a GEMM's arguments into a Call, and allocates its output."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict, Unpack

import torch
from torch import Tensor

from narrowmm._functions.activation import Activation, add_activation
from narrowmm._native.call import Call, default_dtype, storage_of
from narrowmm._native.checks import check_choice, check_int, check_type, refuse_unused
from narrowmm._native.formats import float_format, quantized_format
from narrowmm._native.library import literal
from narrowmm._tensor.arrangement import Arrangement
from narrowmm._tensor.qtensor import Operand, QTensor
from narrowmm._tensor.quantize import allocate, write_with_given_scale


class Tiles(NamedTuple):
    """Row tiles on the device: tile i < live[0] is rows [i * rows, limit[i]) of batch[i]."""

    rows: int
    batch: Tensor
    limit: Tensor
    live: Tensor


Rows = Sequence[int] | Tensor | Tiles


class GemmOptions(TypedDict, total=False):
    """The further options of gemm() and grouped_gemm(). docs/api.md describes them."""

    token_scale: Tensor | None
    channel_scale: Tensor | None
    activation: Activation | str | None
    gate: Operand | None
    gate_bias: Tensor | None
    gate_channel_scale: Tensor | None
    output_scale: Tensor | float | None
    out_format: str | None
    out_global_scale: Tensor | float | None
    batch_invariant: bool
    fast_accum: bool
    backend: str | None
    config: str | None
    workspace: Tensor | None
    max_sms: int | None
    dependent_launch: bool


_OPTION_NAMES = frozenset(GemmOptions.__annotations__)
FLAG_SPECS = {
    name: {value: Call("gemm").flag(name, value).spec for value in (False, True)}
    for name in ("batch_invariant", "fast_accum", "dependent_launch")
}


def describe(
    call: Call,
    x: Operand,
    w: Operand,
    rows: Rows | None = None,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Operand | None = None,
    row_alignment: int = 1,
    route: Tensor | None = None,
    shared_x: bool = False,
    shapes_only: bool = False,
    **options: Unpack[GemmOptions],
) -> Operand:
    """Fills in `call` and returns its output, which with `shapes_only` has no memory."""
    function = call.function
    check_type(function, "x", x, Tensor, QTensor)
    check_type(function, "w", w, Tensor, QTensor)
    x_shape, w_shape = x.shape, w.shape
    if len(w_shape) < 2 or len(x_shape) < 1:
        raise ValueError(
            f"{function}: x has shape {list(x_shape)} and w {list(w_shape)}, expected [..., K] "
            "and [..., N, K]"
        )
    call.read("x", x).read("up", w).read("bias", in_stored_order(bias, w))
    for name in options:
        add_option(call, w, options, name)

    leading: Sequence[int] = x_shape[:-1]
    if rows is None:
        if len(w_shape) > 2:
            leading = _batched_rows(function, x_shape, w_shape)
    else:
        _add_rows(call, rows, row_alignment, route, shared_x)
        if route is not None:
            leading = (route.numel(),)
        elif shared_x and isinstance(rows, Sequence) and not isinstance(rows, Tiles):
            leading = (sum(-(-count // row_alignment) * row_alignment for count in rows),)
        elif shared_x:
            leading = (w.shape[0] * (-(-x.shape[0] // row_alignment) * row_alignment),)

    out_format, scale = options.get("out_format"), options.get("out_global_scale")
    like = torch.empty(0, device="meta") if shapes_only else storage_of(x)
    shape = (*leading, w_shape[-2])
    if out is not None:
        refuse_unused(function, "with out", out_format=out_format, out_global_scale=scale)
        check_out_dtype(function, out, out_dtype)
    elif out_format is None:
        refuse_unused(function, "without out_format", out_global_scale=scale)
        dtype = default_dtype(x) if out_dtype is None else out_dtype
        float_format(function, "the type of x" if out_dtype is None else "out_dtype", dtype)
        out = like.new_empty(shape, dtype=dtype)
    else:
        refuse_unused(function, "with out_format", out_dtype=out_dtype)
        out = _allocate_quantized(function, out_format, shape, like, scale)
    if isinstance(out, QTensor):
        write_with_given_scale(call, out)
    else:
        call.write("out", out)
    return out


def _batched_rows(function: str, x: torch.Size, w: torch.Size) -> Sequence[int]:
    """The output's dimensions but the last. Either operand may be one matrix for every batch."""
    if len(x) >= 2 and x[:-2].numel() == 1 and len(x) <= len(w):
        return (*w[:-2], x[-2])
    if x[:-2] != w[:-2] and w[:-2].numel() != 1:
        raise ValueError(
            f"{function}: x has shape {list(x)} and w {list(w)}, expected the same batch "
            "dimensions, or one matrix in x"
        )
    return x[:-1]


def check_out_dtype(function: str, out: Operand, out_dtype: torch.dtype | None) -> None:
    check_type(function, "out", out, Tensor, QTensor)
    if out_dtype is not None and (isinstance(out, QTensor) or out.dtype != out_dtype):
        actual = out.format if isinstance(out, QTensor) else out.dtype
        raise TypeError(f"{function}: out is {actual}, expected out_dtype, {out_dtype}")


def _allocate_quantized(
    function: str, format: str, shape: Sequence[int], like: Tensor, scale: Tensor | float | None
) -> QTensor:
    info = quantized_format(function, "out_format", format)
    if info.has_global_scale and scale is None:
        raise ValueError(
            f"{function}: out_global_scale is missing: a GEMM cannot measure the global scale of "
            f"its {format} output"
        )
    if len(shape) < 2:
        raise ValueError(f"{function}: x has one dimension, expected two or more with out_format")
    if isinstance(scale, Tensor) and like.is_meta:
        scale = scale.to("meta")
    return allocate(function, Arrangement(format, info.block_columns), shape, like, scale)


def add_option(call: Call, w: Operand, options: Any, name: str) -> None:
    value = options[name]
    if name not in _OPTION_NAMES:
        raise TypeError(f"{call.function}: there is no option {name!r}")
    if value is None:
        return
    if name in FLAG_SPECS:
        call.flag(name, value)
    elif name in ("gate", "token_scale"):
        call.read(name, value)
    elif name in ("channel_scale", "gate_bias", "gate_channel_scale"):
        owner = w if name == "channel_scale" else options.get("gate")
        call.read(name, in_stored_order(value, owner))
    elif name == "activation":
        add_activation(call, value)
    elif name == "output_scale":
        call.number(name, value)
    elif name == "max_sms":
        call.count(name, value, 1)
    elif name == "workspace":
        call.write(name, value)
    elif name == "config":
        call.text(name, value)
    elif name == "backend":
        check_choice(call.function, name, value, ("cublaslt",))
        refuse_unused(call.function, "with backend", config=options.get("config"))
        call.text("config", value)


def _add_rows(
    call: Call, rows: Rows, row_alignment: int, route: Tensor | None, shared_x: bool
) -> None:
    if isinstance(rows, Tiles):
        call.count("tile_rows", rows.rows, 1).read("tile_batch", rows.batch)
        call.read("tile_limit", rows.limit).read("live_tiles", rows.live)
    elif isinstance(rows, Tensor):
        call.read("rows", rows)
    else:
        check_type(call.function, "rows", rows, list, tuple, Tensor, Tiles)
        for count in rows:
            check_int(call.function, "a count in rows", count, 0)
        call.text("host_rows", "/".join([literal(count) for count in rows]))
    call.count("row_alignment", row_alignment, 1).read("route", route).flag("shared_x", shared_x)


def in_stored_order(vector: Tensor | None, w: Operand | None) -> Tensor | None:
    """Reorders one value per row as the rows of `w` are stored, which is how C++ takes them."""
    if not isinstance(vector, Tensor) or not isinstance(w, QTensor) or vector.ndim == 0:
        return vector
    step, run = w._arrangement.step, w._arrangement.shuffle
    if step == 1 and run == 0:
        return vector
    if vector.shape[-1] != w.shape[-2]:
        raise ValueError(
            f"gemm: a bias or channel scale has shape {list(vector.shape)}, expected "
            f"[..., {w.shape[-2]}]"
        )
    vector = vector.repeat_interleave(step, dim=-1)
    return vector.unflatten(-1, (-1, 8, run // 8)).mT.flatten(-3) if run else vector
