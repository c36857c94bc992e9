"""Every key of config.json that can change an MoE block's formula is used, or refused by name.

A key is one of four kinds:
- The family's own code reads it: its value is used.
- Another family's code reads it: its value must be what this family does anyway.
- It is unknown, and its name speaks of experts, routing or activations: it is refused.
- It belongs to the rest of the model, or to training: it is left alone.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from narrowmm._checkpoint.families.layers import LAYER_KEYS
from narrowmm._checkpoint.settings import Settings

# Each quantity in a block's formula: its type, and the keys under which models give it.
_QUANTITIES: dict[str, tuple[type, str]] = {
    "experts": (int, "num_local_experts num_experts n_routed_experts moe_num_experts"),
    "top_k": (
        int,
        "num_experts_per_tok experts_per_token num_experts_per_token top_k_experts moe_top_k",
    ),
    "hidden": (int, "hidden_size"),
    "intermediate": (int, "moe_intermediate_size expert_intermediate_size intermediate_size"),
    "function": (str, "hidden_act hidden_activation mlp_hidden_act activation_function"),
    "alpha": (float, "swiglu_alpha activation_situ_beta"),
    "beta": (float, "swiglu_beta"),
    "limit": (float, "swiglu_limit swiglu_limits activation_situ_linear_beta"),
    "shared_limit": (float, "swiglu_limits_shared"),
    "score": (str, "scoring_func moe_router_activation_func moe_router_activation"),
    "selection": (str, "topk_method"),
    "routing_bias": (bool, "use_routing_bias use_moe_router_bias"),
    "normalize": (bool, "norm_topk_prob moe_renormalize norm_expert_weight"),
    "scale": (float, "routed_scaling_factor moe_router_scaling_factor"),
    "grouped": (bool, "use_grouped_topk"),
    "groups": (int, "n_group num_expert_group"),
    "top_groups": (int, "topk_group"),
    "shared_experts": (int, "n_shared_experts num_shared_experts"),
    "shared_width": (
        int,
        "shared_expert_intermediate_size shared_intermediate_size share_expert_dim "
        "share_expert_dims moe_shared_expert_intermediate_size",
    ),
    "biases": (bool, "mlp_bias"),
    "latent": (int, "moe_latent_size routed_expert_hidden_size"),
    "latent_norm": (bool, "latent_moe_use_norm"),
    "table_layers": (int, "num_hash_layers"),
}
_KNOWN = {key for _, keys in _QUANTITIES.values() for key in keys.split()} | LAYER_KEYS
_SHOWN_BY_SHAPES = ("experts", "intermediate")  # so the tensors settle which key is right
_PER_LAYER = ("swiglu_limits", "swiglu_limits_shared")  # lists, in which 0 stands for none

_OF_A_BLOCK = re.compile(
    r"moe|expert|rout(e|ing)|glu|^topk|top_k_|_top_?k|block_configs|(^|_)(act|activations?|situ|gat(e|ed"
    r"|ing)|mlp|ffn|shared?|latent|scor(e|es|ing)|clamp|clip|limits?|softcap(ping)?|capacity|hash"
    r"|(re)?normali[sz]e)(_|$)"
)
_OF_THE_REST = re.compile(
    r"^(index|indexer|linear)_|(^|_)(attn|attention|qkv?|kv|mla|mamba|vision|image|video|audio|mm"
    r"|projector|mtp|loss|dropout|jitter|checkpointing|recompute|implementation|backend)(_|$)"
)
# These sound like the block's, but set how it is trained, stored or scheduled, or another module.
_HARMLESS = {
    "output_router_logits",
    "output_scores",
    "moe_shared_expert_overlap",
    "moe_router_dtype",
    "need_fp32_gate",
    "expert_dtype",
    "enable_expert_parallel",
    "intermediate_size_mlp",
    "mlp_intermediate_size",
    "layernorm_mlp_alpha",
    "layernorm_mlp_beta",
    "output_gate_type",
    "use_double_wide_mlp",
    "final_logit_softcapping",
    "time_step_limit",
}


class Quantities:
    """Answers for one family, whose code reads the keys `own`, the earlier ones by preference."""

    def __init__(
        self, settings: Settings, own: Sequence[str], fixed: Mapping[str, Any], layer: int
    ) -> None:
        self.settings, self._own, self._fixed, self._layer = settings, own, fixed, layer
        self._asked: set[str] = set()

    def get(self, quantity: str, default: Any = ..., names: Mapping[str, Any] | None = None) -> Any:
        """A quantity's value. Without a default, from here or the family, a key must give it.

        `names` holds the texts that it may be, and what each stands for.
        """
        self._asked.add(quantity)
        kind, spellings = _QUANTITIES[quantity]
        own = [key for key in self._own if key in spellings.split()]
        # For most families, intermediate_size is the width of their dense layers.
        others = [key for key in spellings.split() if key not in [*own, "intermediate_size"]]
        given = {
            key: self._read(key, kind, names) for key in own + others if key in self.settings.values
        }
        # Models take a null for "no", where a missing key gives their default.
        if kind is bool:
            given |= dict.fromkeys(self.settings.nulls.intersection(own), False)
        elif quantity == "limit":
            given |= dict.fromkeys(self.settings.nulls.intersection(own))
        value = next(
            (given[key] for key in own if key in given), self._fixed.get(quantity, default)
        )
        if value is ...:
            if not given:
                raise ValueError(f"{self.settings.name((own + others)[0])} is missing")
            value = next(iter(given.values()))
        for key in () if quantity in _SHOWN_BY_SHAPES else others:
            if given.get(key, value) != value:
                self.settings.refuse(
                    key,
                    f"but this family's own code does not read that key, and takes {value!r}. "
                    "Remove the key if that is what you mean.",
                )
        return value

    def refuse_the_rest(self) -> None:
        assert self._asked == _QUANTITIES.keys(), "a known key would be ignored"
        for key in self.settings.values:
            name = key.lower()
            is_ours = _OF_A_BLOCK.search(name) and not _OF_THE_REST.search(name)
            if is_ours and key not in _KNOWN and key not in _HARMLESS and key not in self._own:
                self.settings.refuse(
                    key,
                    "but narrowmm does not know that key, and it may change what the experts "
                    "compute. Remove the key if it does not.",
                )

    def _read(self, key: str, kind: type, names: Mapping[str, Any] | None) -> Any:
        settings = self.settings
        if key in _PER_LAYER:
            entry = settings.get(key, list)[self._layer : self._layer + 1] or [None]
            settings = Settings(settings.where, {key: entry[0] or None})
        value = settings.get(key, kind)
        if names is not None and value not in names:
            settings.refuse(key, f"expected one of {', '.join(names)}")
        if kind in (int, float) and value is not None:
            may_be_zero = key == "swiglu_beta" or re.search("share|group|hash", key)
            if value < 0 or (value == 0 and not may_be_zero):
                settings.refuse(key, "expected a positive number")
        return value if names is None else names[value]
