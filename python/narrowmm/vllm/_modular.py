"""narrowmm as one of vLLM's modular experts, which run between a dispatch and a combine.

vLLM needs these to exchange tokens between ranks, and to attach LoRA adapters.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from narrowmm._layers.moe import MoE
from narrowmm._serving.experts import Experts
from narrowmm._serving.schemes import sent_tokens, takes_sent_fp8
from narrowmm.vllm._adapters import adapter_tensors, run_with_adapters

_Format = modular_kernel.FusedMoEActivationFormat


class _Modular(modular_kernel.FusedMoEExpertsModular):  # type: ignore[misc]
    """Reads the layer's parameters through `experts`, and not the w1 and w2 that it is passed."""

    def __init__(self, layer: Any, experts: Experts, quant_config: Any, **sizes: int) -> None:
        super().__init__(layer.moe_config, quant_config, **sizes)
        self.layer, self.experts = layer, experts
        self.is_sent_fp8 = quant_config.quant_dtype is not None

    # vLLM asks these only of the classes that it chooses from. Experts.try_out() has judged this.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(lambda: True)
    _supports_quant_scheme = staticmethod(lambda weight_key, activation_key: True)
    _supports_activation = _supports_parallel_config = staticmethod(lambda setting: True)

    def moe_problem_size(
        self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor
    ) -> tuple[int, int, int, int, int]:
        tokens, hidden = a1.shape[-2:]
        width = self.moe_config.intermediate_size_per_partition
        return len(w1), tokens, width, hidden, topk_ids.shape[1]

    def workspace_shapes(
        self, tokens: int, width: int, hidden: int, top_k: int, experts: int, local: int, *rest: Any
    ) -> tuple[tuple[int, ...], ...]:
        """Only the output's: a call takes its scratch from PyTorch's allocator."""
        is_batched = self.activation_format() == _Format.BatchedExperts
        return (0,), (0,), (local, tokens, hidden) if is_batched else (tokens, hidden)


class NarrowmmExperts(LoRAExpertsMixin, _Modular):  # type: ignore[misc]
    """Takes tokens with their choices, and writes each token's weighted sum."""

    @staticmethod
    def activation_format() -> Any:
        return _Format.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def warm_up(self) -> None:
        experts = self.experts
        moe = experts.on(self.layer, self.layer.expert_map)
        options: dict[str, Any] = {"quantized": self.is_sent_fp8}
        if self.moe_config.is_lora_enabled:
            shape = (experts.max_tokens, experts.top_k)
            options |= adapter_tensors(moe, experts, shape, torch.device("meta"))[1]
        moe.warmup(experts.max_tokens, dtype=experts.dtype, top_k=experts.top_k, **options)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        apply_router_weight_on_input: bool,
        **unused: Any,
    ) -> None:
        moe = self.experts.on(self.layer, expert_map)
        if apply_router_weight_on_input:  # which the dispatch has done
            topk_weights = torch.ones_like(topk_weights)
        if self._lora_context is None:
            moe(
                sent_tokens(hidden_states, a1q_scale),
                ids=topk_ids,
                weights=topk_weights,
                out=output,
            )
        else:
            run_with_adapters(self, moe, hidden_states, topk_ids, topk_weights, expert_map, output)


class NarrowmmBatchedExperts(_Modular):
    """Takes a batch of tokens for each expert, and leaves the weighted sum to the combine."""

    @staticmethod
    def activation_format() -> Any:
        return _Format.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def warm_up(self) -> None:
        capacity = self.max_num_tokens * self.num_dispatchers
        self._moe().warmup(
            capacity, dtype=self.experts.dtype, masked=True, quantized=self.is_sent_fp8
        )

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        a1q_scale: Tensor | None,
        expert_tokens_meta: Any,
        **unused: Any,
    ) -> None:
        rows = expert_tokens_meta.expert_num_tokens[: len(hidden_states)]
        self._moe()(sent_tokens(hidden_states, a1q_scale), rows=rows, out=output)

    def _moe(self) -> MoE:
        return self.experts.on(self.layer, self.layer.expert_map)


def new_kernel(layer: Any, experts: Experts) -> Any:
    """Joins the experts to the dispatch and combine that vLLM's settings ask for."""
    moe = experts.on(layer, layer.expert_map)
    # Adapters need the tokens' 16 bits.
    if takes_sent_fp8(moe) and not layer.moe_config.is_lora_enabled:
        quant_config = FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[128, 128])
    else:
        quant_config = FusedMoEQuantConfig.make()
    exchange = maybe_make_prepare_finalize(
        layer.moe_config, quant_config, layer._expert_routing_tables(), allow_new_interface=True
    )
    middle: NarrowmmExperts | NarrowmmBatchedExperts
    if exchange.activation_format == _Format.BatchedExperts:
        middle = NarrowmmBatchedExperts(
            layer,
            experts,
            quant_config,
            max_num_tokens=exchange.max_num_tokens_per_rank(),
            num_dispatchers=exchange.num_dispatchers(),
        )
    else:
        middle = NarrowmmExperts(layer, experts, quant_config)
    middle.warm_up()
    return modular_kernel.FusedMoEKernel(exchange, middle)
