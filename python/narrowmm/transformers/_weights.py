"""Views of the parameters of transformers' experts modules, as narrowmm takes them."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

from narrowmm._native.formats import ceil_div
from narrowmm._tensor.qtensor import Operand, QTensor
from narrowmm.transformers._formula import Formula

_BYTES = (torch.uint8, torch.float8_e8m0fnu)


def is_transposed(experts: Any) -> bool:
    """Experts outside transformers' interface have no flags."""
    return getattr(experts, "is_transposed", isinstance(experts, Llama4TextExperts))


def first_projection(experts: Any) -> str:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj"


def layer_arguments(experts: Any, formula: Formula) -> dict[str, Any]:
    """Weights, biases and activation for MoE or fused_moe. Contiguous rows are not copied."""
    first = first_projection(experts)
    both = _stored(experts, first)
    halves = {"up": slice(None)}
    if formula.interleaved:
        halves = {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
    elif formula.activation.gated:
        width = both.shape[1] // 2
        halves = {"gate": slice(0, width), "up": slice(width, None)}
    arguments: dict[str, Any] = {"activation": formula.activation, "gate": None}
    arguments["down"] = _operand(experts, "down_proj", _stored(experts, "down_proj"), slice(None))
    for role, rows in halves.items():
        arguments[role] = _operand(experts, first, both, rows)
    if getattr(experts, "has_bias", False):
        arguments["down_bias"] = experts.down_proj_bias
        for role, rows in halves.items():
            arguments[role + "_bias"] = getattr(experts, first + "_bias")[:, rows].contiguous()
    return arguments


def _stored(experts: Any, name: str) -> Tensor:
    weights: Tensor = getattr(experts, name)
    return weights.mT if is_transposed(experts) else weights


def _operand(experts: Any, name: str, weights: Tensor, rows: slice) -> Operand:
    if weights.itemsize > 1:
        return weights[:, rows]
    scales: Tensor | None = getattr(experts, name + "_scale_inv", None)
    block = getattr(experts, "block_size", None)
    operand = None
    if scales is not None and scales.ndim == 3 and rows.step is None:
        operand = _quantized(weights, scales, tuple(block or ()), rows)
    if operand is None:
        raise ValueError(
            f"{type(experts).__name__}.{name} is {weights.dtype} {list(weights.shape)} in blocks "
            f"of {block}, with scales {None if scales is None else list(scales.shape)}, expected "
            "FP4, or E4M3 with a scale for each matrix or for whole blocks of [128, 128] or "
            "[1, 32]. narrowmm.transformers.load opens more schemes."
        )
    return operand


def _quantized(
    weights: Tensor, scales: Tensor, block: tuple[int, ...], rows: slice
) -> QTensor | None:
    """Some rows of the weights of transformers' FP8Experts; None if their scheme is unknown."""
    is_fp4 = weights.dtype == torch.int8
    if scales.dtype in _BYTES and (is_fp4 or block == (1, 32)):
        format, data = ("mxfp4", weights.view(torch.uint8)) if is_fp4 else ("mxfp8", weights)
        return QTensor(format, data[:, rows], scales[:, rows])
    if weights.dtype != torch.float8_e4m3fn:
        return None
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype in _BYTES else scales).float()
    data = weights[:, rows]
    parts, part = weights.shape[1] // data.shape[1], 1 if rows.start else 0
    if not block and scales.shape[1:] in ((1, 1), (parts, 1)):
        return QTensor("fp8", data, global_scale=scales[:, part % scales.shape[1], 0])
    if block != (128, 128):
        return None
    # Gate and up have blocks of their own, or one grid covers both. The count must tell which.
    own, shared = ceil_div(data.shape[1], 128), ceil_div(weights.shape[1], 128)
    if parts * own != shared and scales.shape[1] == parts * own:
        return QTensor("fp8_block", data, scales[:, part * own : (part + 1) * own])
    if parts * own == shared and parts > 1 and data.shape[1] % 128:
        return None
    return QTensor("fp8_block", weights, scales)[:, rows]
