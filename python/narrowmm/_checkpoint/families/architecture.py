"""The sizes and the formula of one MoE block, from its family's row and config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from narrowmm._checkpoint.families.keys import Quantities
from narrowmm._checkpoint.families.table import FAMILIES, METHODS, Family
from narrowmm._checkpoint.settings import Settings
from narrowmm._functions.activation import Activation
from narrowmm._functions.routing import Routing
from narrowmm._native.formats import LIMITS


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: Family
    experts: int
    hidden: int
    intermediate: int
    routing: Routing  # without its bias, which is a tensor
    has_routing_bias: bool
    has_token_table: bool  # which gives each token id its experts
    has_biases: bool  # on the router and all projections
    activation: Activation
    shared_activation: Activation
    shared_width: int  # of all shared experts, which are stored as one
    latent: int | None  # the routed experts' inputs and outputs, if they are narrower than tokens
    has_latent_norm: bool
    norm_epsilon: float

    @property
    def shared_experts(self) -> int:
        """How many experts of the routed ones' width the shared one comes to."""
        return -(-self.shared_width // self.intermediate)


def read_architecture(settings: Settings, layer: int) -> Architecture:
    settings = settings.of_layer(layer)
    family = _family(settings)
    given = Quantities(settings, ["hidden_size", *family.keys.split()], family.values, layer)
    experts, intermediate = given.get("experts"), given.get("intermediate")
    limit = given.get("limit", None)
    # A family that has limits for each layer has others for its shared expert.
    shared_limit = given.get("shared_limit", None if family.clamped_activation else limit)
    has_routing_bias = given.get("routing_bias", False)
    has_token_table = _has_token_table(given, layer)
    shared_width = given.get("shared_width", given.get("shared_experts", 0) * intermediate)
    architecture = Architecture(
        family=family,
        experts=experts,
        hidden=given.get("hidden"),
        intermediate=intermediate,
        routing=_routing(given, family, experts, has_routing_bias),
        has_routing_bias=has_routing_bias and not has_token_table,
        has_token_table=has_token_table,
        has_biases=given.get("biases", False),
        activation=_activation(given, family, limit),
        shared_activation=_activation(given, family, shared_limit),
        shared_width=shared_width,
        latent=given.get("latent", None),
        has_latent_norm=given.get("latent_norm", False),
        norm_epsilon=settings.get("rms_norm_eps", float, family.values.get("epsilon", 1e-6)),
    )
    given.refuse_the_rest()
    return architecture


def _family(settings: Settings) -> Family:
    # OpenAI's own gpt-oss files name no model type.
    is_openai = {"experts_per_token", "swiglu_limit"} <= settings.values.keys()
    name = settings.get("model_type", str, "gpt_oss" if is_openai else None)
    if name not in FAMILIES:
        settings.refuse(
            "model_type",
            f"expected one of {', '.join(FAMILIES)}. Load another MoE model with transformers, "
            "and call narrowmm.convert.",
        )
    return FAMILIES[name]


def _has_token_table(given: Quantities, layer: int) -> bool:
    first_layers = given.get("table_layers", 0)
    kinds = given.settings.get("mlp_layer_types", list)
    return bool(layer < first_layers if kinds is None else kinds[layer : layer + 1] == ["hash_moe"])


def _routing(given: Quantities, family: Family, experts: int, has_bias: bool) -> Routing:
    score, unnormalized = METHODS[family.routing]
    given.get("score", score)
    given.get("selection", "noaux_tc" if has_bias else "greedy")
    method = family.routing if given.get("normalize", True) else unnormalized
    top_k, groups = given.get("top_k"), max(given.get("groups", 1), 1)
    top_groups = given.get("top_groups", ... if groups > 1 else 1)
    given.get("grouped", True if groups > 1 else given.settings.get("use_grouped_topk", bool))
    if not top_k <= experts <= LIMITS["experts"]:
        raise ValueError(
            f"{given.settings.where}: a token takes {top_k} of {experts} experts, expected no more "
            f"than there are, and at most {LIMITS['experts']} in all"
        )
    if method == "llama4" and top_k > 1:
        method = "topk_sigmoid"
    options = {"groups": groups, "top_groups": top_groups} if groups > 1 else {}
    options |= {"top_k": top_k, "scale": given.get("scale", 1.0)}
    return _made(given, Routing, method, options)


def _activation(given: Quantities, family: Family, limit: float | None) -> Activation:
    kind = given.get("function", next(iter(family.activations.values())), family.activations)
    if limit is not None and family.clamped_activation:
        kind = family.clamped_activation
    constants = {"alpha": given.get("alpha", 1.0), "beta": given.get("beta", 0.0), "limit": limit}
    activation: Activation = _made(given, Activation, kind, constants)
    if family.constants_of not in (None, kind) and vars(activation) != vars(Activation(kind)):
        raise ValueError(
            f'{given.settings.where} has constants for {family.constants_of}, but "hidden_act" '
            "is another function"
        )
    return activation


def _made(given: Quantities, make: Any, name: str, options: Mapping[str, Any]) -> Any:
    try:
        return make(name, **options)
    except ValueError as error:
        raise ValueError(f"{given.settings.where} does not describe a layer: {error}") from None
