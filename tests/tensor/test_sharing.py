"""A QTensor sees all of a change to the tensors that it was made from, or none of it."""

import pytest
import torch

import narrowmm as nm
from problems import random_int4


def fp8_codes(*shape):
    return torch.ones(shape).to(torch.float8_e4m3fn)


def double(*tensors):
    for tensor in tensors:
        tensor.copy_(tensor.float() * 2)


@pytest.mark.parametrize(("dtype", "after"), [(torch.float32, 4), (torch.bfloat16, 1)], ids=str)
def test_scales_in_any_type(dtype, after):
    data, scales = fp8_codes(2, 4, 16), torch.ones(2, 4, 1, dtype=dtype)
    one_for_all = torch.ones((), dtype=dtype)
    made = [
        nm.QTensor("fp8_row", data, scales),
        nm.QTensor("fp8", data, global_scale=one_for_all),
        nm.layouts.wrap("fp8_row", data, scales, size=(4, 16)),
    ]
    double(data, scales, one_for_all)
    for q in made:
        assert q.dequantize().unique().tolist() == [after]


def test_every_other_row_of_blocks():
    data, scales = fp8_codes(256, 128), torch.ones(2, 1)
    half = nm.QTensor("fp8_block", data, scales)[0::2]
    double(data, scales)
    assert half.dequantize().unique().tolist() == [1]


def test_a_given_global_scale_is_not_followed():
    scale = torch.tensor(0.5)
    q = nm.quantize(torch.ones(2, 16), "fp8", global_scale=scale)
    double(scale)
    assert q.dequantize().unique().tolist() == [1]


def test_zero_points_whose_strides_are_not_the_scales():
    w = random_int4(6, 256, device="cpu")
    want = w.dequantize()
    q = nm.QTensor(
        "int4", w.data, w.scales, zero_points=w.zero_points.T.contiguous().T, group_size=128
    )
    double(w.scales)
    assert torch.equal(q.dequantize(), want)
