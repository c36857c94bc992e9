"""The scripts in examples/ that use models, run as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

from tiny_models import build

EXAMPLES = Path(__file__).parents[2] / "examples"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

pytestmark = pytest.mark.slow


def run(*command):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.check_output([sys.executable, *command], env=environment, text=True)


@pytest.fixture
def granite():
    if not os.environ.get("NARROWMM_TEST_DOWNLOADS"):
        pytest.skip(
            f"downloads {GRANITE} (2.7 GB) and takes minutes; set NARROWMM_TEST_DOWNLOADS=1"
        )
    try:
        huggingface_hub.snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")


def test_trained_layer(granite, tmp_path):
    script, file = EXAMPLES / "trained_layer.py", tmp_path / "layer.safetensors"
    run(script, "--layer=1", "--tokens=32", "--experts=8", "--save", file)
    lines = run(script, "--load", file, "--formats", "bf16", "fp8_block", "nvfp4").splitlines()
    errors = {line.split()[0]: float(line.split()[3]) for line in lines[2:]}
    assert errors["bf16"] < 0.01 < errors["fp8_block"] < errors["nvfp4"] < 0.2


def test_a_trained_model_generates_text(granite):
    output = run(EXAMPLES / "perplexity.py", "--tokens=16", "--formats=nvfp4")
    assert re.search(r"nvfp4 .* Paris", output)


def test_an_adapter_learns_as_it_does_in_transformers(granite):
    lines = run(EXAMPLES / "finetune.py", "--compare").splitlines()[2:]
    ours, theirs = ([float(line.split()[column]) for line in lines] for column in (1, 2))
    assert max(ours[-4:]) < min(ours[:4])
    assert ours == pytest.approx(theirs, abs=0.1)


def test_qwen3_speed():
    rows = [line.split() for line in run(EXAMPLES / "qwen3_speed.py", "--layers=1").splitlines()]
    errors = {row[2]: float(row[-1]) for row in rows if row[0] == "narrowmm,"}
    assert max(errors["place"], errors["bf16"]) < 0.01 < errors["nvfp4"] < 0.25


def test_parallel_layer_under_torchrun(tmp_path):
    build("qwen3").save_pretrained(tmp_path)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    output = run(*torchrun, "--nproc-per-node=2", EXAMPLES / "parallel_layer.py", tmp_path)
    errors = [float(error) for error in re.findall(r"differs by (\S+)", output)]
    assert len(errors) == 4
    assert max(errors) < 1e-2
