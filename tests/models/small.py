"""Cuts any model's config down to four narrow layers, and fills the model with random weights."""

import re

import torch

HIDDEN, EXPERTS, LAYERS, VOCABULARY = 256, 16, 4, 128
# The first pattern that matches a key gives the most that its value may be.
_TEXT_SIZES = {
    "hidden_size|projector_hidden_size": HIDDEN,
    "vocab_size.*|unpadded_vocab_size": VOCABULARY,
    ".*_token_(id|index)": VOCABULARY - 1,
    "num_(hidden_)?layers": LAYERS,
    "(moe_)?(n|num)_(routed_|local_)?experts": EXPERTS,
    ".*experts_per_tok(en)?|top_k_experts|moe_(top_?)?k|n_group": 4,
    "topk_group|[no]_groups|sparse_num_index_heads": 2,
    "(.*_)?(n|num)_(.*_)?heads": 4,
    ".*(intermediate|latent|expert_hidden|ffn_hidden)_size.*|share_expert_dim|.*_lora_rank": 128,
}
_VISION_SIZES = {
    "(out|text)_hidden_size|projection_dim": HIDDEN,
    "depth|.*num_hidden_layers": 1,
    ".*num_.*heads": 2,
    ".*head_dim": 32,
    ".*(hidden|intermediate|position_embedding)_size": 64,
}


def shrunk(config, sizes=_TEXT_SIZES, layers=None):
    """Sizes and lists of layers change. All other keys stay as they are."""
    layers = config.get("num_hidden_layers") or len(config.get("layers_block_type") or ()) or layers
    small = dict(config)
    for key, value in config.items():
        if key == "vision_config" and value:
            small[key] = shrunk(value, _VISION_SIZES)
        elif key == "per_layer_config" and value:
            small[key] = {n: shrunk(own) for n, own in value.items() if int(n) < LAYERS}
        elif isinstance(value, dict) and key.endswith("_config") and "quantization" not in key:
            small[key] = shrunk(value, sizes, layers)
        elif key == "hybrid_override_pattern":
            small[key] = "ME*E"
        elif key == "layers_block_type" and value:
            small[key] = [
                value[0],
                "moe",
                next(v for v in value if "attention" in v and v != value[0]),
                "moe",
            ]
        elif key == "num_key_value_heads" and value and value != config.get("num_attention_heads"):
            small[key] = min(value, 2)
        elif type(value) is int:
            small[key] = min([value, *(n for p, n in sizes.items() if re.fullmatch(p, key))][:2])
        elif isinstance(value, list) and key.endswith("token_id"):
            small[key] = [VOCABULARY - 1]
        elif isinstance(value, list) and layers and 0 <= len(value) - layers < 4:
            small[key] = value[:LAYERS]
        elif isinstance(value, list) and re.search("_(layers|indexes)$", key):
            small[key] = [number for number in value if number < LAYERS]
    return small


def random_model(model_class, config):
    """Each matrix keeps its input's variance, so the experts count for much in the logits."""
    model = model_class._from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(VOCABULARY, EXPERTS).argsort()[:, : tensor.shape[1]])
        elif re.search(r"(expert|router|correction).*bias$", name):
            tensor.normal_(0, 0.1)
        elif re.search(r"router\..*scale$", name):
            tensor.uniform_(0.5, 2)
        elif tensor.ndim > 1 and re.search(r"expert|router|\.gate\.|embed(_tokens|dings)", name):
            tensor.normal_(0, 1 if "embed" in name else HIDDEN**-0.5)
    return model


def prompt():
    return torch.randint(4, VOCABULARY - 8, (2, 12), generator=torch.Generator().manual_seed(3))


@torch.no_grad()
def logits(model):
    return model(input_ids=prompt(), use_cache=False)[0]
