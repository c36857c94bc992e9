"""narrowmm.convert. transformers, which is optional, is imported on the first call."""

from typing import TypeVar

import torch

from narrowmm._native.checks import check_type
from narrowmm._tensor.precision import AUTO, Precision

Model = TypeVar("Model", bound=torch.nn.Module)


def convert(
    model: Model,
    *,
    weights: str | None = None,
    linear: bool = False,
    group_size: int | None = None,
    act_format: str | None = AUTO,
) -> Model:
    """Swaps a transformers model's experts for narrowmm's, in place, and returns the model.

    Each module's original weights are freed before the next is converted. If any module is
    refused, none is changed.

    Args:
        weights: bf16, fp16 or a format of quantize(). None keeps 16-bit and FP8 weights.
        linear: also swap the linear layers, except routers and the output embedding.
        group_size: for int4, as in quantize().
        act_format: as for MoE. By default FP8 weights get FP8 tokens, and others 16-bit ones.
    """
    check_type("convert", "model", model, torch.nn.Module)
    check_type("convert", "linear", linear, bool)
    precision = Precision(weights, act_format, group_size).check("convert", "weights")

    from narrowmm.transformers._convert import convert_model

    convert_model(model, precision, linear)
    return model
