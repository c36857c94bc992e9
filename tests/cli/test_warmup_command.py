"""`narrowmm warmup`, which compiles for an H100 whether or not there is one."""

import os
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open

import narrowmm as nm
from narrowmm._cli import main
from producers import deepseek_fp8, gpt_oss_mxfp4
from tiny_models import build

RUN_A_SHARE = """
import sys, torch, narrowmm as nm
layer = nm.MoE.from_checkpoint(sys.argv[1], layer=1, device="cuda", tp=(1, 2))
for count in (1, 8):
    layer(torch.randn(count, 128, device="cuda").bfloat16(), out_dtype=torch.float32).cpu()
"""


@pytest.fixture
def warmed(monkeypatch):
    """What each call of MoE.warmup was for, in place of compiling it."""
    calls = set()

    def record(layer, tokens, dtype=None, out_dtype=None):
        down = layer.weights()[2]
        assert down.device.type == "meta"
        calls.add((down.format, tuple(down.shape), down.column_phase, tokens, out_dtype))

    monkeypatch.setattr(nm.MoE, "warmup", record)
    return calls


def test_every_kind_of_rank_is_covered(tmp_path, warmed):
    deepseek_fp8(build("qwen3", moe_intermediate_size=256), tmp_path)
    assert main(["warmup", str(tmp_path), "--tp", "3", "--ep", "3", "--max-tokens", "40"]) == 0
    assert warmed == {
        ("fp8_block", (experts, 128, width), phase, 40, out_dtype)
        for experts in (2, 3)
        for width, phase in ((80, 0), (80, 80), (96, 32))
        for out_dtype in (None, torch.float32)
    }


def test_a_hub_model_needs_only_its_headers(tmp_path, warmed, monkeypatch):
    build("qwen3").save_pretrained(tmp_path)

    def download(name, file, revision):
        assert file.endswith(".json")
        if not (tmp_path / file).exists():
            raise EntryNotFoundError(file)
        return tmp_path / file

    def header(name, file, revision):
        with safe_open(tmp_path / file, "pt") as shard:
            parts = {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118
        tensors = {
            name: SimpleNamespace(dtype=part.get_dtype(), shape=part.get_shape())
            for name, part in parts.items()
        }
        return SimpleNamespace(tensors=tensors)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", header)
    monkeypatch.setattr(huggingface_hub, "file_exists", lambda *_, **__: True)
    assert main(["warmup", "owner/model", "--quantize", "nvfp4"]) == 0
    assert warmed == {("nvfp4", (8, 128, 96), 0, 8192, None)}


def test_every_part_of_a_block_is_covered(tmp_path, monkeypatch):
    sizes = {"n_routed_experts": 8, "moe_intermediate_size": 96, "moe_latent_size": 64}
    sizes |= {"moe_shared_expert_intermediate_size": 160, "layers_block_type": ["moe"] * 2}
    build("nemotron_h", **sizes).save_pretrained(tmp_path)
    calls = set()

    def record(layer, tokens, **options):
        for part in layer.modules():
            if isinstance(part, nm.MoE):
                calls.add((tuple(part.weights()[2].shape), tokens))

    monkeypatch.setattr(nm.MoE, "warmup", record)
    assert main(["warmup", str(tmp_path), "--ep", "2", "--max-tokens", "8"]) == 0
    assert calls == {((4, 64, 96), 8), ((4, 64, 96), 16), ((1, 128, 160), 8)}


def test_errors_are_one_line(tmp_path, capsys):
    assert main(["warmup", str(tmp_path)]) == 2
    assert capsys.readouterr().err == f"narrowmm warmup: {tmp_path} has no config.json\n"


@pytest.mark.slow
def test_the_cache_is_filled_without_a_gpu(tmp_path, device):
    gpt_oss_mxfp4(build("gpt_oss"), tmp_path)
    cache = tmp_path / "cache"
    # An emulated card has other kernels than the real one, for which the command compiles.
    environment = os.environ | {"NARROWMM_CACHE_DIR": str(cache), "NARROWMM_EMULATE": ""}
    command = [sys.executable, "-m", "narrowmm", "warmup", tmp_path, "--tp=2", "--max-tokens=8"]
    subprocess.run(command, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    entries = set(cache.glob("kernels/*"))
    assert len(entries) >= 3
    if device == "cuda":
        subprocess.run([sys.executable, "-c", RUN_A_SHARE, tmp_path], env=environment, check=True)
        assert set(cache.glob("kernels/*")) == entries
