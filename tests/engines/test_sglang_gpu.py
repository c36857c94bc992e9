"""SGLang's server on a GPU, with CUDA graphs, against the same server without narrowmm.

NARROWMM_TEST_SGLANG_FLAGS gives both further flags, such as another attention backend.
"""

import importlib.util
import json
import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from sglang_server import Server

sys.path.append(str(Path(__file__).parents[2] / "bench"))

from random_models import MODELS

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("sgl_kernel"), reason="needs SGLang's kernels"),
]

NAMES = {"gpt-oss-20b": "Mxfp4MoEMethod", "qwen3-30b-a3b-fp8": "Fp8MoEMethod"}
NEAR, FAR = 0.03, 0.09  # in the median: rounding, and other experts
VOCABULARY, CONTEXT, STEPS = 1024, 224, 32
FLAGS = """--disable-radix-cache --sleep-on-idle --max-total-tokens 8192 --context-length 4608
    --chunked-prefill-size 4096 --max-prefill-tokens 4096 --max-running-requests 8
    --mem-fraction-static 0.99 --cuda-graph-bs-decode 1 8 --cuda-graph-bs-prefill 256 2048 """


def write(model, folder):
    """Two checkpoints, which differ only in their experts and routers."""
    first, other = (dict(model.tensors(torch.device("cuda"), seed)) for seed in (0, 1))
    second = first | {name: each for name, each in other.items() if ".mlp." in name}
    for name, tensors in (("first", first), ("second", second)):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(model.config()))
        save_file({key: t.cpu() for key, t in tensors.items()}, folder / name / "model.safetensors")


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """For each model: its folder, narrowmm's server and the stock one. All start side by side."""
    flags, started = FLAGS + os.environ.get("NARROWMM_TEST_SGLANG_FLAGS", ""), {}
    with ExitStack() as stack:
        for name in NAMES:
            folder = tmp_path_factory.mktemp(name)
            write(replace(MODELS[name], layers=2, experts=16, vocabulary=VOCABULARY), folder)
            started[name] = [folder]
            for backend in ("narrowmm", "auto"):
                chosen = f"{flags} --moe-runner-backend {backend}"
                server = Server(folder / "first", folder / backend, chosen)
                started[name].append(stack.enter_context(server))
        yield started


def decode(server, batch):
    """The sequences, and the log-probabilities of their new tokens."""
    generator = torch.Generator().manual_seed(batch)
    prompts = torch.randint(VOCABULARY, (batch, CONTEXT), generator=generator).tolist()
    rows = [each["meta_info"]["output_token_logprobs"] for each in server.generate(prompts, STEPS)]
    sequences = [old + [new[1] for new in row] for old, row in zip(prompts, rows, strict=True)]
    return sequences, torch.tensor([[new[0] for new in row] for row in rows])


def score(server, sequences):
    """The log-probability of each token but the first, from a prefill."""
    answers = server.generate(sequences, 1, logprob_start_len=0)
    rows = [each["meta_info"]["input_token_logprobs"][1:] for each in answers]
    return torch.tensor([[token[0] for token in row] for row in rows])


def distance(first, second):
    """Of the worst sequence. The median, as a near tie in the router changes a token by much."""
    result = (first - second).abs().median(1).values.max()
    print(f"log-probabilities differ by {result:.4f}")
    return result


@pytest.mark.parametrize("batch", [1, 7], ids=["whole graph", "padded graph"])
@pytest.mark.parametrize("name", NAMES)
def test_decoding_and_prefill_give_stock_sglangs_log_probabilities(servers, name, batch):
    _, ours, stock = servers[name]
    sequences, decoded = decode(ours, batch)
    assert f"serving {NAMES[name]}, with its router" in ours.log()
    assert "Capture target decode CUDA graph end" in ours.log()
    want = score(stock, sequences)
    assert "narrowmm:" not in stock.log()
    assert distance(decoded, want[:, -STEPS:]) < NEAR
    assert distance(score(ours, sequences), want) < NEAR


@pytest.mark.parametrize("name", NAMES)
def test_an_update_reaches_the_captured_graphs(servers, name):
    folder, ours, stock = servers[name]
    sequences, before = decode(ours, 1)
    ours.update(folder / "second")
    others, decoded = decode(ours, 1)
    assert distance(decoded, score(ours, others)[:, -STEPS:]) < NEAR
    assert distance(decoded, score(stock, others)[:, -STEPS:]) > FAR
    ours.update(folder / "first")
    again, after = decode(ours, 1)
    assert again == sequences
    assert torch.equal(after, before)
