"""Every tensor of a block, and every key of its formula, is used or refused by name."""

import functools
import re
import shutil

import pytest
import torch

import narrowmm as nm
from checks import LAYER_BOUND, assert_rows_close, assert_same_bits
from producers import deepseek_fp8
from tiny_models import EXPERTS, block_output, build, edit_json, edit_tensors, moe_block, tokens

BLOCK = "model.layers.1.mlp."


def read(folder, layer=1, **options):
    return nm.MoE.from_checkpoint(folder, layer=layer, device="cpu", **options)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        build(family).save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def saved(original, tmp_path):
    return lambda family: shutil.copytree(original(family), tmp_path / family)


@pytest.mark.parametrize(
    "name",
    [
        "shared_expert.up_proj.weight",
        "shared_expert_gate.weight",
        "gate.bias",
        "gate.e_score_correction_bias",
        "gate.weight_scale",
        "experts.gate_up_proj",
        "experts.8.up_proj.weight",
        "experts.3.norm.weight",
        "experts.3.up_proj.bias",
        "experts.3.up_proj.weight_scale_inv",
        "experts.3.up_proj.pre_quant_scale",
        "experts.3.up_proj.lora_A.weight",
    ],
)
def test_a_tensor_with_no_part_in_the_block_is_refused(saved, name):
    folder = saved("qwen3")
    edit_tensors(folder, lambda tensors: tensors.update({BLOCK + name: torch.ones(96)}))
    with pytest.raises(ValueError, match=re.escape(f"tensor {BLOCK}{name} ")):
        read(folder)


def test_a_shared_expert_beside_the_block_is_refused(saved):
    folder, name = saved("granite"), "model.layers.1.shared_mlp.input_linear.weight"
    of_a_draft_layer = {"model.layers.1.shared_head.norm.weight": torch.ones(128)}
    edit_tensors(folder, lambda tensors: tensors.update(of_a_draft_layer))
    assert_rows_close(read(folder)(tokens()), block_output(build("granite"), tokens()), LAYER_BOUND)
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(96, 128)}))
    with pytest.raises(ValueError, match=re.escape(f"tensor {name} has no part")):
        read(folder)


def test_a_null_means_no_and_not_the_default(saved):
    folder = saved("deepseek")
    edit_json(folder / "config.json", norm_topk_prob=None, activation_checkpointing=False)
    expected = block_output(build("deepseek", norm_topk_prob=None), tokens())
    assert_rows_close(read(folder)(tokens()), expected, LAYER_BOUND)


def test_a_rank_refuses_a_tensor_that_another_rank_would_hold(saved):
    folder = saved("deepseek")
    edit_json(folder / "config.json", n_shared_experts=0)
    with pytest.raises(ValueError, match=r"shared_experts\.down_proj\.weight has no part"):
        read(folder, ep=(1, 2))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3", "swiglu_limit", 10.0),
        ("deepseek", "swiglu_limit", 10.0),
        ("deepseek", "swiglu_limits", [0, 7]),
        ("deepseek", "scoring_func", "softmax"),
        ("deepseek", "topk_method", "greedy"),
        ("deepseek", "use_grouped_topk", False),
        ("mixtral", "norm_topk_prob", False),
        ("mixtral", "routed_scaling_factor", 2.5),
        ("mixtral", "n_group", 2),
        ("mixtral", "moe_top_k", 1),
        ("qwen3", "shared_expert_intermediate_size", 96),
        ("qwen3", "mlp_bias", True),
        ("qwen3", "num_hash_layers", 2),
        ("gpt_oss", "hidden_act", "gelu"),
        ("qwen3", "router_logit_softcapping", 30.0),
        ("qwen3", "moe_apply_router_weight_on_input", True),
        ("qwen3", "normalize_expert_weights", False),
        ("qwen3", "activation_clamp", 3),
        ("qwen3", "ffn_config", {"top_k": 1}),
    ],
)
def test_a_key_that_the_family_does_not_follow_is_refused(saved, family, key, value):
    folder = saved(family)
    edit_json(folder / "config.json", **{key: value})
    with pytest.raises(ValueError, match=rf'config\.json: "{key}" is'):
        read(folder)


def test_keys_that_agree_or_concern_other_parts_are_accepted(saved):
    folder = saved("mixtral")
    expected = read(folder)(tokens())
    agreeing = {"norm_topk_prob": True, "routed_scaling_factor": 1, "scoring_func": "softmax"}
    agreeing |= {"swiglu_limit": None, "n_shared_experts": 0, "shared_intermediate_size": 0}
    others = {"top_k": 50, "output_scores": False, "index_topk": 64, "attn_output_gate": True}
    edit_json(folder / "config.json", **agreeing, **others, router_z_loss_coef=0.1, anything=1)
    assert_same_bits(read(folder)(tokens()), expected)


def test_the_constants_of_an_activation_come_from_the_config(tmp_path):
    model = build("gpt_oss", swiglu_limit=3.0, swiglu_alpha=0.7)
    moe_block(model).experts.alpha, moe_block(model).experts.limit = 0.7, 3.0
    model.save_pretrained(tmp_path)
    assert_rows_close(read(tmp_path)(tokens()), block_output(model, tokens()), LAYER_BOUND)


def test_weights_that_are_not_normalised(tmp_path):
    model = build("deepseek", norm_topk_prob=False)
    model.save_pretrained(tmp_path)
    assert_rows_close(read(tmp_path)(tokens()), block_output(model, tokens()), LAYER_BOUND)


def test_a_layer_with_settings_of_its_own(saved):
    folder = saved("qwen3")
    edit_json(folder / "config.json", per_layer_config={"01": {"num_experts_per_tok": 3}})
    assert [read(folder, layer).routing.top_k for layer in (0, 1)] == [2, 3]


def test_a_missing_key_is_named_as_its_family_spells_it(saved):
    folder = saved("mixtral")
    edit_json(folder / "config.json", num_local_experts=None)
    with pytest.raises(ValueError, match='"num_local_experts" is missing'):
        read(folder)


def test_a_plain_draft_layer_after_a_quantised_model(saved, tmp_path):
    folder = saved("kimi")
    expected, draft = read(folder)(tokens()), {}
    edit_tensors(folder, lambda t: draft.update({k: v for k, v in t.items() if BLOCK in k}))
    deepseek_fp8(build("kimi"), tmp_path)
    edit_tensors(
        tmp_path, lambda t: t.update({k.replace("s.1.mlp", "s.2.mlp"): v for k, v in draft.items()})
    )
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=1)
    assert_same_bits(read(tmp_path, 2)(tokens()), expected)
    assert read(tmp_path, 1).act_format == "fp8_group"


@pytest.mark.parametrize("family", ["gpt_oss", "llama4"])
def test_a_fused_family_stored_expert_by_expert(saved, family):
    folder = saved(family)
    expected = read(folder, tp=(1, 2))(tokens())

    def split(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            values, (prefix, _, leaf) = tensors.pop(name), name.rpartition(".")
            ending = "bias" if leaf.endswith("bias") else "weight"
            values = values if ending == "bias" else values.mT
            parts = {"down": values}
            if "gate_up" in leaf:
                turns = values[:, 0::2], values[:, 1::2]
                halves = turns if family == "gpt_oss" else values.chunk(2, 1)
                parts = dict(zip(("gate", "up"), halves, strict=True))
            for role, part in parts.items():
                for id in range(EXPERTS):
                    tensors[f"{prefix}.{id}.{role}_proj.{ending}"] = part[id].clone()

    edit_tensors(folder, split)
    assert_same_bits(read(folder, tp=(1, 2))(tokens()), expected)
