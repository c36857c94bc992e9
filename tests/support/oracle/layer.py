"""Activations, GEMMs and the MoE layer. Operands are plain tensors or quantised matrices."""

import math

import torch

from .formats import round_trip, values


def _normal_cdf(x):
    return torch.special.erfc(-x / math.sqrt(2)) / 2


def _normal_cdf_by_tanh(x):
    return (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))) / 2


_GATES = {"swiglu": torch.sigmoid, "geglu": _normal_cdf, "geglu_tanh": _normal_cdf_by_tanh}
_UNGATED = {"gelu": _normal_cdf, "gelu_tanh": _normal_cdf_by_tanh, "relu2": torch.relu}


def activate(name, gate, up, alpha=1.0, beta=0.0, limit=None):
    """`gate` is None for an ungated activation."""
    if name in _UNGATED:
        return up * _UNGATED[name](up)
    if name == "swiglu_step":
        bound = math.inf if limit is None else limit
        return torch.nn.functional.silu(gate).clamp(max=bound) * up.clamp(-bound, bound)
    if name == "situ":
        linear = up if limit is None else limit * torch.tanh(up / limit)
        return alpha * torch.tanh(gate / alpha) * torch.sigmoid(gate) * linear
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (up + beta) * gate * _GATES[name](alpha * gate)


def gemm(x, w, bias=None):
    product = values(x) @ values(w).mT
    return product if bias is None else product + bias.double().unsqueeze(-2)


def grouped_gemm(x, w, rows, bias=None):
    """Batch b takes the next rows[b] rows of x; spare rows give zeros."""
    x, w = values(x), values(w)
    out = x.new_zeros(len(x), w.shape[1])
    start = 0
    for batch, count in enumerate(rows.tolist() if torch.is_tensor(rows) else rows):
        span = slice(start, start + count)
        out[span] = gemm(x[span], w[batch], None if bias is None else bias[batch])
        start += count
    return out


def _of_expert(number, expert):
    if not torch.is_tensor(number):
        return number
    return number.flatten()[expert if number.numel() > 1 else 0].item()


def moe(
    x,
    gate,
    up,
    down,
    ids,
    weights,
    *,
    activation="swiglu",
    alpha=1.0,
    beta=0.0,
    limit=None,
    gate_bias=None,
    up_bias=None,
    down_bias=None,
    scale_on_input=False,
    expert_offset=0,
    act_format=None,
    input_scale=None,
    intermediate_scale=None,
):
    """The layer's output. With `act_format`, both GEMMs' tokens are quantised to it first.

    As in the library, the second GEMM's are quantised from BF16.
    """
    x = round_trip(values(x), act_format, input_scale) if torch.is_tensor(x) else values(x)
    gate, up, down = None if gate is None else values(gate), values(up), values(down)
    local_ids = ids.long() - expert_offset
    out = x.new_zeros(len(x), down.shape[1])

    def project(rows, matrices, biases, expert):
        if matrices is None:
            return None
        return gemm(rows, matrices[expert], None if biases is None else biases[expert])

    for expert in sorted(set(local_ids.flatten().tolist()) & set(range(len(up)))):
        tokens, choices = (local_ids == expert).nonzero(as_tuple=True)
        weight = weights.double()[tokens, choices, None]
        rows = x[tokens] * weight if scale_on_input else x[tokens]
        hidden = activate(
            activation,
            project(rows, gate, gate_bias, expert),
            project(rows, up, up_bias, expert),
            *(_of_expert(number, expert) for number in (alpha, beta, limit)),
        )
        if act_format is not None:
            hidden = hidden.bfloat16()
        hidden = round_trip(hidden, act_format, _of_expert(intermediate_scale, expert))
        result = project(hidden, down, down_bias, expert)
        out.index_add_(0, tokens, result if scale_on_input else result * weight)
    return out
