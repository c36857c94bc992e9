"""A repeated call replays its launches, and a call that differs in anything does not."""

import pytest
import torch

import narrowmm as nm
import oracle
from checks import assert_rows_close, assert_same_bits, capture, poison
from problems import BF16, FP8_BLOCK, MAINLOOP_PAIRS, Layer, Pair, random_tokens, random_weights

REPEATS = 6  # a call is seen, then recorded, then replayed


def random(*shape, device):
    return torch.randn(shape, device=device).bfloat16()


def check_gemm(x, w, bound=5e-3, **options):
    """Keeps no result, so that the next one gets the same address."""
    want = oracle.gemm(x, w, options.get("bias"))
    for _ in range(REPEATS):
        got = nm.gemm(x, w, **options)
        assert_rows_close(got, want, bound)
        poison(got)
        del got


@pytest.mark.parametrize("rows", [8, 256])
@pytest.mark.parametrize("pair", [BF16, Pair("fp8", "fp8"), FP8_BLOCK], ids=str)
def test_a_gemm_reads_new_values_and_new_tensors(device, pair, rows):
    def draw():
        return random_tokens(rows, 512, format=pair.tokens, device=device)

    x, w = draw(), random_weights(256, 512, format=pair.weights, device=device)
    check_gemm(x, w)
    check_gemm(draw(), w)
    check_gemm(x, random_weights(256, 512, format=pair.weights, device=device))
    x.data.copy_(draw().data)
    if pair != BF16:
        (x.global_scale if x.scales is None else x.scales).mul_(2)
    check_gemm(x, w)


@pytest.mark.parametrize("rows", [8, 256])
def test_views_of_one_address_are_told_apart(device, rows):
    x, w = random(2 * rows, 256, device=device), random(256, 256, device=device)
    check_gemm(x[:rows], w)
    check_gemm(x[::2], w)
    check_gemm(x[:rows], w.T)
    check_gemm(x[: rows - 1], w)
    check_gemm(x[:rows].unflatten(0, (2, -1)), w)
    check_gemm(x[:rows], w, out_dtype=torch.float32)
    check_gemm(x[:rows], w, bias=w[0])
    with pytest.raises(ValueError, match="unsupported pair"):
        nm.gemm(x[:rows].view(torch.float16), w)


def test_an_input_that_needs_a_copy_is_copied_each_time(device):
    x, w = random(64, 8, device=device).T, random(32, 64, device=device)
    out = x.new_empty(8, 32)
    for _ in range(REPEATS):
        assert_rows_close(nm.gemm(x.normal_(), w, out=out), oracle.gemm(x, w), 5e-3)


def test_a_refused_call_is_refused_each_time(device):
    x, w = random(8, 64, device=device), random(64, 64, device=device)
    check_gemm(x, w, out=torch.empty_like(x))
    for _ in range(REPEATS):
        with pytest.raises(ValueError, match="overlaps"):
            nm.gemm(x, w, out=x)


@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)
def test_a_layer_reads_new_tokens_and_routing(device, pair, tokens):
    layer = Layer(device, pair)
    x, logits = layer.tokens(tokens), layer.logits(tokens)
    for _ in range(3):
        want = layer.check(x.copy_(layer.tokens(tokens)), logits.normal_())
        for _ in range(REPEATS):
            got = layer.moe(x, logits)
            assert_same_bits(got, want)
            poison(got)
            del got


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [8, 256])
def test_a_repeated_call_goes_to_the_current_stream(rows):
    x, w = random(rows, 256, device="cuda"), random(256, 256, device="cuda")
    out = torch.empty_like(x)
    workspace = x.new_empty(nm.stages.gemm_workspace_bytes(x, w), dtype=torch.uint8)
    check_gemm(x, w, out=out, workspace=workspace)
    for _ in range(REPEATS):
        graph, _ = capture(lambda: nm.gemm(x, w, out=out, workspace=workspace))
        x.normal_()
        graph.replay()
        assert_rows_close(out, oracle.gemm(x, w), 5e-3)
