"""MoE.from_checkpoint on 16-bit checkpoints that transformers saved."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import narrowmm as nm
from checks import LAYER_BOUND, assert_rows_close, assert_same_bits
from tiny_models import FAMILIES, block_output, build, edit_json, edit_tensors, moe_block, tokens


def read(folder, device="cpu", **options):
    return nm.MoE.from_checkpoint(folder, layer=1, device=device, **options)


def summed(folder, x, tp=1, ep=1, **options):
    shares = [{"tp": (t, tp), "ep": (e, ep)} for t in range(tp) for e in range(ep)]
    layers = [read(folder, x.device, **share, **options) for share in shares]
    return sum(layer(x, out_dtype=torch.float32) for layer in layers)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_output_of_transformers(family, device, tmp_path):
    model, x = build(family), tokens(device=device)
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_rows_close(read(tmp_path, device)(x), block_output(model, x), LAYER_BOUND)


@pytest.mark.parametrize("family", ["mixtral", "qwen3", "deepseek", "granite"])
def test_fused_names_read_like_the_original_ones(family, tmp_path):
    model = build(family)
    model.save_pretrained(tmp_path / "original")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert_same_bits(read(tmp_path / "fused")(tokens()), read(tmp_path / "original")(tokens()))


@pytest.mark.parametrize("family", ["deepseek", "llama4", "gpt_oss"])
@pytest.mark.parametrize(("tp", "ep"), [(3, 1), (1, 3), (2, 2)])
def test_shares_sum_to_the_layer(family, tp, ep, tmp_path):
    model, x = build(family), tokens()
    model.save_pretrained(tmp_path)
    assert_rows_close(summed(tmp_path, x, tp, ep), block_output(model, x), LAYER_BOUND)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4", "mxfp8", "fp8", "fp8_block"])
def test_quantising_while_loading_equals_quantising_afterwards(format, tmp_path):
    model = build("mixtral", intermediate_size=160)
    model.save_pretrained(tmp_path)
    experts = moe_block(model).experts
    plain = (*experts.gate_up_proj.chunk(2, dim=1), experts.down_proj)
    layer = read(tmp_path, quantize=format)
    assert layer.act_format == {"fp8": "fp8", "fp8_block": "fp8_group"}.get(format)
    for ours, theirs in zip(layer.weights(), plain, strict=True):
        assert_same_bits(ours.dequantize(), nm.quantize(theirs, format).dequantize())


@pytest.mark.parametrize("format", ["mxfp4", "int4", "fp8_block"])
def test_shares_that_cut_a_scale_block_sum_to_the_layer(format, device, tmp_path):
    build("deepseek", moe_intermediate_size=160).save_pretrained(tmp_path)
    x, options = tokens(device=device), {"quantize": format, "act_format": None}
    assert read(tmp_path, tp=(1, 3), **options).weights()[2].column_phase != 0
    whole = read(tmp_path, device, **options)(x)
    assert_rows_close(summed(tmp_path, x, tp=3, **options), whole, LAYER_BOUND)


def test_a_multimodal_checkpoint_reads_like_its_text_model(tmp_path):
    build("llama4").save_pretrained(tmp_path)
    expected = read(tmp_path)(tokens())
    config = {"model_type": "llama4", "hidden_size": 7}
    config["text_config"] = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))

    def nest(tensors):
        tensors |= {"language_model." + name: tensors.pop(name) for name in list(tensors)}
        tensors["vision_model.model.layers.1.mlp.fc1.weight"] = torch.ones(2, 2)

    edit_tensors(tmp_path, nest)
    assert_same_bits(read(tmp_path)(tokens()), expected)


def test_kimi_is_deepseek_by_another_name(tmp_path):
    model = build("kimi", routed_scaling_factor=2.827)
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", model_type="kimi_k2")
    assert_rows_close(read(tmp_path)(tokens()), block_output(model, tokens()), LAYER_BOUND)


def test_the_layer_does_not_depend_on_its_files_afterwards(tmp_path):
    build("gpt_oss").save_pretrained(tmp_path)
    layer = read(tmp_path)
    expected = layer(tokens())
    path = tmp_path / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same_bits(layer(tokens()), expected)


MEASURE_PEAK = """
import re, sys, narrowmm as nm
def kilobytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
def read(folder):
    return nm.MoE.from_checkpoint(folder, layer=0, device="cpu", **eval(sys.argv[3]))
read(sys.argv[1])
open("/proc/self/clear_refs", "w").write("5")
before = kilobytes("VmRSS")
read(sys.argv[2])
print((kilobytes("VmHWM") - before) * 1024)
"""


@pytest.mark.slow
@pytest.mark.parametrize("share", [{"tp": (1, 4)}, {"ep": (2, 4)}])
def test_peak_memory_is_under_twice_the_share(share, tmp_path):
    experts, hidden, width = 64, 1024, 1024
    build("granite").save_pretrained(tmp_path / "small")
    build("granite").config.save_pretrained(tmp_path)
    sizes = {"num_local_experts": experts, "hidden_size": hidden, "intermediate_size": width}
    edit_json(tmp_path / "config.json", **sizes)
    shapes = {
        "input_linear": (experts, 2 * width, hidden),
        "output_linear": (experts, hidden, width),
        "router.layer": (experts, hidden),
    }
    tensors = {
        f"model.layers.0.block_sparse_moe.{name}.weight": torch.ones(shape, dtype=torch.bfloat16)
        for name, shape in shapes.items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    command = [sys.executable, "-c", MEASURE_PEAK, tmp_path / "small", tmp_path, repr(share)]
    peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    share_bytes = sum(tensor.nbytes for tensor in tensors.values()) / 4
    assert 0.9 * share_bytes < peak < 2 * share_bytes
