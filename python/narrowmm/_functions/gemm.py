"""Dense, batched and grouped GEMM."""

from typing import Any

import torch
from torch import Tensor

from narrowmm._functions.gemm_arguments import Rows, complete, new_output, row_arguments
from narrowmm._functions.gradients.gemm import track_gemm
from narrowmm._native.call import Arguments, run
from narrowmm._tensor.qtensor import Operand, QTensor


def gemm(
    x: Operand,
    w: Operand,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Operand | None = None,
    **options: Any,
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
    # A call takes microseconds, and the commonest has nothing to complete.
    single = w._is_single if type(w) is QTensor else isinstance(w, Tensor) and w.ndim == 2
    if single and bias is None and out_dtype is None and out is None and not options:
        return run("gemm", {"x": x, "w": w}, new_output, track=_track)
    arguments = {"x": x, "w": w, "bias": bias, "out_dtype": out_dtype, "out": out}
    quantized = complete(arguments, options)
    result = run("gemm", arguments, new_output, track=_track)
    return result if quantized is None else quantized


def _track(arguments: Arguments) -> Any:
    return track_gemm(new_output, arguments)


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
    **options: Any,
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
    arguments = {"x": x, "w": w, **row_arguments(rows, row_alignment, route, shared_x)}
    if bias is None and out_dtype is None and out is None and route is None and not options:
        return run("gemm", arguments, new_output)
    arguments.update(bias=bias, out_dtype=out_dtype, out=out)
    quantized = complete(arguments, options)
    result = run("gemm", arguments, new_output)
    return result if quantized is None else quantized
