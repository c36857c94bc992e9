"""The whole of vLLM on a GPU, with torch.compile and CUDA graphs, against stock vLLM."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from vllm_on_gpu import PROMPT

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="run scripts/test-engines"),
]

NEAR, FAR = 0.03, 0.09  # in the median: rounding, and other experts
SCHEMES = ("mxfp4", "fp8")  # which reload directly and layerwise
# vllm_layers.py sets these.
FOR_CPU_TESTS = ("TRITON_INTERPRET", "VLLM_DISABLED_KERNELS", "VLLM_USE_FUSED_MOE_GROUPED_TOPK")


class Runs:
    def __init__(self, folder):
        self.folder = folder

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def __call__(self, name, key):
        file = self.folder / f"{name}.json"
        result = json.loads(file.read_text()) if file.exists() else {}
        assert key in result, self.log(name)[-4000:]
        return result[key]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("engines"), Path(__file__).with_name("vllm_on_gpu.py")
    settings = {name: value for name, value in os.environ.items() if name not in FOR_CPU_TESTS}
    subprocess.run([sys.executable, script, folder], env=settings, check=True)
    return Runs(folder)


def distance(first, second):
    """The median, as a near tie in the router changes a few tokens by much."""
    return (torch.tensor(first) - torch.tensor(second)).abs().median()


def assert_decodes_as_it_prefills(answers):
    """Decoding replays a CUDA graph, on other kernels."""
    for decoded, prefilled in zip(answers["decoded"], answers["prefilled"], strict=True):
        assert distance(decoded, prefilled) < NEAR


@pytest.mark.parametrize("scheme", SCHEMES)
def test_log_probabilities_are_stock_vllms(runs, scheme):
    ours, stock = runs(scheme, "first"), runs(f"{scheme}.stock", "first")
    for line in ("from its own logits", "weights at up to", "Graph capturing finished"):
        assert line in runs.log(scheme)
    assert distance(ours["prompt"], stock["prompt"]) < NEAR
    assert_decodes_as_it_prefills(ours)
    assert_decodes_as_it_prefills(runs(scheme, "padded"))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_reload_reaches_the_captured_graphs(runs, scheme):
    ours = runs(scheme, "reloaded")
    assert distance(ours["prompt"], runs(scheme, "first")["prompt"]) > FAR
    assert distance(ours["prompt"], runs(f"{scheme}.stock", "reloaded")["prompt"]) < NEAR
    assert_decodes_as_it_prefills(ours)


@pytest.mark.parametrize("state", ["woken", "woken empty"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_sleep_changes_no_bit(runs, scheme, state):
    assert runs(scheme, state) == runs(scheme, "first")


def test_batch_invariance(runs):
    alone, together = runs("invariant", "alone"), runs("invariant", "together")
    assert "serving UnquantizedFusedMoEMethod" in runs.log("invariant")
    assert {key: rows[0] for key, rows in together.items()} == {k: v[0] for k, v in alone.items()}


@pytest.mark.parametrize("batch", ["none", "mixed", "swapped"])
def test_two_adapters_on_experts_in_one_batch(runs, batch):
    ours, stock = runs("adapters", batch), runs("adapters.stock", batch)
    assert "serving Fp8MoEMethod" in runs.log("adapters")
    for place, row in enumerate(ours["prompt"]):
        assert distance(row, stock["prompt"][place]) < NEAR
        for other in {"none", "mixed", "swapped"} - {batch}:
            apart = distance(row, runs("adapters", other)["prompt"][place])
            assert apart < NEAR if place == 1 else apart > FAR  # the second never has an adapter
    assert_decodes_as_it_prefills(ours)


def test_a_server_answers_over_http(runs):
    answer = runs("server", "answer")
    assert "serving GptOssMxfp4MoEMethod" in runs.log("server")
    assert answer["usage"]["completion_tokens"] == 4
    rows = zip(PROMPT[1:], answer["choices"][0]["prompt_logprobs"][1:], strict=True)
    ours = [row[str(token)]["logprob"] for token, row in rows]
    assert distance([ours], runs("mxfp4.stock", "first")["prompt"]) < NEAR
