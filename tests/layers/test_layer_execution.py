"""How a layer runs: graphs, streams, host synchronisation, compilation and memory."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import narrowmm as nm
from checks import assert_same_bits, capture
from narrowmm._bench import RECIPES, MoeShape, build, select
from problems import COMMON_PAIRS, MAINLOOP_PAIRS, NVFP4, Layer, skewed_logits

BENCHMARK_LAYERS = {(cell.shape, cell.recipe.name) for cell in select(sets=["moe"])}


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 19, 700])
@pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)
def test_a_graph_replays_with_new_routing(pair, tokens):
    layer = Layer("cuda", pair)
    x, logits = layer.tokens(tokens), layer.logits(tokens)
    graph, out = capture(lambda: layer.moe(x, logits))
    for new_logits in (
        layer.logits(tokens),
        skewed_logits(tokens, 8, "cuda"),
        layer.logits(tokens),
    ):
        x.copy_(layer.tokens(tokens))
        logits.copy_(new_logits)
        graph.replay()
        assert_same_bits(out, layer.check(x, logits))


@pytest.mark.gpu
@pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)
def test_calls_queue_on_the_current_stream_without_waiting(pair):
    layer = Layer("cuda", pair)
    inputs = [(layer.tokens(tokens), layer.logits(tokens)) for tokens in (1, 19, 700)]
    wants = [layer.moe(x, logits) for x, logits in inputs]
    torch.cuda.synchronize()

    def run_on_copies(factor):
        return [layer.moe(x * factor, logits) for x, logits in inputs]

    with torch.cuda.stream(torch.cuda.Stream()):
        run_on_copies(-1)  # fills this stream's memory pool, with other values
        torch.cuda._sleep(500_000_000)  # about a quarter of a second
        sleeping = torch.cuda.current_stream().record_event()
        gots = run_on_copies(1)
        assert not sleeping.query(), "a call waited for the stream"
    torch.cuda.synchronize()
    for got, want in zip(gots, wants, strict=True):
        assert_same_bits(got, want)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)
@pytest.mark.parametrize("calls", ["after_warmup", "views_after_warmup"])
def test_nothing_compiles_or_loads_after_warmup(calls, pair):
    report = run_fresh_process(calls, *pair)
    assert report["before"] == report["after"]


def run_fresh_process(*arguments, **environment):
    command = [sys.executable, Path(__file__).parents[1] / "support/fresh_process.py", *arguments]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=180
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.gpu
@pytest.mark.slow
def test_a_second_context():
    pytest.importorskip("cuda.bindings.driver")
    assert run_fresh_process("second_context") == {"in it": True, "after it": True}


@pytest.mark.gpu
@pytest.mark.timing
def test_first_call_with_an_empty_and_a_warm_cache(tmp_path):
    environment = {"NARROWMM_CACHE_DIR": str(tmp_path / "cache"), "CUDA_CACHE_DISABLE": "1"}
    cold, warm = (run_fresh_process("first_calls", **environment) for _ in range(2))
    print(f"first calls in seconds: empty cache {cold}, warm cache {warm}")
    assert max(cold.values()) < 5, cold
    assert max(warm.values()) < 0.3, warm


@pytest.mark.parametrize(("shape", "recipe"), sorted(BENCHMARK_LAYERS, key=str), ids=str)
def test_a_layer_keeps_little_more_than_its_checkpoint(device, shape, recipe):
    if device == "cpu" and shape.hidden * shape.intermediate > 2**22:
        shape = MoeShape(**vars(shape) | {"intermediate": 128 + shape.intermediate % 128})
    shape = MoeShape(
        shape.name, 1, 1, 1, shape.hidden, shape.intermediate, "topk", shape.activation
    )

    def allocated_bytes():
        gc.collect()
        return torch.cuda.memory_stats()["requested_bytes.all.current"]

    if device == "cuda":
        torch.cuda.init()
        before = allocated_bytes()
    problem = build(shape, RECIPES[recipe], device)
    checkpoint_bytes = sum(part.nbytes for part in problem.weights + problem.biases)
    layer = problem.layer
    del problem
    if device == "cuda":
        kept_bytes = allocated_bytes() - before
    else:
        storages = [tensor.untyped_storage() for tensor in (*layer.buffers(), *layer.parameters())]
        kept_bytes = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    assert 0.99 * checkpoint_bytes <= kept_bytes <= 1.1 * checkpoint_bytes


@pytest.mark.parametrize("pair", COMMON_PAIRS, ids=str)
def test_scratch_grows_linearly_with_tokens(device, pair):
    layer = Layer(device, pair).moe
    sizes = [layer.workspace_bytes(tokens) for tokens in (0, 1, 3, 8, 9, 200, 4096, 40960)]
    assert sizes == sorted(sizes)
    assert sizes[-1] <= 11 * sizes[-2]


@pytest.mark.gpu
def test_scratch_comes_from_pytorch_and_goes_back():
    layer = Layer("cuda", NVFP4)
    x, logits = layer.tokens(4096), layer.logits(4096)
    out = torch.empty_like(x)
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    layer.moe(x, logits, out=out)
    scratch_bytes = torch.cuda.max_memory_allocated() - before
    assert 0 < scratch_bytes <= layer.moe.workspace_bytes(4096) + 2**21  # the allocator rounds up
    assert torch.cuda.memory_allocated() == before


def test_one_workspace_serves_every_smaller_batch(device):
    layer = Layer(device, NVFP4)
    counts = (1, 2, 8, 19) if device == "cpu" else (1, 2, 8, 19, 64, 200, 700)
    size_bytes = layer.moe.workspace_bytes(counts[-1])
    workspace = torch.empty(size_bytes + 1, dtype=torch.uint8, device=device)[1:]
    for tokens in counts + counts[::-1]:
        x, logits = layer.tokens(tokens), layer.logits(tokens)
        assert_same_bits(layer.moe(x, logits, workspace=workspace), layer.moe(x, logits))


def test_state_dict_has_the_checkpoint_layout_and_loads(device):
    first, second = Layer(device, NVFP4, biases=True), Layer(device, NVFP4, biases=True)
    assert isinstance(first.moe, torch.nn.Module) and isinstance(first.moe, nm.MoE)
    state = first.moe.state_dict()
    for matrix in first.matrices:
        same_shape = (t for t in state.values() if t.shape == matrix.data.shape)
        assert any(torch.equal(tensor, matrix.data) for tensor in same_shape)
    second.moe.load_state_dict(state)
    x, logits = first.tokens(19), first.logits(19)
    assert_same_bits(second.run(x, logits), first.check(x, logits))
