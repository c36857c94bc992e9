"""NVFP4 linear layers on Hopper, where narrowmm was measured to be faster at every row count."""

import logging
from functools import cache, wraps
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.kernels.linear import NvFp4LinearKernel
from vllm.model_executor.utils import replace_parameter

from narrowmm._serving import linear
from narrowmm.vllm._flag import read_flag
from narrowmm.vllm._log import log
from narrowmm.vllm._seams import LINEAR_CHOOSERS
from narrowmm.vllm._settings import is_hopper, refusal_of_weights


class NarrowmmNvFp4LinearKernel(NvFp4LinearKernel):  # type: ignore[misc]
    """Hands a layer whose shape narrowmm cannot take to the kernel that vLLM chose."""

    def __init__(self, stock: Any, max_tokens: int) -> None:
        super().__init__(stock.config)
        self.stock, self.max_tokens = stock, max_tokens
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self.is_served = True

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return (True, None) if is_hopper() else (False, "the device is not a Hopper GPU")

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> None:
        return None  # tokens keep their 16 bits, as in vLLM's own kernels for Hopper

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.weight.ndim == 1:
            return  # packed, and nothing was written since
        name = getattr(layer, "prefix", type(layer).__name__)
        dtype = getattr(layer, "params_dtype", torch.get_default_dtype())
        try:
            weight = linear.loaded(layer, dtype)
        except ValueError as error:
            self.is_served = False
            log.once(logging.WARNING, name, f"left to {type(self.stock).__name__}, as {error}")
            self.stock.process_weights_after_loading(layer)
            return
        linear.load(layer, weight, replace_parameter, dtype, self.max_tokens, self.batch_invariant)
        log.once(logging.INFO, name, "serving an NVFP4 linear layer")

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.is_served:
            return self.stock.apply_weights(layer, x, bias)
        rows, scale = layer.output_size_per_partition, layer.weight_global_scale
        return linear.product(x, layer.weight, scale, bias, rows, self.batch_invariant)


@cache
def wrap_linear_choice() -> None:
    """Registering would not do: vLLM takes weight-only kernels from a fixed list of its own."""
    for name in LINEAR_CHOOSERS:
        module: Any = import_module(name)
        module.init_nvfp4_linear_kernel = _choosing_ours(module.init_nvfp4_linear_kernel)


def _choosing_ours(choose_stock: Any) -> Any:
    @wraps(choose_stock)
    def choose(*arguments: Any, **named: Any) -> Any:
        stock, config = choose_stock(*arguments, **named), get_current_vllm_config_or_none()
        flag = config and read_flag(config)
        # vLLM gives a layer that it is about to quantise anew a kernel that must not be replaced.
        if not flag or not flag.linear or type(stock).__name__.startswith("Fake"):
            return stock
        refusal = NarrowmmNvFp4LinearKernel.is_supported()[1] or refusal_of_weights(config)
        if refusal:
            text = f"left to {type(stock).__name__}, as {refusal}"
            log.once(logging.WARNING, "an NVFP4 linear layer", text)
            return stock
        return NarrowmmNvFp4LinearKernel(stock, config.scheduler_config.max_num_batched_tokens)

    return choose
