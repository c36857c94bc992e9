"""Finds the modules of a model that narrowmm can run, and puts its own in their place."""

import inspect
import re
from typing import Any

import torch
from torch import nn
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe
from transformers.models.step3p7.modeling_step3p7 import Step3p7Experts
from transformers.pytorch_utils import Conv1D

from narrowmm._layers.moe import MoE
from narrowmm.transformers._modules import Experts, Llama4Block, ModelLinear
from narrowmm.transformers._probe import has_hooks, probe_experts
from narrowmm.transformers._weights import is_transposed

# A router's rounding changes which experts run, and it is small: it stays as it is.
ROUTER = re.compile(r"(^|\.)(gate|\w*router\w*|shared_expert_gate)(\.|$)")


def heeds_the_option(module: nn.Module) -> bool:
    """transformers wraps the forward of each class on its interface, and we wrap Llama 4's."""
    is_wrapped = hasattr(module, "is_transposed") and hasattr(type(module).forward, "__wrapped__")
    return is_wrapped or isinstance(module, Llama4TextExperts)


def find_experts(model: nn.Module) -> list[str]:
    """The names of the experts modules. Raises if one has a call that we do not know."""
    names = []
    for name, module in model.named_modules():
        kind = type(module)
        if isinstance(module, Experts):
            raise ValueError(f"{name} already runs on narrowmm; load the model anew to change it")
        # Step's have the interface's parameters and call, so they can be replaced.
        if heeds_the_option(module) or isinstance(module, Step3p7Experts):
            _check_block(holder_of(model, name), name)
            names.append(name)
        elif hasattr(module, "base_layer"):
            continue  # an adapter, round the module that comes next
        elif re.search("(?<!Shared)Experts$", kind.__name__) or name.endswith(".experts"):
            advice = ""
            if "Mxfp4" in kind.__name__:
                advice = ". narrowmm.transformers.load runs the same checkpoint, in MXFP4"
            raise ValueError(
                f"narrowmm does not recognise {name}, a {kind.__name__}: it does not use "
                f"transformers' experts interface, through which narrowmm is called{advice}"
            )
    return names


def _check_block(block: Any, name: str) -> None:
    """Refuses a block whose way to its experts is not the one that narrowmm takes over."""
    forward = getattr(block, "_old_forward", block.forward)
    function = getattr(forward, "__func__", forward)
    if getattr(block, "kernel_layer_name", None) and function is not type(block).forward:
        raise ValueError(f"a Hub kernel runs in the place of {name}; pass use_kernels=False")
    if isinstance(block, Llama4TextMoe):
        own = function in (Llama4TextMoe.forward, inspect.unwrap(Llama4TextMoe.forward))
        if type(block) is not Llama4TextMoe or not own or has_hooks(block.experts):
            raise ValueError(
                f"{name} has a hook, or its block a forward of its own, but narrowmm calls Llama "
                "4's experts in another way"
            )


def find_linears(model: Any) -> list[str]:
    """The linear layers but routers, the output embedding, adapters and those kept in FP32."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    narrow = any(parameter.itemsize == 2 for parameter in model.parameters())
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not head
        and not ROUTER.search(name)
        and not (narrow and module.weight.dtype == torch.float32)
        and not re.search(r"(^|\.)lora_", name)
        # It multiplies by its output layer's weight itself.
        and not isinstance(holder_of(model, name), nn.MultiheadAttention)
    ]


def holder_of(model: nn.Module, name: str) -> Any:
    return model.get_submodule(name.rpartition(".")[0])


def put_experts(model: nn.Module, name: str, layer: MoE) -> None:
    original: Any = model.get_submodule(name)
    experts = Experts(layer, original)
    held = dict(original.named_parameters(recurse=False))
    experts.form = {
        "parameters": (*held, *getattr(original, "parametrizations", ())),
        "dtype": original.down_proj.dtype if original.down_proj.itemsize > 1 else torch.bfloat16,
        "transposed": is_transposed(original),
        "is_transposed": getattr(original, "is_transposed", False),  # as PEFT reads it
        "interleaved": probe_experts(original).interleaved,
    }
    _put(model, name, experts)
    block = holder_of(model, name)
    if isinstance(block, Llama4TextMoe):
        block.__class__ = Llama4Block
        rebind_forward(block)


def put_linear(model: nn.Module, name: str, linear: ModelLinear) -> None:
    original: Any = model.get_submodule(name)
    linear._dtype, linear._flipped = original.weight.dtype, isinstance(original, Conv1D)
    _put(model, name, linear)


def rebind_forward(module: Any) -> None:
    """accelerate keeps the forward that the module's class had when it placed the module."""
    for name in ("_old_forward", "forward"):
        if name in vars(module):
            setattr(module, name, type(module).forward.__get__(module))
            return


def _put(model: nn.Module, name: str, module: nn.Module) -> None:
    original = model.get_submodule(name)
    model.set_submodule(name, module.train(original.training))
    if hasattr(original, "_hf_hook") or hasattr(model, "_hf_hook"):
        module.register_forward_pre_hook(fetch_inputs)


def fetch_inputs(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The hook of a module in a model that is spread over several devices."""
    device = next(module.buffers()).device
    return tuple(tensor.to(device) for tensor in inputs)
