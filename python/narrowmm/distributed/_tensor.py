"""Tensor parallelism: partial sums and an all-reduce."""

import os
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from narrowmm._checkpoint.reader import Reader
from narrowmm._layers.moe import MoE
from narrowmm._native.checks import check_choice, check_type
from narrowmm.distributed._group import place_in


class TensorParallel(torch.nn.Module):
    """Every rank has the same tokens and a part of the layer; an all-reduce sums the parts.

    Args:
        layer: this rank's intermediate_shard() of every expert, with the down bias on one rank
            only. Any other division into partial sums works too, such as by experts.
        group: the default is all processes.
        reduce_dtype: the type of the partial sums. 16 bits halve the traffic, and round each hop.
    """

    def __init__(
        self,
        layer: MoE,
        *,
        group: dist.ProcessGroup | None = None,
        reduce_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        check_type("TensorParallel", "layer", layer, MoE)
        floats = (torch.float32, torch.bfloat16, torch.float16)
        check_choice("TensorParallel", "reduce_dtype", reduce_dtype, floats)
        place_in(group)
        self.layer, self.group, self.reduce_dtype = layer, group, reduce_dtype

    @classmethod
    def from_checkpoint(
        cls,
        source: str | os.PathLike[str],
        *,
        layer: int,
        group: dist.ProcessGroup | None = None,
        reduce_dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> Self:
        """Reads this rank's share. `options` are those of MoE.from_checkpoint, but tp and ep."""
        part = Reader.open(source, **options).layer(layer, tp=place_in(group))
        return cls(part, group=group, reduce_dtype=reduce_dtype)

    def forward(
        self,
        x: Tensor,
        logits: Tensor | None = None,
        *,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        """As MoE's call. The arguments must be equal on all ranks, and so is the result."""
        check_type("TensorParallel", "x", x, Tensor)
        y = self.layer(x, logits, ids=ids, weights=weights, out_dtype=self.reduce_dtype)
        dist.all_reduce(y, group=self.group)
        return y.to(x.dtype)

    def warmup(self, max_tokens: int, **options: Any) -> None:
        """As MoE.warmup."""
        self.layer.warmup(max_tokens, out_dtype=self.reduce_dtype, **options)
