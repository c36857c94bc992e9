"""Whether narrowmm's kernels may choose the experts in place of vLLM's router."""

from typing import Any

import torch
from torch import Tensor

from narrowmm._functions.routing import Routing, route
from narrowmm.vllm._flag import Flag
from narrowmm.vllm._names import routing_of

_TOKENS = 64
_NEAR_TIES = 2  # so many of those tokens may choose otherwise


def refusal_of_routing(flag: Flag, config: Any, moe: Any) -> str | None:
    """What the settings say against it."""
    reasons = {
        "route_in_kernel is false": not flag.route_in_kernel,
        "expert balancing records and maps the choices": moe.moe_parallel_config.enable_eplb,
        "the chosen experts are returned": config.aux_output_config.enable_return_routed_experts,
        "the choices are adjusted afterwards": getattr(moe, "require_decomposed_backend", False),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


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
