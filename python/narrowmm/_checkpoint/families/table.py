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
    # The keys that its code reads. `keys.py` says which quantity each one gives, if any.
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
_QWEN_SHARED = replace(_QWEN, shared_gate="sigmoid").but(
    "shared_expert_intermediate_size", shared_experts=1
)
# Where a value is `...`, models of the family differ too much for a default.
_GROUPED = Family(
    _USUAL + "n_routed_experts moe_intermediate_size norm_topk_prob routed_scaling_factor n_group "
    "topk_group",
    "deepseek_v3",
    {"routing_bias": True, "scale": ..., "groups": ...},
)
_DEEPSEEK = _GROUPED.but("n_shared_experts", shared_experts=1)
_GEMMA4 = Family(
    "num_experts top_k_experts moe_intermediate_size hidden_activation",
    "renormalize_naive",
    {"function": "geglu_tanh"},
    scaled_router=True,
    neighbours=r"\.mlp\.",  # a dense branch beside the experts, with norms of its own
)
_KIMI = replace(_DEEPSEEK, activations=_GATED | {"situ": "situ"}, constants_of="situ").but(
    "num_experts num_experts_per_token num_shared_experts moe_renormalize num_expert_group "
    "activation_situ_beta activation_situ_linear_beta routed_expert_hidden_size "
    "latent_moe_use_norm",
    groups=1,
    epsilon=1e-5,
)
_LLAMA4 = Family(
    _MIXTRAL.keys,
    "llama4",
    {"normalize": False, "shared_experts": 1},
    scale_on_input=True,
    transposed=True,
)
_MINIMAX = replace(_MIXTRAL, routing="minimax2").but(routing_bias=True)
_MINIMAX_M3 = replace(_MINIMAX, activations=_SILU | {"swigluoai": "swiglu"}).but(
    "shared_intermediate_size routed_scaling_factor swiglu_alpha swiglu_limit",
    shared_experts=1,
    scale=2.0,
    alpha=1.702,
    beta=1.0,
    limit=7.0,
)
_STEP = Family(
    "moe_num_experts n_routed_experts moe_top_k num_experts_per_tok moe_intermediate_size "
    "share_expert_dims share_expert_dim moe_router_scaling_factor swiglu_limits "
    "swiglu_limits_shared",
    "minimax2",
    {"routing_bias": True, "shared_experts": 1},
    activations=_SILU,
    clamped_activation="swiglu_step",
)

FAMILIES = {
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "deepseek_v4": Family(
        _USUAL + "n_routed_experts moe_intermediate_size routed_scaling_factor swiglu_limit "
        "num_hash_layers",
        "sqrtsoftplus",
        {"routing_bias": True, "shared_experts": 1, "scale": 1.5, "limit": 10.0, "table_layers": 3},
    ),
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "glm4_moe": _DEEPSEEK.but(scale=1.0, groups=1),
    "glm4_moe_lite": _DEEPSEEK,
    "glm_moe_dsa": _DEEPSEEK.but("num_experts", scale=2.5, groups=1),
    "gpt_oss": Family(
        _MIXTRAL.keys + " num_experts experts_per_token swiglu_limit swiglu_alpha",
        "renormalize",
        {"alpha": 1.702, "beta": 1.0, "limit": 7.0, "biases": True},
        activations=_SILU,
        transposed=True,
        interleaved=True,
        neighbours=r"^block\.\d+\.mlp\.norm\.scale$",  # OpenAI's name for the norm before it
    ),
    "granitemoe": replace(_MIXTRAL, routing="renormalize"),
    "kimi_k2": _DEEPSEEK,
    "kimi_k25": _DEEPSEEK,
    "kimi_k3": _KIMI,
    "kimi_linear": _KIMI,
    "llama4": _LLAMA4,
    "llama4_text": _LLAMA4,
    "mimo_v2_flash": _GROUPED.but(scale=1.0, groups=1),
    "minimax_m2": _MINIMAX.but("shared_moe_mode"),  # which is about an expert that it lacks
    "minimax_m3": _MINIMAX_M3,
    "minimax_m3_vl": _MINIMAX_M3,
    "minimax_m3_vl_text": _MINIMAX_M3,
    "mixtral": _MIXTRAL,
    "nemotron_h": Family(
        "num_experts_per_tok mlp_hidden_act n_routed_experts moe_intermediate_size norm_topk_prob "
        "routed_scaling_factor n_group topk_group moe_shared_expert_intermediate_size "
        "moe_latent_size",
        "deepseek_v3",
        {"routing_bias": True, "shared_experts": 1},
        activations={"relu2": "relu2", "gelu": "gelu"},
    ),
    "olmoe": _MIXTRAL.but("num_experts norm_topk_prob", normalize=False),
    "qwen2_moe": _QWEN_SHARED.but("norm_topk_prob", normalize=False),
    "qwen3_5_moe": _QWEN_SHARED,
    "qwen3_5_moe_text": _QWEN_SHARED,
    "qwen3_moe": _QWEN.but("norm_topk_prob", normalize=False),
    "qwen3_next": _QWEN_SHARED.but("norm_topk_prob"),
    "qwen3_vl_moe": _QWEN,
    "qwen3_vl_moe_text": _QWEN,
    "step3p5": _STEP,
    "step3p7": _STEP,
}
