"""Inputs on which other MoE and GEMM libraries have gone wrong: the values."""

import math

import pytest
import torch

import narrowmm as nm
import oracle
from checks import GEMM_BOUND, assert_rows_close, assert_same_bits, is_poison, poison, repeatable
from problems import (
    BF16,
    BF16_PAIRS,
    COMMON_PAIRS,
    FP8_BLOCK,
    MAINLOOP_PAIRS,
    NVFP4,
    QUANTIZED_PAIRS,
    Layer,
    Pair,
    random_tokens,
    stored,
    token_counts,
)

SILU_OF_ONE = 1 / (1 + math.exp(-1))
each_mainloop = pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)


def corner(values, format, device):
    """One 128 x 128 matrix per value, zero except at [0, 0]."""
    matrices = torch.zeros(len(values), 128, 128, device=device)
    matrices[:, 0, 0] = torch.tensor(values)
    return stored(matrices, format)


def probe(gate, up, format, device):
    """An expert whose first output is activation(gate, up) for the token (1, 0, 0, ...)."""
    return [corner([value], format, device) for value in (gate, up, 1.0)]


def probe_call(layer, device, ids=((0,),), tokens=1):
    x = torch.zeros(tokens * len(ids), 128, dtype=torch.bfloat16, device=device)
    x[:, 0] = 1
    ids = torch.tensor(ids, dtype=torch.int32, device=device).repeat(tokens, 1)
    weights = torch.ones(ids.shape, device=device)
    return lambda: layer(x, ids=ids, weights=weights)[:, 0]


def approx(value):
    return pytest.approx(value, rel=1e-2, abs=0)


