"""The host's time in an eager call, with that of torch.add as the host's yardstick."""

import statistics
from functools import partial

import pytest
import torch

import narrowmm as nm
from narrowmm._bench import host_us
from problems import BF16, FP8_BLOCK, NVFP4, Layer, Pair, random_tokens, random_weights

pytestmark = [pytest.mark.gpu, pytest.mark.timing]

# The bounds are for a host where torch.add takes ADD_US, and scale with its time.
ADD_US, GEMM_US, LAYER_US = 9, 18, 40
ROUNDS, CALLS = 15, 20
FP8 = Pair("fp8", "fp8")


def check(name, bind, draw, bound_us):
    """Also reports calls at addresses that no call has had, which cannot be replayed."""
    one = torch.zeros(8, device="cuda")
    unseen = [bind(draw()) for _ in range(ROUNDS * CALLS)]
    remaining = iter(unseen)
    calls = [partial(torch.add, one, one), bind(draw()), lambda: next(remaining)()]
    # They take turns, because a host's speed drifts.
    rounds = [[host_us(call, CALLS) for call in calls] for _ in range(ROUNDS)]
    add, repeated, new = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name}: {repeated:.1f} us, {new:.1f} us at new addresses; torch.add {add:.1f} us")
    assert repeated <= bound_us * add / ADD_US


@pytest.mark.parametrize("rows", [16, 1024, 4096])
@pytest.mark.parametrize("pair", [BF16, FP8, FP8_BLOCK, NVFP4], ids=str)
def test_a_gemm(pair, rows):
    weights = random_weights(4096, 4096, format=pair.weights, device="cuda")
    w = nm.pack(weights, act_format=pair.act_format)
    x = random_tokens(rows, 4096, format="bf16", device="cuda")
    draw = x.clone if pair.act_format is None else partial(nm.quantize, x, pair.act_format)
    config = nm.stages.gemm_configs(draw(), w)[0]
    check(f"{pair}, {rows} rows, {config}", lambda x: partial(nm.gemm, x, w), draw, GEMM_US)


@pytest.mark.parametrize("tokens", [1, 2048])
@pytest.mark.parametrize("pair", [NVFP4, FP8_BLOCK, Pair("fp8_row", "mxfp4")], ids=str)
def test_a_layer(pair, tokens):
    layer = Layer("cuda", pair, biases=pair.weights == "mxfp4")
    bind = partial(partial, layer.moe, layer.tokens(tokens))
    check(f"{pair}, {tokens} tokens", bind, partial(layer.logits, tokens), LAYER_US)
