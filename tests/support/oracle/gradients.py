"""The layer in float64 under autograd. Rounding passes gradients straight through."""

import torch

from .formats import round_trip, values
from .layer import activate


def _straight_through(exact, rounded):
    return exact + (rounded - exact.detach())


def differentiable_moe(
    x,
    gate,
    up,
    down,
    ids,
    weights,
    *,
    activation="swiglu",
    act_format=None,
    scale_on_input=False,
    output_scale=1.0,
    shared_experts=0,
    expert_offset=0,
    gate_addend=None,
    up_addend=None,
    intermediate=None,
    **by_expert,
):
    """The output, and the activation's results [T, slots, I]. x and weights are float64.

    With `act_format`, the second GEMM's tokens are rounded from `intermediate`, the results of the
    layer under test: rounding its own would flip some codes, and so hide smaller faults.
    """
    routed = len(up) - shared_experts
    local = torch.where((ids >= expert_offset) & (ids < expert_offset + routed), ids, -1)
    local = torch.where(local < 0, -1, local - expert_offset)
    shared = torch.arange(routed, len(up), device=ids.device).expand(len(x), -1)
    local = torch.cat([local, shared], 1)
    weights = torch.cat([weights, torch.ones_like(shared)], 1)
    x = _straight_through(x, round_trip(x.detach(), act_format))
    matrices = {"gate": gate, "up": up, "down": down}
    matrices = {name: values(w) for name, w in matrices.items() if w is not None}
    out = x.new_zeros(len(x), down.shape[1])
    results = x.new_zeros(*local.shape, up.shape[1])

    def project(name, rows, expert, added):
        if name not in matrices:
            return None
        bias = by_expert.get(f"{name}_bias")
        return rows @ matrices[name][expert].T + (0 if bias is None else bias[expert]) + added

    def number(name, default, expert):
        value = by_expert.get(name, default)
        return value[expert].item() if torch.is_tensor(value) else value

    for expert in range(len(up)):
        slots = (local == expert).nonzero(as_tuple=True)
        if len(slots[0]) == 0:
            continue
        weight = weights[slots][:, None]
        rows = x[slots[0]] * (weight if scale_on_input else 1)
        hidden = activate(
            activation,
            project("gate", rows, expert, 0 if gate_addend is None else gate_addend[slots]),
            project("up", rows, expert, 0 if up_addend is None else up_addend[slots]),
            *(number(*each, expert) for each in (("alpha", 1), ("beta", 0), ("limit", None))),
        )
        results = results.index_put(slots, hidden)
        if act_format is not None:
            hidden = _straight_through(hidden, round_trip(intermediate[slots], act_format))
        scale = number("expert_scale", 1, expert) * (output_scale if expert < routed else 1)
        result = project("down", hidden, expert, 0) * scale * (1 if scale_on_input else weight)
        out = out.index_add(0, slots[0], result)
    return out, results
