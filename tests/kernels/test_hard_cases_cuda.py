"""Inputs on which other MoE and GEMM libraries have gone wrong: graphs, contexts and overlap."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import narrowmm as nm
import oracle
from checks import GEMM_BOUND, assert_rows_close, assert_same_bits, capture, is_poison, poison
from helper_kernels import checked, driver, late_copy
from problems import NVFP4, Layer, random_tokens, random_weights

pytestmark = pytest.mark.gpu


def test_a_large_eager_call_leaves_a_graph_valid():
    layer = Layer("cuda", NVFP4)
    x, logits = layer.tokens(1), layer.logits(1)
    layer.moe(x, logits)
    graph, out = capture(lambda: layer.moe(x, logits))
    layer.moe(layer.tokens(4096), layer.logits(4096))
    sizes = [2**power for power in range(9, 24)] * 4
    canaries = [poison(torch.empty(size, dtype=torch.uint8, device="cuda")) for size in sizes]
    logits.copy_(layer.logits(1))
    graph.replay()
    assert all(is_poison(canary) for canary in canaries)
    assert_same_bits(out, layer.check(x, logits))


def assert_waits_for_its_producer(call, live, versions, alternations):
    """`call` reads `live`, which the kernel before it overwrites long after signalling."""
    wants = []
    for version in versions:
        live.copy_(version)
        wants.append(call(dependent_launch=False))
    assert not torch.equal(*wants)
    late_copy(live, versions[1])
    mismatches = torch.zeros((), dtype=torch.int64, device="cuda")
    expected = torch.stack(wants * 50)

    def hundred_alternations():
        gots = []
        for version in versions * 50:
            late_copy(live, version)
            gots.append(call(dependent_launch=True))
        mismatches.add_((torch.stack(gots) != expected).sum())

    hundred_alternations()
    graph, _ = capture(hundred_alternations)
    for _ in range(alternations // 100):
        graph.replay()
    assert mismatches.item() == 0


def test_a_grouped_gemm_waits_for_late_counts():
    x = random_tokens(256, 256, format="bf16", device="cuda")
    w = nm.pack(random_weights(2, 128, 256, format="nvfp4", device="cuda"))
    counts = list(torch.tensor([[256, 0], [0, 256]], dtype=torch.int32, device="cuda"))
    rows = counts[0].clone()
    assert_waits_for_its_producer(
        lambda **options: nm.grouped_gemm(x, w, rows, **options), rows, counts, 10_000
    )


@pytest.mark.parametrize("late", ["x", "w"])
def test_a_dense_gemm_waits_for_late_operands(late):
    operands = {name: random_tokens(16, 256, format="bf16", device="cuda") for name in "xw"}
    versions = [operands[late].clone(), -operands[late]]
    assert_waits_for_its_producer(
        lambda **options: nm.gemm(*operands.values(), **options), operands[late], versions, 500
    )


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("late", ["x", "logits", "up", "down"])
def test_a_layer_waits_for_late_inputs(late, tokens):
    layer = Layer("cuda", experts=2, top_k=1, hidden=64, intermediate=64)
    operands = dict(zip(("gate", "up", "down"), layer.matrices, strict=True))
    operands |= {"x": layer.tokens(tokens), "logits": layer.logits(tokens)}
    versions = [operands[late].clone(), -operands[late]]

    def call(**options):
        return nm.fused_moe(**operands, routing=layer.moe.routing, **options)

    assert_waits_for_its_producer(call, operands[late], versions, 500)


@pytest.mark.slow
def test_tuned_buckets_serve_the_sizes_between_and_beyond(tmp_path):
    w = random_weights(256, 256, format="bf16", device="cuda")
    x = random_tokens(33, 256, format="bf16", device="cuda")
    with nm.autotune(file=tmp_path / "tuning.json", progress=False):
        for tokens in (16, 32):
            nm.gemm(x[:tokens], w)
    for tokens in (17, 24, 33):
        assert_rows_close(nm.gemm(x[:tokens], w), oracle.gemm(x[:tokens], w), GEMM_BOUND)


def test_a_thread_with_no_context():
    layer = Layer("cuda", NVFP4)
    x, logits = layer.tokens(19), layer.logits(19)
    want = layer.check(x, logits)
    buffers = {"out": poison(torch.empty_like(x))}
    buffers["workspace"] = x.new_empty(layer.moe.workspace_bytes(19), dtype=torch.uint8)

    def call():
        assert int(checked(driver().cuCtxGetCurrent())) == 0
        return layer.moe(x, logits, **buffers)

    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(call).result(), want)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu_than_the_current_one():
    layer = Layer("cuda:0", NVFP4)
    x, logits = layer.tokens(19), layer.logits(19)
    want = layer.check(x, logits)
    layer.moe.to("cuda:1")
    assert_same_bits(layer.moe(x.to("cuda:1"), logits.to("cuda:1")), want)
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="cuda:0"):
        layer.moe(x, logits.to("cuda:1"))


def test_mixed_devices_are_refused():
    layer = Layer("cuda", NVFP4)
    x, logits = layer.tokens(3), layer.logits(3)
    for arguments in ((x.cpu(), logits), (x, logits.cpu()), (x.cpu(), logits.cpu())):
        with pytest.raises(ValueError, match=r"(?s)(?=.*cpu)(?=.*cuda)"):
            layer.moe(*arguments)
