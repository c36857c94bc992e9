"""Choosing each token's experts."""

from dataclasses import KW_ONLY, dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from narrowmm._functions.gradients.route import track_weights
from narrowmm._native.call import ask, run
from narrowmm._native.checks import check_choice, check_int, check_number, check_type, refuse_unused
from narrowmm._native.formats import LIMITS, check_size

_METHODS = {fields["name"]: SimpleNamespace(**fields) for fields in ask("routing_methods")}
# The first ten are in the order of TensorRT-LLM's and FlashInfer's method ids.
METHODS = tuple(_METHODS)


@dataclass(frozen=True, eq=False)
class Routing:
    """How logits become experts and weights. docs/api.md defines each method.

    Args:
        method: its name, such as softmax, renormalize or deepseek_v3.
        top_k: the experts that each token takes.
        bias: [experts]. It is added to the scores to steer the choice, and enters no weight.
        groups, top_groups: choose only within the best `top_groups` of `groups` equal runs of
            experts.
        scale: multiplies the weights.
    """

    method: str
    _: KW_ONLY
    top_k: int
    bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0

    def __post_init__(self) -> None:
        check_choice("Routing", "method", self.method, METHODS)
        method = _METHODS[self.method]
        unused = f"on method {self.method}"
        if not method.takes_bias:
            refuse_unused("Routing", unused, bias=self.bias)
        if method.most_groups == 1 and self.groups != 1:
            refuse_unused("Routing", unused, groups=self.groups)
        for name, count, most, why in (
            ("top_k", self.top_k, method.most_top_k, f" for {self.method}"),
            ("groups", self.groups, method.most_groups, ""),
            ("top_groups", self.top_groups, self.groups, ", the number of groups"),
        ):
            check_int("Routing", name, count, 1)
            if count > most:
                expected = "1" if most == 1 else f"at most {most}"
                raise ValueError(f"Routing: {name} is {count}, expected {expected}{why}")
        if not abs(check_number("Routing", "scale", self.scale)) <= torch.finfo(torch.float32).max:
            raise ValueError(f"Routing: scale is {self.scale}, expected a finite number")
        if self.bias is not None:
            check_type("Routing", "bias", self.bias, Tensor)


def routing_arguments(function: str, routing: Routing) -> dict[str, object]:
    check_type(function, "routing", routing, Routing)
    arguments = {"method": routing.method, "top_k": routing.top_k, "routing_bias": routing.bias}
    if routing.groups != 1:
        arguments |= {"groups": routing.groups, "top_groups": routing.top_groups}
    return {**arguments, "routing_scale": None if routing.scale == 1 else routing.scale}


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Returns ids (int32) and weights (FP32), both [..., top_k] and best first.

    `logits` is [..., experts] in FP32, BF16 or FP16. Ties go to the lower id.
    """
    check_type("route", "logits", logits, Tensor)
    arguments = routing_arguments("route", routing)
    if logits.ndim and not torch.compiler.is_compiling():
        check_int(
            "route", "the number of experts in logits", logits.shape[-1], 1, LIMITS["experts"]
        )
    check_size("route", "the choices", (logits.shape[:-1].numel() * routing.top_k, 1))
    shape = (*logits.shape[:-1], routing.top_k)
    ids = logits.new_empty(shape, dtype=torch.int32)
    weights = logits.new_empty(shape, dtype=torch.float32)
    run("route", arguments | {"logits": logits, "ids": ids, "weights": weights})
    if logits.requires_grad and torch.is_grad_enabled():
        weights = track_weights(weights, logits, ids, arguments)
    return ids, weights
