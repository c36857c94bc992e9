"""Published configs, shrunk, with random weights under their own names and in their own scheme."""

import copy
import json
import os
import re
from pathlib import Path

import pytest
import torch
import transformers
from own_scheme import quantized
from safetensors.torch import load_file, save_file
from small import EXPERTS, HIDDEN, VOCABULARY, logits, prompt, random_model, shrunk

import kimi_k3
import narrowmm as nm
from checks import LAYER_BOUND, assert_rows_close, assert_same_bits, row_errors
from narrowmm._checkpoint.families.architecture import read_architecture
from narrowmm._checkpoint.settings import Settings
from narrowmm._cli import main

FOLDERS = sorted(Path(os.environ["NARROWMM_MODELS_DIR"], "configs").glob("*/config.json"))
# For each type that transformers does not know, that of the class whose layers are the same.
CLASSES = {"kimi_k2": "deepseek_v3", "minimax_m3": "minimax_m3_vl"}
NO_CLASS = ("kimi_k3", "minimax_m3")
# Where transformers saves a tensor under another name than the one that it maps from.
PUBLISHED_NAMES = {
    "deepseek_v4": {r"^model\.": "", "^embed_tokens": "embed", r"^hc_head\.hc": "hc_head"},
    "kimi_k25": {r"^model\.": "", r"model\.blocks": "model.layers", r"encoder\.patch": "patch"},
}
# A config that leaves these out would get the full sizes.
VISION = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "image_size": 56}
VISION |= {"num_attention_heads": 2, "vision_output_dim": 32, "projector_input_dim": 32}
VISION |= {"projector_output_dim": 32}


def small_config(path):
    published = json.loads(path.read_text())
    read_architecture(Settings(str(path), published), 3)  # the full sizes are within the limits
    config = shrunk(published)
    if config["model_type"] == "step3p7":
        config["n_routed_experts"] = EXPERTS
    if config["model_type"] in ("llama4", "step3p7", "kimi_k25"):
        config["vision_config"] = config.get("vision_config", {}) | VISION
    if config["model_type"] == "kimi_k25":
        config["projection_hidden_size"] = VISION["hidden_size"]
    return config


def original_model(config):
    values = copy.deepcopy(config)
    for part in (values, values.get("text_config", {})):
        part.pop("quantization_config", None)
    model_type = values.pop("model_type")
    kind = transformers.CONFIG_MAPPING[CLASSES.get(model_type, model_type)]
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if "text_config" in kind.sub_configs:
        classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        values = values if "text_config" in values else {"text_config": values}
        values.setdefault("vision_config", VISION)
    return random_model(classes[kind], kind(**values))


def write(path, config, tensors, folder):
    """Returns the values that the stored tensors stand for."""
    settings = config.get("text_config", {}).get("quantization_config")
    settings = config.get("quantization_config", settings) or {}
    if (own := path.with_name("hf_quant_config.json")).exists():
        (folder / own.name).write_text(own.read_text())
        settings = json.loads(own.read_text())["quantization"] | settings
    stored, values = quantized(tensors, settings, config)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False}))
    save_file({name: t.contiguous() for name, t in stored.items()}, folder / "model.safetensors")
    return values, bool(settings)


def block_outputs(model, x, ids):
    """For each MoE layer, its number and the output of transformers' block."""
    for name, experts in model.named_modules():
        if name.endswith(".experts"):
            number, block = int(re.search(r"\d+", name)[0]), model.get_submodule(name[:-8])
            if hasattr(block, "self_attn"):  # Gemma 4 has no block
                _, weights, chosen = block.router(x)
                yield number, experts(x, chosen, weights)
            else:
                y = block(x[None], *([ids[None]] if "DeepseekV4" in type(block).__name__ else []))
                yield number, (y[0] if isinstance(y, tuple) else y).view_as(x)


@pytest.mark.parametrize("path", FOLDERS, ids=lambda path: path.parent.name)
def test_layers_logits_and_warmup(path, tmp_path, monkeypatch):
    config = small_config(path)
    # The last tokens are large enough to reach any clamp.
    x = (torch.randn(24, HIDDEN) * torch.linspace(0.5, 4, 24)[:, None]).bfloat16()
    ids = torch.randint(VOCABULARY, (24,))
    if config["model_type"] == "kimi_k3":
        text = config["text_config"]
        values, is_quantized = write(path, config, kimi_k3.random_tensors(text), tmp_path)
        expected = {1: kimi_k3.output(text, values, x)}
    else:
        original = original_model(config)
        original.save_pretrained(tmp_path / "original")
        tensors = load_file(tmp_path / "original/model.safetensors")
        for saved, published in PUBLISHED_NAMES.get(config["model_type"], {}).items():
            tensors = {re.sub(saved, published, name): t for name, t in tensors.items()}
        values, is_quantized = write(path, config, tensors, tmp_path)
        options = {"config": original.config, "dtype": torch.float32, "output_loading_info": True}
        reference, report = type(original).from_pretrained(None, state_dict=values, **options)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        expected = dict(block_outputs(reference.requires_grad_(False), x.float(), ids))

    assert expected
    for number, want in expected.items():
        layer = nm.MoE.from_checkpoint(tmp_path, layer=number, device="cpu", act_format=None)
        given = {"token_ids": ids} if "token_experts" in layer.state_dict() else {}
        assert_rows_close(layer(x, **given), want, LAYER_BOUND)
    assert isinstance(layer.weights()[2], nm.QTensor) == is_quantized

    # Planning for an H100 shows that the kernels exist. Compiling them all would take an hour.
    monkeypatch.setattr(nm.MoE, "warmup", lambda self, tokens, **_: self.configs(tokens)[0])
    monkeypatch.setattr("narrowmm._cli.warmup.compile_packing", lambda weights: None)
    assert main(["warmup", str(tmp_path)]) == 0

    if config["model_type"] in NO_CLASS:
        with pytest.raises(ValueError, match=r"has no class\. MoE\.from_checkpoint needs none"):
            nm.transformers.load(tmp_path, device="cpu")
        return
    want = logits(reference)
    exact = nm.transformers.load(tmp_path, device="cpu", dtype=torch.float32, act_format=None)
    assert type(exact) is type(reference)
    assert exact.num_parameters() == reference.num_parameters()
    # Rounding may tip a router's choice, which changes that token, so the median counts.
    assert row_errors(logits(exact), want).median() < LAYER_BOUND
    usual = nm.transformers.load(tmp_path, device="cpu")
    # BF16 throughout, and with FP8 weights also tokens in E4M3, which rounds by 2.7% each time.
    assert row_errors(logits(usual), want).median() < (0.15 if is_quantized else 0.04)
    assert usual.generate(prompt(), max_new_tokens=2, min_new_tokens=2).shape == (2, 14)
    usual.save_pretrained(tmp_path / "again")
    assert_same_bits(logits(nm.transformers.load(tmp_path / "again", device="cpu")), logits(usual))
