"""How transformers' blocks call their experts, where that is more than one fused layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Run = Callable[[Tensor, Tensor, Tensor], Tensor]  # of tokens, expert ids and routing weights


def llama4_forward(block: Any, experts: Run, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Sends each token to its own experts, where the original sends it to all of them."""
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = block.router(x)
    ids = logits.topk(block.top_k, dim=1).indices
    return block.shared_expert(x) + experts(x, ids, scores.gather(1, ids)), logits


def run_with_norm(
    run: Run,
    norm: Callable[[Tensor, Tensor], Tensor],
    num_experts: int,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
) -> Tensor:
    """Normalises each expert's output before the sum, so every slot runs as a token of its own."""
    tokens, slots = ids.shape
    alone = ids.reshape(-1, 1)
    rows = run(x.repeat_interleave(slots, 0), alone, torch.ones_like(alone, dtype=torch.float32))
    rows = norm(rows, alone[:, 0].clamp(0, num_experts - 1))
    weights = weights.float() * ((ids >= 0) & (ids < num_experts))
    return (rows.view(tokens, slots, rows.shape[-1]) * weights[..., None]).sum(1).to(x.dtype)
