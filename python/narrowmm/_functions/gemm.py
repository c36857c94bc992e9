"""Dense, batched and grouped GEMM."""

from typing import Any, Unpack

import torch
from torch import Tensor

from narrowmm._functions.gemm_call import (
    FLAG_SPECS,
    GemmOptions,
    Rows,
    add_option,
    describe,
    in_stored_order,
)
from narrowmm._native import eager as _eager
from narrowmm._native.call import Call
from narrowmm._native.formats import float_format
from narrowmm._native.library import refuse_backward
from narrowmm._tensor.qtensor import Operand, QTensor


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
    result = _run_if_plain(x, w, None, bias, out_dtype, out, options)
    if result is not None:
        return result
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
    unaligned = type(row_alignment) is int and row_alignment == 1
    if isinstance(rows, Tensor) and unaligned and route is None and shared_x is False:
        result = _run_if_plain(x, w, rows, bias, out_dtype, out, options)
        if result is not None:
            return result
    call = Call("grouped_gemm")
    output = describe(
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
    return _run(call, output)


def _run_if_plain(
    x: Operand,
    w: Operand,
    rows: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    out: Operand | None,
    options: Any,
) -> Any:
    """Runs the common calls, whose output is a tensor shaped like x, and gives None for others.

    They take a few microseconds, so they do without describe() and lists.
    """
    tensors: tuple[Any, ...]
    watched: tuple[Any, ...] = ()  # a QTensor is outside autograd
    if type(w) is QTensor:
        spec, tensors, single = w._spec, w._tensors, w._is_single
    elif isinstance(w, Tensor):
        spec, tensors, single = "data", (w,), w.ndim == 2
        if w.requires_grad:
            watched = tensors
    else:
        return None
    if type(x) is QTensor:
        spec, tensors = f"up:{spec} x:{x._spec}", tensors + x._tensors
    elif isinstance(x, Tensor):
        spec = f"up:{spec} x:data"
        tensors += (x,)
        if x.requires_grad:
            watched += (x,)
    else:
        return None
    if rows is not None:
        if single:
            return None
        spec += " rows:data"
        tensors += (rows,)
    elif not single and not (x.ndim > 2 and x.shape[:-2] == w.shape[:-2]):
        return None
    if bias is not None:
        if not isinstance(bias, Tensor) or in_stored_order(bias, w) is not bias:
            return None
        spec += " bias:data"
        tensors += (bias,)
        watched += (bias,)
    if options:
        for name, value in options.items():
            if type(value) is bool and name in FLAG_SPECS:
                spec += FLAG_SPECS[name][value]
            elif value is not None and name in ("workspace", "out_format", "out_global_scale"):
                return None
            else:
                extra = Call("gemm" if rows is None else "grouped_gemm")
                add_option(extra, w, options, name)
                spec += extra.spec
                tensors += (*extra.inputs,)
                watched += (*extra.inputs,)
    if out is None:
        if out_dtype is not None:
            function = "gemm" if rows is None else "grouped_gemm"
            spec += " out_format:value=" + float_format(function, "out_dtype", out_dtype)
        return _eager.run("gemm", tensors, (), spec, watched)
    if out_dtype is None and isinstance(out, Tensor):
        return _eager.run("gemm", tensors, (out,), spec + " >out:data", watched)
    return None


def _run(call: Call, out: Operand) -> Operand:
    call.run("gemm")
    return out if isinstance(out, QTensor) else refuse_backward(out, call.inputs)
