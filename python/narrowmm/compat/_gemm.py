"""The dense FP4 GEMMs of FlashInfer and TensorRT-LLM."""

from typing import Any

import torch
from torch import Tensor

from narrowmm._functions.gemm import gemm
from narrowmm._native.backward import refuse_backward
from narrowmm._native.checks import check_choice, check_shape
from narrowmm._native.library import call_op
from narrowmm._tensor.qtensor import QTensor
from narrowmm.compat._tokens import scaled_tokens
from narrowmm.compat._views import CODE_BYTES, check_dims, checked, one_float
from narrowmm.compat._weights import Storage, Weights, read_weights

# Of these, only "trtllm" says something about the operands: its b is shuffled.
_BACKENDS = (
    "auto",
    "cudnn",
    "cutlass",
    "cute-dsl",
    "cutedsl_low_latency",
    "b12x",
    "cake",
    "trtllm",
)

_fp4_gemm_op = torch.ops.narrowmm.fp4_gemm.default
_fp4_bmm_op = torch.ops.narrowmm.fp4_bmm.default


def _fake_product(
    mat1: Tensor,
    mat2: Tensor,
    mat1Scale: Tensor,
    mat2Scale: Tensor,
    globalScale: Tensor,
    sfUseUE8M0: bool,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return mat1.new_empty((*mat1.shape[:-1], mat2.shape[-2]), dtype=out_dtype or torch.float16)


torch.library.register_fake(_fp4_gemm_op, _fake_product)
torch.library.register_fake(_fp4_bmm_op, _fake_product)


def mm_fp4(
    a: Tensor,
    b: Weights,
    a_descale: Tensor,
    b_descale: Tensor | None,
    alpha: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
    block_size: int = 16,
    use_8x4_sf_layout: bool = False,
    backend: str = "auto",
    use_nvfp4: bool = True,
    enable_pdl: bool = True,
    *,
    batch_invariant: bool = False,
) -> Tensor:
    """Returns alpha * a @ b, for a [M, K / 2] and column-major b [K / 2, N], or prepare(b.T).

    `alpha` is one FP32 value, or one for each row of a.
    """
    function = "mm_fp4"
    check_choice(function, "backend", backend, _BACKENDS)
    if block_size != (16 if use_nvfp4 else 32):
        raise ValueError(
            f"{function}: block_size is {block_size}, expected 16 with use_nvfp4 and 32 without"
        )
    if isinstance(b, Tensor):
        check_dims(function, "b", b, 2)
        if b.stride(0) != 1:
            raise ValueError(
                f"{function}: b has strides {list(b.stride())}, expected column-major weights: "
                "the transpose of a contiguous [N, K / 2]"
            )
        b = b.T
    x, w = operands(
        function,
        ("a", "b", "a_descale", "b_descale"),
        (a, b, a_descale, b_descale),
        Storage("nvfp4" if use_nvfp4 else "mxfp4", shuffled=backend == "trtllm"),
        scale_layout="8x4" if use_8x4_sf_layout else "128x4",
    )
    options: Any = {"dependent_launch": enable_pdl, "batch_invariant": batch_invariant}
    if alpha is not None:
        count = checked(function, "alpha", alpha, (torch.float32,)).numel()
        if count != 1:
            check_shape(function, "alpha", (count,), x.shape[:1], ", or one value")
        options["output_scale" if count == 1 else "token_scale"] = alpha.flatten()
    return gemm(x, w, out_dtype=out_dtype, out=out, **options)


def operands(
    function: str,
    names: tuple[str, str, str, str],
    tensors: tuple[Any, Any, Any, Any],
    storage: Storage,
    dims: int = 2,
    scale_layout: str = "128x4",
) -> tuple[QTensor, QTensor]:
    """Views of the tokens and the weights, given those two and then their scales."""
    data, weights, scales, weight_scales = tensors
    check_dims(function, names[0], checked(function, names[0], data, CODE_BYTES), dims)
    x = scaled_tokens(function, (names[0], names[2]), data, scales, storage.format, scale_layout)
    if isinstance(weights, Tensor):
        check_dims(function, names[1], weights, dims)
    weight_names = (names[1], names[3], "bias")
    [w] = read_weights(function, weight_names, (weights, weight_scales, None), storage)
    if w.bias is not None:
        raise ValueError(f"{function}: {names[1]} was prepared with a bias, expected none")
    shape = w.weights.shape
    expected = (*x.shape[:-2], shape[-2], x.shape[-1])
    check_shape(function, f"{names[1]}, in elements,", shape, expected, f" to match {names[0]}")
    return x, w.weights


def fp4_operands(
    function: str, tensors: tuple[Any, Any, Any, Any], global_scale: Any, mx: bool, dims: int
) -> tuple[QTensor, QTensor]:
    """operands(), with TensorRT-LLM's names and layouts."""
    one_float(function, "globalScale", global_scale)
    names = ("mat1", "mat2", "mat1Scale", "mat2Scale")
    storage = Storage("mxfp4" if mx else "nvfp4", shuffled=False)
    return operands(function, names, tensors, storage, dims)


def fp4_gemm(
    mat1: Tensor,
    mat2: Weights,
    mat1Scale: Tensor,
    mat2Scale: Tensor | None,
    globalScale: Tensor,
    sfUseUE8M0: bool,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """torch.ops.narrowmm.fp4_gemm, which here also takes prepared weights."""
    tensors = (mat1, mat2, mat1Scale, mat2Scale)
    return _multiply(False, tensors, globalScale, sfUseUE8M0, out_dtype)


def fp4_bmm(
    mat1: Tensor,
    mat2: Weights,
    mat1Scale: Tensor,
    mat2Scale: Tensor | None,
    globalScale: Tensor,
    sfUseUE8M0: bool,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """torch.ops.narrowmm.fp4_bmm, which here also takes prepared weights."""
    tensors = (mat1, mat2, mat1Scale, mat2Scale)
    return _multiply(True, tensors, globalScale, sfUseUE8M0, out_dtype)


def _multiply(
    batched: bool,
    tensors: tuple[Any, Any, Any, Any],
    global_scale: Tensor,
    mx: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    if isinstance(tensors[1], Tensor):
        op = _fp4_bmm_op if batched else _fp4_gemm_op
        return refuse_backward(call_op(op, *tensors, global_scale, mx, out_dtype), [global_scale])
    function = "fp4_bmm" if batched else "fp4_gemm"
    x, w = fp4_operands(function, tensors, global_scale, mx, 2 + batched)
    return gemm(x, w, output_scale=global_scale, out_dtype=out_dtype or torch.float16)
