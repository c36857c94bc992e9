"""Whether narrowmm's kernels may choose the experts in place of vLLM's router."""

from typing import Any

import torch
from torch import Tensor

from narrowmm._functions.routing import Routing, route
from narrowmm.vllm._names import routing_of

_TOKENS = 64
_NEAR_TIES = 2  # so many of those tokens may choose otherwise


def checked_routing(router: Any, moe: Any, device: torch.device) -> Routing:
    """The routing that does what this router does. A ValueError says why there is none."""
    routing = routing_of(router)
    shape, generator = (_TOKENS, moe.num_experts), torch.Generator().manual_seed(0)
    logits = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)
    ours = _dense(logits, *route(logits, routing))
    x = logits.new_zeros((_TOKENS, moe.hidden_dim), dtype=moe.in_dtype)
    weights, ids = router.select_experts(x, logits.clone(), torch.int32)
    agree = torch.isclose(ours, _dense(logits, ids, weights), rtol=1e-3, atol=1e-6).all(1)
    if (~agree).sum() > _NEAR_TIES:
        raise ValueError(f"its router does not choose as narrowmm's {routing.method} does")
    return routing


def _dense(logits: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    chosen = ids[..., None] == torch.arange(logits.shape[1], device=ids.device)
    return (chosen * weights[..., None].float()).sum(1)
