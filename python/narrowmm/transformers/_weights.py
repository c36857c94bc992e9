"""Views of the parameters of transformers' experts modules, as narrowmm takes them."""

from typing import Any

import torch
from torch import Tensor

from narrowmm._tensor.qtensor import Operand, QTensor
from narrowmm.transformers._formula import Formula, recognise


def is_transposed(experts: Any) -> bool:
    """Llama 4's experts, which are, have no flags."""
    return getattr(experts, "is_transposed", True)


@torch.compiler.disable
def _recognised(experts: Any) -> Formula:
    experts._narrowmm_formula = recognise(experts, _matrix(experts, "down_proj").shape[-1])
    return experts._narrowmm_formula


def formula_of(experts: Any) -> Formula:
    return getattr(experts, "_narrowmm_formula", None) or _recognised(experts)


def layer_arguments(experts: Any) -> dict[str, Any]:
    """Weights, biases and activation for MoE or fused_moe. No weight is copied."""
    formula = formula_of(experts)
    arguments: dict[str, Any] = {"activation": formula.activation, "gate": None}
    down = arguments["down"] = _matrix(experts, "down_proj")
    first = "gate_up_proj" if formula.activation.gated else "up_proj"
    halves = {"up": slice(None)}
    if formula.interleaved:
        halves = {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
    elif formula.activation.gated:
        halves = {"gate": slice(0, down.shape[-1]), "up": slice(down.shape[-1], None)}
    both = _matrix(experts, first)
    for role, rows in halves.items():
        arguments[role] = both[:, rows]
    if getattr(experts, "has_bias", False):
        arguments["down_bias"] = experts.down_proj_bias
        for role, rows in halves.items():
            arguments[role + "_bias"] = getattr(experts, first + "_bias")[:, rows].contiguous()
    if isinstance(down, QTensor):
        arguments["act_format"] = "fp8_group"
    return arguments


def _matrix(experts: Any, name: str) -> Operand:
    weights: Tensor = getattr(experts, name)
    scales = getattr(experts, name + "_scale_inv", None)
    if scales is None or weights.itemsize > 1:
        return weights.mT if is_transposed(experts) else weights
    block = experts.block_size
    # Gate and up have separate blocks, which one grid describes only if they end together.
    whole_blocks = name != "gate_up_proj" or weights.shape[1] % 256 == 0
    if (
        weights.dtype == torch.float8_e4m3fn
        and block
        and list(block) == [128, 128]
        and whole_blocks
    ):
        return QTensor("fp8_block", weights, scales.float())
    raise ValueError(
        f"{type(experts).__name__}.{name} is {weights.dtype} {list(weights.shape)} in blocks of "
        f"{block}, expected E4M3 in whole blocks of [128, 128]. narrowmm.transformers.load opens "
        "more schemes."
    )
