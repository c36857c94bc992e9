"""The method that vLLM's layer calls, to take up its weights and to run its experts."""

import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.utils import replace_parameter

from narrowmm._native.formats import round_up
from narrowmm._serving.experts import Experts
from narrowmm.vllm._log import say_once
from narrowmm.vllm._routing import checked_routing


class OnNarrowmm:
    """Mixed into vLLM's own method, which still creates the parameters and steers the loaders."""

    moe: Any
    experts: Experts
    runners: dict[str, Any] | None  # by name, until the routing is settled
    routing_refusal: str | None

    supports_eplb = True
    skip_forward_padding = False
    has_unpadded_output = False
    topk_indices_dtype = torch.int32

    @property
    def is_monolithic(self) -> bool:
        return self.experts.routing is not None

    def maybe_roundup_sizes(
        self,
        hidden_size: int,
        intermediate_size_per_partition: int,
        act_dtype: torch.dtype,
        moe_parallel_config: Any,
    ) -> tuple[int, int]:
        """Without the padding that vLLM's own kernels need."""
        hidden, width = FusedMoEMethodBase.maybe_roundup_sizes(
            self, hidden_size, intermediate_size_per_partition, act_dtype, moe_parallel_config
        )
        return hidden, round_up(width, self.experts.storage.scheme.width_unit)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.runners is not None:
            self._settle_routing(layer, self.runners.get(layer.layer_name))
            self.runners = None
        self.experts.load(layer, layer.expert_map, replace_parameter)

    def _settle_routing(self, layer: Any, runner: Any) -> None:
        """Not sooner: the router is not known while the layer is built, nor is its bias loaded."""
        refusal = self.routing_refusal
        if refusal is None and type(runner).__name__ != "MoERunner":
            refusal = "the model has a runner of its own"
        if refusal is None:
            device = layer.get_parameter(self.experts.storage.names[0]).device
            try:
                self.experts.routing = checked_routing(runner.router, self.moe, device)
            except ValueError as error:
                refusal = str(error)
        routing = "routing in the kernel" if refusal is None else f"vLLM routes, as {refusal}"
        say_once(logging.INFO, layer.layer_name, f"serving {type(self).__name__}; {routing}")

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """This rank's part of the sum. The runner adds the shared experts, and the other ranks."""
        return self.experts.on(layer, layer.expert_map)(x, ids=topk_ids, weights=topk_weights)

    def apply_monolithic(
        self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Tensor:
        moe = self.experts.on(layer, layer.expert_map)
        if envs.VLLM_MOE_SKIP_PADDING and is_forward_context_available():
            padding = get_forward_context().is_padding  # the rows that only fill a CUDA graph
            if padding is not None and len(padding) >= len(x):
                return moe(x, router_logits, padding=padding[: len(x)])
        return moe(x, router_logits)


@cache
def _derived(stock: type) -> type:
    return type(stock.__name__, (OnNarrowmm, stock), {})  # the loaders branch on the class's name


def take_over(
    stock: Any, experts: Experts, runners: dict[str, Any], routing_refusal: str | None
) -> Any:
    method: Any = object.__new__(_derived(type(stock)))
    vars(method).update(vars(stock))
    method.experts, method.runners, method.routing_refusal = experts, runners, routing_refusal
    method.accepts_quantized_input = method.supports_pre_processed_weights = False
    # Models that find one of vLLM's kernels here hand it work of their own.
    method.experts_cls = None
    return method