def ones(format, rows, columns, scales, device, **options):
    code = {"mxfp4": 0x22, "nvfp4": 0x22, "int4": 0x11}.get(format, 0x38)
    shape = (rows, columns if code == 0x38 else columns // 2)
    data = torch.full(shape, code, dtype=torch.uint8, device=device)
    return nm.QTensor(format, data, scales.to(device), **options)


@pytest.mark.gpu
@pytest.mark.slow
def test_offsets_beyond_32_bits():
    tokens = 37_450  # x 8 choices x 7168 columns is just over 2**31
    layer = Layer("cuda", BF16, hidden=7168, intermediate=128, top_k=8)
    x, logits = layer.tokens(1), layer.logits(1)
    workspace = torch.empty(layer.moe.workspace_bytes(tokens), dtype=torch.uint8, device="cuda")
    out = layer.moe(x.repeat(tokens, 1), logits.repeat(tokens, 1), workspace=poison(workspace))
    layer.assert_right(out[:1], x, **layer.route(logits))
    different = (out != out[0]).any(1).nonzero().flatten()
    assert len(different) == 0, f"{len(different)} rows differ from the first: {different}"


@pytest.mark.gpu
def test_rows_4_gib_apart():
    """Such as the last tokens of two long sequences. A truncated stride would read the NaNs."""
    stride = 2**31 + 1024
    memory = poison(torch.empty(stride + 1024, dtype=torch.bfloat16, device="cuda"))
    layer = Layer("cuda", BF16)
    x, logits = layer.tokens(2), layer.logits(2)
    far = memory.as_strided(x.shape, (stride, 1)).copy_(x)
    assert_same_bits(layer.moe(far, logits), layer.check(x, logits))
    w = random_tokens(x.shape[1], x.shape[1], format="bf16", device="cuda")
    assert_rows_close(nm.gemm(far, w), oracle.gemm(x, w), GEMM_BOUND)
    assert_rows_close(nm.gemm(w, far).T, oracle.gemm(x, w), GEMM_BOUND)
    with pytest.raises(ValueError, match="less than 4 GiB"):
        nm.gemm(x, w, out=far)


@each_mainloop
def test_nan_logits_in_padding_rows(device, pair):
    layer = Layer(device, pair)
    x, logits = layer.tokens(2), layer.logits(2)
    want = layer.check(x, logits)
    logits[1] = math.nan
    assert_same_bits(layer.run(x, logits)[0], want[0])
    ids = nm.route(logits, layer.moe.routing)[0][1].tolist()
    assert len(set(ids)) == 2 and set(ids) <= set(range(8))


@each_mainloop
def test_one_expert_chosen_twice(device, pair):
    layer = Layer(device, pair)
    for tokens in token_counts(device):
        ids = torch.zeros(tokens, 2, dtype=torch.int32, device=device)
        x, halves = layer.tokens(tokens), torch.full((tokens, 2), 0.5, device=device)
        layer.assert_right(layer.run(x, ids=ids, weights=halves), x, ids[:, :1], 2 * halves[:, :1])


@pytest.mark.parametrize("pair", COMMON_PAIRS, ids=str)
def test_no_tokens(device, pair):
    layer = Layer(device, pair, hidden=128, intermediate=128)
    x, logits = layer.tokens(0), layer.logits(0)
    ids, weights = nm.route(logits, layer.moe.routing)
    assert ids.shape == weights.shape == (0, 2)
    assert layer.moe(x, logits).shape == layer.moe(x, ids=ids, weights=weights).shape == (0, 128)
    tokens = nm.quantize(x, pair.act_format) if pair.act_format else x
    assert nm.gemm(tokens, layer.matrices[1][0]).shape == (0, 128)
    assert nm.grouped_gemm(tokens, layer.matrices[1], [0] * 8).shape == (0, 128)


@each_mainloop
def test_no_token_for_a_local_expert(device, pair):
    layer = Layer(device, pair, biases=True, num_experts=16, expert_offset=8)
    for tokens in token_counts(device, cpu=(4,), cuda=(1, 4, 700)):
        logits = layer.logits(tokens)
        logits[:, 8:] = -30
        assert not layer.run(layer.tokens(tokens), logits).any()


@pytest.mark.parametrize("sentinel", [2, -1])
@each_mainloop
def test_other_ranks_experts_leave_no_trace(device, pair, sentinel):
    layer = Layer(device, pair, experts=2)
    for tokens in token_counts(device):
        x = layer.tokens(tokens)
        ids = torch.tensor([0, sentinel], dtype=torch.int32, device=device).repeat(tokens, 1)
        weights = torch.tensor([1.0, 0.0], device=device).repeat(tokens, 1)
        want = layer.check(x, ids=ids, weights=weights)
        weights[:, 1] = math.nan
        assert_same_bits(layer.run(x, ids=ids, weights=weights), want)


@pytest.mark.parametrize("pair", [BF16, FP8_BLOCK, Pair("mxfp8", "mxfp4")], ids=str)
def test_masked_rows_and_their_scales_may_be_nan(device, pair):
    layer = Layer(device, pair, experts=2, hidden=128, intermediate=128)
    x = random_tokens(2, 128, 128, format=pair.tokens, device=device)
    for part in (x,) if torch.is_tensor(x) else (x.data, x.scales):
        poison(part.flatten(0, 1)[1:])
    out = layer.run(x, rows=torch.tensor([1, 0], dtype=torch.int32, device=device))
    assert is_poison(out.flatten(0, 1)[1:])
    ids = torch.zeros(1, 1, dtype=torch.int32, device=device)
    layer.assert_right(out[0, :1], x[0, :1], ids, ids + 1.0)


@pytest.mark.parametrize("format", oracle.QUANTIZED_FORMATS)
def test_zero_blocks_quantise_to_zeros(device, format):
    x = torch.zeros(2, 128, device=device)
    x[1] = 1
    for values in (x, torch.zeros(128, 128, device=device)):
        q = nm.quantize(values, format)
        # INT4 stores 1/7 as a BF16.
        torch.testing.assert_close(
            q.dequantize(), values, atol=0, rtol=2**-8 * (format == "int4") + 1e-6
        )
        for scales in (q.scales, q.global_scale):
            assert scales is None or scales.float().isfinite().all()


@pytest.mark.parametrize("pair", QUANTIZED_PAIRS, ids=str)
def test_zero_tokens_give_zero_rows(device, pair):
    layer = Layer(device, pair)
    x = layer.tokens(19)
    x[::3] = 0
    assert not layer.check(x, layer.logits(19))[::3].any()


def test_gate_and_up_keep_their_own_global_scales(device):
    data = torch.zeros(1, 128, 64, dtype=torch.uint8, device=device)
    data[0, 0, 0] = 2  # the code of 1
    scales = torch.ones(1, 128, 8, device=device).to(torch.float8_e4m3fn)
    layer = nm.MoE(*(nm.QTensor("nvfp4", data, scales, scale) for scale in (1.0, 4.0, 1.0)))
    for tokens in token_counts(device):
        assert probe_call(layer, device, tokens=tokens)().tolist() == [approx(2.924)] * tokens


@pytest.mark.parametrize("prepare", [nm.pack, lambda w: w], ids=["packed", "unpacked"])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_the_least_and_the_nan_e8m0_scale(device, format, prepare):
    scales = torch.zeros(64, 4, dtype=torch.uint8)
    scales[1, 2] = 255
    w = ones(format, 64, 128, scales, device)
    x = torch.full((1, 128), 2.0**100, dtype=torch.bfloat16, device=device)
    got = nm.gemm(x, prepare(w))[0].tolist()
    assert math.isnan(got.pop(1))
    assert got == [2.0**-20] * 63


@pytest.mark.parametrize("format", ["fp8", "fp8_row"])
def test_long_fp8_sums_are_promoted(device, format):
    for tokens in token_counts(device, cpu=(1,), cuda=(1, 320)):
        values = torch.ones(320, 8192, device=device)
        values[:, 0] = 256
        scale = {"global_scale": 1.0} if format == "fp8" else {"scales": values[:, 1:2].clone()}
        w = nm.QTensor(format, values.to(torch.float8_e4m3fn), **scale)
        got = nm.gemm(w[:tokens], w, out_dtype=torch.float32)
        assert 73_600 <= got.min().item() <= got.max().item() <= 73_727


@pytest.mark.parametrize("pair", BF16_PAIRS + QUANTIZED_PAIRS, ids=str)
def test_the_swiglu_clamp_applies_everywhere(device, pair):
    activation = nm.Activation("swiglu", limit=10.0)
    for gate, exact in ((20.0, 99.995), (-20.0, -4.1e-7)):
        matrices = probe(gate, 20.0, pair.weights, device)
        layer = nm.MoE(*matrices, activation=activation, act_format=pair.act_format)
        # Not every format can hold 20 or the result, so the oracle rounds where the layer does.
        x, ids = torch.eye(128, device=device)[:1], torch.zeros(1, 1, device=device)
        want = oracle.moe(x, *matrices, ids, ids + 1, limit=10.0, act_format=pair.act_format)
        unrounded = oracle.moe(x, *matrices, ids, ids + 1, limit=10.0)
        if pair.weights != "mxfp4":  # it stores 16 for 20
            assert want[0, 0].item() == pytest.approx(exact, rel=0.15)
        for tokens in token_counts(device, cpu=(1, 19), cuda=(1, 700)):
            got = probe_call(layer, device, tokens=tokens)()
            # The decode kernels do not round the activations at all.
            right = [[approx(value[0, 0].item())] * tokens for value in (want, unrounded)]
            assert got.tolist() in right, f"{tokens} tokens"


@pytest.mark.parametrize("token_format", ["bf16", "fp8_group"])
def test_a_shard_cuts_an_fp8_scale_block(device, token_format):
    w = ones("fp8_block", 128, 384, torch.tensor([[1.0, 2, 4]]), device)
    x = stored(torch.ones(1, 384, device=device), token_format)
    for start, want in ((0, 256), (192, 640)):
        shard = w.narrow(1, start, 192)
        assert shard.data.data_ptr() == w.data.data_ptr() + start
        assert nm.gemm(x.narrow(1, start, 192), shard).tolist() == [[want] * 128]
    assert nm.gemm(x, w).tolist() == [[896] * 128]


@pytest.mark.parametrize("prepare", [nm.pack, lambda w: w], ids=["packed", "unpacked"])
def test_int4_has_a_scale_for_the_last_partial_group(device, prepare):
    w = ones("int4", 8, 192, torch.tensor([[1.0, 2]] * 8).bfloat16(), device, group_size=128)
    x = torch.ones(1, 192, dtype=torch.bfloat16, device=device)
    assert nm.gemm(x, prepare(w)).tolist() == [[256] * 8]


def test_experts_are_summed_in_fp32_and_in_order(device):
    up, down = corner([1.0] * 3, "bf16", device), corner([256.0, 1, -256], "bf16", device)
    layer = nm.MoE(None, up, down, activation="relu2")
    for tokens in token_counts(device, cpu=(1, 64), cuda=(1, 64, 4096)):
        call = probe_call(layer, device, ids=[(0, 1, 2)], tokens=tokens)
        assert (torch.stack([call().clone() for _ in range(100)]) == 1).all()


def test_fewer_local_experts_than_top_k(device):
    layer = Layer(device, NVFP4, experts=2, top_k=4, num_experts=8)
    layer.moe.warmup(4)
    ids = torch.tensor([[0, 3, 5, 7]], dtype=torch.int32, device=device)
    x, weights = layer.tokens(1), torch.rand(1, 4, device=device)
    layer.assert_right(layer.run(x, ids=ids, weights=weights), x, ids[:, :1], weights[:, :1])


@pytest.mark.parametrize("pair", COMMON_PAIRS, ids=str)
def test_reloading_reaches_a_captured_graph(device, pair):
    layer = nm.MoE(*probe(1.0, 1.0, pair.weights, device), act_format=pair.act_format)
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    replay = repeatable(probe_call(layer, device), device)
    assert replay().item() == approx(SILU_OF_ONE)
    layer.load_weights(*probe(1.0, 2.0, pair.weights, device))
    assert replay().item() == approx(2 * SILU_OF_ONE)
    assert [buffer.data_ptr() for buffer in layer.buffers()] == addresses


@pytest.mark.parametrize("pair", [NVFP4, Pair("fp8", "fp8"), Pair("nvfp4", "nvfp4")], ids=str)
def test_scales_move_with_their_experts(device, pair):
    gate, up, down = (corner(values, pair.weights, device) for values in ([1, 1], [1, 1], [1, 4]))
    expert_map = torch.tensor([0, 1], dtype=torch.int32, device=device)
    layer = nm.MoE(gate, up, down, act_format=pair.act_format, expert_map=expert_map)
    replay = repeatable(probe_call(layer, device, ids=[(0,), (1,)]), device)
    assert replay().tolist() == [approx(0.731), approx(2.924)]
    layer.load_weights(gate, up, down, experts=[1, 0])
    assert replay().tolist() == [approx(2.924), approx(0.731)]
    layer.expert_map.copy_(expert_map.flip(0))
    assert replay().tolist() == [approx(0.731), approx(2.924)]
