"""Tensor parallelism: partial sums and an all-reduce."""

import os
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from narrowmm._checkpoint.reader import Reader
from narrowmm._layers.block import fp16_divisor
from narrowmm._layers.moe import MoE
from narrowmm._native.backward import refuse_backward
from narrowmm._native.checks import check_choice, check_type
from narrowmm.distributed._group import place_in
from narrowmm.distributed._shares import check_counted_once


class TensorParallel(torch.nn.Module):
    """Every rank has the same tokens and a part of the layer; an all-reduce sums the parts.

    Args:
        layer: this rank's intermediate_shard() of every expert, with the down bias on one rank
            only. Any other division into partial sums works too, such as by experts. Latent
            projections are whole on every rank.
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
        check_counted_once(layer, group)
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
        token_ids: Tensor | None = None,
    ) -> Tensor:
        """As MoE's call. The arguments must be equal on all ranks, and so is the result."""
        check_type("TensorParallel", "x", x, Tensor)
        layer = self.layer
        given: Any = {"logits": logits, "ids": ids, "weights": weights, "token_ids": token_ids}
        if "latent_out" not in layer._modules:
            return self._sum(layer(x, **given, out_dtype=self._part_dtype())).to(x.dtype)
        # A norm needs the whole sum. Only the first rank's projection of it counts.
        layer._check_tokens(x)
        y = layer._from_latent(self._sum(layer._routed_sum({"x": x, **given})).float(), x.dtype)
        if dist.get_rank(self.group) != 0:
            y = torch.zeros_like(y)
        if "shared" in layer._modules:
            y = y + layer.shared._shared_sum(x)
        return self._sum(y).to(x.dtype)

    def _part_dtype(self) -> torch.dtype:
        return torch.float32 if self.reduce_dtype == torch.float16 else self.reduce_dtype

    def _sum(self, part: Tensor) -> Tensor:
        part = refuse_backward(part, [part])  # it would give each rank only its own share
        if self.reduce_dtype != torch.float16:
            part = part.to(self.reduce_dtype)
            dist.all_reduce(part, group=self.group)
            return part
        # The ranks agree on a scale for each token, under which no hop leaves FP16's range.
        bound = part.detach().abs().amax(-1, keepdim=True)
        dist.all_reduce(bound, group=self.group)
        divisor = fp16_divisor(bound)
        part = (part / divisor).half()
        dist.all_reduce(part, group=self.group)
        return part * divisor

    def warmup(self, max_tokens: int, **options: Any) -> None:
        """As MoE.warmup."""
        self.layer.warmup(max_tokens, out_dtype=self._part_dtype(), **options)
