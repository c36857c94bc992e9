"""LoRA adapters on experts. vLLM's kernels give each token its own adapter's terms."""

from typing import Any

import torch
from torch import Tensor

from narrowmm._layers.moe import MoE
from narrowmm._serving.experts import Experts


def _weight_shapes(config: Any) -> tuple[Tensor, Tensor]:
    """Stand-ins for w13 and w2, from which vLLM reads sizes that packed bytes do not show."""
    count, width = config.num_local_experts, config.intermediate_size_per_partition
    rows = width * (2 if config.is_act_and_mul else 1)
    return (
        torch.empty((count, rows, config.hidden_dim), device="meta"),
        torch.empty((count, config.hidden_dim, width), device="meta"),
    )


def adapter_tensors(
    moe: MoE, experts: Experts, choices: tuple[int, ...], device: torch.device
) -> tuple[Tensor, dict[str, Tensor]]:
    """Zeros for the terms of w13, in its rows' order, and the arguments that add them."""
    storage, width = experts.storage, moe.intermediate_size
    like: dict[str, Any] = {"dtype": experts.dtype, "device": device}
    terms = torch.zeros((*choices, width * (2 if storage.gated else 1)), **like)
    arguments = {"saved_intermediate": torch.empty((*choices, width), **like)}
    if not storage.gated:
        return terms, arguments | {"up_addend": terms}
    gate, up = (terms[..., 0::2], terms[..., 1::2]) if storage.interleaved else terms.chunk(2, -1)
    return terms, arguments | {"gate_addend": gate, "up_addend": up}


def run_with_adapters(
    host: Any,
    moe: MoE,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None,
    out: Tensor,
) -> None:
    """`host` is the modular experts, with vLLM's LoRAExpertsMixin."""
    context, (tokens, top_k) = host._lora_context, ids.shape
    w13, w2 = _weight_shapes(host.moe_config)
    common = {
        "topk_weights": weights,
        "w1": w13,
        "w2": w2,
        "num_tokens": tokens,
        "top_k_num": top_k,
    }
    terms, arguments = adapter_tensors(moe, host.experts, ids.shape, x.device)
    order, experts, padded_count, adapters = host.apply_w13_lora(
        context, y=terms, x=x, topk_ids=ids, expert_map=expert_map, **common
    )
    moe(x, ids=ids, weights=weights, out=out, **arguments)
    terms = out.new_zeros((tokens, top_k, out.shape[-1]))
    host.apply_w2_lora(
        context,
        y=terms,
        x=arguments["saved_intermediate"].flatten(0, 1),
        sorted_token_ids_lora=order,
        expert_ids_lora=experts,
        num_tokens_post_padded_lora=padded_count,
        token_lora_mapping=adapters,
        **common,
    )
    out += terms.sum(1)  # which vLLM has weighted
