"""Quantises experts so that other engines can run them too."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from narrowmm._checkpoint.block import Block
from narrowmm._native.formats import FORMATS
from narrowmm._tensor.precision import Precision
from narrowmm._tensor.qtensor import Operand


def shares_a_scale(precision: Precision) -> bool:
    """vLLM runs gate and up as one matrix, and would give both the gate's global scale."""
    info = FORMATS[precision.weights or "bf16"]
    return info.has_global_scale and info.scale_dtype is not None


def quantize_expert(matrices: Mapping[str, Tensor], precision: Precision) -> dict[str, Operand]:
    """`matrices` are one expert's gate, if it has one, up and down."""
    if "gate" not in matrices or not shares_a_scale(precision):
        return {role: precision.apply(matrix.contiguous()) for role, matrix in matrices.items()}
    width = len(matrices["gate"])
    with torch.autocast(matrices["up"].device.type, enabled=False):
        both = precision.apply(torch.cat((matrices["gate"], matrices["up"])))
    down = precision.apply(matrices["down"].contiguous())
    return {"gate": both[:width], "up": both[width:], "down": down}


def read_quantized(
    block: Block, precision: Precision, device: torch.device, argument: str
) -> Iterator[dict[str, Operand]]:
    """The weights and biases of each of a block's 16-bit experts in turn, by MoE's names.

    `argument` is the user's name for the format.
    """
    whole = range(block.model.intermediate)
    for expert in block.routed(range(block.model.experts)):
        matrices, biases = {}, {}
        for role, projection in expert.items():
            stored = projection.stored
            if stored.format is not None:
                raise ValueError(
                    f"{argument} is {precision.weights!r}, expected None: "
                    f"{block.files.describe(stored.data)} is already in {stored.format}"
                )
            values = stored.read(projection.expert, projection.rows, range(stored.shape[-1]))
            assert isinstance(values, Tensor)
            matrices[role] = values.to(device)
            if projection.bias is not None:
                biases[role + "_bias"] = projection.read_bias(role, whole).to(device)
        yield quantize_expert(matrices, precision) | biases
    block.refuse_unread()
