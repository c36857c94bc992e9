"""What config.json says about a model's MoE layers, and where each family keeps their tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from narrowmm._checkpoint.files import Files

# transformers' names for the gate's function.
GATED_ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu": "geglu",
    "gelu_new": "geglu_tanh",
    "gelu_pytorch_tanh": "geglu_tanh",
}


class Settings:
    """Checked access to the text model's part of config.json."""

    def __init__(self, files: Files) -> None:
        self.where = f"{files.source}/config.json"
        self.whole = files.json("config.json")
        nested = self.whole.get("text_config")
        self.values = {**self.whole, **nested} if isinstance(nested, dict) else self.whole

    def get(self, keys: str, kind: type, default: Any = None) -> Any:
        """The first of some alternative keys that is set. Without a default, one must be."""
        for key in keys.split():
            value = self.values.get(key)
            if value is None:
                continue
            if kind is float and type(value) is int:
                value = float(value)
            if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
                raise ValueError(f'{self.where}: "{key}" is {value!r}, expected {kind.__name__}')
            return value
        if default is None:
            raise ValueError(f'{self.where}: "{keys.split()[0]}" is missing')
        return default

    def count(self, keys: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(keys, int, default)
        if value < least:
            key = keys.split()[0]
            raise ValueError(f'{self.where}: "{key}" is {value}, expected at least {least}')
        return value

    def expect(self, key: str, supported: Any) -> None:
        value = self.values.get(key, supported)
        if value != supported:
            raise ValueError(f'{self.where}: "{key}" is {value!r}; only {supported!r} is supported')


@dataclass(frozen=True, kw_only=True)
class Architecture:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    moe_layers: Sequence[int]
    routing: str
    routing_options: Mapping[str, Any] = field(default_factory=dict)
    activation: str
    activation_options: Mapping[str, float] = field(default_factory=dict)
    has_biases: bool = False  # on the router and all three projections
    has_routing_bias: bool = False
    scale_on_input: bool = False
    shared_name: str = ""
    shared_experts: int = 0  # stored as one expert that many times as wide
    # Of the fused tensors. Shapes cannot tell: H may equal I or 2I.
    transposed: bool = False
    interleaved: bool = False


def _architecture(settings: Settings, width_key: str, **particular: Any) -> Architecture:
    function = settings.get("hidden_act", str, "silu")
    if function not in GATED_ACTIVATIONS:
        raise ValueError(
            f'{settings.where}: "hidden_act" is {function!r}, expected one of '
            f"{', '.join(GATED_ACTIVATIONS)}"
        )
    common: dict[str, Any] = {
        "experts": settings.count("n_routed_experts num_local_experts num_experts"),
        "top_k": settings.count("num_experts_per_tok experts_per_token"),
        "hidden": settings.count("hidden_size"),
        "intermediate": settings.count(width_key),
        "moe_layers": _layers(settings),
        "activation": GATED_ACTIVATIONS[function],
    }
    return Architecture(**common | particular)


def _layers(settings: Settings) -> range:
    return range(settings.count("num_hidden_layers"))


def _mixtral(settings: Settings) -> Architecture:
    return _architecture(settings, "intermediate_size", routing="renormalize_naive")


def _granite(settings: Settings) -> Architecture:
    return _architecture(settings, "intermediate_size", routing="renormalize")


def _qwen3(settings: Settings) -> Architecture:
    step = settings.count("decoder_sparse_step", 1)
    dense = settings.get("mlp_only_layers", list, [])
    return _architecture(
        settings,
        "moe_intermediate_size",
        moe_layers=[n for n in _layers(settings)[step - 1 :: step] if n not in dense],
        routing="renormalize_naive" if settings.get("norm_topk_prob", bool, False) else "softmax",
    )


def _deepseek_v3(settings: Settings) -> Architecture:
    settings.expect("norm_topk_prob", True)
    settings.expect("scoring_func", "sigmoid")
    settings.expect("topk_method", "noaux_tc")
    settings.expect("moe_layer_freq", 1)
    options = {"scale": settings.get("routed_scaling_factor", float)}
    if (groups := settings.count("n_group", least=0)) > 1:
        options |= {"groups": groups, "top_groups": settings.count("topk_group")}
    return _architecture(
        settings,
        "moe_intermediate_size",
        moe_layers=_layers(settings)[settings.count("first_k_dense_replace", least=0) :],
        routing="deepseek_v3",
        routing_options=options,
        has_routing_bias=True,
        shared_name="shared_experts",
        shared_experts=settings.count("n_shared_experts", 1, least=0),
    )


def _llama4(settings: Settings) -> Architecture:
    step = settings.count("interleave_moe_layer_step", 1)
    return _architecture(
        settings,
        "intermediate_size",
        moe_layers=settings.get("moe_layers", list, _layers(settings)[step - 1 :: step]),
        routing="llama4",
        scale_on_input=True,
        shared_name="shared_expert",
        shared_experts=1,
        transposed=True,
    )


def _gpt_oss(settings: Settings) -> Architecture:
    limit = settings.get("swiglu_limit", float, 7.0)
    return _architecture(
        settings,
        "intermediate_size",
        routing="renormalize",
        activation="swiglu",
        activation_options={"alpha": 1.702, "beta": 1.0, "limit": limit},
        has_biases=True,
        transposed=True,
        interleaved=True,
    )


_FAMILIES: dict[str, Callable[[Settings], Architecture]] = {
    "deepseek_v3": _deepseek_v3,
    "gpt_oss": _gpt_oss,
    "granitemoe": _granite,
    "kimi_k2": _deepseek_v3,
    "llama4": _llama4,
    "llama4_text": _llama4,
    "mixtral": _mixtral,
    "qwen3_moe": _qwen3,
}


def read_architecture(settings: Settings) -> Architecture:
    # OpenAI's own gpt-oss files name no model type.
    openai = {"experts_per_token", "swiglu_limit"} <= settings.values.keys()
    family = settings.get("model_type", str, "gpt_oss" if openai else None)
    if family not in _FAMILIES:
        raise ValueError(
            f'{settings.where}: "model_type" is {family!r}, expected one of '
            f"{', '.join(_FAMILIES)}. Load another MoE model with transformers, and call "
            "narrowmm.convert."
        )
    return _FAMILIES[family](settings)
