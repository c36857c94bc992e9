"""What save_pretrained and `narrowmm quantize` write, read back by load and by others."""

import json
import pathlib
from unittest import mock

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import narrowmm as nm
from checks import assert_same_bits
from model_checks import assert_same_logits
from narrowmm._cli import main
from narrowmm._native.formats import QUANTIZED
from narrowmm.transformers import load
from producers import compressed_tensors
from tiny_models import build, moe_block, prompt

FORMATS = [(format, None) for format in QUANTIZED] + [("fp8_block", 64), ("int4", -1)]


def assert_same_model(loaded, model):
    state, expected = loaded.state_dict(), model.state_dict()
    assert state.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (state[name], tensor))), name
    assert_same_bits(*(each(prompt(each.device)).logits for each in (loaded, model)))


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def assert_their_reader_agrees(folder, stem, weight):
    """compressed-tensors decodes to BF16, and rounds its scale's quotient once more."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import QuantizationConfig
    from compressed_tensors.compressors import BaseCompressor

    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    (scheme,) = QuantizationConfig.model_validate(config).config_groups.values()
    tensors = load_file(folder / "model.safetensors")
    state = {n.removeprefix(stem + "."): t for n, t in tensors.items() if n.startswith(stem + ".")}
    theirs = BaseCompressor.get_value_from_registry(scheme.format).decompress(state, scheme)
    torch.testing.assert_close(theirs["weight"].float(), weight.dequantize(), rtol=2**-8, atol=0)


@pytest.mark.parametrize(("format", "group_size"), FORMATS)
def test_each_format_is_saved_with_its_bits(format, group_size, tmp_path, device):
    model = build("mixtral", intermediate_size=128).to(device)
    nm.convert(model, quantize=format, group_size=group_size, linear=True, skip=[0])
    model.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path, device=device), model)
    up = moe_block(model).experts.layer.weights()[1][3].to("cpu")
    assert_their_reader_agrees(tmp_path, "model.layers.1.block_sparse_moe.experts.3.w3", up)


@pytest.mark.parametrize("family", ["deepseek", "gpt_oss", "granite", "llama4"])
def test_each_storage_of_experts_is_saved(family, tmp_path):
    build(family, tie_word_embeddings=True, num_hidden_layers=3).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    nm.convert(model, quantize="nvfp4", act_format="nvfp4", skip=[1])
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert not (tmp_path / "model.safetensors").exists()
    assert_same_model(load(tmp_path, device="cpu"), model)


def test_an_architecture_that_no_family_describes_is_saved(tmp_path):
    model = build("phimoe", num_local_experts=8, intermediate_size=64)
    nm.convert(model, quantize="fp8_row", skip=[0]).save_pretrained(tmp_path)
    assert_same_model(load(tmp_path, device="cpu"), model)


@pytest.mark.parametrize(("preset", "act_format"), [("W4A16_ASYM", None), ("NVFP4", "nvfp4")])
def test_zero_points_and_calibration_are_saved(preset, act_format, tmp_path):
    compressed_tensors(build("qwen3", moe_intermediate_size=128), tmp_path, preset)
    model = load(tmp_path, device="cpu", act_format=act_format)
    model.save_pretrained(tmp_path / "again")
    assert_same_model(load(tmp_path / "again", device="cpu"), model)
    down = moe_block(model).experts.layer.weights()[2][5]
    assert_their_reader_agrees(tmp_path / "again", "model.layers.1.mlp.experts.5.down_proj", down)


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss", "llama4"])
def test_a_model_converted_in_16_bits_is_saved_as_it_was(family, tmp_path):
    nm.convert(build(family), linear=True).save_pretrained(tmp_path)
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path), build(family))


@pytest.mark.parametrize(
    ("family", "format"), [("qwen3", "int4"), ("qwen3", "nvfp4"), ("granite", "int4")]
)
def test_transformers_opens_a_saved_model_rightly_or_raises(family, format, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = nm.convert(build(family), quantize=format)
    model.save_pretrained(tmp_path)
    if (family, format) == ("qwen3", "int4"):
        assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path), model)
    else:
        with pytest.raises(ValueError, match=r"narrowmm\.transformers\.load"):
            AutoModelForCausalLM.from_pretrained(tmp_path)


def test_the_parent_of_a_converted_layer_saves_it(tmp_path):
    model = build("qwen3")
    nm.convert(model.model.layers[1], quantize="nvfp4")
    model.save_pretrained(tmp_path)
    model.model.save_pretrained(tmp_path / "base")
    nm.convert(model.model.layers[0])
    assert_same_model(load(tmp_path, device="cpu"), model)
    base = load(tmp_path / "base", device="cpu")
    assert_same_bits(base(prompt())[0], model.model(prompt())[0])


@pytest.mark.parametrize("failing", ["a shard", "the last move"])
def test_a_failed_save_leaves_what_was_there(failing, tmp_path, monkeypatch):
    model = build("qwen3")
    model.save_pretrained(tmp_path, max_shard_size="400KB")
    (tmp_path / "tokenizer.json").write_text("{}")
    before, rename = contents(tmp_path), pathlib.Path.rename

    def interrupt(*arguments):
        raise KeyboardInterrupt

    def fail_last(source, target):
        is_last = source.parent.name == "new" and source.name == "config.json"
        return (interrupt if is_last else rename)(source, target)

    nm.convert(model, quantize="nvfp4")
    with monkeypatch.context() as patch:
        if failing == "a shard":
            patch.setattr("narrowmm._checkpoint.writing.writer.save_file", interrupt)
        else:
            patch.setattr(pathlib.Path, "rename", fail_last)
        for folder in (tmp_path, tmp_path / "new/folder"):
            with pytest.raises(KeyboardInterrupt):
                model.save_pretrained(folder)
    assert contents(tmp_path) == before
    model.save_pretrained(tmp_path)
    assert {name for name in contents(tmp_path) if "model" in name} == {"model.safetensors"}
    assert contents(tmp_path)["tokenizer.json"] == b"{}"


def test_a_model_that_would_not_open_again_is_not_saved(tmp_path):
    model = nm.convert(build("qwen3"), quantize="nvfp4")
    model.value_head = torch.nn.Linear(4, 1)
    with pytest.raises(ValueError, match=r"could not be opened again.*value_head"):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_the_command_writes_what_load_and_save_would(family, tmp_path, device):
    source, out = tmp_path / "source", tmp_path / "out"
    build(family).save_pretrained(source)
    (source / "tokenizer.json").write_text("{}")
    options = ["--skip", "0", "--max-shard-size", "200KB", "--device", device]
    assert main(["quantize", str(source), str(out), "--format", "nvfp4", *options]) == 0
    model = load(source, device=device, quantize="nvfp4", skip=[0])
    assert_same_model(load(out, device=device), model)
    model.save_pretrained(tmp_path / "saved")
    assert contents(out)["tokenizer.json"] == contents(tmp_path / "saved")["tokenizer.json"]
    gate, up, _ = moe_block(model).experts.layer.weights()
    assert torch.equal(gate.global_scale, up.global_scale)  # vLLM keeps only one of them


def test_the_command_spares_its_source_and_says_why_it_refuses(tmp_path, capsys):
    source, out = str(tmp_path / "source"), str(tmp_path / "out")
    build("qwen3").save_pretrained(source)
    assert main(["quantize", source, out, "--format", "fp8_row", "--device", "cpu"]) == 0
    for arguments, message in (
        ([source, source], "the model's own folder"),
        ([out, source], "already quantised"),
        ([source, out, "--skip", "5"], "--skip is [5]"),
        ([source, out, "--group-size", "64"], "group_size has no effect"),
    ):
        assert main(["quantize", *arguments, "--format", "nvfp4"]) == 2
        assert message in capsys.readouterr().err


def test_a_layer_that_was_put_in_by_hand_is_not_saved(tmp_path):
    model = build("qwen3")
    attention = model.model.layers[0].self_attn
    attention.q_proj = nm.Linear(nm.quantize(attention.q_proj.weight, "fp8_row"))
    with pytest.raises(ValueError, match=r"q_proj is a narrowmm\.Linear"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="q_proj"):
        nm.convert(model).save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


def test_linear_layers_with_the_names_of_fused_experts_are_saved(tmp_path):
    sizes = {"num_local_experts": 4, "intermediate_size": 32, "shared_intermediate_size": 32}
    model = build("granitemoehybrid", layer_types=["attention"] * 2, **sizes)
    nm.convert(model, quantize="int8", linear=True).save_pretrained(tmp_path)
    assert_same_model(load(tmp_path, device="cpu"), model)


def test_a_cached_tokenizer_is_copied_whole_offline(tmp_path, monkeypatch):
    snapshot, model = tmp_path / "commit", nm.convert(build("qwen3"))
    snapshot.mkdir()
    for name in ("config.json", "merges.txt", "tokenizer.json"):
        (snapshot / name).write_text("{}")

    def download(source, name, **options):
        if not (snapshot / name).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")
        return snapshot / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    model.name_or_path = "owner/model"
    model.save_pretrained(tmp_path / "saved")
    assert {"merges.txt", "tokenizer.json"} < {p.name for p in (tmp_path / "saved").iterdir()}


def test_linear_layers_that_engines_join_share_a_global_scale(tmp_path):
    model = build("qwen3")
    weight = model.model.layers[0].self_attn.k_proj.weight.mul_(5)
    expected = nm.quantize(weight, "nvfp4").global_scale
    model.save_pretrained(tmp_path)
    options = {"quantize": "nvfp4", "linear": True, "search": False}
    for each in (load(tmp_path, device="cpu", **options), nm.convert(model, **options)):
        state = each.model.layers[0].self_attn.state_dict()
        shared = [state[f"{name}_proj.weight_global_scale"] == expected for name in "qkvo"]
        assert shared == [True, True, True, False]


def test_a_tokenizer_file_that_the_hub_withholds_is_named_and_costs_no_other(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    snapshot = repository / "snapshots" / ("a" * 40)
    build("qwen3").save_pretrained(snapshot)
    cached = huggingface_hub.hf_hub_download

    def download(source, name, **options):
        if name == "chat_template.jinja":
            raise huggingface_hub.errors.HfHubHTTPError("withheld", response=mock.Mock())
        return cached(source, name, **options)

    hub = {"cache_dir": tmp_path, "revision": snapshot.name, "local_files_only": True}
    model = load("someone/tiny", device="cpu", **hub)
    with pytest.warns(UserWarning, match="the tokenizer could not be fetched from someone/tiny"):
        model.save_pretrained(tmp_path / "bare")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (snapshot / name).write_text("{}")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.warns(UserWarning, match=r"chat_template\.jinja could not be fetched"):
        model.save_pretrained(tmp_path / "saved")
    assert {"tokenizer.json", "tokenizer_config.json"} < contents(tmp_path / "saved").keys()


def test_the_command_copies_the_code_of_a_model_on_the_hub(tmp_path, monkeypatch):
    snapshot = tmp_path / "commit"
    build("qwen3").save_pretrained(snapshot)
    (snapshot / "tokenizer_config.json").write_text(json.dumps({"auto_map": {}}))
    (snapshot / "tokenization.py").write_text("")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, **__: snapshot / name)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: contents(snapshot))
    out = tmp_path / "out"
    assert main(["quantize", "someone/tiny", str(out), "--format=int8", "--device=cpu"]) == 0
    assert "tokenization.py" in contents(out)
