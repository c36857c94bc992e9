"""Routing methods, activations, biases and expert parallelism, against the oracle."""

import pytest
import torch

import narrowmm as nm
import oracle
from checks import LAYER_BOUND, assert_rows_close, assert_same_bits
from problems import BF16, COMMON_PAIRS, FP8_BLOCK, MAINLOOP_PAIRS, NVFP4, Layer, token_counts


def routing_options(method, experts, device):
    if method not in ("deepseek_v3", "minimax2"):
        return {}
    options = {"bias": torch.randn(experts).to(device) / 4, "scale": 2.5}
    return options | ({"groups": 4, "top_groups": 2} if method == "deepseek_v3" else {})


@pytest.mark.parametrize("method", oracle.ROUTING_METHODS)
@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (60, 6), (384, 8), (1024, 16)])
def test_route(device, method, experts, top_k):
    top_k = 1 if method == "llama4" else top_k
    options = routing_options(method, experts, device)
    routing = nm.Routing(method, top_k=top_k, **options)
    logits = torch.randn(37, experts).to(device)
    # BF16 logits tie often; whole numbers tie nearly always.
    for values in (logits, logits.bfloat16(), logits.round()):
        ids, weights = nm.route(values, routing)
        want_ids, want_weights = oracle.route(values, method, top_k, **options)
        assert_same_bits(ids, want_ids, f"{values.dtype} logits")
        assert weights.dtype == torch.float32
        assert_rows_close(weights, want_weights, 1e-5, f"{values.dtype} logits")


def test_softmax_over_4096_experts_keeps_its_small_terms(device):
    logits = (3 * torch.randn(100, 4096)).round().to(device)
    weights = nm.route(logits, nm.Routing("softmax", top_k=3))[1]
    assert_rows_close(weights, oracle.route(logits, "softmax", 3)[1], 1e-5)


def test_route_breaks_ties_towards_the_lower_index(device):
    logits = torch.zeros(2, 64, device=device)
    assert nm.route(logits, nm.Routing("softmax", top_k=3))[0].tolist() == [[0, 1, 2]] * 2
    logits[:, 7::8] = 1  # all groups tie, so the first two are kept
    grouped = nm.Routing("deepseek_v3", top_k=3, groups=8, top_groups=2)
    assert nm.route(logits, grouped)[0].tolist() == [[7, 15, 0]] * 2


@pytest.mark.parametrize("method", oracle.ROUTING_METHODS)
def test_layer_with_every_routing_method(device, method):
    layer = Layer(
        device,
        method=method,
        top_k=1 if method == "llama4" else 2,
        routing_options=routing_options(method, 8, device),
    )
    for tokens in token_counts(device):
        layer.check_tokens(tokens)


@pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)
def test_given_choices_match_logits(device, pair):
    layer = Layer(device, pair)
    for tokens in token_counts(device):
        x, logits = layer.tokens(tokens), layer.logits(tokens)
        ids, weights = nm.route(logits, nm.Routing("renormalize", top_k=2))
        assert_same_bits(layer.check(x, ids=ids, weights=weights), layer.run(x, logits))


@pytest.mark.parametrize("activation", ["geglu", "geglu_tanh", "gelu", "gelu_tanh", "relu2"])
def test_activations(device, activation):
    layer = Layer(device, NVFP4, activation=activation, biases=True)
    for tokens in token_counts(device, cuda=(19,)):
        layer.check_tokens(tokens)


@pytest.mark.parametrize("pair", [BF16, FP8_BLOCK], ids=str)
def test_an_ungated_layer(device, pair):
    layer = Layer(device, pair, activation="relu2")
    for tokens in token_counts(device, cuda=(19, 700)):
        layer.check_tokens(tokens)


@pytest.mark.parametrize("pair", COMMON_PAIRS, ids=str)
def test_alpha_beta_limit_and_biases(device, pair):
    layer = Layer(device, pair, alpha=1.702, beta=1.0, limit=1.5, biases=True)
    for tokens in token_counts(device):
        layer.check_tokens(tokens)


@pytest.mark.parametrize("activation", ["swiglu", "geglu"])
def test_alpha_beta_and_limit_per_expert(device, activation):
    ramp = torch.linspace(0.5, 2, 8, device=device)
    layer = Layer(device, NVFP4, activation=activation, alpha=ramp, beta=ramp - 1, limit=3 - ramp)
    layer.check_tokens(19)


@pytest.mark.parametrize("name", ["gate_bias", "up_bias", "down_bias"])
def test_one_bias_alone_in_16_bits(device, name):
    bias = torch.randn(8, 384 if name == "down_bias" else 256, device=device).bfloat16()
    Layer(device, NVFP4, **{name: bias}).check_tokens(19)


@pytest.mark.parametrize("biases", [False, True])
@pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)
def test_scale_on_input(device, pair, biases):
    layer = Layer(device, pair, method="llama4", top_k=1, scale_on_input=True, biases=biases)
    for tokens in token_counts(device, cuda=(1, 19, 700, 8000)):
        layer.check_tokens(tokens)


@pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)
def test_expert_parallel_ranks_sum_to_the_whole_layer(device, pair):
    whole = Layer(device, pair, top_k=3)
    ranks = [
        Layer(
            device,
            pair,
            top_k=3,
            matrices=[matrix.narrow(0, start, count) for matrix in whole.matrices],
            num_experts=8,
            expert_offset=start,
        )
        for start, count in ((0, 3), (3, 1), (4, 4))
    ]
    for tokens in token_counts(device):
        x, logits = whole.tokens(tokens), whole.logits(tokens)
        total = sum(rank.check(x, logits).double() for rank in ranks)
        if pair.act_format is None:
            assert_rows_close(total, whole.run(x, logits), LAYER_BOUND)
        whole.assert_right(total, x, **whole.route(logits))
