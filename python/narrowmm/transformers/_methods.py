"""Wraps the methods of transformers' models that would pass over narrowmm without a word.

They are wrapped on the class, because the model that is saved or adapted may be any that holds a
converted module. For a model that does not use narrowmm, each does what it did.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from narrowmm.transformers._adapters import without_weights, wrap_peft
from narrowmm.transformers._modules import refuse_adapter, stand_ins
from narrowmm.transformers._options import naming
from narrowmm.transformers._registry import NAME, OPTION, prepare
from narrowmm.transformers._save import refuse_foreign_layers, save
from narrowmm.transformers._swap import find_experts

Method = Callable[..., Any]


def wrap_methods() -> None:
    for wrapper in (
        post_init,
        set_experts_implementation,
        save_pretrained,
        load_adapter,
        num_parameters,
    ):
        original = getattr(PreTrainedModel, wrapper.__name__)
        setattr(PreTrainedModel, wrapper.__name__, _wrapped(original, wrapper))
    for maker in (from_pretrained, _from_config):
        original = getattr(PreTrainedModel, maker.__name__).__func__
        setattr(PreTrainedModel, maker.__name__, classmethod(_wrapped(original, maker)))
    with contextlib.suppress(ImportError):  # PEFT is optional
        wrap_peft(_wrapped)


def _wrapped(original: Method, wrapper: Method) -> Method:
    @functools.wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    return method


def _asks_for_narrowmm(model: Any) -> bool:
    return NAME in model.get_experts_implementation().values()


def post_init(original: Method, model: Any) -> None:
    if model.config._experts_implementation == NAME:
        with naming(OPTION):
            find_experts(model)
    original(model)


def from_pretrained(original: Method, *arguments: Any, **options: Any) -> Any:
    """A quantiser may have replaced the experts since the model was built."""
    result = original(*arguments, **options)
    model = result[0] if isinstance(result, tuple) else result
    if _asks_for_narrowmm(model):
        prepare(model)
    return result


def _from_config(original: Method, *arguments: Any, **options: Any) -> Any:
    """A model's parts are built this way too. They inherit the option, and may have no experts."""
    model = original(*arguments, **options)
    if "experts_implementation" in options and _asks_for_narrowmm(model):
        prepare(model)
    return model


def set_experts_implementation(original: Method, model: Any, experts_implementation: Any) -> None:
    given = experts_implementation
    by_part = given if isinstance(given, dict) else {"": given}
    # generate() sets the implementation that a model already has.
    if NAME in by_part.values() and not (_asks_for_narrowmm(model) and stand_ins(model)):
        prepare(model)
    original(model, given)
    # transformers takes Llama 4 for a model that has only one implementation.
    wanted = by_part.get("text_config", by_part.get(""))
    for block in model.modules():
        if isinstance(block, Llama4TextMoe) and wanted is not None:
            config = block.shared_expert.config
            if NAME in (wanted, config._experts_implementation):
                config._experts_implementation_internal = wanted


def save_pretrained(original: Method, model: Any, *arguments: Any, **options: Any) -> Any:
    if stand_ins(model) and getattr(model, "_hf_peft_config_loaded", False):
        return without_weights(original, model, *arguments, **options)  # only the adapter is saved
    if stand_ins(model):
        return save(model, *arguments, **options)
    # A class of the user's own may know how to load such a module again.
    if type(model).__module__.startswith("transformers.") and not stand_ins(model):
        refuse_foreign_layers(model)
    return original(model, *arguments, **options)


def load_adapter(original: Method, model: Any, *arguments: Any, **options: Any) -> Any:
    report = without_weights(original, model, *arguments, **options)
    if ours := tuple(name + "." for name in stand_ins(model)):
        refuse_adapter(sorted(key for key in report.unexpected_keys if key.startswith(ours)))
    return report


def num_parameters(
    original: Method, model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    count: int = original(model, only_trainable, exclude_embeddings)
    frozen = () if only_trainable else stand_ins(model).values()
    return count + sum(module.replaced_parameters() for module in frozen)
