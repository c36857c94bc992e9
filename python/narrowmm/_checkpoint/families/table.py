"""A row for each family of models. Each follows the family's own code."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

_SILU = {"silu": "swiglu", "swish": "swiglu"}
_GATED = _SILU | {"gelu": "geglu", "gelu_new": "geglu_tanh", "gelu_pytorch_tanh": "geglu_tanh"}

# For each routing method: the score's name in configs, and the method that does not normalise.
METHODS = {
    "renormalize": ("softmax", "softmax"),
    "renormalize_naive": ("softmax", "softmax"),
    "deepseek_v3": ("sigmoid", "sigmoid"),
    "minimax2": ("sigmoid", "sigmoid"),
    "sqrtsoftplus": ("sqrtsoftplus", "sqrtsoftplus"),
    "llama4": ("sigmoid", "llama4"),
}


@dataclass(frozen=True)
class Family:
    # The keys that its code reads. `keys.py` says which quantity each one gives.
    keys: str
    routing: str
    # Its quantities where no key of its own gives them, if they are not the usual ones.
    values: Mapping[str, Any] = field(default_factory=dict)
    # Our activation for each name in its configs. The first is the default.
    activations: Mapping[str, str] = field(default_factory=lambda: _GATED)
    clamped_activation: str | None = None  # takes over where there is a limit
    constants_of: str | None = None  # the one activation that its constants are for
    scale_on_input: bool = False
    shared_gate: str | None = None  # the routing method that weighs the shared expert's output
    scaled_router: bool = False  # it normalises and scales its input, and scales each expert
    # Of fused tensors: inputs come first, and gate and up take turns in the rows.
    transposed: bool = False
    interleaved: bool = False
    # Matches tensors that are stored with the block, but are no part of it.
    neighbours: str | None = None

    def but(self, keys: str = "", **values: Any) -> "Family":
        """A family that reads more keys, or has other values."""
        return replace(self, keys=f"{keys} {self.keys}", values={**self.values, **values})


_USUAL = "num_experts_per_tok hidden_act "
_MIXTRAL = Family(_USUAL + "num_local_experts intermediate_size", "renormalize_naive")
_QWEN = Family(_USUAL + "num_experts num_local_experts moe_intermediate_size", "renormalize_naive")
_DEEPSEEK = Family(
    _USUAL + "n_routed_experts moe_intermediate_size norm_topk_prob routed_scaling_factor n_group "
    "topk_group n_shared_experts",
    "deepseek_v3",
    {"routing_bias": True, "shared_experts": 1, "scale": ..., "groups": ...},
)
_LLAMA4 = Family(
    _MIXTRAL.keys,
    "llama4",
    {"normalize": False, "shared_experts": 1},
    scale_on_input=True,
    transposed=True,
)

FAMILIES = {
    "deepseek_v3": _DEEPSEEK,
    "gpt_oss": Family(
        _MIXTRAL.keys + " num_experts experts_per_token swiglu_limit swiglu_alpha",
        "renormalize",
        {"alpha": 1.702, "beta": 1.0, "limit": 7.0, "biases": True},
        activations=_SILU,
        transposed=True,
        interleaved=True,
        neighbours=r"^block\.\d+\.mlp\.norm\.scale$",
    ),
    "granitemoe": replace(_MIXTRAL, routing="renormalize"),
    "kimi_k2": _DEEPSEEK,
    "llama4": _LLAMA4,
    "llama4_text": _LLAMA4,
    "mixtral": _MIXTRAL,
    "qwen3_moe": _QWEN.but("norm_topk_prob", normalize=False),
}
