"""experts_implementation="narrowmm": our kernels on transformers' own parameters, in place."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from narrowmm._functions.fused import fused_moe
from narrowmm.transformers._modules import llama4_forward
from narrowmm.transformers._weights import is_transposed, layer_arguments

NAME = "narrowmm"


def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register(NAME, _run_experts)
    ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _run_experts)
    original = Llama4TextMoe.forward

    # Llama 4 accepts the option but does not consult the registry.
    @functools.wraps(original)
    def forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        if block.shared_expert.config._experts_implementation != NAME:
            return original(block, hidden_states)
        run = functools.partial(_run_experts, block.experts, scale_on_input=True)
        return llama4_forward(block, run, hidden_states)

    Llama4TextMoe.forward = forward


def _run_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **options: Any
) -> Tensor:
    down = getattr(experts, "down_proj", None)
    if not isinstance(down, Tensor) or down.dtype == torch.float32:
        found = down.dtype if isinstance(down, Tensor) else "not a tensor"
        raise TypeError(
            f'experts_implementation="narrowmm": {type(experts).__name__}.down_proj is {found}, '
            "expected BF16, FP16 or FP8. Load the model with dtype=torch.bfloat16, or with "
            "narrowmm.transformers.load."
        )
    if is_transposed(experts) and down.stride(1) != 1:
        _make_rows_contiguous(experts)
    x = hidden_states.to(down.dtype) if down.itemsize == 2 else hidden_states
    arguments = layer_arguments(experts) | options
    y = fused_moe(x, ids=top_k_index, weights=top_k_weights, **arguments)
    return y.to(hidden_states.dtype)


@torch.compiler.disable
def _make_rows_contiguous(experts: Any) -> None:
    """Changes the strides of [E, K, N] parameters, not their shapes or values: one copy remains."""
    for parameter in experts.parameters(recurse=False):
        if parameter.ndim == 3:
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.data.mT.contiguous().mT
