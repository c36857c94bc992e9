"""The layer against the oracle: every format, token count, shape and routing pattern."""

import pytest
import torch

from checks import assert_same_bits
from problems import (
    ALL_PAIRS,
    COMMON_PAIRS,
    FP8_BLOCK,
    INT4,
    MAINLOOP_PAIRS,
    NVFP4,
    QUANTIZED_PAIRS,
    Layer,
    Pair,
    random_tokens,
    random_weights,
    skewed_logits,
    token_counts,
)


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("pair", ALL_PAIRS, ids=str)
def test_every_format(device, pair, tokens):
    Layer(device, pair).check_tokens(tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("pair", [pair for pair in ALL_PAIRS if pair not in COMMON_PAIRS], ids=str)
def test_every_format_at_4096_tokens(pair):
    layer = Layer("cuda", pair)
    layer.check(layer.tokens(4096), skewed_logits(4096, 8, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 8, 64, 200, 700, 4096])
@pytest.mark.parametrize("pair", COMMON_PAIRS, ids=str)
def test_token_counts(pair, tokens):
    layer = Layer("cuda", pair)
    layer.check_tokens(tokens)
    layer.check(layer.tokens(tokens), skewed_logits(tokens, 8, "cuda"))


@pytest.mark.parametrize("pair", COMMON_PAIRS, ids=str)
def test_skewed_routing_and_empty_experts(device, pair):
    layer = Layer(device, pair)
    for tokens in token_counts(device, cpu=(70,), cuda=(19, 700)):
        x = layer.tokens(tokens)
        layer.check(x, skewed_logits(tokens, 8, device))
        only_the_last = torch.full((tokens, 2), 7, dtype=torch.int32, device=device)
        layer.check(x, ids=only_the_last, weights=torch.rand(tokens, 2, device=device))


@pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)
def test_row_counts_around_every_tile_size(device, pair):
    sizes = (8, 16) if device == "cpu" else (8, 16, 32, 64, 128, 256)
    counts = torch.tensor([size + step for size in sizes for step in (-1, 0, 1)] + [0, 1])
    ids = torch.repeat_interleave(counts)[torch.randperm(int(counts.sum())), None].int().to(device)
    layer = Layer(device, pair, experts=len(counts), top_k=1)
    layer.check(layer.tokens(len(ids)), ids=ids, weights=torch.rand(ids.shape, device=device) + 0.5)


@pytest.mark.parametrize("pair", COMMON_PAIRS, ids=str)
@pytest.mark.parametrize(("hidden", "intermediate"), [(2880, 192), (192, 2880)])
def test_real_sizes_that_fill_no_tile(device, pair, hidden, intermediate):
    layer = Layer(device, pair, experts=3, hidden=hidden, intermediate=intermediate)
    for tokens in token_counts(device, cpu=(5,), cuda=(1, 300)):
        layer.check_tokens(tokens)


@pytest.mark.parametrize("pair", dict.fromkeys(COMMON_PAIRS + QUANTIZED_PAIRS), ids=str)
def test_any_size_that_the_format_can_store(device, pair):
    step = pair.k_step
    hidden, intermediate = ((size // step | 1) * step for size in (203, 77))
    layer = Layer(device, pair, hidden=hidden, intermediate=intermediate)
    for tokens in token_counts(device, cuda=(19, 700) if pair in MAINLOOP_PAIRS else (19,)):
        layer.check_tokens(tokens)


@pytest.mark.parametrize("pair", COMMON_PAIRS, ids=str)
def test_the_smallest_sizes(device, pair):
    size = max(pair.k_step, 8)
    Layer(device, pair, experts=1, top_k=1, hidden=size, intermediate=size).check_tokens(3)


@pytest.mark.parametrize("group_size", [64, 128])
def test_int4_group_sizes(device, group_size):
    matrices = [
        random_weights(4, *size, format="int4", device=device, group_size=group_size)
        for size in ((704, 192), (704, 192), (192, 704))
    ]
    Layer(device, INT4, matrices=matrices).check_tokens(19)


def test_1024_experts_and_top_16(device):
    layer = Layer(device, NVFP4, experts=1024, top_k=16, hidden=64, intermediate=32)
    for tokens in token_counts(device, cpu=(1, 5), cuda=(1, 300)):
        layer.check_tokens(tokens)


@pytest.mark.parametrize("pair", [Pair("fp8", "fp8"), Pair("nvfp4", "nvfp4")], ids=str)
def test_calibrated_scales(device, pair):
    largest = 448 if pair.tokens == "fp8" else 2688
    per_expert = torch.linspace(200, 500, 8, device=device) / largest
    layer = Layer(device, pair, input_scale=20 / largest, intermediate_scale=per_expert)
    for tokens in token_counts(device):
        layer.check_tokens(tokens)


@pytest.mark.parametrize("pair", [Pair("fp8_row", "fp8_row"), Pair("fp8_row", "mxfp4")], ids=str)
def test_fast_accum(device, pair):
    layer = Layer(device, pair, fast_accum=True)
    for tokens in token_counts(device, cuda=(19, 4096)):
        layer.check_tokens(tokens)


@pytest.mark.parametrize("pair", [FP8_BLOCK, Pair("mxfp8", "mxfp4")], ids=str)
def test_input_that_is_already_quantised(device, pair):
    layer = Layer(device, pair)
    for tokens in token_counts(device):
        x = random_tokens(tokens, layer.hidden, format=pair.tokens, device=device)
        layer.check(x, layer.logits(tokens))


def test_output_types_and_output_over_input(device):
    layer = Layer(device, NVFP4)
    for tokens in token_counts(device):
        x, logits = layer.tokens(tokens), layer.logits(tokens)
        want = layer.check(x, logits)
        assert_same_bits(layer.moe(x, logits), want)
        for dtype in (torch.float32, torch.float16):
            got = layer.moe(x, logits, out_dtype=dtype)
            assert got.dtype == dtype
            layer.assert_right(got, x, **layer.route(logits))
        assert layer.moe(x, logits, out=x).data_ptr() == x.data_ptr()
        assert_same_bits(x, want)
