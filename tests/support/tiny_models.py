"""Small random models of each family, as transformers builds and saves them."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

HIDDEN, EXPERTS, VOCABULARY = 128, 8, 96
COMMON = {
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": VOCABULARY,
    "num_experts_per_tok": 2,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_DEEPSEEK = {
    "n_routed_experts": EXPERTS,
    "moe_intermediate_size": 96,
    "intermediate_size": 64,
    "first_k_dense_replace": 1,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "head_dim": 32,
}
_QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": 96, "intermediate_size": 64}
_FUSED = {"num_local_experts": EXPERTS, "intermediate_size": 96}
# Llama 4 has H = 2I and gpt-oss H = I, so that a missed transpose would fit.
FAMILIES = {
    "mixtral": ("mixtral", _FUSED),
    "qwen3": ("qwen3_moe", _QWEN | {"norm_topk_prob": True}),
    "qwen3_softmax": ("qwen3_moe", _QWEN | {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "deepseek": ("deepseek_v3", _DEEPSEEK | {"n_group": 4, "topk_group": 2, "n_shared_experts": 2}),
    "kimi": ("deepseek_v3", _DEEPSEEK | {"n_group": 1, "topk_group": 1}),
    "llama4": (
        "llama4_text",
        _FUSED | {"intermediate_size": 64, "intermediate_size_mlp": 64, "num_experts_per_tok": 1},
    ),
    "granite": ("granitemoe", _FUSED),
    "gpt_oss": ("gpt_oss", _FUSED | {"intermediate_size": HIDDEN}),
}


def build(family, **changes):
    """A BF16 model whose experts matter: biases are not zero, and gpt-oss's clamp is reached."""
    model_type, settings = FAMILIES.get(family, (family, {}))
    torch.manual_seed(1)
    config = AutoConfig.for_model(model_type, **COMMON | settings | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.config.architectures = [type(model).__name__]
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(0, 0.2)
        elif any(word in name for word in ("expert", "router", ".gate.")):
            tensor.normal_(0, 0.4 if family == "gpt_oss" and "gate_up" in name else 0.08)
    return model.requires_grad_(False)


def moe_block(model, layer=1):
    decoder = model.model.layers[layer]
    names = ("mlp", "block_sparse_moe", "feed_forward", "mixer")
    return next(getattr(decoder, name) for name in names if hasattr(decoder, name))


def block_output(model, x, layer=1):
    """The output of transformers' own block, in FP32. Leaves the block in FP32."""
    y = moe_block(model, layer).float()(x.cpu().float()[None])
    return (y[0] if isinstance(y, tuple) else y).reshape(x.shape)


def tokens(count=24, device="cpu"):
    generator = torch.Generator().manual_seed(count)
    return torch.randn(count, HIDDEN, generator=generator).to(device, torch.bfloat16)


def prompt(device="cpu"):
    return torch.randint(VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(2)).to(device)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    """Rewrites an unsharded checkpoint. `edit` changes the dictionary of tensors in place."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file({name: t.contiguous() for name, t in tensors.items()}, path, {"format": "pt"})
