"""The documented bounds where they are hardest to keep: wide ranges, few values, and deep sums."""

import math

import pytest
import torch

import narrowmm as nm
import oracle
from checks import FP16_GEMM_BOUND, GEMM_BOUND, assert_rows_close, assert_same_bits, row_errors
from narrowmm._native.formats import LIMITS
from problems import (
    BF16,
    FP8_BLOCK,
    INT4,
    Layer,
    Pair,
    random_int4,
    random_tokens,
    random_weights,
    stored,
    token_counts,
    uneven,
)


def with_a_large_first_block(kind, rows, exponent, device):
    """[rows, 256], where every third row's first 32 columns are 2^exponent times the rest."""
    factors = torch.ones(rows, 8, device=device)
    factors[::3, 0] = 2.0**exponent
    if isinstance(kind, str):
        values = uneven(rows, 256, device=device, std=1 / 16)
        return stored(values * factors.repeat_interleave(32, 1), kind)
    w = random_int4(rows, 256, device=device, scale_dtype=kind, group_size=32)
    scales = w.scales * factors
    if kind == torch.float16:  # its whole range, with subnormal numbers at the lower end
        scales = (scales * 2.0**-10).clamp(max=65504)
    return nm.QTensor("int4", w.data, scales.to(kind), zero_points=w.zero_points)


@pytest.mark.parametrize("kind", ["mxfp4", "int4", "mxfp8", torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("rows", [64, 200])
def test_fp16_tokens_meet_scales_that_are_far_apart(device, kind, rows):
    for exponent, tokens in zip((24, 60), token_counts(device, cuda=(3, 150)), strict=True):
        w = with_a_large_first_block(kind, rows, exponent, device)
        x = uneven(tokens, 256, device=device, std=64).half()
        x[:, :32] = 0
        for operand in (nm.pack(w), w):
            assert_rows_close(nm.gemm(x, operand), oracle.gemm(x, w), FP16_GEMM_BOUND)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp4", "int4"])
def test_scales_that_are_far_apart_in_a_gated_routed_shard_with_every_tile(format):
    matrices = [with_a_large_first_block(format, 144, 40, "cuda") for _ in range(4)]
    gate, up = (nm.stack(pair)[..., 8:232] for pair in (matrices[:2], matrices[2:]))
    x = uneven(50, 224, device="cuda").half()
    x[:, :24] = 0
    rows, route = [37, 90], torch.randint(50, (127,), dtype=torch.int32, device="cuda")
    sums = [
        oracle.grouped_gemm(x[route], oracle.values(nm.stack(pair))[..., 8:232], rows)
        for pair in (matrices[:2], matrices[2:])
    ]
    arguments = (x, nm.pack(up), rows)
    options = {"gate": nm.pack(gate), "activation": nm.Activation("swiglu"), "route": route}
    for config in nm.stages.gemm_configs(*arguments, **options)[::4]:
        got = nm.grouped_gemm(*arguments, config=config, **options)
        assert_rows_close(got, oracle.activate("swiglu", *sums), 2 * FP16_GEMM_BOUND, config)


@pytest.mark.parametrize("pair", [INT4, Pair("fp16", "int4"), FP8_BLOCK], ids=str)
def test_a_gemm_with_two_outputs(device, pair):
    """Some of the many rows are far smaller than their terms."""
    x = random_tokens(500, 256, format=pair.tokens, device=device)
    w = random_weights(2, 256, format=pair.weights, device=device)
    for operand in (nm.pack(w), w):
        assert_rows_close(nm.gemm(x, operand), oracle.gemm(x, w), pair.gemm_bound())


@pytest.mark.parametrize("pair", [INT4, FP8_BLOCK, Pair("fp8_row", "mxfp4")], ids=str)
@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 8), (32, 32)])
def test_narrow_layers(device, pair, hidden, intermediate):
    intermediate = max(intermediate, pair.k_step)
    layer = Layer(device, pair, experts=2, top_k=1, hidden=hidden, intermediate=intermediate)
    for tokens in token_counts(device, cpu=(100,), cuda=(1, 3000)):
        layer.check_tokens(tokens)


@pytest.mark.parametrize("format", oracle.QUANTIZED_FORMATS)
def test_a_result_that_is_not_finite_stays_so_in_a_quantised_output(device, format):
    w = torch.ones(128, 32, dtype=torch.bfloat16, device=device)
    x = torch.ones(3, 32, dtype=torch.bfloat16, device=device)
    x[1, 0] = math.inf
    scale = 1.0 if format in ("fp8", "nvfp4") else None
    out = nm.quantize(torch.ones(3, 128, device=device), format, global_scale=scale)
    finite = nm.gemm(x, w, out=out).dequantize().isfinite()
    assert finite[0::2].all() and not finite[1].any()


@pytest.mark.parametrize("scale", [None, 0.01])
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_an_infinite_token_is_not_saturated(device, format, scale):
    scales = {} if scale is None else {"input_scale": scale, "intermediate_scale": scale}
    layer = Layer(device, Pair(format, format), experts=2, hidden=128, intermediate=128, **scales)
    x, logits = layer.tokens(3), layer.logits(3)
    clean = layer.moe(x, logits)
    x[1, 5] = math.inf
    got = layer.moe(x, logits)
    assert not got[1].isfinite().any()
    assert_same_bits(got[0::2], clean[0::2])


def test_sums_deeper_than_the_limit_are_refused():
    w = torch.ones(1, LIMITS["depth"] + 8, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=f"expected 1 to {LIMITS['depth']} columns"):
        nm.gemm(w, w)


def normal(rows, depth, mean, std=1.0):
    return mean + std * torch.randn(rows, depth, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "pair", [BF16, Pair("fp16", "fp16"), Pair("fp16", "int4"), Pair("fp8_row", "fp8_row")], ids=str
)
def test_the_deepest_sums_of_one_sign(pair):
    depth, errors = LIMITS["depth"], {}
    for size in (1.0, 1.2, 1.45, 1.7):  # the error depends on where a sum lies between powers of 2
        x = stored(normal(256, depth, 1, 0.25) * size / 16, pair.tokens)
        w = stored(normal(128, depth, 1, 0.25) / 16, pair.weights)
        want, packed = oracle.gemm(x, w), nm.pack(w, act_format=pair.act_format)
        for name, options in (("default", {}), ("unsplit", {"batch_invariant": True})):
            errors[name, size] = row_errors(nm.gemm(x, packed, **options), want).max().item()
    print(f"{pair}, K = {depth}:", {key: f"{error:.1e}" for key, error in errors.items()})
    assert max(errors.values()) <= pair.gemm_bound(), errors


@pytest.mark.gpu
def test_fast_accum_errs_with_depth_and_mean_and_the_default_does_not():
    """Prints the table that the manual gives for `fast_accum`."""
    for mean in (0, 0.1, 0.3, 1):
        for depth in (512, 2048, 8192, 65536):
            x, w = (stored(normal(256, depth, mean), "fp8_row") for _ in range(2))
            want = oracle.gemm(x, w)
            usual, fast, unsplit = (
                row_errors(nm.gemm(x, w, out_dtype=torch.float32, **options), want).max().item()
                for options in (
                    {},
                    {"fast_accum": True},
                    {"fast_accum": True, "batch_invariant": True},
                )
            )
            print(
                f"mean {mean}, K {depth}: {usual:.1e}; fast_accum {fast:.1e}, unsplit {unsplit:.1e}"
            )
            assert usual <= GEMM_BOUND
            if mean == 0 and depth <= 8192:
                assert max(fast, unsplit) <= BF16.gemm_bound(fast_accum=True)
