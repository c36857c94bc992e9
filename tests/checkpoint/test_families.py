"""Each newer family, against the block of transformers, under the names that it saves."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel

import kimi_k3
import narrowmm as nm
from checks import LAYER_BOUND, assert_rows_close
from tiny_models import COMMON, EXPERTS, HIDDEN, VOCABULARY, edit_json, edit_tensors, tokens

SIZES = {"moe_intermediate_size": 96, "intermediate_size": 64}
QWEN = SIZES | {"num_experts": EXPERTS}
SHARED = QWEN | {"shared_expert_intermediate_size": 160, "layer_types": ["full_attention"] * 2}
ROUTED = SIZES | {"n_routed_experts": EXPERTS, "routed_scaling_factor": 1.5}
GROUPED = ROUTED | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
LATENT_ATTENTION = {"q_lora_rank": 32, "kv_lora_rank": 32}
INDEXED = GROUPED | LATENT_ATTENTION | {"index_n_heads": 2}
MINIMAX = {"num_local_experts": EXPERTS, "intermediate_size": 96}
NEMOTRON = ROUTED | {"layers_block_type": ["moe"] * 2, "moe_shared_expert_intermediate_size": 192}
V4 = {"moe_intermediate_size": 96, "n_routed_experts": EXPERTS, "swiglu_limit": 1.0}
V4 |= {"q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "index_n_heads": 2}
STEP = SIZES | {"n_routed_experts": EXPERTS, "share_expert_dim": 96, "moe_layers_enum": "1"}
STEP |= {"moe_router_scaling_factor": 3.0, "sliding_window": 8}
STEP |= {"swiglu_limits": [0, 0.5], "swiglu_limits_shared": [0, 1.0]}
GEMMA = QWEN | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
CASES = [
    ("deepseek_v32", INDEXED),
    ("deepseek_v4", V4 | {"num_hash_layers": 1}),
    ("deepseek_v4", V4 | {"num_hash_layers": 2}),
    ("gemma4_text", GEMMA),
    ("glm4_moe", GROUPED),
    ("glm4_moe_lite", GROUPED | LATENT_ATTENTION),
    ("glm_moe_dsa", INDEXED),
    ("kimi_linear", GROUPED | LATENT_ATTENTION | {"num_experts": EXPERTS, "n_shared_experts": 2}),
    ("mimo_v2_flash", ROUTED | {"num_key_value_heads": 1}),
    ("minimax_m2", MINIMAX),
    ("minimax_m3_vl_text", MINIMAX | {"shared_intermediate_size": 64, "swiglu_limit": 1.0}),
    ("nemotron_h", NEMOTRON),
    ("nemotron_h", NEMOTRON | {"moe_latent_size": 64}),
    ("olmoe", {"num_experts": EXPERTS, "intermediate_size": 96}),
    ("qwen2_moe", SHARED),
    ("qwen3_5_moe_text", SHARED),
    ("qwen3_next", SHARED),
    ("qwen3_vl_moe_text", QWEN),
    ("step3p5", STEP),
]


def read(folder, device="cpu", **options):
    return nm.MoE.from_checkpoint(folder, layer=1, device=device, **options)


def saved_layer(model_type, settings, folder):
    """The model's second decoder layer, in FP32 once it is saved."""
    config = AutoConfig.for_model(model_type, **COMMON | settings)
    if model_type == "step3p5":
        from transformers.models.step3p7.modeling_step3p7 import Step3p7TextModel

        model = Step3p7TextModel(config)
    else:
        model = AutoModel.from_config(config)
    model = model.bfloat16().eval().requires_grad_(False)
    for name, tensor in model.layers[1].state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(VOCABULARY, EXPERTS).argsort()[:, :2])
        elif name.endswith("scale"):
            tensor.uniform_(0.5, 8)
        elif "norm" not in name:
            tensor.normal_(0, 0.08)
    model.save_pretrained(folder)
    return model.layers[1].float()


