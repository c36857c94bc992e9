"""Where the plug-in enters SGLang.

Layers are built and loaded as for the backend "auto". Where SGLang would then rearrange a layer's
weights for its own kernels, narrowmm takes the layer over if it can.

These wrap by themselves, because SGLang's registry passes over a late hook without a word if
another plug-in has the same target.
"""

import logging
import re
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import (
    MoeRunnerBackend,
    get_moe_a2a_backend,
    get_moe_runner_backend,
)
from sglang.srt.model_executor.model_runner_components import weight_updater
from sglang.srt.model_loader import loader
from sglang.srt.runtime_context import get_exec
from torch import Tensor
from torch.nn import Module

from narrowmm._serving.log import Log
from narrowmm.sglang._method import Served
from narrowmm.sglang._names import owner_of_weights
from narrowmm.sglang._router import Router, note_routers
from narrowmm.sglang._seams import TESTED, differs, version
from narrowmm_plugins.sglang import BACKEND

_log = Log("sglang.narrowmm")


@cache
def add_hooks() -> None:
    # One more value for a member. Enum has a method for this only from Python 3.13 on.
    MoeRunnerBackend._value2member_map_[BACKEND] = MoeRunnerBackend.AUTO
    _wrap(loader, "_initialize_model", _build_model)
    _wrap(FusedMoE, "__init__", _build)
    _wrap(FusedMoE, "weight_loader", _load_tensor)
    _wrap(FusedMoE, "weight_loader_fused", _load_tensor)
    _wrap(weight_updater, "_model_load_weights_direct", _load_directly)
    for name in dir(weight_updater.WeightUpdater):
        if re.match("(update|load)_weights_from_", name):
            _wrap(weight_updater.WeightUpdater, name, _update)


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    stock = getattr(owner, name)
    setattr(owner, name, wraps(stock)(lambda *given, **named: hook(stock, *given, **named)))


def _build_model(stock: Callable[..., Module], /, *given: Any, **named: Any) -> Module:
    model = stock(*given, **named)
    note_routers(model)
    return model


def _build(stock: Callable[..., None], layer: Any, /, *given: Any, **named: Any) -> None:
    stock(layer, *given, **named)
    # A draft model may have a backend of its own.
    if get_exec().moe.moe_runner_backend == BACKEND and get_moe_runner_backend().is_auto():
        method = layer.quant_method
        process, exchange = method.process_weights_after_loading, get_moe_a2a_backend().value
        method.process_weights_after_loading = partial(_choose, method, process, exchange)


def _choose(method: Any, process: Callable[[Any], None], exchange: str, layer: Any) -> None:
    """Stands in for the method's first process_weights_after_loading()."""
    method.process_weights_after_loading = process
    scheme = type(owner_of_weights(layer)).__name__
    if version() not in TESTED:
        tested = " and ".join(TESTED)
        _say_once(logging.WARNING, layer, f"SGLang is {version()}; only {tested} were tested")
    try:
        if layer.quant_method is not method or "apply" in vars(method):
            raise ValueError("the model has replaced its method")
        router, routing = _router_of(layer, exchange)
        served = Served(layer, exchange, router)
    except ValueError as error:
        _say_once(logging.WARNING, layer, f"left to SGLang's {scheme}, as {error}")
    except AttributeError as error:
        raise differs(str(error)) from error
    else:
        served.take_over(layer, exchange)
        if router:
            router.take_over()
        layer.narrowmm = served
        _say_once(logging.INFO, layer, f"serving {scheme}{routing}")
        return
    process(layer)


def _router_of(layer: Any, exchange: str) -> tuple[Router | None, str]:
    """With the words for the log."""
    try:
        return Router(layer, exchange), ", with its router"
    except ValueError as error:
        return None, f"; SGLang routes, as {error}"


def _say_once(level: int, layer: Any, line: str) -> None:
    _log.once(level, layer.layer_name or f"layer {layer.layer_id}", line)


def _open(layer: Module) -> None:
    if served := vars(layer).get("narrowmm"):
        served.open(layer)


def _load_tensor(stock: Callable[..., Any], layer: Module, /, *given: Any, **named: Any) -> Any:
    _open(layer)
    return stock(layer, *given, **named)


def _load_directly(
    stock: Callable[..., None], model: Module, named_tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """This writes to parameters by name, past their loaders."""
    named_tensors, modules = list(named_tensors), dict(model.named_modules())
    for name, _ in named_tensors:
        _open(modules.get(name.rpartition(".")[0], model))
    stock(model, named_tensors)


def _update(stock: Callable[..., Any], updater: Any, /, *given: Any, **named: Any) -> Any:
    """Most updates do not process the weights afterwards, and a captured graph may run next."""
    try:
        return stock(updater, *given, **named)
    finally:
        for layer in updater.get_model().modules():
            if (served := vars(layer).get("narrowmm")) and served.is_unpacked:
                served.load(layer)
