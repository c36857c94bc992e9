"""Upstream's arguments that say which experts there are, and which each token takes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowmm._functions.routing import METHODS, Routing
from narrowmm._native.library import FLOAT_FORMATS
from narrowmm.compat._arguments import Arguments
from narrowmm.compat._views import checked

# (id << 16) | BF16 weight bits in one int32 tensor, or ids and weights apart.
TopK = Tensor | tuple[Tensor, Tensor]

_FLOATS = tuple(FLOAT_FORMATS)
_FORMULA = ("routing_bias", "n_group", "topk_group", "routed_scaling_factor", "norm_topk_prob")


class Experts(NamedTuple):
    total: int
    top_k: int
    offset: int
    local: int
    shared: int


def read_experts(given: Arguments) -> Experts:
    total, top_k = given.count("num_experts", 1), given.count("top_k", 1)
    offset, local = given.count("local_expert_offset", 0), given.count("local_num_experts", 1)
    shared = given.count("num_fused_shared_experts", 0, absent=0)
    if top_k > total:
        raise ValueError(f"{given.function}: top_k is {top_k}, expected at most {total} experts")
    if offset + local > total:
        raise ValueError(
            f"{given.function}: local_expert_offset is {offset} and local_num_experts is {local}, "
            f"expected a range within num_experts, {total}"
        )
    if shared and local != total:
        raise ValueError(
            f"{given.function}: num_fused_shared_experts is {shared}, expected 0 with expert "
            "parallelism, where every rank would add them"
        )
    choices = given.peek("topk_ids")
    ids = choices[0] if isinstance(choices, tuple) and choices else choices
    if isinstance(ids, Tensor) and ids.ndim == 2 and ids.shape[1] == top_k + shared:
        # The caller has listed the shared experts too, after the routed ones.
        return Experts(total + shared, top_k + shared, offset, local + shared, 0)
    return Experts(total, top_k, offset, local, shared)


def read_routing(given: Arguments, experts: Experts, tokens: int) -> tuple[Tensor, Routing]:
    """As upstream, a method reads only the arguments that its formula has."""
    function = given.function
    logits = given.take("routing_logits")
    checked(function, "routing_logits", logits, _FLOATS, (tokens, experts.total))
    method = METHODS[given.choice("routing_method_type", range(10))]
    if method == "sigmoid_renormalize" and not given.take("norm_topk_prob", True):
        method = "sigmoid"
    options: dict[str, Any] = {}
    if method in ("deepseek_v3", "minimax2"):
        bias, scale = given.take("routing_bias"), given.take("routed_scaling_factor")
        if bias is not None:
            checked(function, "routing_bias", bias, _FLOATS, (experts.total,))
        options = {"bias": bias, "scale": 1.0 if scale is None else scale}
    if method == "deepseek_v3" and (groups := given.count("n_group", 0, absent=1)) > 1:
        top_groups = given.count("topk_group", 0, absent=0)
        if experts.total % groups or not 1 <= top_groups <= groups:
            raise ValueError(
                f"{function}: n_group is {groups} and topk_group is {top_groups}, expected "
                f"a divisor of num_experts, {experts.total}, and 1 to n_group"
            )
        options |= {"groups": groups, "top_groups": top_groups}
    given.without_effect(*_FORMULA)
    return logits, Routing(method, top_k=experts.top_k, **options)


def read_replay(given: Arguments, tokens: int, top_k: int) -> Tensor | None:
    """The rows of routing_replay_out that get this call's ids."""
    function, name = given.function, "routing_replay_out"
    if (replay := given.take(name)) is None:
        return None
    shape = checked(function, name, replay, (torch.int16,)).shape
    if len(shape) != 2 or shape[0] < tokens or shape[1] != top_k:
        raise ValueError(
            f"{function}: {name} has shape {list(shape)}, expected [{tokens} or more, {top_k}]"
        )
    return replay[:tokens]


def read_choices(given: Arguments, shape: tuple[int, int]) -> tuple[Tensor, Tensor | None]:
    """The ids, and the weights unless they are packed into the ids."""
    function, choices = given.function, given.take("topk_ids")
    given.without_effect("routing_method_type", *_FORMULA)
    if not isinstance(choices, tuple):
        return checked(function, "topk_ids", choices, (torch.int32,), shape), None
    if len(choices) != 2:
        raise ValueError(
            f"{function}: topk_ids holds {len(choices)} items, expected (ids, weights)"
        )
    ids = checked(function, "topk_ids", choices[0], (torch.int32, torch.int64), shape)
    return ids, checked(function, "topk_weights", choices[1], _FLOATS, shape)
