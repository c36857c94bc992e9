"""The same call gives the same bits; with batch_invariant, so does the same token in any batch."""

import pytest
import torch

import narrowmm as nm
from checks import assert_same_bits
from problems import (
    COMMON_PAIRS,
    MAINLOOP_PAIRS,
    NVFP4,
    Layer,
    Pair,
    random_tokens,
    random_weights,
    token_counts,
)

INVARIANT_PAIRS = [
    *COMMON_PAIRS,
    Pair("fp8", "fp8"),
    Pair("fp8_row", "mxfp4"),
    Pair("nvfp4", "nvfp4"),
]


def batch_sizes(device):
    return token_counts(device, cpu=(1, 2, 7, 70), cuda=(1, 3, 19, 200, 4096))


@pytest.mark.parametrize("pair", COMMON_PAIRS, ids=str)
def test_reruns_give_the_same_bits(device, pair):
    layer = Layer(device, pair, hidden=384 if device == "cpu" else 2048, top_k=4)
    for tokens in token_counts(device, cpu=(1, 64), cuda=(1, 64, 4096)):
        x, logits = layer.tokens(tokens), layer.logits(tokens)
        runs = torch.stack([layer.moe(x, logits) for _ in range(3 if device == "cpu" else 20)])
        assert_same_bits(runs, layer.run(x, logits).expand_as(runs), f"{tokens} tokens")


@pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)
def test_cpu_bits_do_not_depend_on_the_thread_count(pair):
    layer = Layer("cpu", pair)
    x, logits = layer.tokens(40), layer.logits(40)
    want, threads = layer.run(x, logits), torch.get_num_threads()
    torch.set_num_threads(threads + 2)
    try:
        assert_same_bits(layer.run(x, logits), want)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("pair", INVARIANT_PAIRS, ids=str)
def test_a_batch_invariant_layer(device, pair):
    hidden = 384 if device == "cpu" else 2048  # long enough that few tokens would split K
    layer = Layer(device, pair, hidden=hidden, top_k=3, biases=True, batch_invariant=True)
    *sizes, most = batch_sizes(device)
    x, logits = layer.tokens(most), layer.logits(most)
    want = layer.check(x, logits)
    for size in sizes:
        rows = torch.randperm(most, device=device)[:size]
        ids = layer.route(logits[rows])["ids"]
        got = layer.run(x[rows], logits[rows])
        assert_same_bits(got, want[rows], layer.describe(x[rows], ids))


@pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)
def test_a_batch_invariant_gemm(device, pair):
    *sizes, most = batch_sizes(device)
    x = random_tokens(most, 4096, format=pair.tokens, device=device)
    w = nm.pack(random_weights(128, 4096, format=pair.weights, device=device))
    options = {"batch_invariant": True, "out_dtype": torch.float32}
    want = nm.gemm(x, w, **options)
    for size in sizes:
        assert_same_bits(nm.gemm(x[-size:], w, **options), want[-size:], f"{size} tokens")


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)
def test_no_config_or_sm_limit_changes_batch_invariant_bits(pair):
    """A tuning file can only choose among the valid configs."""
    x = random_tokens(19, 4096, format=pair.tokens, device="cuda")
    w = nm.pack(random_weights(128, 4096, format=pair.weights, device="cuda"))
    options = {"batch_invariant": True, "out_dtype": torch.float32}
    want = nm.gemm(x, w, **options)
    assert_same_bits(nm.gemm(x, w, max_sms=16, **options), want)
    configs = nm.stages.gemm_configs(x, w, **options)
    for config in configs[:: max(1, len(configs) // 4)]:
        assert_same_bits(nm.gemm(x, w, config=config, **options), want, config)


@pytest.mark.gpu
@pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_the_order_of_tiles_changes_no_bits(pair, masked):
    """Blocks draw tiles as they come, and the second GEMM takes rows while the first still runs."""
    shape = {"experts": 24, "hidden": 1024, "intermediate": 768, "batch_invariant": True}
    plain = Layer("cuda", pair, dependent_launch=False, **shape)
    x, logits = plain.tokens(24 * 200), plain.logits(24 * 200)
    counts = torch.randint(0, 201, (24,), dtype=torch.int32, device="cuda")

    def run(layer):
        if not masked:
            return layer.run(x, logits)
        out = layer.run(x.view(24, 200, -1), rows=counts)
        return out[torch.arange(200, device="cuda") < counts[:, None]]

    want = run(plain)
    for max_sms in (1, 7, None):
        layer = Layer("cuda", pair, matrices=plain.matrices, max_sms=max_sms, **shape)
        for _ in range(5):
            assert_same_bits(run(layer), want, f"max_sms={max_sms}")


@pytest.mark.gpu
def test_dependent_launch_changes_no_bits():
    layer = Layer("cuda", NVFP4)
    plain = Layer("cuda", NVFP4, matrices=layer.matrices, dependent_launch=False)
    for tokens in token_counts("cuda"):
        x, logits = layer.tokens(tokens), layer.logits(tokens)
        assert_same_bits(layer.run(x, logits), plain.run(x, logits))
