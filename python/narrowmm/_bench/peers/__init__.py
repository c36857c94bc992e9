"""Other libraries, timed live on the same weights, tokens and routing.

They have GEMMs but no whole layer. So that slow glue of ours cannot count against them, a layer
cell times a peer's two GEMMs alone, on rows already sorted and quantised: less than a layer's work.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch

from .. import reference
from ..case import Case, Operand
from ..cells import Recipe
from ..gemm import GemmCase
from ..moe import MoeCase
from ..timing import Call, Replay
from . import humming, pytorch


class PeerGemm(Protocol):
    """One weight matrix, or one per expert, prepared for another library."""

    name: str

    def bind(self, x: Operand, counts: torch.Tensor | None) -> Call:
        """A call that multiplies `x`; each expert takes the next `counts[e]` rows."""


# A factory gives None for a recipe that the library is not timed on.
PEERS: dict[str, Callable[[Operand, Recipe], PeerGemm | None]] = {
    "torch": pytorch.prepare,
    "humming": humming.prepare,
}


@dataclass(frozen=True)
class PeerTime:
    name: str
    us: float | None = None
    failure: str | None = None


def _in_turn(first: Call, second: Call) -> torch.Tensor:
    first()
    return second()


def _layer_calls(case: MoeCase, gemms: Sequence[PeerGemm]) -> tuple[list[Call], torch.Tensor]:
    """The timed calls, and the layer's output as the last one's GEMMs give it."""
    shape, biases = case.problem.shape, case.problem.biases
    calls: list[Call] = []
    output = torch.zeros_like(case.x, dtype=torch.float32)
    for ids, weights in zip(case.ids, case.weights, strict=True):
        experts, slots = ids.flatten().sort(stable=True)
        experts = experts[experts < shape.local_experts]
        slots = slots[: len(experts)]
        if len(slots) == 0:
            calls.append(partial(case.x.narrow, 0, 0, 0))
            continue
        counts = experts.bincount(minlength=shape.local_experts)
        tokens = slots // shape.top_k
        first = gemms[0].bind(case.x[tokens], counts)
        gate_up = first().float() + (biases[0][experts] if biases else 0)
        second = gemms[1].bind(reference.activate(shape, gate_up).bfloat16(), counts)
        calls.append(partial(_in_turn, first, second))
        if len(calls) == len(case.ids):
            rows = second().float() + (biases[1][experts] if biases else 0)
            output.index_add_(0, tokens, rows * weights.flatten()[slots, None])
    return calls, output


def time_peer(case: Case, gemms: Sequence[PeerGemm]) -> PeerTime:
    if isinstance(case, MoeCase):
        calls, output = _layer_calls(case, gemms)
        us = Replay(calls).time_us()
    else:
        assert isinstance(case, GemmCase)
        replay = Replay([gemm.bind(case.x, None) for gemm in gemms])
        us, output = replay.time_us(), replay.output
    check = case.check(output)
    # A peer may round where we do not; twice our bound still exposes a wrong result.
    if not check.error <= 2 * check.bound:
        return PeerTime(gemms[0].name, failure=f"wrong result: error {check.error:.2g}")
    return PeerTime(gemms[0].name, us)
