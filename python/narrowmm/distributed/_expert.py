"""Expert parallelism: all-to-all dispatch and combine."""

import os
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from narrowmm._checkpoint.reader import Reader
from narrowmm._functions.routing import route
from narrowmm._layers.moe import MoE
from narrowmm._layers.shards import expert_shard
from narrowmm._native.backward import refuse_backward
from narrowmm._native.checks import check_choice, check_int, check_shape, check_type, refuse_unused
from narrowmm._native.formats import LIMITS, check_size
from narrowmm.distributed._group import place_in
from narrowmm.stages import finalize


class ExpertParallel(torch.nn.Module):
    """Every rank has tokens of its own and some of the experts; tokens travel to their experts.

    A token goes once to each rank that holds any of its experts, and one row comes back from each.

    Args:
        layer: this rank's expert_shard(), with num_experts and expert_offset set to match.
        group: the default is all processes.
        capacity: the most tokens that any rank has in a call. Messages then have a fixed size, and
            a call never waits on the host. None sends only live rows, and waits for their counts.
    """

    shared: MoE | None

    def __init__(
        self, layer: MoE, *, group: dist.ProcessGroup | None = None, capacity: int | None = None
    ) -> None:
        super().__init__()
        check_type("ExpertParallel", "layer", layer, MoE)
        if capacity is not None:
            check_int("ExpertParallel", "capacity", capacity, 1)
        rank, self.size = place_in(group)
        arriving = ((capacity or 1) * self.size, layer.hidden_size)
        check_size("ExpertParallel", "what arrives at full capacity", arriving)
        options = layer._options()
        refuse_unused("ExpertParallel", "here", expert_map=options.get("expert_map"))
        if options.get("shared_experts") or "shared" in layer._modules:
            raise ValueError(
                "ExpertParallel: layer has shared experts, expected routed ones only: they would "
                "count once for each rank that a token visits. Add their output yourself, or use "
                "ExpertParallel.from_checkpoint."
            )
        first = options.get("expert_offset", 0)
        held = range(first, first + layer.local_experts)
        if held != (due := expert_shard(layer.num_experts, rank, self.size)):
            raise ValueError(
                f"ExpertParallel: layer holds experts {held} of {layer.num_experts}, expected "
                f"{due} on rank {rank} of {self.size}"
            )
        self.layer, self.group, self.capacity = layer, group, capacity
        self.register_module("shared", None)

    @classmethod
    def from_checkpoint(
        cls,
        source: str | os.PathLike[str],
        *,
        layer: int,
        group: dist.ProcessGroup | None = None,
        capacity: int | None = None,
        **options: Any,
    ) -> Self:
        """Reads this rank's experts, and the shared ones, which run where their tokens are.

        `options` are those of MoE.from_checkpoint, but tp and ep.
        """
        part = Reader.open(source, **options).expert_share(layer, place_in(group))
        shared: Any = part._modules.pop("shared", None)
        result = cls(part, group=group, capacity=capacity)
        result.shared = shared
        return result

    def forward(
        self,
        x: Tensor,
        logits: Tensor | None = None,
        *,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        token_ids: Tensor | None = None,
    ) -> Tensor:
        """As MoE's call, for this rank's tokens: any number of them, or none."""
        check_type("ExpertParallel", "x", x, Tensor)
        check_choice("ExpertParallel", "the type of x", x.dtype, (torch.bfloat16, torch.float16))
        check_shape("ExpertParallel", "x", x.shape, (*x.shape[:-1], self.layer.hidden_size))
        check_size("ExpertParallel", "x", x.shape)
        layer = self.layer
        given = {"x": x, "logits": logits, "ids": ids, "weights": weights, "token_ids": token_ids}
        ids, weights = self._choices(**layer._with_choices(given))
        tokens = x.flatten(0, -2) if x.ndim > 1 else x[None]
        message = _Message(layer._to_latent(tokens) | {"ids": ids, "weights": weights})
        if self.capacity is None:
            rows, row_of = self._visit_owners(message, ids)
        else:
            rows, row_of = self._visit_all(message, self.capacity)
        y = finalize(rows, row_of, out_dtype=self._sum_dtype(x.dtype))
        y = layer._from_latent(refuse_backward(y, [x, weights]), x.dtype)
        if self.shared is not None:
            y = y + self.shared._shared_sum(tokens)
        return y.to(x.dtype).view(*x.shape[:-1], layer.out_features)

    def _sum_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if self.shared is not None or self.layer._modules else dtype

    def warmup(self, max_tokens: int, **options: Any) -> None:
        """As MoE.warmup, for up to `max_tokens` tokens on each rank."""
        layer = self.layer
        dtype = layer._token_dtype(options.get("dtype"))
        options["out_dtype"] = _row_dtype(dtype)
        arriving = (self.capacity or max_tokens) * self.size
        for probe in layer._probes(arriving, **options):
            layer._ask("prepare_moe", probe)
        layer._prepare_parts(max_tokens, dtype)
        if self.shared is not None:
            self.shared.warmup(max_tokens, dtype=dtype, out_dtype=torch.float32, top_k=1)
        like = layer._buffers["up"]
        rows = like.new_zeros((1, layer._columns()), dtype=_row_dtype(dtype))
        row_of = like.new_zeros((1, self.size), dtype=torch.int32)
        finalize(rows, row_of, out_dtype=self._sum_dtype(dtype))
        if self.layer.routing is not None:
            route(
                like.new_zeros((1, self.layer.num_experts), dtype=torch.float32), self.layer.routing
            )

    def _choices(
        self, x: Tensor, logits: Tensor | None, ids: Tensor | None, weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Checks all that it can before sending: a rank that raises later leaves others waiting."""
        routing = self.layer.routing
        if logits is not None:
            refuse_unused("ExpertParallel", "with logits", ids=ids, weights=weights)
        if ids is None and weights is None and routing is not None:
            logits = self.layer.router_logits(x) if logits is None else logits
            expected = (*x.shape[:-1], self.layer.num_experts)
            check_shape("ExpertParallel", "logits", logits.shape, expected)
            ids, weights = route(logits, routing)
        if ids is None or weights is None:
            raise ValueError(
                "ExpertParallel: expected both ids and weights, or a layer that has a routing"
            )
        check_choice("ExpertParallel", "the type of ids", ids.dtype, (torch.int32, torch.int64))
        top_k = ids.shape[-1] if routing is None else routing.top_k
        if top_k > LIMITS["top_k"]:
            raise ValueError(
                f"ExpertParallel: ids has {top_k} a token, expected at most {LIMITS['top_k']}"
            )
        for name, tensor in (("ids", ids), ("weights", weights)):
            check_shape("ExpertParallel", name, tensor.shape, (*x.shape[:-1], top_k))
        ids = ids.clamp(-1, self.layer.num_experts).int() if ids.dtype == torch.int64 else ids
        return ids.reshape(-1, top_k), weights.reshape(-1, top_k).float()

    def _visit_owners(self, message: "_Message", ids: Tensor) -> tuple[Tensor, Tensor]:
        """The rows that came back, and for each token and rank its row or -1."""
        # The inverse of expert_shard(). Ids out of range get ranks that do not exist.
        owners = ((ids.long() + 1) * self.size - 1) // self.layer.num_experts
        ranks = torch.arange(self.size, device=ids.device)
        visits = (owners == ranks[:, None, None]).any(-1)  # [rank, token]
        counts = visits.sum(1)
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=self.group)
        sent, received = torch.stack((counts, arriving)).tolist()
        senders = visits.nonzero()[:, 1]
        results = self._run(message, self._exchange(message.rows[senders], sent, received))
        positions = visits.flatten().cumsum(0, dtype=torch.int32).view_as(visits) - 1
        row_of = torch.where(visits, positions, -1).T.contiguous()
        return self._exchange(results, received, sent), row_of

    def _visit_all(self, message: "_Message", capacity: int) -> tuple[Tensor, Tensor]:
        count = len(message.rows)
        if count > capacity:
            raise ValueError(
                f"ExpertParallel: x has {count} tokens, expected at most capacity, {capacity}"
            )
        # Bytes of 0xFF make ids of -1, so no expert reads the padding.
        padded = message.rows.new_full((self.size, capacity, message.rows.shape[1]), 0xFF)
        padded[:, :count] = message.rows
        sizes = [capacity] * self.size
        results = self._run(message, self._exchange(padded.flatten(0, 1), sizes, sizes))
        positions = torch.arange(self.size * capacity, dtype=torch.int32, device=padded.device)
        row_of = positions.view(self.size, capacity).T[:count].contiguous()
        return self._exchange(results, sizes, sizes), row_of

    def _run(self, message: "_Message", rows: Tensor) -> Tensor:
        # Only the routed experts: what surrounds them runs where the tokens are.
        arguments: dict[str, Any] = message.split(rows)
        arguments["out_dtype"] = _row_dtype(arguments["x"].dtype)
        return self.layer._run(arguments) if self.layer._is_block() else self.layer(**arguments)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = rows.new_empty((sum(received), rows.shape[1]))
        target, source = (tensor.detach().view(torch.uint8) for tensor in (result, rows))
        dist.all_to_all_single(target, source, received, sent, group=self.group)
        return result


def _row_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of the rows that come back. One rank's part may pass FP16's range where the sum does not."""
    return torch.float32 if dtype == torch.float16 else dtype


class _Message:
    """Each token with its choices, as one row of bytes. Each of the parts is padded to 16."""

    def __init__(self, parts: dict[str, Tensor]) -> None:
        self._places = {}
        end = 0
        for name, part in parts.items():
            size = part.shape[1] * part.itemsize
            self._places[name] = (slice(end, end + size), part.dtype)
            end += size + -size % 16
        self.rows = parts["x"].new_empty((len(parts["x"]), end), dtype=torch.uint8)
        for name, target in self._views(self.rows).items():
            target.copy_(parts[name].detach())

    def split(self, rows: Tensor) -> dict[str, Tensor]:
        views = self._views(rows).items()
        return {name: part if name == "x" else part.contiguous() for name, part in views}

    def _views(self, rows: Tensor) -> dict[str, Tensor]:
        return {name: rows[:, span].view(dtype) for name, (span, dtype) in self._places.items()}
