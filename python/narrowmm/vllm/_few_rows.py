"""Linear layers at the few rows, and of the shapes, where narrowmm was measured to be faster.

Their weights stay as vLLM has them. vLLM traces a layer once for all row counts, so an opaque op
chooses between narrowmm and vLLM's own kernel.
"""

import logging
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops, envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from narrowmm._functions.gemm import gemm
from narrowmm._functions.gemm_arguments import ask_gemm
from narrowmm._serving.linear import check_once
from narrowmm._serving.schemes import as_sent, fp8_block_matrix, sent_tokens
from narrowmm._serving.storage import plain
from narrowmm.vllm._flag import read_flag
from narrowmm.vllm._log import log
from narrowmm.vllm._settings import is_hopper, refusal_of_weights

_ROWS = 16
_MOST_BYTES = 32 << 20  # of a weight: the gain is a fixed time, and large ones tie
_LAYERS = ("QKV", "MergedColumn", "Column", "Row")
_16_BITS = (torch.bfloat16, torch.float16)


def _product_16_bits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.numel() > _ROWS * x.shape[-1]:
        return torch.nn.functional.linear(x, weight, bias)
    return gemm(x.contiguous(), plain(weight), bias=None if bias is None else plain(bias))


def _product_fp8(
    x: Tensor, codes: Tensor, x_scales: Tensor, scales: Tensor, dtype: torch.dtype
) -> Tensor:
    if len(x) > _ROWS:
        return _custom_ops.cutlass_scaled_mm(x, codes.T, x_scales, scales.T, dtype)
    weight = fp8_block_matrix(plain(codes), plain(scales))
    return gemm(sent_tokens(x, x_scales), weight, out_dtype=dtype)


def _define(name: str, function: Callable[..., Tensor], dtype_of: Callable[..., Any]) -> None:
    """torch.library.custom_op would add tens of microseconds to each call of a prefill."""

    def outline(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        return x.new_empty((*x.shape[:-1], len(weight)), dtype=dtype_of(x, *rest))

    schema = torch.library.infer_schema(function, mutates_args=())
    torch.library.define(name, schema, tags=(torch.Tag.needs_exact_strides,))
    torch.library.impl(name, ("cpu", "cuda"), function)
    torch.library.register_fake(name, outline)


_define("narrowmm::few_rows_16_bits", _product_16_bits, lambda x, bias: x.dtype)
_define("narrowmm::few_rows_fp8", _product_fp8, lambda x, x_scales, scales, dtype: dtype)


def _is_wanted(layer: Any) -> bool:
    config = get_current_vllm_config_or_none()
    flag = config and read_flag(config)
    return bool(
        flag
        and flag.linear
        and is_hopper()
        and not envs.VLLM_BATCH_INVARIANT  # a row's bits would change with the kernel
        and not refusal_of_weights(config)
        and config.kernel_config.linear_backend == "auto"
        and type(layer).__name__.removesuffix("ParallelLinear") in _LAYERS
        and layer.weight.ndim == 2
        and layer.weight.is_contiguous()
        and layer.weight.nbytes <= _MOST_BYTES
        and all(size % 64 == 0 for size in layer.weight.shape)
    )


def _take_16_bits(method: Any, layer: Any) -> str | None:
    """Only with no more outputs than inputs, where cuBLAS splits the sums over two kernels."""
    weight = plain(layer.weight)
    is_tuned = getattr(layer, "use_skinny_gemm", False)  # vLLM has a kernel for this very shape
    if weight.dtype not in _16_BITS or len(weight) > weight.shape[1] or is_tuned:
        return None

    def prepare(x: Tensor) -> None:
        for bias in [None] if layer.bias is None else [None, plain(layer.bias)]:
            ask_gemm("prepare_gemm_or_fewer_rows", x, weight, bias=bias)

    run = partial(_product_16_bits, weight=weight, bias=None)
    check_once(weight, weight.dtype, _ROWS, prepare, run, layer.bias is None)
    layer.has_few_rows_on_narrowmm = True
    return "16-bit"


def _take_fp8(kernel: Any, layer: Any) -> str | None:
    """Only from CUTLASS, as DeepGEMM is no slower."""
    parameters, dtype = kernel._get_layer_params(layer), kernel.config.out_dtype
    codes, scales = parameters.weight, parameters.block_scale
    is_square = tuple(kernel.weight_group_shape) == (128, 128)
    is_whole = all(size % 128 == 0 for size in codes.shape)
    if not (is_square and is_whole) or scales.dtype != torch.float32 or dtype not in _16_BITS:
        return None
    weight = fp8_block_matrix(plain(codes), plain(scales))

    def prepare(x: Tensor) -> None:
        ask_gemm("prepare_gemm_or_fewer_rows", as_sent(x), weight, out_dtype=dtype)

    def run(x: Tensor) -> Tensor:
        sent: Any = as_sent(x)
        return _product_fp8(sent.data, codes, sent.scales, scales, dtype)

    check_once(weight, dtype, _ROWS, prepare, run, fp8_tokens=True)
    kernel.has_few_rows_on_narrowmm = True
    return "block-FP8"


def _after_loading(kind: Any, take: Callable[[Any, Any], str | None]) -> None:
    stock = kind.process_weights_after_loading

    @wraps(stock)
    def process(self: Any, layer: Any) -> None:
        stock(self, layer)
        if type(self) is kind and _is_wanted(layer) and (name := take(self, layer)):
            log.once(logging.INFO, layer.prefix, f"serving {name} weights at up to {_ROWS} rows")

    kind.process_weights_after_loading = process


@cache
def wrap_few_rows() -> None:
    if hasattr(kernels, "CutlassFp8BlockLinearKernel"):  # 0.32 has other kernels, not timed
        _wrap_16_bits(UnquantizedLinearMethod)
        _wrap_fp8(kernels.CutlassFp8BlockLinearKernel)


def _wrap_16_bits(method: Any) -> None:
    stock = method.apply

    def apply(self: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        if getattr(layer, "has_few_rows_on_narrowmm", False):
            return torch.ops.narrowmm.few_rows_16_bits(x, layer.weight, bias)
        return stock(self, layer, x, bias)

    method.apply = apply
    _after_loading(method, _take_16_bits)


def _wrap_fp8(kernel: Any) -> None:
    stock = kernel.apply_block_scaled_mm

    @wraps(stock)
    def apply_block_scaled_mm(self: Any, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Any:
        if getattr(self, "has_few_rows_on_narrowmm", False):
            return torch.ops.narrowmm.few_rows_fp8(A, B, As, Bs, self.config.out_dtype)
        return stock(self, A, B, As, Bs)

    kernel.apply_block_scaled_mm = apply_block_scaled_mm
    _after_loading(kernel, _take_fp8)
