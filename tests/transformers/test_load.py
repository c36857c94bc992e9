"""load gives the model that from_pretrained would, and drops nothing that is stored."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText, Llama4ForConditionalGeneration

import narrowmm as nm
from checks import assert_same_bits
from model_checks import assert_same_logits, moe_calls
from narrowmm.transformers import load
from tiny_models import COMMON, HIDDEN, build, edit_json, edit_tensors, moe_block, prompt, tokens


def saved(family, folder, **changes):
    model = build(family, **changes)
    model.save_pretrained(folder)
    return model


def formats(model):
    return [moe_block(model, layer).experts.layer._weight("up").format for layer in (0, 1)]


def test_a_multimodal_model_keeps_its_other_parts(tmp_path, device):
    vision = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "vision_output_dim": 32}
    vision |= {"projector_input_dim": 32, "projector_output_dim": 32}
    text = build("llama4").config.to_dict()
    config = AutoConfig.for_model("llama4", text_config=text, vision_config=vision)
    reference = Llama4ForConditionalGeneration._from_config(config, dtype=torch.bfloat16).eval()
    reference.requires_grad_(False).save_pretrained(tmp_path)
    model = load(tmp_path, device=device)
    assert type(model) is Llama4ForConditionalGeneration
    assert model.num_parameters() == reference.num_parameters()
    for name, tensor in reference.vision_model.state_dict().items():
        assert_same_bits(model.vision_model.state_dict()[name].cpu(), tensor)
    assert_same_logits(model, reference)
    assert moe_calls(model) == 2


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.lora_A.weight",
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_proj.weight_scale",
        "model.layers.1.mlp.shared_expert.up_proj.weight",
        "model.layers.2.input_layernorm.weight",
        "visual.blocks.0.norm.weight",
    ],
)
def test_a_tensor_with_no_place_is_refused_by_name(name, tmp_path):
    saved("qwen3", tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: torch.ones(HIDDEN)}))
    with pytest.raises(ValueError, match=name):
        load(tmp_path, device="cpu")


def test_a_draft_layer_and_a_caches_calibration_are_spare(tmp_path):
    reference = saved("deepseek", tmp_path)
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=1)

    def add_spares(tensors):
        last = [name for name in tensors if ".layers.1." in name]
        tensors |= {
            name.replace(".layers.1.", ".layers.2."): tensors[name].clone() for name in last
        }
        for end in ("k_scale", "kv_scale", "prob_scale", "v_zero_point", "o_proj.input_scale"):
            tensors["model.layers.0.self_attn." + end] = torch.ones(())

    edit_tensors(tmp_path, add_spares)
    assert_same_logits(load(tmp_path, device="cpu"), reference)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"swiglu_limit": 10.0}, "swiglu_limit|limit=10"),
        ({"vocab_size": 10**11}, r"\.weight is .* expected unquantised \[100000000000"),
        ({"hidden_size": 10**9}, r"down_proj has shape \[8, 1000000000"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"vision_config": {"depth": 10**9}}, "depth"),
    ],
)
def test_a_config_that_the_model_would_not_follow_is_refused(changes, message, tmp_path):
    saved("qwen3", tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        load(tmp_path, device="cpu")


def test_an_adapter_in_the_folder_is_refused(tmp_path):
    saved("qwen3", tmp_path)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    with pytest.raises(ValueError, match=r"adapter_config\.json.*merge_and_unload"):
        load(tmp_path, device="cpu")


@pytest.mark.parametrize("family", ["mixtral", "deepseek", "gpt_oss", "llama4"])
def test_an_fp32_router_keeps_its_bits(family, tmp_path, device):
    saved(family, tmp_path)
    exact = {}

    def widen(tensors):
        for name in tensors:
            if ".layers.1." in name and (".gate." in name or ".router." in name):
                exact[name.rpartition(".")[2]] = tensors[name] = tensors[name].float() * 1.001

    edit_tensors(tmp_path, widen)
    model = load(tmp_path, device=device, dtype=torch.float16)
    block = moe_block(model)
    router = block.gate if hasattr(block, "gate") else block.router
    for name, tensor in exact.items():
        assert_same_bits(getattr(router, name).detach().cpu(), tensor)
    assert router(tokens(device=device).half())[0].dtype == torch.float32
    assert model(prompt(device)).logits.dtype == torch.float16


def test_load_and_convert_take_the_same_options(tmp_path):
    model = saved("qwen3", tmp_path)
    count = model.num_parameters()
    options = {"linear": True, "skip": [0, "o_proj"], "batch_invariant": True, "fast_sum": False}
    loaded = load(tmp_path, device_map="cpu", dtype="auto", weights="nvfp4", **options)
    nm.convert(model, quantize="nvfp4", **options)
    assert_same_bits(loaded(prompt()).logits, model(prompt()).logits)
    for each in (loaded, model):
        assert formats(each) == ["bf16", "nvfp4"]
        converted = [name for name, m in each.named_modules() if isinstance(m, nm.Linear)]
        assert converted == [f"model.layers.1.self_attn.{letter}_proj" for letter in "qkv"]
        assert each.num_parameters() == count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "quantize is 'int3'"),
        ({"weights": "int3"}, "weights is 'int3'"),
        ({"skip": ["layers.7"]}, "skip has 'layers.7'"),
        ({"skip": "o_proj"}, "skip is"),
        ({"fast": True}, "there is no option 'fast'"),
        ({"max_sms": 0}, ".*max_sms"),
    ],
)
def test_errors_name_the_call_and_the_option(options, message, tmp_path):
    model = saved("qwen3", tmp_path)
    with pytest.raises((TypeError, ValueError), match="^load: " + message):
        load(tmp_path, device="cpu", **options)
    with pytest.raises((TypeError, ValueError), match="^convert: " + message):
        nm.convert(model, **options)


def test_a_device_map_places_and_offloads_all_but_narrowmms_layers(tmp_path, device):
    pytest.importorskip("accelerate")
    reference = saved("qwen3_softmax", tmp_path)
    assert_same_logits(load(tmp_path, device_map="auto"), reference)
    main = 0 if device == "cuda" else "cpu"
    parts = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm"]
    places = dict.fromkeys([*parts, "model.rotary_emb", "lm_head"], main)
    options = {"offload_folder": tmp_path / "offload"}
    model = load(tmp_path, device_map=places | {"model.layers.0": "disk"}, **options)
    assert model.model.layers[0].mlp.up_proj.weight.is_meta
    with torch.no_grad():
        assert_same_logits(model, reference)
    with pytest.raises(ValueError, match=r"offloads model\.layers\.1\.mlp\.experts to the disk"):
        load(tmp_path, device_map=places | {"model.layers.1": "disk"}, **options)


def test_a_model_opens_from_a_cache_with_no_network(tmp_path):
    repository = tmp_path / "models--someone--tiny"
    reference = saved("mixtral", repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    hub = {"cache_dir": tmp_path, "local_files_only": True, "token": False}
    habits = {"trust_remote_code": True, "low_cpu_mem_usage": True, "use_safetensors": True}
    assert_same_logits(load("someone/tiny", device="cpu", **hub, **habits), reference)


def test_deepseek_v4_runs_in_16_bits(tmp_path):
    sizes = {"moe_intermediate_size": 96, "n_routed_experts": 8, "num_hash_layers": 0}
    sizes |= {"q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "index_n_heads": 2}
    reference = saved("deepseek_v4", tmp_path, **sizes)
    assert_same_logits(load(tmp_path, device="cpu"), reference.float())


@pytest.mark.parametrize("model_type", ["step3p7", "kimi_k25"])
def test_families_that_transformers_treats_apart_are_loaded_and_saved(model_type, tmp_path):
    """Step's experts may be outside its interface, and it saves Kimi's layers as "blocks"."""
    text = build("kimi").config.to_dict()
    if model_type == "step3p7":
        text = COMMON | {"n_routed_experts": 8, "moe_layers_enum": "1", "sliding_window": 8}
        text |= {"moe_intermediate_size": 96, "share_expert_dim": 96, "intermediate_size": 64}
        text |= {"swiglu_limits": [0, 0.5]}
    vision = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    vision |= {"intermediate_size": 32, "image_size": 56}
    parts = {"text_config": text, "vision_config": vision, "projection_hidden_size": 32}
    reference = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(model_type, **parts), dtype=torch.bfloat16
    )
    for tensor in reference.model.language_model.layers[1].mlp.state_dict().values():
        tensor.normal_(0, 0.08)
    reference.eval().save_pretrained(tmp_path)
    model = load(tmp_path, device="cpu")
    assert moe_calls(model) == 1
    assert_same_logits(model, reference)
    model.save_pretrained(tmp_path / "again")
    assert not any("model.blocks" in n for n in load_file(tmp_path / "again/model.safetensors"))
    if not hasattr(reference.model.language_model.layers[1].mlp.experts, "is_transposed"):
        with pytest.raises(ValueError, match=r"Step3p7Experts.*narrowmm\.convert"):
            reference.set_experts_implementation("narrowmm")
