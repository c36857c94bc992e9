"""The method that vLLM's layer calls, to take up its weights and to run its experts."""

import logging
from dataclasses import replace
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
from narrowmm._serving.schemes import Scheme
from narrowmm._serving.storage import parameters_of
from narrowmm.vllm._gate import take_gate
from narrowmm.vllm._log import log
from narrowmm.vllm._modular import new_kernel
from narrowmm.vllm._routing import checked_routing
from narrowmm.vllm._settings import needs_modular_kernel


class OnNarrowmm:
    """Mixed into vLLM's own method, which still creates the parameters and steers the loaders."""

    moe: Any
    moe_kernel: Any
    experts: Experts
    runners: dict[str, Any] | None  # by name, until the first weights are loaded
    routing_refusal: str | None
    may_take_gate: bool

    supports_eplb = True
    skip_forward_padding = False
    has_unpadded_output = False

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        asked = self.moe_kernel and self.moe_kernel.prepare_finalize.topk_indices_dtype()
        return asked or torch.int32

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
        sizes = (hidden_size, intermediate_size_per_partition)
        scheme = self.experts.storage.scheme
        return padded_sizes(self, scheme, *sizes, act_dtype, moe_parallel_config)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.runners is not None:
            self._settle_biases(layer)
            self._settle_routing(layer, self.runners.get(layer.layer_name))
            self.runners = None
        storage, parameters = self.experts.storage, parameters_of(layer)
        if storage.interleaved and not storage.is_packed(parameters):
            _zero_padding(parameters, self.moe)
        del parameters  # so that packing can free them
        self.experts.load(layer, layer.expert_map, replace_parameter)
        if self.moe_kernel is None and needs_modular_kernel(self.moe):
            self.moe_kernel = new_kernel(layer, self.experts)
            if self.moe.is_lora_enabled and not hasattr(layer, "w13_weight"):
                # LoRA's wrapper asks for these names. They must not be parameters twice over.
                vars(layer)["w13_weight"], vars(layer)["w2_weight"] = self._codes(layer)

    def _codes(self, layer: Any) -> tuple[Tensor, Tensor]:
        name = self.experts.storage.scheme.codes
        return getattr(layer, f"w13_{name}"), getattr(layer, f"w2_{name}")

    def _settle_biases(self, layer: Any) -> None:
        """GPTQ's method makes biases for any model. No reload would restore those of zeros."""
        if not self.moe.has_bias:
            storage, loaded = self.experts.storage, layer._loaded_expert_biases
            first, second = (name if name in loaded else None for name in storage.biases)
            self.experts = replace(self.experts, storage=replace(storage, biases=(first, second)))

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
        if refusal is None and self.may_take_gate:
            self.experts.router = gate = take_gate(runner)
            self.experts.round_logits = getattr(gate, "out_dtype", None) != torch.float32
            routing += ", from its own logits" if gate else ""
        log.once(logging.INFO, layer.layer_name, f"serving {type(self).__name__}; {routing}")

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
        if self.moe_kernel is None:
            return self.experts.on(layer, layer.expert_map)(x, ids=topk_ids, weights=topk_weights)
        w13, w2 = self._codes(layer)
        return self.moe_kernel.apply(
            hidden_states=x,
            w1=w13,
            w2=w2,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )

    def apply_monolithic(
        self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Tensor:
        moe = self.experts.on(layer, layer.expert_map)
        logits = self.experts.logits_ahead(x) if self.experts.router else router_logits
        if envs.VLLM_MOE_SKIP_PADDING and is_forward_context_available():
            padding = get_forward_context().is_padding  # the rows that only fill a CUDA graph
            if padding is not None and len(padding) >= len(x):
                return moe(x, logits, padding=padding[: len(x)])
        return moe(x, logits)


def padded_sizes(
    method: Any, scheme: Scheme, hidden: int, width: int, dtype: torch.dtype, parallel: Any
) -> tuple[int, int]:
    """With the padding that an exchange of tokens needs, but not that of vLLM's own kernels."""
    hidden, width = FusedMoEMethodBase.maybe_roundup_sizes(method, hidden, width, dtype, parallel)
    return hidden, round_up(width, scheme.width_unit)


def _zero_padding(parameters: dict[str, Tensor], moe: Any) -> None:
    """Of gpt-oss. In vLLM 0.32, a layerwise reload leaves it as the allocator had it."""
    width, hidden = moe.intermediate_size_per_partition, moe.hidden_dim_unpadded
    filled = min(max(moe.intermediate_size - moe.tp_rank * width, 0), width)
    for name, values in parameters.items():
        is_first = name.startswith("w13_")
        values[:, 2 * filled if is_first else hidden :] = 0
        if values.ndim == 3:
            columns, whole = (hidden, moe.hidden_dim) if is_first else (filled, width)
            values[..., values.shape[2] * columns // whole :] = 0


@cache
def _derived(stock: type) -> type:
    return type(stock.__name__, (OnNarrowmm, stock), {})  # the loaders branch on the class's name


def take_over(
    stock: Any,
    experts: Experts,
    runners: dict[str, Any],
    routing_refusal: str | None,
    may_take_gate: bool,
) -> Any:
    kind: type = type(stock)
    method: Any = object.__new__(_derived(kind))
    vars(method).update(vars(stock))
    method.experts, method.runners, method.routing_refusal = experts, runners, routing_refusal
    method.may_take_gate = may_take_gate
    method.accepts_quantized_input = method.supports_pre_processed_weights = False
    # Models that find one of vLLM's kernels here hand it work of their own.
    method.experts_cls = None
    return method
