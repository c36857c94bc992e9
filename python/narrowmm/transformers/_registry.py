"""experts_implementation="narrowmm": our kernels on transformers' own parameters, in place."""

import contextlib
import ctypes
import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe

from narrowmm._functions.activation import Activation
from narrowmm._functions.fused import fused_moe
from narrowmm._tensor.precision import Precision, format_of
from narrowmm.transformers._calls import llama4_forward, run_with_norm
from narrowmm.transformers._formula import Formula, gate_function
from narrowmm.transformers._options import naming
from narrowmm.transformers._probe import probe_experts
from narrowmm.transformers._swap import find_experts, heeds_the_option, holder_of, rebind_forward
from narrowmm.transformers._weights import is_transposed, layer_arguments

NAME = "narrowmm"
OPTION = f'experts_implementation="{NAME}"'


def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register(NAME, _run_experts)
    ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _run_experts)
    block_forward, experts_forward = Llama4TextMoe.forward, Llama4TextExperts.forward

    # Llama 4 accepts the option but does not consult the registry.
    @functools.wraps(block_forward)
    def run_block(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        if block.shared_expert.config._experts_implementation != NAME:
            return block_forward(block, hidden_states)
        # The experts module must be called: that is when offloaded weights are fetched.
        return llama4_forward(block, block.experts, hidden_states)

    @functools.wraps(experts_forward)
    def run_experts(experts: Any, hidden_states: Tensor, *routing: Tensor) -> Tensor:
        if not routing:
            return experts_forward(experts, hidden_states)
        return _run_experts(experts, hidden_states, *routing, scale_on_input=True)

    Llama4TextMoe.forward, Llama4TextExperts.forward = run_block, run_experts


def prepare(model: nn.Module) -> None:
    """Checks that every experts module will call narrowmm, and probes them ahead of the calls.

    Layers that are compiled one by one can then share a graph.
    """
    with naming(OPTION):
        names = find_experts(model)
        if not names:
            raise ValueError(f"{type(model).__name__} has no experts for narrowmm to run")
        for name in names:
            if not heeds_the_option(experts := model.get_submodule(name)):
                raise ValueError(
                    f"{name}, a {type(experts).__name__}, does not use transformers' experts "
                    "interface; narrowmm.convert and narrowmm.transformers.load run it"
                )
    for name in names:
        experts, block = model.get_submodule(name), holder_of(model, name)
        if isinstance(block, Llama4TextMoe):
            rebind_forward(block)
            rebind_forward(experts)
        # What is refused here is refused again by the call, which a caller may yet mend.
        with contextlib.suppress(ValueError):
            _formula_of(experts)


def _run_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **options: Any
) -> Tensor:
    arguments = layer_arguments(experts, _formula_of(experts)) | options
    down = arguments["down"]
    dtype = hidden_states.dtype if hidden_states.itemsize == 2 else torch.bfloat16
    if isinstance(down, Tensor):
        dtype = down.dtype
        if down.stride(-1) != 1:  # fetched or computed anew for each call
            roles = [role for role in ("gate", "up", "down") if arguments[role] is not None]
            arguments |= {role: arguments[role].contiguous() for role in roles}
    else:
        arguments["act_format"] = Precision().activations(format_of(down))
    if dtype == torch.float32:
        raise TypeError(
            f"{OPTION}: {type(experts).__name__}.down_proj is {dtype}, expected BF16, FP16 or FP8. "
            "Load the model with dtype=torch.bfloat16, or with narrowmm.transformers.load."
        )
    if dtype != hidden_states.dtype:
        arguments["out_dtype"] = hidden_states.dtype

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return fused_moe(x.to(dtype), ids=ids, weights=weights, **arguments)

    routed = (hidden_states, top_k_index, top_k_weights)
    if getattr(experts, "has_post_expert_norm", False):
        return run_with_norm(run, experts._apply_post_expert_norm, len(down), *routed)
    return run(*routed)


def _formula_of(experts: Any) -> Formula:
    """Probes the module again if its settings have changed."""
    known: Formula | None = getattr(experts, "_narrowmm_formula", None)
    if known is not None and _describes(known, experts):
        return known
    if torch.compiler.is_dynamo_compiling():
        kind, alpha, beta, limit, interleaved = _probed_while_compiling(id(experts))
        return Formula(Activation(kind, alpha=alpha, beta=beta, limit=limit), interleaved)
    experts._narrowmm_formula = known = _probed(experts)
    return known


def _describes(formula: Formula, experts: Any) -> bool:
    function = getattr(experts, "act_fn", None)
    if function is not formula.act_fn or not formula.numbers:
        return False
    if gate_function(experts) is not formula.apply_gate:
        return False
    if isinstance(function, nn.Module) and (function._forward_hooks or function._forward_pre_hooks):
        return False
    return all(getattr(experts, name) == value for name, value in formula.numbers)


def _probed(experts: Any) -> Formula:
    with naming(OPTION):
        formula = probe_experts(experts)
    if not torch.compiler.is_exporting():  # which has put stand-ins in the parameters' places
        _make_rows_contiguous(experts)
    return formula


@torch.compiler.assume_constant_result
def _probed_while_compiling(address: int) -> tuple[Any, ...]:
    """Runs outside the graph. Only constants can pass in or out, so it gets the module's id()."""
    formula = _probed(ctypes.cast(address, ctypes.py_object).value)
    activation = formula.activation
    return activation.kind, activation.alpha, activation.beta, activation.limit, formula.interleaved


def _make_rows_contiguous(experts: Any) -> None:
    """Changes the strides of [E, K, N] parameters, not their shapes or values: one copy remains."""
    for parameter in experts.parameters(recurse=False):
        if is_transposed(experts) and parameter.ndim == 3 and parameter.stride(1) != 1:
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.data.mT.contiguous().mT
