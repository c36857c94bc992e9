"""Small 16-bit and block-FP8 linear layers, at the few rows where narrowmm is faster.

Their weights stay as vLLM has them. vLLM traces a layer once for all row counts, so an opaque op
chooses between narrowmm and vLLM's own kernel.
"""

import logging
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from narrowmm._functions.gemm import gemm
from narrowmm._functions.gemm_arguments import ask_gemm
from narrowmm._serving.linear import check_once
from narrowmm._serving.schemes import as_sent, fp8_block_matrix, sent_tokens
from narrowmm._serving.storage import plain
from narrowmm._tensor.qtensor import QTensor
from narrowmm.vllm._flag import read_flag
from narrowmm.vllm._log import log
from narrowmm.vllm._settings import is_hopper, refusal_of_weights

ROWS = 16
_MOST_BYTES = 48 << 20  # of a weight: the gain is a fixed time, and vLLM streams as fast
_LAYERS = ("QKV", "MergedColumn", "Column", "Row")
_16_BITS = (torch.bfloat16, torch.float16)
_FP8_KERNELS = ("CutlassFp8Block", "DeepGemmFp8Block", "FlashInferFp8DeepGemmDynamicBlock")

# By the class of kernel and its output's type, which is all that its layers differ in.
_stock_fp8: dict[tuple[str, torch.dtype], Callable[..., Tensor]] = {}


def _product_16_bits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.numel() > ROWS * x.shape[-1]:
        return torch.nn.functional.linear(x, weight, bias)
    return gemm(x.contiguous(), plain(weight), bias=None if bias is None else plain(bias))


def _product_fp8(
    x: Tensor, weight: Tensor, x_scales: Tensor, scales: Tensor, dtype: torch.dtype, kernel: str
) -> Tensor:
    """One of vLLM's kernels takes 16-bit tokens, and then their scales mean nothing."""
    if len(x) > ROWS:
        return _stock_fp8[kernel, dtype](x, weight, x_scales, scales)
    tokens = x.contiguous() if x.dtype in _16_BITS else sent_tokens(x, x_scales)
    return gemm(tokens, _fp8_weight(weight, scales), out_dtype=dtype)


def _fp8_weight(weight: Tensor, scales: Tensor) -> QTensor:
    return fp8_block_matrix(plain(weight), plain(scales))


def _define(name: str, function: Callable[..., Tensor], dtype_of: Callable[..., Any]) -> None:
    """torch.library.custom_op would add tens of microseconds to each call of a prefill."""

    def outline(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        return x.new_empty((*x.shape[:-1], len(weight)), dtype=dtype_of(x, *rest))

    schema = torch.library.infer_schema(function, mutates_args=())
    torch.library.define(name, schema, tags=(torch.Tag.needs_exact_strides,))
    torch.library.impl(name, ("cpu", "cuda"), function)
    torch.library.register_fake(name, outline)


_define("narrowmm::few_rows_16_bits", _product_16_bits, lambda x, bias: x.dtype)
_define("narrowmm::few_rows_fp8", _product_fp8, lambda x, x_scales, scales, dtype, _: dtype)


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
    if layer.weight.dtype not in _16_BITS:
        return None
    weight = plain(layer.weight)

    def prepare(x: Tensor) -> None:
        for bias in [None] if layer.bias is None else [None, plain(layer.bias)]:
            ask_gemm("prepare_gemm_or_fewer_rows", x, weight, bias=bias)

    run = partial(_product_16_bits, weight=weight, bias=None)
    check_once(weight, weight.dtype, ROWS, prepare, run, layer.bias is None)
    layer.has_few_rows_on_narrowmm = True
    return "16-bit"


def _take_fp8(kernel: Any, layer: Any) -> str | None:
    parameters, dtype = kernel._get_layer_params(layer), kernel.config.out_dtype
    codes, scales = parameters.weight, parameters.block_scale
    is_square = tuple(kernel.weight_group_shape) == (128, 128)
    if not is_square or scales.dtype != torch.float32 or dtype not in _16_BITS:
        return None
    weight = _fp8_weight(codes, scales)

    name, quantises = type(kernel).__name__, kernel.apply_input_quant

    def prepare(x: Tensor) -> None:
        tokens = as_sent(x) if quantises else x
        ask_gemm("prepare_gemm_or_fewer_rows", tokens, weight, out_dtype=dtype)

    def run(x: Tensor) -> Tensor:
        sent: Any = as_sent(x)
        return _product_fp8(sent.data if quantises else x, codes, sent.scales, scales, dtype, name)

    check_once(weight, dtype, ROWS, prepare, run, quantises, fp8_tokens=quantises)
    _stock_fp8[name, dtype] = partial(type(kernel).apply_block_scaled_mm.__wrapped__, kernel)
    kernel.has_few_rows_on_narrowmm = True
    return "block-FP8"


def _after_loading(kind: Any, take: Callable[[Any, Any], str | None]) -> None:
    stock = kind.process_weights_after_loading

    @wraps(stock)
    def process(self: Any, layer: Any) -> None:
        stock(self, layer)
        if type(self) is kind and _is_wanted(layer) and (name := take(self, layer)):
            log.once(logging.INFO, layer.prefix, f"serving {name} weights at up to {ROWS} rows")

    kind.process_weights_after_loading = process


@cache
def wrap_few_rows() -> None:
    if hasattr(kernels, "CutlassFp8BlockLinearKernel"):  # 0.32 has other kernels, not timed
        _wrap_16_bits(UnquantizedLinearMethod)
        for name in _FP8_KERNELS:
            _wrap_fp8(getattr(kernels, f"{name}LinearKernel"))


def _wrap_16_bits(method: Any) -> None:
    stock = method.apply

    def apply(self: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        if getattr(layer, "has_few_rows_on_narrowmm", False):
            return torch.ops.narrowmm.few_rows_16_bits(x, layer.weight, bias)
        return stock(self, layer, x, bias)

    method.apply = apply
    _after_loading(method, _take_16_bits)


def _wrap_fp8(kernel: Any) -> None:
    stock, name = kernel.apply_block_scaled_mm, kernel.__name__

    @wraps(stock)
    def apply_block_scaled_mm(self: Any, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Any:
        if getattr(self, "has_few_rows_on_narrowmm", False):
            return torch.ops.narrowmm.few_rows_fp8(A, B, As, Bs, self.config.out_dtype, name)
        return stock(self, A, B, As, Bs)

    kernel.apply_block_scaled_mm = apply_block_scaled_mm
    _after_loading(kernel, _take_fp8)
