"""Quantising and dequantising give the oracle's bits, and so the same bits on both backends."""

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


@pytest.mark.parametrize("group_size", [64, 128])
def test_int4_group_sizes(device, group_size):
    assert_quantizes_like_the_oracle(uneven(9, 704, device=device), "int4", group_size=group_size)


@each_format
def test_dequantize_every_code(device, format):
    q = oracle.quantize(uneven(2, 130, 544, device=device), format)
    q.data.view(torch.uint8).copy_(torch.randint(256, q.data.shape, device=device))
    want = oracle.values(q).float()
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        got = wrap(q).dequantize(dtype)
        assert torch.equal(got.isnan(), want.isnan())
        assert_same_bits(got.nan_to_num(), want.to(dtype).nan_to_num(), f"{format} to {dtype}")
