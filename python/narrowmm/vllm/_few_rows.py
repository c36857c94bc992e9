"""Small block-FP8 linear layers, at the few rows where narrowmm's GEMM is faster.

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

from narrowmm._functions.gemm import gemm
from narrowmm._functions.gemm_arguments import ask_gemm
from narrowmm._serving.linear import check_once
from narrowmm._serving.schemes import as_sent, fp8_block_matrix, sent_tokens
from narrowmm._serving.storage import plain
from narrowmm.vllm._flag import read_flag
from narrowmm.vllm._log import log
from narrowmm.vllm._settings import is_hopper, refusal_of_weights

_ROWS = 16
_MOST_BYTES = 16 << 20  # of a weight: the gain is a fixed time, and large ones tie
_LAYERS = ("QKV", "MergedColumn", "Column", "Row")
_KERNELS = ("CutlassFp8Block", "DeepGemmFp8Block", "FlashInferFp8DeepGemmDynamicBlock")
_16_BITS = (torch.bfloat16, torch.float16)
_OP = "narrowmm::few_rows"

# By the class of kernel and its output's type, which is all that its layers differ in.
_stock_products: dict[tuple[str, torch.dtype], Callable[..., Tensor]] = {}


def _product(
    x: Tensor, codes: Tensor, x_scales: Tensor, scales: Tensor, dtype: torch.dtype, kernel: str
) -> Tensor:
    """One of vLLM's kernels takes 16-bit tokens, and then their scales mean nothing."""
    if len(x) > _ROWS:
        return _stock_products[kernel, dtype](x, codes, x_scales, scales)
    tokens = as_sent(x) if x.dtype in _16_BITS else sent_tokens(x, x_scales)
    return gemm(tokens, fp8_block_matrix(plain(codes), plain(scales)), out_dtype=dtype)


def _outline(
    x: Tensor, codes: Tensor, x_scales: Tensor, scales: Tensor, dtype: torch.dtype, kernel: str
) -> Tensor:
    return x.new_empty((x.shape[0], codes.shape[0]), dtype=dtype)


# torch.library.custom_op would add more host time to each call of a prefill.
_SCHEMA = torch.library.infer_schema(_product, mutates_args=())
torch.library.define(_OP, _SCHEMA, tags=(torch.Tag.needs_exact_strides,))
torch.library.impl(_OP, ("cpu", "cuda"), _product)
torch.library.register_fake(_OP, _outline)


def _is_wanted(kernel: Any, layer: Any) -> bool:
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
        and all(size % 128 == 0 for size in layer.weight.shape)
        and tuple(kernel.weight_group_shape) == (128, 128)
        and kernel._get_layer_params(layer).block_scale.dtype == torch.float32
        and kernel.config.out_dtype in _16_BITS
    )


def _compile_and_check(kernel: Any, layer: Any) -> None:
    parameters, dtype = kernel._get_layer_params(layer), kernel.config.out_dtype
    codes, scales = parameters.weight, parameters.block_scale
    weight = fp8_block_matrix(plain(codes), plain(scales))

    def prepare(x: Tensor) -> None:
        ask_gemm("prepare_gemm_or_fewer_rows", as_sent(x), weight, out_dtype=dtype)

    def run(x: Tensor) -> Tensor:
        sent: Any = as_sent(x)
        return _product(sent.data, codes, sent.scales, scales, dtype, type(kernel).__name__)

    check_once(weight, dtype, _ROWS, prepare, run, fp8_tokens=True)


@cache
def wrap_few_rows() -> None:
    for name in _KERNELS:
        if kind := getattr(kernels, f"{name}LinearKernel", None):  # 0.32 has other classes
            _wrap(kind)


def _wrap(kind: Any) -> None:
    stock_process, stock_product = kind.process_weights_after_loading, kind.apply_block_scaled_mm
    name = kind.__name__

    @wraps(stock_process)
    def process(self: Any, layer: Any) -> None:
        stock_process(self, layer)
        if type(self) is kind and _is_wanted(self, layer):
            _compile_and_check(self, layer)
            _stock_products[name, self.config.out_dtype] = partial(stock_product, self)
            self.has_few_rows_on_narrowmm = True
            log.once(logging.INFO, layer.prefix, f"serving block-FP8 weights at up to {_ROWS} rows")

    @wraps(stock_product)
    def product(self: Any, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Any:
        if getattr(self, "has_few_rows_on_narrowmm", False):
            return torch.ops.narrowmm.few_rows(A, B, As, Bs, self.config.out_dtype, name)
        return stock_product(self, A, B, As, Bs)

    kind.process_weights_after_loading, kind.apply_block_scaled_mm = process, product
