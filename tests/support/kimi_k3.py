"""Kimi K3's MoE block. transformers has no class for it, so its formula is written out."""

import torch
from torch.nn import functional

PREFIX = "language_model.model.layers.1.block_sparse_moe."
_SHARED = [f"shared_experts.{role}_proj.weight" for role in ("gate", "up", "down")]


def _routed(config):
    return [[f"experts.{id}.w{n}.weight" for n in (1, 3, 2)] for id in range(config["num_experts"])]


def random_tensors(config):
    hidden, latent = config["hidden_size"], config["routed_expert_hidden_size"]
    experts, width = config["num_experts"], config["moe_intermediate_size"]
    shapes = {
        "gate.weight": (experts, hidden),
        "gate.e_score_correction_bias": (experts,),
        "routed_expert_down_proj.weight": (latent, hidden),
        "routed_expert_up_proj.weight": (hidden, latent),
        "routed_expert_norm.weight": (latent,),
    }
    shared = (_SHARED, (config["num_shared_experts"] * width, hidden))
    for names, size in [*((names, (width, latent)) for names in _routed(config)), shared]:
        shapes |= zip(names, (size, size, size[::-1]), strict=True)
    tensors = {PREFIX + name: (torch.randn(size) / 10).bfloat16() for name, size in shapes.items()}
    tensors[PREFIX + "routed_expert_norm.weight"] += 1
    return tensors


def output(config, tensors, x):
    w, x = {name.removeprefix(PREFIX): t.float() for name, t in tensors.items()}, x.float()
    gate_cap, up_cap = config["activation_situ_beta"], config["activation_situ_linear_beta"]

    def expert(x, names):
        gate, up = x @ w[names[0]].T, x @ w[names[1]].T
        capped = gate_cap * (gate / gate_cap).tanh() * up_cap * (up / up_cap).tanh()
        return capped * gate.sigmoid() @ w[names[2]].T

    scores = (x @ w["gate.weight"].T).sigmoid()
    ids = (scores + w["gate.e_score_correction_bias"]).topk(config["num_experts_per_token"]).indices
    chosen = scores * torch.zeros_like(scores).scatter(1, ids, 1)
    weights = config["routed_scaling_factor"] * functional.normalize(chosen, 1)
    narrow = x @ w["routed_expert_down_proj.weight"].T
    total = sum(weights[:, [id]] * expert(narrow, n) for id, n in enumerate(_routed(config)))
    norm = w["routed_expert_norm.weight"]
    total = functional.rms_norm(total, norm.shape, norm, config["rms_norm_eps"])
    return total @ w["routed_expert_up_proj.weight"].T + expert(x, _SHARED)
