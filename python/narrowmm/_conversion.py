"""narrowmm.convert. transformers, which is optional, is imported on the first call."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from narrowmm._native.checks import check_type
from narrowmm._tensor.precision import AUTO

Model = TypeVar("Model", bound=torch.nn.Module)


def convert(
    model: Model,
    *,
    quantize: str | None = None,
    weights: str | None = None,
    linear: bool = False,
    skip: Iterable[str | int] = (),
    group_size: int | None = None,
    act_format: str | None = AUTO,
    search: bool = True,
    **options: Any,
) -> Model:
    """Swaps a transformers model's experts for narrowmm's, in place, and returns the model.

    Each module is first checked against its own forward. If any is refused, none is changed. Its
    original weights are freed before the next is converted.

    Args:
        quantize: bf16, fp16 or a format of quantize(). None keeps 16-bit and FP8 weights.
        weights: another name for `quantize`.
        linear: also swap the linear layers, except routers and the output embedding.
        skip: what is not to be quantised: numbers of decoder layers, or parts of modules' names,
            such as "o_proj" or "layers.*.self_attn".
        group_size: as in quantize().
        act_format: as for MoE. By default FP8 weights get FP8 tokens, and others 16-bit ones.
        search: in 4-bit formats, seek each block's best scale. False rounds to nearest, sooner.
        batch_invariant, fast_accum, fast_sum, max_sms, dependent_launch: as for MoE.
    """
    check_type("convert", "model", model, torch.nn.Module)

    from narrowmm.transformers._convert import convert_model
    from narrowmm.transformers._options import Options

    options |= {"quantize": quantize, "weights": weights, "linear": linear, "skip": skip}
    options |= {"group_size": group_size, "act_format": act_format, "search": search}
    convert_model(model, Options("convert", **options))
    return model
