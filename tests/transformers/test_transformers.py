"""experts_implementation="narrowmm", convert and load, against transformers' own experts."""

import copy
import json
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

import narrowmm as nm
import narrowmm.transformers
from checks import LAYER_BOUND, assert_rows_close, assert_same_bits
from model_checks import assert_same_logits, choices, gated_forward, moe_calls, replace_forward
from tiny_models import FAMILIES, HIDDEN, build, edit_tensors, moe_block, prompt, tokens

OTHER_SIZES = {
    "qwen2_moe": {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    "olmoe": {"num_experts": 8},
    "phimoe": {"num_local_experts": 8},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_from_pretrained_runs_the_experts_in_place(family, device, tmp_path):
    reference = build(family)
    reference.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="narrowmm")
    model.to(device)
    with torch.inference_mode():
        assert_same_logits(model, reference)
    assert moe_calls(model) >= 1
    assert moe_calls(reference) == 0
    for name, tensor in reference.state_dict().items():
        assert torch.equal(model.state_dict()[name].cpu().to(tensor.dtype), tensor), name


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_a_changed_parameter_takes_effect(family):
    model = build(family)
    model.set_experts_implementation("narrowmm")
    model(prompt())
    reference = build(family)
    for each in (model, reference):
        moe_block(each).experts.down_proj.neg_()
    assert_same_logits(model, reference)


@pytest.mark.parametrize("family", FAMILIES)
def test_convert_to_bf16_keeps_the_logits(family, device):
    reference = build(family)
    model = nm.convert(copy.deepcopy(reference).to(device), weights="bf16")
    assert_same_logits(model, reference)
    assert model.generate(prompt(device), max_new_tokens=3).shape == (2, 12)


@pytest.mark.parametrize("family", OTHER_SIZES)
def test_convert_takes_other_architectures_with_the_same_interface(family):
    reference = build(family, intermediate_size=64, **OTHER_SIZES[family])
    model = nm.convert(copy.deepcopy(reference), linear=True)
    assert moe_calls(model) == 2
    assert_same_logits(model, reference)


@pytest.mark.parametrize("family", FAMILIES)
def test_load_equals_convert(family, tmp_path):
    model = build(family)
    model.generation_config.max_new_tokens = 2
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    loaded = narrowmm.transformers.load(tmp_path, device="cpu", quantize="nvfp4")
    assert_same_logits(loaded, nm.convert(model, weights="nvfp4"))
    assert loaded.generate(prompt()).shape == (2, 11)


def test_load_takes_the_text_model_of_a_multimodal_one(tmp_path, device):
    reference = build("llama4")
    reference.save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    config = {"model_type": "llama4", "text_config": json.loads(path.read_text())}
    path.write_text(json.dumps(config), encoding="utf-8-sig")
    edit_tensors(tmp_path, lambda t: t.update({"language_model." + n: t.pop(n) for n in list(t)}))
    assert_same_logits(narrowmm.transformers.load(tmp_path, device=device), reference)


def test_load_refuses_to_make_up_a_missing_tensor(tmp_path):
    build("qwen3").save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.0.self_attn.q_proj.weight"))
    with pytest.raises(ValueError, match=r"missing: model\.layers\.0\.self_attn\.q_proj\.weight"):
        narrowmm.transformers.load(tmp_path, device="cpu")


def test_convert_frees_the_originals_and_spares_routers_and_the_head():
    model = build("llama4")
    block, attention = moe_block(model), model.model.layers[1].self_attn
    originals = [block.experts.gate_up_proj, block.experts.down_proj, attention.q_proj.weight]
    originals = [weakref.ref(tensor.untyped_storage()) for tensor in originals]
    nm.convert(model, weights="nvfp4", linear=True)
    assert [original() for original in originals] == [None] * 3
    assert isinstance(attention.q_proj, nm.Linear)
    assert isinstance(block.router, torch.nn.Linear)
    assert isinstance(model.lm_head, torch.nn.Linear)
    with pytest.raises(ValueError, match="already runs on narrowmm"):
        nm.convert(model, weights="mxfp4")


def test_convert_takes_a_dense_fp32_model_with_transposed_linear_layers(device):
    config = GPT2Config(n_embd=64, n_layer=2, n_head=2, vocab_size=96, initializer_range=0.1)
    reference = GPT2LMHeadModel(config).eval().requires_grad_(False)
    model = copy.deepcopy(reference).to(device)
    with pytest.raises(ValueError, match=r"no experts.*linear=True"):
        nm.convert(model, weights="bf16")
    assert_same_logits(nm.convert(model, weights="bf16", linear=True), reference)
    assert isinstance(model.transformer.h[0].mlp.c_fc, nm.Linear)


def test_a_refused_convert_changes_nothing():
    model = build("qwen3_softmax", intermediate_size=41)
    before = model(prompt()).logits
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.down_proj"):
        nm.convert(model, weights="mxfp4", linear=True)
    assert_same_bits(model(prompt()).logits, before)


def clamp_after_silu(experts, both):
    gate, up = both.chunk(2, dim=-1)
    return experts.act_fn(gate).clamp(max=experts.limit) * up.clamp(-experts.limit, experts.limit)


def clamp_before_silu(experts, both):
    gate, up = both.chunk(2, dim=-1)
    return experts.act_fn(gate.clamp(max=experts.limit)) * up.clamp(-experts.limit, experts.limit)


def soft_caps(experts, both):
    gate, up = both.chunk(2, dim=-1)
    capped_gate, capped_up = (experts.limit * torch.tanh(z / experts.limit) for z in (gate, up))
    return capped_gate * gate.sigmoid() * capped_up


def gate_second(experts, both):
    up, gate = both.chunk(2, dim=-1)
    return experts.act_fn(gate) * up


def with_gate(function, limit, **changes):
    model = build("mixtral", **changes)
    experts = moe_block(model).experts
    if function is not None:
        experts.limit = limit
        replace_forward(experts, gated_forward, _apply_gate=function)
    return model, experts


@pytest.mark.parametrize(
    ("function", "activation"),
    [
        (clamp_before_silu, "silu"),
        (clamp_after_silu, "silu"),
        (soft_caps, "silu"),
        (None, "gelu"),
        (None, "gelu_pytorch_tanh"),
    ],
)
def test_other_formulas_are_recognised(function, activation):
    model, experts = with_gate(function, 0.5, hidden_act=activation)
    ids, weights = choices()
    expected = experts.float()(tokens().float(), ids, weights.float())
    nm.convert(model, weights="bf16")
    assert_rows_close(moe_block(model).experts(tokens(), ids, weights), expected, LAYER_BOUND)


@pytest.mark.parametrize(("function", "activation"), [(gate_second, "silu"), (None, "relu")])
def test_unknown_formulas_are_refused(function, activation):
    model, _ = with_gate(function, 7.0, hidden_act=activation)
    with pytest.raises(ValueError, match="does not recognise the activation of MixtralExperts"):
        nm.convert(model)
    model.set_experts_implementation("narrowmm")
    with pytest.raises(ValueError, match="does not recognise the activation of MixtralExperts"):
        model(prompt())


def test_experts_with_an_interface_of_their_own_are_refused():
    model = build("jetmoe", kv_channels=32, intermediate_size=32, num_attention_heads=4)
    with pytest.raises(ValueError, match=r"does not recognise .*JetMoe"):
        nm.convert(model)


def test_fp32_parameters_are_not_copied_behind_the_models_back():
    model = build("qwen3").float()
    model.set_experts_implementation("narrowmm")
    with pytest.raises(TypeError, match=r"dtype=torch\.bfloat16"):
        model(prompt())


def test_ungated_experts():
    from transformers.models.nemotron_h import NemotronHConfig
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

    config = NemotronHConfig(hidden_size=HIDDEN, moe_intermediate_size=64, n_routed_experts=8)
    config._experts_implementation = "eager"
    experts = NemotronHExperts(config).requires_grad_(False)
    for parameter in experts.parameters():
        parameter.copy_((0.1 * torch.randn_like(parameter)).bfloat16())
    ids, weights = choices()
    expected = experts(tokens().float(), ids, weights.float())
    config._experts_implementation = "narrowmm"
    assert_rows_close(experts.bfloat16()(tokens(), ids, weights), expected, LAYER_BOUND)


@pytest.mark.parametrize("converted", [False, True])
def test_the_experts_compile_into_one_graph(converted):
    model = build("qwen3")
    model.set_experts_implementation("narrowmm")
    block = moe_block(nm.convert(model, weights="nvfp4") if converted else model)
    expected = block(tokens()[None])
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(tokens()[None]), expected)
