"""The dispatch of many tokens, where it takes short cuts."""

import pytest
import torch

import narrowmm as nm
import oracle
from checks import assert_same_bits
from problems import FP8_BLOCK, Layer, Pair

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("pair", [FP8_BLOCK, Pair("fp8_row", "fp8_row")], ids=str)
def test_only_tokens_without_a_local_expert_are_left_unquantised(pair):
    layer = Layer("cuda", pair, experts=4, num_experts=64, expert_offset=8, top_k=10)
    x, logits = layer.tokens(1500), layer.logits(1500)
    got = layer.check(x, logits)
    local = (layer.route(logits)["ids"] // 4 == 2).any(1)
    assert 0.3 < local.float().mean() < 0.7
    assert_same_bits(got.any(1).float(), local.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("experts", [640, 700, 768, 896])
def test_lanes_of_20_to_28_experts(experts, dtype):
    logits = torch.randn(200, experts, device="cuda").to(dtype)
    ids, _ = nm.route(logits, nm.Routing("renormalize", top_k=16))
    assert torch.equal(ids.long(), oracle.route(logits, method="renormalize", top_k=16)[0].long())
