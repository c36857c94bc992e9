"""Upstream's routing arguments. Fields have upstream's names."""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowmm._functions.routing import METHODS, Routing
from narrowmm._native.checks import check_int, refuse_unused
from narrowmm._native.library import FLOAT_FORMATS
from narrowmm.compat._enums import number_of
from narrowmm.compat._views import checked

# (id << 16) | BF16 weight bits in one int32 tensor, or ids and weights apart.
TopK = Tensor | tuple[Tensor, Tensor]

_FLOATS = tuple(FLOAT_FORMATS)


class Experts(NamedTuple):
    num_experts: int
    top_k: int
    intermediate_size: int
    local_expert_offset: int
    local_num_experts: int
    num_fused_shared_experts: int | None = None

    def shared(self) -> int:
        return self.num_fused_shared_experts or 0

    def held(self) -> int:
        return self.local_num_experts + self.shared()

    def check(self, function: str) -> None:
        for name, value, least in zip(self._fields, self, (1, 1, 1, 0, 1, 0), strict=True):
            if value is not None or name != "num_fused_shared_experts":
                check_int(function, name, value, least)
        if self.local_expert_offset + self.local_num_experts > self.num_experts:
            raise ValueError(
                f"{function}: local_expert_offset is {self.local_expert_offset} and "
                f"local_num_experts is {self.local_num_experts}, expected a range within "
                f"num_experts, {self.num_experts}"
            )
        if self.shared() and self.local_num_experts != self.num_experts:
            raise ValueError(
                f"{function}: num_fused_shared_experts is {self.shared()}, expected 0 with expert "
                "parallelism, where every rank would add them"
            )


class Router(NamedTuple):
    routing_logits: Tensor
    routing_bias: Tensor | None
    routing_method_type: int
    n_group: int | None
    topk_group: int | None
    routed_scaling_factor: float | None
    norm_topk_prob: bool = True
    routing_replay_out: Tensor | None = None


def read_routing(function: str, router: Router, experts: Experts, tokens: int) -> Routing:
    """As upstream, a method reads only the arguments that its formula has."""
    checked(
        function, "routing_logits", router.routing_logits, _FLOATS, (tokens, experts.num_experts)
    )
    if router.routing_replay_out is not None:
        _check_replay(function, router.routing_replay_out, tokens, experts.top_k)
    method = METHODS[
        number_of(function, "routing_method_type", router.routing_method_type, range(len(METHODS)))
    ]
    if method == "sigmoid_renormalize" and not router.norm_topk_prob:
        method = "sigmoid"
    if method not in ("deepseek_v3", "minimax2"):
        return Routing(method, top_k=experts.top_k)

    if router.routing_bias is not None:
        checked(function, "routing_bias", router.routing_bias, _FLOATS, (experts.num_experts,))
    groups, top_groups = 1, 1
    if method == "deepseek_v3" and router.n_group is not None and router.n_group > 1:
        groups, top_groups = router.n_group, router.topk_group or 0
        if experts.num_experts % groups or not 1 <= top_groups <= groups:
            raise ValueError(
                f"{function}: n_group is {groups} and topk_group is {router.topk_group}, expected "
                f"a divisor of num_experts, {experts.num_experts}, and 1 to n_group"
            )
    return Routing(
        method,
        top_k=experts.top_k,
        bias=router.routing_bias,
        groups=groups,
        top_groups=top_groups,
        scale=1.0 if router.routed_scaling_factor is None else router.routed_scaling_factor,
    )


def _check_replay(function: str, replay: Tensor, tokens: int, top_k: int) -> None:
    shape = checked(function, "routing_replay_out", replay, (torch.int16,)).shape
    if len(shape) != 2 or shape[0] < tokens or shape[1] != top_k:
        raise ValueError(
            f"{function}: routing_replay_out has shape {list(shape)}, expected "
            f"[{tokens} or more, {top_k}]"
        )


def check_choices(function: str, topk_ids: TopK, shape: tuple[int, int]) -> None:
    if not isinstance(topk_ids, tuple):
        checked(function, "topk_ids", topk_ids, (torch.int32,), shape)
    elif len(topk_ids) == 2:
        checked(function, "topk_ids", topk_ids[0], (torch.int32, torch.int64), shape)
        checked(function, "topk_weights", topk_ids[1], _FLOATS, shape)
    else:
        raise ValueError(
            f"{function}: topk_ids holds {len(topk_ids)} items, expected (ids, weights)"
        )


def unpack_choices(topk_ids: TopK) -> tuple[Tensor, Tensor]:
    if isinstance(topk_ids, tuple):
        return topk_ids
    return topk_ids >> 16, topk_ids.to(torch.int16).view(torch.bfloat16)


def given_choices(function: str, topk_ids: TopK, routing_replay_out: Tensor | None) -> TopK:
    refuse_unused(function, "with given topk_ids", routing_replay_out=routing_replay_out)
    return topk_ids
