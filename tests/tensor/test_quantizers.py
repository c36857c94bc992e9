"""Quantising and dequantising give the oracle's bits, and so the same bits on both backends."""

import math

import pytest
import torch

import narrowmm as nm
import oracle
from checks import assert_same_bits
from problems import K_STEP, uneven, wrap

each_format = pytest.mark.parametrize("format", oracle.QUANTIZED_FORMATS)


def assert_quantizes_like_the_oracle(x, format, **options):
    got, want = nm.quantize(x, format, **options), oracle.quantize(x, format, **options)
    assert got.shape == x.shape
    for part in ("global_scale", "scales", "data"):
        if getattr(want, part) is None:
            assert getattr(got, part) is None
        else:
            context = f"{part} of {format} {list(x.shape)} {x.dtype}"
            assert_same_bits(getattr(got, part), getattr(want, part), context)


@each_format
def test_quantize(device, format):
    ragged = (333 // K_STEP.get(format, 1) | 1) * K_STEP.get(format, 1)
    for shape in ((1, 128), (130, ragged), (3, 70, 512)):
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            assert_quantizes_like_the_oracle(uneven(*shape, device=device).to(dtype), format)


@each_format
def test_quantize_over_a_wide_range_and_at_ties(device, format):
    sizes = torch.exp2(torch.arange(-40, 40, device=device))[:, None]
    assert_quantizes_like_the_oracle(torch.randn(80, 256, device=device) * sizes, format)
    quarters = torch.randint(-24, 25, (16, 256), device=device) / 4
    quarters[:, ::16] = 6  # the scale is then 1, and E2M1's ties are quarters
    assert_quantizes_like_the_oracle(quarters, format)


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_given_global_scale_saturates(device, format):
    x = uneven(2, 40, 256, device=device).bfloat16()
    scale = torch.tensor([0.0003, 0.02], device=device)
    assert_quantizes_like_the_oracle(x, format, global_scale=scale)


@pytest.mark.parametrize(
    ("format", "sizes"),
    [("int4", (64, 128, -1)), ("int8", (32, None, -1)), ("fp8_block", (32, 64))],
)
def test_group_sizes(device, format, sizes):
    for size in sizes:
        assert_quantizes_like_the_oracle(uneven(70, 720, device=device), format, group_size=size)


@each_format
def test_dequantize_every_code(device, format):
    q = oracle.quantize(uneven(2, 130, 544, device=device), format)
    q.data.view(torch.uint8).copy_(torch.randint(256, q.data.shape, device=device))
    want = oracle.values(q).float()
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        got = wrap(q).dequantize(dtype)
        assert torch.equal(got.isnan(), want.isnan())
        assert_same_bits(got.nan_to_num(), want.to(dtype).nan_to_num(), f"{format} to {dtype}")


@pytest.mark.parametrize("format", [*oracle.QUANTIZED_FORMATS, "int8"])
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_a_value_that_is_not_finite_stays_so(device, format, bad):
    x = uneven(3, 256, device=device).bfloat16()
    x[1, 5] = bad
    scales = (None, 0.01) if format in ("fp8", "nvfp4") else (None,)
    for scale in scales:
        q = nm.quantize(x, format, global_scale=scale)
        for values in (q.dequantize(), nm.pack(q).dequantize()):
            assert not values[1, 5].isfinite() and values[0::2].isfinite().all()


@pytest.mark.parametrize(
    ("format", "group_size", "most"),
    [("mxfp4", None, 0.98), ("nvfp4", None, 0.8), ("int4", 32, 0.95), ("int4", -1, 0.8)],
)
def test_the_search_lowers_the_error_of_the_matrix_and_raises_that_of_no_row(
    device, format, group_size, most
):
    x = uneven(2, 12, 288, device=device).bfloat16()
    x[0, 0] = 0
    x[1, 1, 7] = math.inf

    def errors(q):
        return (oracle.values(q) - x.double()).square().sum(-1)

    usual = errors(nm.quantize(x, format, group_size=group_size))
    q = nm.quantize(x, format, group_size=group_size, search=True)
    searched, finite = errors(q), usual.isfinite()
    assert torch.equal(searched.isfinite(), finite) and int(finite.sum()) == 23
    assert (searched[finite] <= usual[finite] * 1.0001).all()
    assert searched[finite].sum() < most * usual[finite].sum()

    on_cpu = nm.quantize(x.cpu(), format, group_size=group_size, search=True)
    assert_same_bits(q.data, on_cpu.data)
    assert_same_bits(q.scales, on_cpu.scales)


def test_the_search_is_refused_where_it_would_do_nothing():
    with pytest.raises(ValueError, match="search has no effect on fp8_row"):
        nm.quantize(torch.ones(2, 32), "fp8_row", search=True)


def test_sizes_past_the_limits_are_refused_before_memory_is_taken():
    with pytest.raises(ValueError, match="rows in all"):
        nm.quantize(torch.ones(1, 4096).expand(2**31, -1), "nvfp4")
    data = torch.zeros(1, 1, dtype=torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="columns"):
        nm.QTensor("fp8", data.expand(2**20, 2**25), global_scale=1.0)


@each_format
def test_the_default_type_and_autocast_change_no_bit(device, format):
    x = uneven(4, 128, device=device) * 1e-6
    options = {"global_scale": 1e-8} if format in ("fp8", "nvfp4") else {}
    want = nm.quantize(x, format, **options).dequantize()
    torch.set_default_dtype(torch.float16)
    try:
        with torch.autocast(device, torch.bfloat16):
            got = nm.pack(nm.stack([nm.quantize(x, format, **options)])[0]).dequantize()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(got, want)
