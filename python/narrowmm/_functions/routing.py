"""Choosing each token's experts."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from narrowmm._native.call import Call
from narrowmm._native.checks import check_choice, check_int, check_number, check_type, refuse_unused
from narrowmm._native.library import refuse_backward

# In the order of TensorRT-LLM's and FlashInfer's method ids.
METHODS = (
    "softmax",
    "renormalize",
    "deepseek_v3",
    "llama4",
    "renormalize_naive",
    "topk",
    "sigmoid_renormalize",
    "minimax2",
    "sigmoid",
    "topk_sigmoid",
)


@dataclass(frozen=True, eq=False)
class Routing:
    """How logits become experts and weights. docs/api.md defines each method.

    Args:
        method: softmax, renormalize, deepseek_v3, llama4, renormalize_naive, topk,
            sigmoid_renormalize, minimax2, sigmoid or topk_sigmoid.
        top_k: the experts that each token takes.
        bias: [experts], for deepseek_v3 and minimax2. It steers the choice and enters no weight.
        groups, top_groups: for deepseek_v3, choose only within the best `top_groups` of `groups`
            equal runs of experts.
        scale: for deepseek_v3 and minimax2, multiplies the weights.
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
        check_int("Routing", "top_k", self.top_k, 1)
        check_int("Routing", "groups", self.groups, 1)
        check_int("Routing", "top_groups", self.top_groups, 1)
        check_number("Routing", "scale", self.scale)
        if self.bias is not None:
            check_type("Routing", "bias", self.bias, Tensor)
        unused = f"on method {self.method}"
        if self.method != "deepseek_v3" and self.groups != 1:
            refuse_unused("Routing", unused, groups=self.groups)
        if self.method not in ("deepseek_v3", "minimax2"):
            scale = None if self.scale == 1 else self.scale
            refuse_unused("Routing", unused, bias=self.bias, scale=scale)
        if self.top_groups > self.groups:
            raise ValueError(
                f"Routing: top_groups is {self.top_groups}, expected at most groups, {self.groups}"
            )
        if self.method == "llama4" and self.top_k != 1:
            raise ValueError(
                f"Routing: top_k is {self.top_k}, expected 1 for llama4; topk_sigmoid takes more"
            )


def add_routing(call: Call, routing: Routing) -> None:
    check_type(call.function, "routing", routing, Routing)
    call.text("method", routing.method).count("top_k", routing.top_k)
    call.read("routing_bias", routing.bias)
    if routing.groups != 1:
        call.count("groups", routing.groups).count("top_groups", routing.top_groups)
    if routing.scale != 1:
        call.number("routing_scale", routing.scale)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Returns ids (int32) and weights (FP32), both [..., top_k] and best first.

    `logits` is [..., experts] in FP32, BF16 or FP16. Ties go to the lower id.
    """
    check_type("route", "logits", logits, Tensor)
    call = Call("route").read("logits", logits)
    add_routing(call, routing)
    shape = (*logits.shape[:-1], routing.top_k)
    ids = logits.new_empty(shape, dtype=torch.int32)
    weights = logits.new_empty(shape, dtype=torch.float32)
    call.write("ids", ids).write("weights", weights).run("route")
    return ids, refuse_backward(weights, [logits])
