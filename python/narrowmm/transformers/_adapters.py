"""Wraps PEFT's methods, so that a LoRA adapter on converted modules is applied whole, or refused.

For a model that does not use narrowmm, each does what it did.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from narrowmm._layers.loading import LoadableModule
from narrowmm.lora import Factors
from narrowmm.transformers._likeness import likenesses, replaced_weight
from narrowmm.transformers._modules import Experts, ModelLinear, stand_ins

Method = Callable[..., Any]

# The others, such as PiSSA, take the adapter's first values out of the weights.
_KEEP_THE_WEIGHTS = (True, False, "gaussian", "orthogonal", "eva", "nora", "mica")


def wrap_peft(wrapped: Callable[[Method, Method], Method]) -> None:
    from peft import PeftModel
    from peft.tuners.lora import ParamWrapper
    from peft.tuners.tuners_utils import BaseTuner

    for kind, name, wrapper in (
        (BaseTuner, "inject_adapter", _inject_adapter),
        (BaseTuner, "_check_merge_allowed", _check_merge_allowed),
        (PeftModel, "save_pretrained", without_weights),
        (PeftModel, "load_adapter", without_weights),
        (ParamWrapper, "get_param", _get_param),
        (ParamWrapper, "forward", _forward),
        (ParamWrapper, "merge", _merge),
    ):
        setattr(kind, name, wrapped(getattr(kind, name), wrapper))


def without_weights(original: Method, model: nn.Module, *arguments: Any, **options: Any) -> Any:
    """An adapter's tensors are picked from the state_dict, for which ours would be unpacked."""
    ours = [m for m in model.modules() if isinstance(m, LoadableModule)]
    for module in ours:
        vars(module)["_save_to_state_dict"] = lambda *_: None
    try:
        return original(model, *arguments, **options)
    finally:
        for module in ours:
            vars(module).pop("_save_to_state_dict", None)


def _inject_adapter(
    original: Method, tuner: Any, model: nn.Module, adapter_name: str, *rest: Any, **options: Any
) -> None:
    ours = stand_ins(model)
    if not ours:
        return original(tuner, model, adapter_name, *rest, **options)
    config = tuner.peft_config[adapter_name]
    start = getattr(config, "init_lora_weights", True)
    if start not in _KEEP_THE_WEIGHTS or getattr(config, "kasa_config", None):
        for name in (name for name, module in ours.items() if isinstance(module, ModelLinear)):
            option = "kasa_config" if start in _KEEP_THE_WEIGHTS else f"init_lora_weights={start!r}"
            _refuse(name, f"{option} changes the weights, and its own are frozen")
    with _undone_if_refused(model):
        with likenesses(model) as shown:
            original(tuner, model, adapter_name, *rest, **options)
        for name, likeness in shown.items():
            if any(each.requires_grad for each in likeness.parameters(recurse=False)):
                _refuse(name, "its bias is frozen, expected bias='none'")
        for name, wrapper in _wrappers(model):
            _check_wrapper(name, wrapper)


@contextlib.contextmanager
def _undone_if_refused(model: nn.Module) -> Iterator[None]:
    children = {module: dict(module._modules) for module in model.modules()}
    trained = {parameter: parameter.requires_grad for parameter in model.parameters()}
    try:
        yield
    except Exception:
        for module, held in children.items():
            module._modules = held
        for parameter, flag in trained.items():
            parameter.requires_grad = flag
        raise


def _wrappers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """PEFT's layers round converted modules."""
    for name, module in model.named_modules():
        get: Any = getattr(type(module), "get_base_layer", None)
        if get is not None and isinstance(get(module), Experts | ModelLinear):
            yield name, module


def _check_wrapper(name: str, wrapper: Any) -> None:
    from peft.tuners import lora

    base = wrapper.get_base_layer()
    if type(wrapper) not in (lora.Linear, lora.ParamWrapper):
        _refuse(name, f"it takes only LoRA, not {type(wrapper).__module__}")
    if type(wrapper) is lora.Linear:
        return
    if isinstance(base, ModelLinear):
        _refuse(name, "name it in target_modules, not in target_parameters")
    if not wrapper.parameter_name.endswith("_proj"):
        _refuse(name, f"its {wrapper.parameter_name} is frozen, and takes no adapter")
    if base.form["interleaved"] is None:
        _refuse(name, "an earlier version converted it; convert or load the model again")


def _refuse(name: str, why: str) -> NoReturn:
    raise ValueError(f"the adapter cannot be added to {name}, which runs on narrowmm: {why}")


def _check_merge_allowed(original: Method, tuner: Any) -> None:
    for name, _ in _wrappers(tuner.model):
        _refuse_merge(name)
    original(tuner)


def _merge(original: Method, wrapper: Any, *arguments: Any, **options: Any) -> None:
    if isinstance(wrapper.get_base_layer(), Experts):
        _refuse_merge(f"the experts' {wrapper.parameter_name}")
    original(wrapper, *arguments, **options)


def _refuse_merge(name: str) -> NoReturn:
    raise ValueError(
        f"the adapter cannot be merged into {name}, which runs on narrowmm and whose weights are "
        "frozen. Use it unmerged; or save it, merge it into the stock model, and convert that."
    )


def _get_param(original: Method, wrapper: Any) -> Any:
    base = wrapper.get_base_layer()
    if isinstance(base, Experts):
        return replaced_weight(base, wrapper.parameter_name)
    return original(wrapper)


def _forward(original: Method, wrapper: Any, x: Tensor, *arguments: Any, **options: Any) -> Any:
    """Hands the factors down to the experts, where PEFT would add their product to the weights."""
    base = wrapper.get_base_layer()
    if not isinstance(base, Experts):
        return original(wrapper, x, *arguments, **options)
    wrapper._check_forward_args(x, *arguments, **options)
    options.pop("adapter_names", None)
    active = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if active and not wrapper.disable_adapters:
        options["terms"] = options.get("terms", {}) | _terms(wrapper, base, active)
    return wrapper.base_layer(x, *arguments, **options)


def _terms(wrapper: Any, experts: Experts, adapters: list[str]) -> dict[str, Factors]:
    """Several adapters are one, of the sum of their ranks."""
    each = [_factors(wrapper, experts, name) for name in adapters]
    a, b = each[0]
    if len(each) > 1:
        a, b = torch.cat([a for a, _ in each], 1), torch.cat([b for _, b in each], 2)
    if wrapper.parameter_name != "gate_up_proj":
        return {wrapper.parameter_name.removesuffix("_proj"): (a, b)}
    interleaved = experts.form["interleaved"]
    gate, up = b.unflatten(1, (-1, 2)).unbind(2) if interleaved else b.chunk(2, 1)
    return {"gate": (a, gate), "up": (a, up)}


def _factors(wrapper: Any, experts: Experts, adapter: str) -> Factors:
    count = wrapper.num_experts
    a = wrapper.lora_A[adapter].weight.unflatten(0, (count, -1)) * wrapper.scaling[adapter]
    b = wrapper.lora_B[adapter].weight.unflatten(1, (-1, count)).permute(2, 0, 1)
    # PEFT takes Llama 4's inputs for its outputs, so there the product is the transpose.
    mistaken = wrapper._did_swap_in_out_features == experts.form["transposed"]
    return (b.mT, a.mT) if mistaken else (a, b)
