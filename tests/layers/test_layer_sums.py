"""The ways in which a layer adds up its experts' outputs."""

import pytest
import torch

import narrowmm as nm
from checks import LAYER_BOUND, assert_rows_close, assert_same_bits, capture
from problems import BF16, FP8_BLOCK, INT4, Layer, Pair, skewed_logits, token_counts

HIDDEN = 1640  # six slabs of 256 columns, and a ragged one
each_pair = pytest.mark.parametrize("pair", [BF16, INT4, FP8_BLOCK], ids=str)


def wide(device, pair, **options):
    hidden = HIDDEN + -HIDDEN % 16 if pair.act_format else HIDDEN
    options = {"experts": 16, "top_k": 9, "num_experts": 20, "expert_offset": 2} | options
    return Layer(device, pair, hidden=hidden, intermediate=128, **options)


def unsplit_config(layer, tokens):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper sums within its second GEMM")
    return next(name for name in layer.moe.configs(tokens) if name.endswith(("k1", "k1f")))


@each_pair
@pytest.mark.parametrize("biases", [False, True])
def test_fast_sum_keeps_the_bound(device, pair, biases):
    layer = Layer(device, pair, hidden=256, intermediate=128, top_k=8, biases=biases, fast_sum=True)
    for tokens in token_counts(device, cpu=(3,)):
        x, logits = layer.tokens(tokens), layer.logits(tokens)
        layer.check(x, logits)
        in_place = x.clone()
        layer.moe(in_place, logits, out=in_place)
        layer.assert_right(in_place, x, **layer.route(logits))


def test_fast_sum_never_adds_in_fp16(device):
    gate, up, down = torch.zeros(3, 2, 128, 128, dtype=torch.float16, device=device)
    gate[:, 0, 0], up[:, 0, 0], down[0, 0, 0], down[1, 0, 0] = 32, 64, 1025, -1024
    x = torch.eye(128, dtype=torch.float16, device=device)[[0] * 200]
    ids = torch.tensor([[0, 1]] * 200, device=device)
    got = nm.MoE(gate, up, down, fast_sum=True)(x, ids=ids, weights=torch.ones_like(ids).float())
    assert (got[:, 0] == 2048).all()


def test_fast_sum_is_refused_with_batch_invariant(device):
    with pytest.raises(ValueError, match="batch_invariant cannot be kept with fast_sum"):
        Layer(device, fast_sum=True, batch_invariant=True)


@pytest.mark.gpu
@each_pair
@pytest.mark.parametrize("tokens", [19, 1500])
def test_atomics_slab_by_slab(pair, tokens):
    layer = wide("cuda", pair, fast_sum=True, output_scale=2.5)
    x, logits = layer.tokens(tokens), skewed_logits(tokens, 20, "cuda")
    padding = torch.arange(tokens, device="cuda") % 5 == 0
    config = unsplit_config(layer, tokens)
    want = layer.run(x, logits, padding=padding, config=config + "+apart")
    for name in ("a1", "a512", "a9999"):
        got = layer.run(x, logits, padding=padding, config=f"{config}+{name}")
        assert_rows_close(got, want, 0.75 * LAYER_BOUND, name)


@pytest.mark.gpu
@pytest.mark.parametrize("pair", [BF16, INT4, FP8_BLOCK, Pair("fp8_row", "fp8_row")], ids=str)
@pytest.mark.parametrize(("tokens", "max_sms"), [(130, None), (1500, None), (300, 3)])
def test_a_ring_gives_the_usual_bits(pair, tokens, max_sms):
    layer = wide("cuda", pair, max_sms=max_sms, biases=pair == INT4)
    x, logits = layer.tokens(tokens), skewed_logits(tokens, 20, "cuda")
    config = unsplit_config(layer, tokens)
    want = layer.check(x, logits, config=config + "+apart")
    for name in ("r1d2", "r256d3", "r512d2"):
        assert_same_bits(layer.run(x, logits, config=f"{config}+{name}"), want, name)
    options = {"config": config + "+r256d3"}
    graph, got = capture(lambda: layer.moe(x, logits, **options))
    for _ in range(20):
        graph.replay()
        assert_same_bits(got, want)
    nowhere = torch.full((tokens, 9), -1, device="cuda")
    assert not layer.run(x, ids=nowhere, weights=torch.ones_like(nowhere).float(), **options).any()
    assert_same_bits(layer.moe(x, logits, out=x, **options), want)
