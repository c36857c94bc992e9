"""The host's time in an eager call, with that of torch.add as the host's yardstick."""

from functools import partial

import pytest
import torch

import narrowmm as nm
from narrowmm._bench.timing import HOST_CALLS, HOST_ROUNDS, host_us
from problems import BF16, FP8_BLOCK, NVFP4, Layer, Pair, random_tokens, random_weights

pytestmark = [pytest.mark.gpu, pytest.mark.timing]

# The bounds are for a host where torch.add takes ADD_US, and scale with its time.
ADD_US, GEMM_US, LAYER_US = 9, 18, 40
COPIES = 4
FP8 = Pair("fp8", "fp8")


def in_turn(calls):
    remaining = iter(calls)
    return lambda: next(remaining)()


def check(name, bind, weights, draw, outputs, bound_us):
    """Times a call repeated; with other weights and a new input each time; and so into outputs."""
    count = HOST_ROUNDS * HOST_CALLS
    inputs = [draw() for _ in range(count)]
    moving = [bind(weights[i % COPIES], inputs[i]) for i in range(count)]
    into_outputs = [partial(call, **outputs) for call in moving]
    add, repeated, moved, given = host_us(moving[0], in_turn(moving), in_turn(into_outputs))
    print(
        f"{name}: {repeated:.1f} us repeated, {moved:.1f} on other memory, {given:.1f} with "
        f"{' and '.join(outputs)}; torch.add {add:.1f}"
    )
    assert max(repeated, moved, given) <= bound_us * add / ADD_US


@pytest.mark.parametrize("rows", [16, 1024, 4096])
@pytest.mark.parametrize("pair", [BF16, FP8, FP8_BLOCK, NVFP4], ids=str)
def test_a_gemm(pair, rows):
    draw_weights = partial(random_weights, 4096, 4096, format=pair.weights, device="cuda")
    weights = [nm.pack(draw_weights(), act_format=pair.act_format) for _ in range(COPIES)]
    x = random_tokens(rows, 4096, format="bf16", device="cuda")
    draw = x.clone if pair.act_format is None else partial(nm.quantize, x, pair.act_format)
    name = f"{pair}, {rows} rows, {nm.stages.gemm_configs(draw(), weights[0])[0]}"
    outputs = {"out": torch.empty_like(x)}
    check(name, lambda w, x: partial(nm.gemm, x, w), weights, draw, outputs, GEMM_US)


@pytest.mark.parametrize("kind", ["batched", "grouped"])
@pytest.mark.parametrize("pair", [BF16, NVFP4], ids=str)
def test_a_gemm_of_several_matrices(pair, kind):
    draw_weights = partial(random_weights, 8, 1024, 1024, format=pair.weights, device="cuda")
    weights = [nm.pack(draw_weights()) for _ in range(COPIES)]
    x = random_tokens(128, 1024, format="bf16", device="cuda")
    if kind == "batched":
        x, call = x.view(8, 16, 1024), nm.gemm
    else:
        call = partial(nm.grouped_gemm, rows=x.new_full((8,), 16, dtype=torch.int32))
    outputs = {"out": torch.empty_like(x)}
    check(f"{pair}, {kind}", lambda w, x: partial(call, x, w), weights, x.clone, outputs, GEMM_US)


@pytest.mark.parametrize("tokens", [1, 2048])
@pytest.mark.parametrize("pair", [NVFP4, FP8_BLOCK, Pair("fp8_row", "mxfp4")], ids=str)
def test_a_layer(pair, tokens):
    layers = [Layer("cuda", pair, biases=pair.weights == "mxfp4") for _ in range(COPIES)]
    x, draw = layers[0].tokens(tokens), partial(layers[0].logits, tokens)
    workspace = x.new_empty(layers[0].moe.workspace_bytes(tokens), dtype=torch.uint8)
    outputs = {"out": torch.empty_like(x), "workspace": workspace}

    def bind(layer, logits):
        return partial(layer.moe, x, logits)

    check(f"{pair}, {tokens} tokens", bind, layers, draw, outputs, LAYER_US)
