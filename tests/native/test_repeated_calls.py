"""A call like an earlier one reuses its plan on its own memory, and any other call does not."""

import pytest
import torch
from torch.nn.functional import silu

import narrowmm as nm
import oracle
from checks import assert_rows_close, assert_same_bits, capture, poison
from problems import BF16, FP8_BLOCK, MAINLOOP_PAIRS, Layer, Pair, random_tokens, random_weights

REPEATS = 3
EVEN, ODD = slice(0, None, 2), slice(1, None, 2)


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


@pytest.mark.parametrize("rows", [8, 256])
def test_one_shape_at_every_alignment(device, rows):
    tokens, weights, biases = (random(300 * 256, device=device) for _ in range(3))
    for offset in (0, 128, 8, 1, 0, 129, 136):
        x = tokens[offset:][: rows * 256].view(rows, 256)
        w = weights[offset:][: 256 * 256].view(256, 256)
        check_gemm(x, w, bias=biases[offset:][:256])


def test_operands_may_share_memory_in_one_call_and_not_in_the_next(device):
    both, other = random(96, 128, device=device), random(64, 128, device=device)
    first, last = both[:64], both[32:]
    for x, w in [(first, first), (first, other), (first, last), (last, first), (other, last)]:
        check_gemm(x, w)


def test_gate_and_up_may_be_parts_of_one_matrix_or_of_two(device):
    x = random(40, 256, device=device)
    one, two = random(256, 256, device=device), random(256, 256, device=device)
    for gate, up in [(one, one), (one, two), (two, two), (two, one)]:
        for first, second in [(EVEN, ODD), (ODD, EVEN)]:
            got = nm.gemm(x, up[first], gate=gate[second], activation="swiglu")
            want = silu(oracle.gemm(x, gate[second])) * oracle.gemm(x, up[first])
            assert_rows_close(got, want, 5e-3)


@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)
def test_layers_of_one_shape_take_turns(device, pair, tokens):
    layers = [Layer(device, pair, biases=True) for _ in range(2)]
    for layer in layers * 2:
        x, logits = layer.tokens(tokens), layer.logits(tokens)
        want = layer.check(x, logits)
        assert_same_bits(layer.moe(x, logits), want)
        assert_same_bits(layer.moe(x, logits, out=torch.empty_like(x)), want)
        assert_same_bits(layer.moe(x, logits, out=x), want)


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


@pytest.mark.gpu
def test_an_empty_tensor_overlaps_no_other():
    x, w = random(8, 64, device="cuda"), random(32, 64, device="cuda")
    check_gemm(x, w, workspace=x.new_empty(0, 0, dtype=torch.uint8))
