"""Routing methods, against the float64 oracle."""

import math

import pytest
import torch

import narrowmm as nm
import oracle
from checks import LAYER_BOUND, assert_rows_close
from narrowmm._functions.routing import METHODS

GROUPS = {"groups": 8, "top_groups": 3}
# Experts in full lanes, in part of the lanes, and in more groups than a warp has lanes.
CASES = {
    "deepseek_v2": ("softmax", 160, False, {**GROUPS, "scale": 16.0}),
    "longcat": ("softmax", 768, True, {"scale": 6.0}),
    "ernie": ("renormalize", 64, True, {}),
    "softmax_with_everything": ("renormalize_naive", 128, True, {**GROUPS, "scale": 2.0}),
    "softmax_in_many_groups": ("softmax", 128, True, {"groups": 64, "top_groups": 5}),
    "logits_in_many_groups": ("renormalize", 128, False, {"groups": 64, "top_groups": 5}),
    "deepseek_v3_unnormalised": ("sigmoid", 256, True, {**GROUPS, "scale": 2.5}),
    "scaled_sigmoid": ("sigmoid", 50, False, {"scale": 2.5}),
    "grouped_sigmoid": ("sigmoid_renormalize", 60, False, {"groups": 3, "top_groups": 2}),
    "deepseek_v4": ("sqrtsoftplus", 256, True, {"scale": 1.5}),
    "sqrtsoftplus_without_bias": ("sqrtsoftplus", 50, False, {}),
    "sqrtsoftplus_in_many_groups": ("sqrtsoftplus", 128, True, {"groups": 64, "top_groups": 5}),
}


def make(case, device, tokens=40):
    method, experts, biased, options = CASES[case]
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(tokens, experts, generator=generator)
    bias = torch.randn(experts, generator=generator) / 20 if biased else None
    on_device = None if bias is None else bias.to(device)
    return logits, bias, nm.Routing(method, top_k=6, bias=on_device, **options)


@pytest.mark.parametrize("case", CASES)
def test_a_bias_groups_and_a_scale_follow_the_models_formulas(device, case):
    logits, bias, routing = make(case, device)
    want_ids, want = oracle.route(logits, routing.method, 6, bias, **CASES[case][3])
    ids, weights = nm.route(logits.to(device), routing)
    assert torch.equal(ids.cpu(), want_ids)
    torch.testing.assert_close(weights.cpu().double(), want, rtol=5e-6, atol=0)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_takes_a_scale(device, method):
    logits = 2 * torch.randn(9, 32)
    top_k = 1 if method == "llama4" else 4
    want_ids, want = oracle.route(logits, method, top_k, scale=2.5)
    ids, weights = nm.route(logits.to(device), nm.Routing(method, top_k=top_k, scale=2.5))
    assert torch.equal(ids.cpu(), want_ids)
    torch.testing.assert_close(weights.cpu().double(), want, rtol=5e-6, atol=0)


@pytest.mark.parametrize(
    ("bias", "expert"), [(None, 0), (torch.zeros(4), 2)], ids=["best_one", "best_two"]
)
def test_a_group_is_rated_by_its_best_two_only_with_a_bias(device, bias, expert):
    logits = torch.tensor([[0.4, 0.05, 0.3, 0.25]], device=device).log()
    bias = None if bias is None else bias.to(device)
    ids, weights = nm.route(logits, nm.Routing("softmax", top_k=1, bias=bias, groups=2))
    assert ids.item() == expert
    assert weights.item() == pytest.approx(logits[0, expert].exp().item(), rel=1e-6)


def test_sqrtsoftplus_is_accurate_over_its_range(device):
    logits = torch.stack([torch.linspace(-80, 80, 4001), torch.zeros(4001)], 1)
    logits[-1, 0] = 1e30
    ids, weights = nm.route(logits.to(device), nm.Routing("sqrtsoftplus", top_k=2))
    scores = torch.logaddexp(logits.double(), torch.zeros(())).sqrt().gather(1, ids.cpu().long())
    want = scores / scores.sum(1, keepdim=True)
    torch.testing.assert_close(weights.cpu().double(), want, rtol=6e-7, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_both_backends_choose_the_same_experts(case):
    """Neighbouring logits often round to one score, so a last bit that differs would show."""
    logits, bias, _ = make(case, "cpu", tokens=512)
    near = logits[256:, :1].contiguous().view(torch.int32) + torch.randint(64, logits[256:].shape)
    logits[256:] = near.int().view(torch.float32)
    logits[0], logits[1], logits[2] = math.nan, -math.inf, 0
    logits[3, 5], logits[4, 5], logits[5, 5] = math.nan, math.inf, -math.inf
    logits[6:20] *= 40
    method, _, _, options = CASES[case]
    for given in [None] if bias is None else [bias, torch.zeros_like(bias)]:
        want = nm.route(logits, nm.Routing(method, top_k=6, bias=given, **options))
        on_gpu = None if given is None else given.cuda()
        got = nm.route(logits.cuda(), nm.Routing(method, top_k=6, bias=on_gpu, **options))
        assert torch.equal(got[0].cpu(), want[0])
        torch.testing.assert_close(got[1].cpu(), want[1], rtol=2e-5, atol=1e-20, equal_nan=True)


@pytest.mark.parametrize("tokens", [1, 20, 300])
@pytest.mark.parametrize("case", ["ernie", "deepseek_v4"])
def test_a_layer_routes_as_route_does(device, case, tokens):
    logits, _, routing = make(case, device, tokens)
    gate, up, down = torch.randn(3, 32, 64, 64, device=device).bfloat16() / 8
    layer = nm.MoE(gate, up, down, routing=routing, num_experts=logits.shape[1])
    x, logits = torch.randn(tokens, 64, device=device).bfloat16(), logits.to(device)
    logits[:, 3] = 9
    ids, weights = nm.route(logits, routing)
    want = layer(x, ids=ids, weights=weights)
    assert want.any()
    assert_rows_close(layer(x, logits).cpu(), want.cpu(), LAYER_BOUND)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 10**9}, "top_k is 1000000000, expected at most 32"),
        ({"groups": 10**9}, "groups is 1000000000, expected at most"),
        ({"groups": 2, "top_groups": 3}, "top_groups is 3, expected at most 2"),
        ({"scale": math.nan}, "scale is nan, expected a finite"),
        ({"scale": 1e39}, "expected a finite"),
    ],
)
def test_routing_refuses_what_is_past_the_limits_when_it_is_made(options, message):
    with pytest.raises(ValueError, match=message):
        nm.Routing("sigmoid", **{"top_k": 1, **options})
