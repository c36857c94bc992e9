"""Dense, batched and grouped GEMM."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict, Unpack

import torch
from torch import Tensor

from narrowmm import _eager
from narrowmm._activation import Activation, add_activation
from narrowmm._arrangement import Arrangement
from narrowmm._call import Call, default_dtype, storage_of
from narrowmm._checks import check_choice, check_int, check_type, refuse_unused
from narrowmm._formats import float_format, quantized_format
from narrowmm._library import literal, refuse_backward
from narrowmm._qtensor import Operand, QTensor
from narrowmm._quantize import allocate, write_with_given_scale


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
_FLAGS = {
    name: {value: Call("gemm").flag(name, value).spec for value in (False, True)}
    for name in ("batch_invariant", "fast_accum", "dependent_launch")
}


def gemm(
    x: Operand,
    w: Operand,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Operand | None = None,
    **options: Unpack[GemmOptions],
) -> Any:
    """Returns x @ w.T + bias, summed in FP32.

    Args:
        x: [..., K], in BF16, FP16 or quantised.
        w: [N, K]; or [B, N, K], with x [B, M, K] or one x [M, K] for every batch.
        bias: [N] or [B, N].
        out_dtype: FP32, BF16 or FP16. The default is the type of x, or BF16 if x is quantised.
        out: where to write the result; a QTensor quantises it.
        token_scale, channel_scale: multiply each row and each column of the product, before bias.
        activation: applied after bias. A gated one takes `gate`, weights like w, and optionally
            gate_bias and gate_channel_scale.
        output_scale: multiplies the result; a number, or FP32 [B].
        out_format, out_global_scale: return a QTensor. fp8 and nvfp4 need the scale.
        batch_invariant: a row's bits do not depend on the other rows.
        fast_accum: FP8 sums stay in the tensor cores' 14 bits.
        backend: "cublaslt" runs the call on cuBLASLt, or raises.
        config: one of `stages.gemm_configs`.
        workspace: uint8 scratch of `stages.gemm_workspace_bytes`; the default allocates.
        max_sms: use at most this many SMs.
        dependent_launch: False stops a kernel from starting while its predecessor drains.
    """
    # The common calls take a few microseconds, so they do without a Call or a list.
    tensors: tuple[Any, ...]
    watched: tuple[Any, ...] = ()  # a QTensor is outside autograd
    if type(w) is QTensor:
        spec, tensors, simple = w._spec, w._tensors, w._is_single
    elif isinstance(w, Tensor):
        spec, tensors, simple = "data", (w,), w.ndim == 2
        if w.requires_grad:
            watched = tensors
    else:
        spec, tensors, simple = "", (), False
    if type(x) is QTensor:
        spec, tensors = f"up:{spec} x:{x._spec}", tensors + x._tensors
    elif isinstance(x, Tensor):
        spec = f"up:{spec} x:data"
        tensors += (x,)
        if x.requires_grad:
            watched += (x,)
    else:
        simple = False
    if bias is not None:
        spec += " bias:data"
        tensors += (bias,)
        watched += (bias,)
        simple = simple and isinstance(bias, Tensor) and in_stored_order(bias, w) is bias
    if simple and options:
        for name, value in options.items():
            if type(value) is bool and name in _FLAGS:
                spec += _FLAGS[name][value]
            elif name in ("workspace", "out_format", "out_global_scale"):
                simple = simple and value is None
            else:
                extra = Call("gemm")
                _add_option(extra, w, options, name)
                spec += extra.spec
                tensors += (*extra.inputs,)
                watched += (*extra.inputs,)
    if simple:
        if out is None:
            if out_dtype is not None:
                spec += " out_format:value=" + float_format("gemm", "out_dtype", out_dtype)
            return _eager.run("gemm", tensors, (), spec, watched)
        if out_dtype is None and isinstance(out, Tensor):
            return _eager.run("gemm", tensors, (out,), spec + " >out:data", watched)
    call = Call("gemm")
    return _run(call, describe(call, x, w, bias=bias, out_dtype=out_dtype, out=out, **options))


def grouped_gemm(
    x: Operand,
    w: Operand,
    rows: Rows,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Operand | None = None,
    row_alignment: int = 1,
    route: Tensor | None = None,
    shared_x: bool = False,
    **options: Unpack[GemmOptions],
) -> Any:
    """Multiplies each batch's rows of x by that batch's weights, w [B, N, K].

    With x [M, K], batch b owns the next rows[b] rows, and spare rows give zeros. With x
    [B, capacity, K], only the first rows[b] rows of each batch are read and written.

    Args:
        rows: B counts, as a list or a tensor on the device, or `stages.Tiles`. The host never
            reads device counts; they are clamped to the buffers. Rows outside the tiles are not
            written.
        row_alignment: each batch starts at a multiple of this.
        route: int32; output row p reads row route[p] of x, or zeros if there is no such row.
        shared_x: every batch reads x from its first row.

    The other arguments are those of gemm().
    """
    if rows is None:
        raise TypeError("grouped_gemm: rows is None, expected a list, a Tensor or Tiles")
    call = Call("grouped_gemm")
    result = describe(
        call,
        x,
        w,
        rows,
        bias=bias,
        out_dtype=out_dtype,
        out=out,
        row_alignment=row_alignment,
        route=route,
        shared_x=shared_x,
        **options,
    )
    return _run(call, result)


def _run(call: Call, out: Operand) -> Operand:
    call.run("gemm")
    return out if isinstance(out, QTensor) else refuse_backward(out, call.inputs)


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
        _add_option(call, w, options, name)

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


def _add_option(call: Call, w: Operand, options: Any, name: str) -> None:
    value = options[name]
    if name not in _OPTION_NAMES:
        raise TypeError(f"{call.function}: there is no option {name!r}")
    if value is None:
        return
    if name in _FLAGS:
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
