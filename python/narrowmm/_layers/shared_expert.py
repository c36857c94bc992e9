"""Shared experts that cannot run in the routed experts' launches."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from narrowmm._functions.routing import Routing
from narrowmm._layers.moe import MoE
from narrowmm._tensor.qtensor import Operand


class SharedExpert(MoE):
    """One expert that takes every token."""

    def __init__(self, gate: Operand | None, up: Operand, down: Operand, **options: Any) -> None:
        super().__init__(gate, up, down, routing=Routing("topk", top_k=1), **options)

    def partial_sum(self, x: Tensor) -> Tensor:
        weights = x.new_ones((*x.shape[:-1], 1))
        return self(x, weights, out_dtype=torch.float32)


class MoEWithSharedExpert(MoE):
    """A layer whose shared expert has another format than the routed ones, as Kimi K2's has."""

    shared: SharedExpert

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        logits: Tensor | None = None,
        *,
        out_dtype: torch.dtype | None = None,
        out: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        if not isinstance(x, Tensor) or options.get("rows") is not None:
            raise ValueError(
                "MoE: x is quantised or masked, expected plain tokens: this layer's shared expert "
                "has a format of its own"
            )
        if out is not None and (out.shape != x.shape or out_dtype not in (None, out.dtype)):
            raise ValueError(
                f"MoE: out is {out.dtype} {list(out.shape)}, expected {out_dtype or out.dtype} "
                f"{list(x.shape)}"
            )
        routed = super().forward(x, logits, out_dtype=torch.float32, **options)
        if out is None:
            out = torch.empty_like(routed, dtype=out_dtype or x.dtype)
        return out.copy_(routed.add_(self.shared.partial_sum(x)))

    def warmup(self, max_tokens: int, **options: Any) -> None:
        options["out_dtype"] = torch.float32
        super().warmup(max_tokens, **options)
        self.shared.warmup(max_tokens, dtype=options.get("dtype"), out_dtype=torch.float32)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.shared._apply(fn)
        return super()._apply(fn)

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, *arguments: Any
    ) -> None:
        own = {k: v for k, v in state_dict.items() if not k.startswith(prefix + "shared.")}
        super()._load_from_state_dict(own, prefix, *arguments)
