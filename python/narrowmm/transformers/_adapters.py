"""Refuses a new PEFT adapter that would pass over converted modules.

PEFT finds its targets among a model's parameters, and only warns if some are not there. So while
it adds an adapter, converted modules show it those that they replaced, without values.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from narrowmm.transformers._modules import ADAPTER_ADVICE, Experts, ModelLinear, stand_ins


def inject_adapter(
    original: Callable[..., None],
    tuner: Any,
    model: nn.Module,
    adapter_name: str,
    *arguments: Any,
    **options: Any,
) -> None:
    ours = stand_ins(model)
    # It stands for the instances of nn.Linear.
    if str(getattr(tuner.peft_config[adapter_name], "target_modules", "")).lower() == "all-linear":
        for name in (name for name, module in ours.items() if isinstance(module, ModelLinear)):
            _refuse(name)
    children = {module: dict(module._modules) for module in model.modules()}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for module in ours.values():
        module._parameters.update(_replaced(module))
    try:
        original(tuner, model, adapter_name, *arguments, **options)
    finally:
        for module in stand_ins(model).values():
            module._parameters.clear()
    unwrapped = stand_ins(model)
    for name in (name for name in ours if name not in unwrapped):
        for module, held in children.items():
            module._modules = held
        for parameter in trained:
            parameter.requires_grad = True
        _refuse(name)


def _replaced(module: Experts | ModelLinear) -> dict[str, nn.Parameter]:
    names, shape = ["weight"], [1, 1]
    if isinstance(module, Experts):
        first = "gate_up_proj" if "gate" in module.layer._weights else "up_proj"
        names, shape = [first, "down_proj"], [1, 1, 1]
    return {name: nn.Parameter(torch.empty(shape, device="meta"), False) for name in names}


def _refuse(name: str) -> NoReturn:
    raise ValueError(f"the adapter targets {name}, which runs on narrowmm. {ADAPTER_ADVICE}")
