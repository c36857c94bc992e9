"""No value between a layer's stages overflows or vanishes where the result fits its type."""

import pytest
import torch

import narrowmm as nm
import oracle
from checks import LAYER_BOUND, assert_quantized_layer_close, assert_rows_close
from problems import Pair, stored

SIZE = 128
WEIGHTS = [Pair("fp16", format) for format in ("fp16", "fp8_block", "nvfp4", "int4")]
QUANTIZED = [Pair("fp8_group", "fp8_block"), Pair("fp8", "fp8"), Pair("nvfp4", "nvfp4")]


def corner_layer(device, pair, gate, up, down):
    """One expert, whose weights are zero except at [0, 0]."""
    matrices = torch.zeros(3, 1, SIZE, SIZE, device=device)
    matrices[:, 0, 0, 0] = torch.tensor([gate, up, down])
    return nm.MoE(*(stored(m, pair.weights) for m in matrices), act_format=pair.act_format)


def first_unit(device, dtype, weight):
    x = torch.zeros(1, SIZE, dtype=dtype, device=device)
    x[0, 0] = 1
    ids = torch.zeros(1, 1, dtype=torch.int32, device=device)
    return x, {"ids": ids, "weights": torch.full((1, 1), float(weight), device=device)}


def whole(layer, x, **choices):
    return layer(x, **choices, out_dtype=torch.float16)


def in_stages(layer, x, **choices):
    return nm.stages.finalize(*nm.stages.experts(layer, x, **choices, out_dtype=torch.float16))


@pytest.mark.parametrize("run", [whole, in_stages])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("gate", "up", "down", "weight"),
    [
        pytest.param(32, 64, 48, 0.25, id="the expert's output overflows"),
        pytest.param(1024, 1024, 2**-8, 1, id="the intermediate overflows"),
        pytest.param(2**-14, 2**-14, 2**15, 1024, id="the intermediate vanishes"),
        pytest.param(32, 2**-14, 2**-20, 2**20, id="the expert's output vanishes"),
    ],
)
def test_one_value_through_the_layer(device, run, dtype, gate, up, down, weight):
    format = "fp16" if dtype == torch.float16 else "bf16"
    layer = corner_layer(device, Pair(format, format), gate, up, down)
    x, choices = first_unit(device, dtype, weight)
    want = torch.nn.functional.silu(torch.tensor(float(gate))) * up * down * weight
    got = run(layer, x, **choices)
    assert got.dtype == torch.float16
    assert got[0, 0].item() == want.half().item()


@pytest.mark.parametrize("run", [whole, in_stages])
@pytest.mark.parametrize("pair", WEIGHTS[1:] + QUANTIZED, ids=str)
def test_both_overflow_in_any_format(device, run, pair):
    layer = corner_layer(device, pair, 1024, 1024, 4)
    x, choices = first_unit(device, torch.float16, 2**-8)
    assert run(layer, x, **choices)[0, 0].item() == pytest.approx(2**14, rel=LAYER_BOUND)


def drawn(device, pair, down_std):
    stds = (SIZE**-0.5, SIZE**-0.5, down_std)
    return [stored(torch.randn(2, SIZE, SIZE, device=device) * std, pair.weights) for std in stds]


@pytest.mark.parametrize("masked", [False, True], ids=["routed", "masked"])
@pytest.mark.parametrize("pair", WEIGHTS + QUANTIZED[:1], ids=str)
@pytest.mark.parametrize(("factor", "down_std"), [(2**-11, 2.0**9), (2**10, 2.0**-11)])
def test_small_and_large_tokens(device, pair, masked, factor, down_std):
    matrices = drawn(device, pair, down_std)
    layer = nm.MoE(*matrices, act_format=pair.act_format)
    x = (torch.randn(10, SIZE, device=device) * factor).half()
    ids = torch.arange(10, device=device)[:, None] // 5
    weights = torch.ones(10, 1, device=device)
    if masked:
        rows = torch.tensor([5, 5], dtype=torch.int32, device=device)
        got = layer(x.view(2, 5, SIZE), rows=rows).flatten(0, 1)
    else:
        got = layer(x, ids=ids, weights=weights)
    exact = oracle.moe(x, *matrices, ids, weights)
    if pair.act_format is None:
        assert_rows_close(got, exact, 1.5e-3)
    else:
        rounded = oracle.moe(x, *matrices, ids, weights, act_format=pair.act_format)
        assert_quantized_layer_close(got, exact, rounded)


def test_experts_that_overflow_and_cancel(device):
    gate, up, down = torch.zeros(3, 2, SIZE, SIZE, dtype=torch.float16, device=device)
    gate[:, 0, 0], up[:, 0, 0], down[0, 0, 0], down[1, 0, 0] = 32, 64, 1025, -1024
    x, _ = first_unit(device, torch.float16, 1)
    ids = torch.tensor([[0, 1]], device=device)
    got = nm.MoE(gate, up, down)(x, ids=ids, weights=torch.ones(1, 2, device=device))
    assert got[0, 0].item() == 2048
