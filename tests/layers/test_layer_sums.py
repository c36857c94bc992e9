"""The ways in which a layer adds up its experts' outputs."""

import pytest
import torch

import narrowmm as nm
from checks import LAYER_BOUND, assert_rows_close
from problems import BF16, FP8_BLOCK, INT4, Layer, skewed_logits, token_counts

each_pair = pytest.mark.parametrize("pair", [BF16, INT4, FP8_BLOCK], ids=str)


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
@pytest.mark.parametrize("tokens", [19, 1500, 4200])
def test_atomics_in_one_slab_and_in_several_with_a_ragged_last(pair, tokens, hopper):
    hidden = 1648 if pair.act_format else 1640
    options = {"experts": 16, "top_k": 9, "num_experts": 20, "expert_offset": 2}
    layers = []
    for fast_sum in (False, True):
        torch.manual_seed(0)
        sizes = {"hidden": hidden, "intermediate": 128}
        layers.append(Layer("cuda", pair, **sizes, **options, output_scale=2.5, fast_sum=fast_sum))
    x, logits = layers[0].tokens(tokens), skewed_logits(tokens, 20, "cuda")
    padding = torch.arange(tokens, device="cuda") % 5 == 0
    config = next(name for name in layers[0].moe.configs(tokens) if name.endswith(("k1", "k1f")))
    want, got = (layer.run(x, logits, padding=padding, config=config) for layer in layers)
    assert_rows_close(got, want, 0.75 * LAYER_BOUND)
    assert not torch.equal(got, want), "the usual sum ran"


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "tokens"), [(1024, 400), (1080, 400), (1088, 5000)])
def test_discarded_rows_are_never_missed(hidden, tokens, hopper):
    layer = Layer("cuda", BF16, hidden=hidden, intermediate=64, experts=8, top_k=4)
    x, logits = layer.tokens(tokens), layer.logits(tokens)
    first = layer.check(x, logits)
    for _ in range(20):
        assert torch.equal(layer.run(x, logits), first)
