"""What a layer should give, in plain FP32 PyTorch, from its weights before they are packed."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from narrowmm._functions.activation import Activation
from narrowmm._serving.schemes import Parameters
from narrowmm._serving.storage import Storage
from narrowmm._tensor.qtensor import Operand, QTensor

_CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": silu,
    "geglu": gelu,
    "geglu_tanh": partial(gelu, approximate="tanh"),
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


def activate(activation: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
    if gate is None:
        return _CURVES[activation.kind](up)
    alpha, beta = float(activation.alpha), float(activation.beta)
    limit = torch.inf if activation.limit is None else float(activation.limit)
    if activation.kind == "situ":
        up = up if activation.limit is None else limit * (up / limit).tanh()
        return alpha * (gate / alpha).tanh() * gate.sigmoid() * up
    up = up.clamp(-limit, limit)
    if activation.kind == "swiglu_step":
        return silu(gate).clamp(max=limit) * up
    return (up + beta) * _CURVES[activation.kind](alpha * gate.clamp(max=limit)) / alpha


def expected_output(
    storage: Storage,
    parameters: Parameters,
    activation: Activation,
    x: Tensor,
    local_ids: Tensor,
    weights: Tensor,
    scale_on_input: bool,
) -> Tensor:
    """Decodes one expert at a time, so that it takes little memory."""
    biases = storage.loaded_biases(parameters)
    total = torch.zeros_like(x, dtype=torch.float32)

    def project(name: str, w: Operand, expert: int, values: Tensor) -> Tensor:
        matrix = (w.dequantize() if isinstance(w, QTensor) else w.float())[0]
        bias = biases.get(f"{name}_bias")
        return values @ matrix.T + (0 if bias is None else bias[expert].float())

    for expert in local_ids[local_ids >= 0].unique().tolist():
        held = storage.loaded(parameters, slice(expert, expert + 1))
        tokens, slots = (local_ids == expert).nonzero(as_tuple=True)
        share = weights[tokens, slots, None]
        values = x[tokens].float() * (share if scale_on_input else 1)
        gate = project("gate", held["gate"], expert, values) if "gate" in held else None
        inner = activate(activation, gate, project("up", held["up"], expert, values))
        output = project("down", held["down"], expert, inner)
        total.index_add_(0, tokens, output * (1 if scale_on_input else share))
    return total
