"""Taking over the linear layer that gives a router its logits, which saves vLLM's launches."""

import copy
from functools import cache, wraps
from typing import Any

from torch import Tensor
from torch.nn import Module
from vllm.model_executor.models import gpt_oss

from narrowmm._serving.linear import is_plain

# By the exact class: a subclass may compute something else.
_GATES = ("GateLinear", "ReplicatedLinear")


@cache
def wrap_gpt_oss() -> None:
    """Its block calls the gate itself, where other models give it to their runner."""
    stock = gpt_oss.MLPBlock.__init__

    @wraps(stock)
    def initialise(block: Any, *arguments: Any, **named: Any) -> None:
        stock(block, *arguments, **named)
        if type(block) is gpt_oss.MLPBlock:
            block.experts.narrowmm_gate_place = (block, "router")

    gpt_oss.MLPBlock.__init__ = initialise


def take_gate(runner: Any) -> Module | None:
    """The gate, which vLLM then no longer runs. None if narrowmm cannot run it."""
    holder, name = getattr(runner, "narrowmm_gate_place", (runner, "gate"))
    gate, moe = getattr(holder, name), runner.moe_config
    if (
        type(gate).__name__ not in _GATES
        or not is_plain(gate, moe.in_dtype)
        or gate.weight.shape != (moe.num_experts, moe.hidden_dim)
        or runner.shared_expert_gate is not None
        or runner.do_naive_dispatch_combine
    ):
        return None
    idle = copy.copy(gate)  # with the same parameters
    kind: type = type(gate)
    idle.__class__ = _idle(kind)
    vars(holder)[name] = idle  # the gate itself stays among the children, for the loaders
    taken: Module = gate
    return taken


@cache
def _idle(stock: type) -> type:
    return type(stock.__name__, (stock,), {"forward": _pass_on})


def _pass_on(gate: Any, x: Tensor) -> Any:
    """Tokens in place of logits, as vLLM's models pass them to a runner that has the gate."""
    return (x, None) if gate.return_bias else x
