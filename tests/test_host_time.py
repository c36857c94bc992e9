"""The host's time in an eager call, against that of torch.add on the same host."""

import statistics
from functools import partial

import pytest
import torch

import narrowmm as nm
from narrowmm._bench import host_us
from problems import BF16, FP8_BLOCK, NVFP4, Layer, Pair, random_tokens, random_weights

pytestmark = [pytest.mark.gpu, pytest.mark.timing]

# The bounds hold on a host where torch.add takes ADD_US.
ADD_US, GEMM_US, LAYER_US = 9, 18, 40
ROUNDS, CALLS = 15, 20
FP8 = Pair("fp8", "fp8")


def scaled_us(call):
    """Takes turns with torch.add, because a host's speed drifts."""
    one = torch.zeros(8, device="cuda")
    add = partial(torch.add, one, one)
    return ADD_US * statistics.median(
        host_us(call, CALLS) / host_us(add, CALLS) for _ in range(ROUNDS)
    )


def check(name, bind, draw, bound_us):
    """Also reports calls at addresses that no call has had, which cannot be replayed."""
    repeated = scaled_us(bind(draw()))
    unseen = [bind(draw()) for _ in range(ROUNDS * CALLS)]
    calls = iter(unseen)
    new = scaled_us(lambda: next(calls)())
    print(f"{name}: {repeated:.1f} us, {new:.1f} us at new addresses")
    assert repeated <= bound_us


@pytest.mark.parametrize("rows", [16, 1024])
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
