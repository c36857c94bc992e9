"""The benchmark's expected results, in plain FP32 PyTorch: no kernel of ours takes part."""

import math

import torch
from torch.nn.functional import pad

from narrowmm import QTensor

from .cells import MoeShape

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_BLOCK_COLUMNS = {"fp8_group": 128, "fp8_block": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
DEEPSEEK_GROUPS, DEEPSEEK_TOP_GROUPS = 8, 4
GPT_OSS_ALPHA, GPT_OSS_BETA, GPT_OSS_LIMIT = 1.702, 1.0, 7.0


def _codes(format: str, data: torch.Tensor) -> torch.Tensor:
    if data.dtype != torch.uint8:
        return data.float()
    numbers = [*range(8), *range(-8, 0)] if format == "int4" else [*_E2M1, *(-v for v in _E2M1)]
    table = torch.tensor(numbers, dtype=torch.float32, device=data.device)
    return table[torch.stack([data & 15, data >> 4], -1).flatten(-2).int()]


def decode(operand: torch.Tensor | QTensor, index: int | slice = slice(None)) -> torch.Tensor:
    """All of an operand in FP32, or one matrix of a batch."""
    if isinstance(operand, torch.Tensor):
        return operand[index].float()
    values = _codes(operand.format, operand.data[index])
    rows, columns = values.shape[-2:]
    if operand.scales is not None:
        scales = operand.scales[index].float()
        if operand.format.startswith("mx"):
            scales = torch.exp2(scales - 127)
        width = operand.group_size or _BLOCK_COLUMNS.get(operand.format, -1)
        if operand.format == "fp8_block":
            scales = scales.repeat_interleave(width, -2)[..., :rows, :]
        blocks = torch.arange(columns, device=values.device) // (width if width > 0 else columns)
        if (zero_points := getattr(operand, "zero_points", None)) is not None:  # in any build
            values -= zero_points[index][..., blocks]
        values *= scales[..., blocks]
    if (scale := operand.global_scale) is not None:
        values *= (scale[index] if scale.dim() else scale)[..., None, None]
    return values


def round_tokens(x: torch.Tensor, format: str | None) -> torch.Tensor:
    """Adds as much error as quantising does; the check's tolerance follows from it."""
    if format is None:
        return x
    width = _BLOCK_COLUMNS.get(format, x.shape[-1])
    blocks = pad(x, (0, -x.shape[-1] % width)).unflatten(-1, (-1, width))
    four_bits = format.endswith("fp4")
    scales = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-20) / (6 if four_bits else 448)
    if format.startswith("mx"):
        scales = scales.log2().ceil().exp2()
    scaled = blocks / scales
    if four_bits:
        step = (scaled.abs().clamp_min(1).log2().floor() - 1).exp2()
        rounded = (scaled / step).round() * step
    else:
        rounded = scaled.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    return (rounded * scales).flatten(-2)[..., : x.shape[-1]]


def route(shape: MoeShape, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if not shape.routing.startswith("deepseek_v3"):
        chosen, ids = logits.topk(shape.top_k)
        return ids, chosen.softmax(-1)
    scores = logits.double().sigmoid()
    if shape.routing == "deepseek_v3":
        groups = scores.unflatten(-1, (DEEPSEEK_GROUPS, -1))
        group_scores = groups.topk(2).values.sum(-1, keepdim=True)
        cutoff = group_scores.topk(DEEPSEEK_TOP_GROUPS, dim=-2).values[..., -1:, :]
        scores = groups.masked_fill(group_scores < cutoff, -math.inf).flatten(-2)
    chosen, ids = scores.topk(shape.top_k)
    return ids, (chosen / chosen.sum(-1, keepdim=True)).float()


def activate(shape: MoeShape, gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, -1)
    if shape.activation == "swiglu":
        return up * gate * gate.sigmoid()
    gate, up = gate.clamp(max=GPT_OSS_LIMIT), up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT)
    return (up + GPT_OSS_BETA) * gate * (GPT_OSS_ALPHA * gate).sigmoid()


def row_errors(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    distance = (got.float() - want).norm(dim=-1)
    return torch.where(distance == 0, 0, distance / want.norm(dim=-1))