def expected_output(decoder, x, **token_ids):
    x = x.cpu().float()
    if hasattr(decoder, "router"):
        _, weights, ids = decoder.router(x)
        return decoder.experts(x, ids, weights)
    block = getattr(decoder, "mlp", None) or decoder.mixer
    return block(x[None], *(ids.cpu() for ids in token_ids.values()))[0]


@pytest.mark.parametrize(("model_type", "settings"), CASES, ids=[case[0] for case in CASES])
def test_the_layer_and_its_shares_give_the_blocks_output(model_type, settings, device, tmp_path):
    decoder, x = saved_layer(model_type, settings, tmp_path), tokens(device=device)
    given = {}
    if settings.get("num_hash_layers") == 2:
        given["token_ids"] = torch.randint(VOCABULARY, x.shape[:1]).to(device)
    expected = expected_output(decoder, x, **given)
    assert_rows_close(read(tmp_path, device)(x, **given), expected, LAYER_BOUND)
    shares = [read(tmp_path, device, tp=(t, 2), ep=(e, 2)) for t in (0, 1) for e in (0, 1)]
    total = sum(share(x, out_dtype=torch.float32, **given) for share in shares)
    assert_rows_close(total, expected, LAYER_BOUND)


def test_qwen3_vl_as_it_is_published_with_inputs_first(tmp_path):
    # With H = 2I, only the shape of down shows it.
    decoder = saved_layer("qwen3_vl_moe_text", QWEN | {"moe_intermediate_size": 64}, tmp_path)
    edit_tensors(tmp_path, lambda t: t.update({k: v.mT for k, v in t.items() if v.ndim == 3}))
    assert_rows_close(read(tmp_path)(tokens()), expected_output(decoder, tokens()), LAYER_BOUND)


def test_step_as_it_is_published(tmp_path):
    decoder = saved_layer("step3p5", STEP, tmp_path)
    state = {name: value.bfloat16() for name, value in decoder.mlp.state_dict().items()}
    gate, up = state.pop("experts.gate_up_proj").chunk(2, 1)
    tensors = {"moe.gate_proj.weight": gate, "moe.up_proj.weight": up}
    tensors["moe.down_proj.weight"] = state.pop("experts.down_proj")
    tensors["moe.gate.weight"] = state.pop("gate.weight")
    tensors["moe.router_bias"] = state.pop("gate.e_score_correction_bias")
    tensors |= {name.replace("shared_experts", "share_expert"): v for name, v in state.items()}
    named = {"model.layers.1." + name: value.contiguous() for name, value in tensors.items()}
    save_file(named, tmp_path / "model.safetensors")
    assert_rows_close(read(tmp_path)(tokens()), expected_output(decoder, tokens()), LAYER_BOUND)


def test_kimi_k3_runs_its_experts_between_latent_projections(tmp_path, device):
    latent, width = 64, 32
    config = {"model_type": "kimi_linear", "hidden_size": HIDDEN, "num_hidden_layers": 2}
    config |= {"num_experts": EXPERTS, "num_experts_per_token": 2, "num_shared_experts": 2}
    config |= {"moe_intermediate_size": width, "routed_scaling_factor": 1.5, "rms_norm_eps": 0.01}
    config |= {
        "hidden_act": "situ",
        "activation_situ_beta": 0.5,
        "activation_situ_linear_beta": 1.5,
    }
    config |= {"routed_expert_hidden_size": latent, "latent_moe_use_norm": True}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "kimi_k3", "text_config": config})
    )
    stored = kimi_k3.random_tensors(config)
    save_file(stored, tmp_path / "model.safetensors")
    expected = kimi_k3.output(config, stored, tokens())
    assert_rows_close(read(tmp_path, device)(tokens(device=device)), expected, LAYER_BOUND)
    with pytest.raises(ValueError, match="shares do not add up"):
        read(tmp_path, tp=(0, 2))
    edit_json(tmp_path / "config.json", text_config=config | {"hidden_act": "silu"})
    with pytest.raises(ValueError, match="has constants for situ"):
        read(tmp_path)
