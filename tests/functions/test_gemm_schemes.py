"""Small FP8 blocks, INT8 weights, and 4-bit weights with further kinds of FP8 tokens."""

import copy
from typing import NamedTuple

import pytest
import torch

import narrowmm as nm
import oracle
from checks import LAYER_BOUND, assert_rows_close, assert_same_bits
from problems import Layer, Pair, random_int4, random_tokens, random_weights, token_counts


class Scheme(NamedTuple):
    tokens: str
    weights: str
    group_size: int | None = None

    def __str__(self):
        return "-".join(str(field) for field in self if field)

    @property
    def pair(self):
        return Pair(self.tokens, self.weights)

    def draw(self, *shape, device):
        return random_weights(
            *shape, format=self.weights, device=device, group_size=self.group_size
        )


IN_LAYERS = [
    Scheme("fp8_group", "fp8_block", 64),
    Scheme("fp8_group", "fp8_block", 32),
    Scheme("bf16", "int8", -1),
    Scheme("bf16", "int8", 128),
    Scheme("fp8_group", "mxfp4"),
    Scheme("fp8_row", "int4", 128),
]
SCHEMES = [
    *IN_LAYERS,
    Scheme("bf16", "fp8_block", 32),
    Scheme("fp16", "fp8_block", 64),
    Scheme("fp16", "int8", 32),
    Scheme("fp8", "int4", 32),
    Scheme("fp8_row", "int4", 64),
    Scheme("fp8_row", "int4", -1),
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_gemm(device, scheme):
    w = scheme.draw(200, 416, device=device)
    packed = nm.pack(w, act_format=scheme.pair.act_format)
    assert torch.equal(packed.dequantize(), oracle.values(w).float())
    for tokens in token_counts(device, cpu=(5,), cuda=(5, 300)):
        x = random_tokens(tokens, 416, format=scheme.tokens, device=device)
        for operand in (packed, w):
            assert_rows_close(nm.gemm(x, operand), oracle.gemm(x, w), scheme.pair.gemm_bound())


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_a_shard_that_starts_inside_a_block(device, scheme):
    whole = scheme.draw(200, 512, device=device)
    linear = nm.Linear(whole[24:, 112:496], act_format=scheme.pair.act_format)
    # Every format holds these tokens exactly, whatever blocks they are quantised in.
    x = (torch.randint(2, (9, 384), device=device) * 14 - 7).to(scheme.pair.dtype)
    x[:, 1::2] /= 4
    want = oracle.gemm(x, oracle.values(whole)[24:, 112:496])
    assert_rows_close(linear(x), want, scheme.pair.gemm_bound())


@pytest.mark.parametrize("scheme", IN_LAYERS, ids=str)
def test_layer(device, scheme):
    sizes = [(192, 384), (192, 384), (384, 192)]
    layer = Layer(device, scheme.pair, matrices=[scheme.draw(4, *s, device=device) for s in sizes])
    for tokens in token_counts(device, cpu=(7,), cuda=(1, 700)):
        layer.check_tokens(tokens)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    "scheme", [*IN_LAYERS, Scheme("fp16", "int8", 32), Scheme("fp16", "int4", 128)], ids=str
)
def test_the_decode_kernels_read_it_in_place(scheme):
    sizes = [(192, 448), (192, 448), (448, 192)]
    layer = Layer("cuda", scheme.pair, matrices=[scheme.draw(4, *s, device="cuda") for s in sizes])
    x, logits = layer.tokens(3), layer.logits(3)
    config = next(name for name in layer.moe.configs(3, dtype=x.dtype) if "decode" in name)
    want = oracle.moe(x, *layer.matrices, **layer.route(logits), activation="swiglu")
    assert_rows_close(layer.run(x, logits, config=config), want, LAYER_BOUND)


def scatter_scales(q):
    """Gives them either sign and a range of 2^40, makes some zero, and the last row's NaN."""
    factors = torch.exp2(torch.randint_like(q.scales, -40, 1)) * torch.randn_like(q.scales).sign()
    q.scales.mul_(factors * (torch.rand_like(factors) > 0.2))
    q.scales[0] = 0
    q.scales[-1, 1] = torch.nan


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("config", ["t96w2s2c2d3b1k1", "t80w1s2c1d3b1k2", "t144w2s2c1d4b1k1"])
@pytest.mark.parametrize("scheme", IN_LAYERS[-2:], ids=str)
def test_fast_accum_carries_its_sums_from_scale_to_scale(scheme, config):
    x = random_tokens(170, 832, format=scheme.tokens, device="cuda")
    w = scheme.draw(200, 832, device="cuda")
    by_rows = scheme.weights == "int4"
    scatter_scales(w if by_rows else x)
    packed = nm.pack(w, act_format=scheme.tokens)
    got = nm.gemm(x, packed, config=config, fast_accum=True, out_dtype=torch.float32)
    got, want = (each.T if by_rows else each for each in (got, oracle.gemm(x, w)))
    assert_rows_close(got[1:-1], want[1:-1], scheme.pair.gemm_bound(fast_accum=True))
    assert not got[0].any() and got[-1].isnan().all()


@pytest.mark.parametrize("scheme", IN_LAYERS, ids=str)
def test_saving(scheme):
    saved, loaded = (
        nm.Linear(scheme.draw(96, 128, device="cpu"), act_format=scheme.pair.act_format)
        for _ in range(2)
    )
    loaded.load_state_dict(saved.state_dict())
    x = random_tokens(3, 128, format="bf16", device="cpu")
    assert_same_bits(loaded(x), saved(x))
    assert_same_bits(copy.deepcopy(saved)(x), saved(x))


@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.float32], ids=str)
def test_int4_keeps_its_scales_with_fp8_tokens(device, scale_dtype):
    """One token for each column, so that every sum is one exact product."""
    w = random_int4(96, 256, device=device, scale_dtype=scale_dtype, zero_points=False)
    x = nm.quantize(448 * torch.eye(256, device=device), "fp8_row")
    got = nm.gemm(x, nm.pack(w, act_format="fp8_row"), out_dtype=torch.float32)
    torch.testing.assert_close(got.T.double(), 448 * oracle.values(w), rtol=2e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_int8_code_is_exact(device, dtype):
    codes = torch.arange(-128, 128, device=device).to(torch.int8).repeat(72, 1)
    w = nm.QTensor("int8", codes, torch.ones(72, 1, dtype=dtype, device=device), group_size=-1)
    assert torch.equal(nm.gemm(torch.eye(256, dtype=dtype, device=device), w).T, codes.to(dtype))
