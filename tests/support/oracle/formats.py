"""The number formats. Decoding is exact; quantising rounds to FP32 after every step."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch.nn.functional import pad

QUANTIZED_FORMATS = ("fp8", "fp8_row", "fp8_group", "fp8_block", "mxfp8", "mxfp4", "nvfp4", "int4")

_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_E4M3 = [c * 2.0**-9 if c < 8 else (8 + c % 8) * 2.0 ** (c // 8 - 10) for c in range(127)]
_E8M0 = [2.0 ** (c - 127) for c in range(255)]
_VALUES = {
    "e2m1": _E2M1 + [-float(v) for v in _E2M1],
    "e4m3": [*_E4M3, math.nan] + [-v for v in _E4M3] + [math.nan],
    "e8m0": [*_E8M0, math.nan],
    "int4": [*range(8), *range(-8, 0)],
    "int8": [*range(128), *range(-128, 0)],
}


class Quantized(NamedTuple):
    """A matrix as a checkpoint stores it; in the order of QTensor's arguments."""

    format: str
    data: torch.Tensor
    scales: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    group_size: int | None = None  # -1 for a whole row
    zero_points: torch.Tensor | None = None


@cache
def _table(element, device):
    return torch.tensor(_VALUES[element], dtype=torch.float64, device=device)


def _look_up(element, codes):
    return _table(element, codes.device)[codes.view(torch.uint8).int()]


def _encode(element, x):
    """The nearest code, ties to the even one, saturating."""
    magnitudes, sign_bit = (_E2M1, 8) if element == "e2m1" else (_E4M3, 128)
    table = _table(element, x.device)[: len(magnitudes)]
    midpoints = (table[1:] + table[:-1]) / 2
    size = x.double().abs().contiguous()
    below = torch.bucketize(size, midpoints, out_int32=True)
    above = torch.bucketize(size, midpoints, out_int32=True, right=True)
    codes = torch.where(below % 2 == 0, below, above) + sign_bit * torch.signbit(x)
    return torch.where(x.isnan(), sign_bit - 1, codes).to(torch.uint8)


def _block_shape(format, rows, columns, group_size):
    usual = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16, "int4": 32, "fp8_row": -1}.get(format, 128)
    width = group_size or usual
    if format == "fp8":
        return rows, columns
    return width if format == "fp8_block" else 1, columns if width == -1 else width


def _block_max(x, block):
    """The largest value of each block, counting a zero in each."""
    x = pad(x, (0, -x.shape[-1] % block[1], 0, -x.shape[-2] % block[0]))
    return x.unflatten(-1, (-1, block[1])).amax(-1).unflatten(-2, (-1, block[0])).amax(-2).relu()


def _spread(scales, block, like):
    rows = torch.arange(like.shape[-2], device=like.device) // block[0]
    columns = torch.arange(like.shape[-1], device=like.device) // block[1]
    return scales[..., rows, :][..., columns]


def _per_matrix(scale, like):
    scale = torch.as_tensor(scale, dtype=torch.float32, device=like.device)
    return scale.reshape(1, 1) if scale.numel() == 1 else scale[..., None, None]


def decode(format, data, scales=None, global_scale=None, group_size=None, zero_points=None):
    """(Code - zero point) x block scale x global scale, in float64."""
    if format in ("mxfp4", "nvfp4", "int4"):
        data = data.view(torch.uint8)
        nibbles = torch.stack([data & 15, data >> 4], -1).flatten(-2)
        x = _look_up("int4" if format == "int4" else "e2m1", nibbles)
    else:
        x = _look_up("int8" if format == "int8" else "e4m3", data)
    if scales is not None:
        element = {"mxfp8": "e8m0", "mxfp4": "e8m0", "nvfp4": "e4m3"}.get(format)
        factors = _look_up(element, scales) if element else scales.double()
        block = _block_shape(format, *x.shape[-2:], group_size)
        if zero_points is not None:
            x = x - _spread(zero_points.double(), block, x)
        x = x * _spread(factors, block, x)
    return x if global_scale is None else x * _per_matrix(global_scale, x).double()


def values(x):
    """A plain tensor, or anything with the fields of `Quantized`, in float64."""
    if isinstance(x, torch.Tensor):
        return x.detach().double()
    return decode(x.format, x.data, x.scales, x.global_scale, x.group_size, x.zero_points)


def _divide(a, b):
    """FP32 division, in float64: PyTorch's may multiply by a reciprocal and round twice."""
    return (torch.as_tensor(a).double() / torch.as_tensor(b).double()).float()


def _nibble_pairs(codes):
    return codes[..., 0::2] | codes[..., 1::2] << 4


def _quantize_fp8(x, format, block, amax, global_scale):
    if format in ("fp8_group", "fp8_block"):
        scales = _divide(amax.clamp_min(1e-4), 448)
    elif global_scale is None:
        scales = torch.where(amax == 0, 1, _divide(amax, 448))
    else:
        scales = _per_matrix(global_scale, x).expand_as(amax)
    data = _encode("e4m3", _divide(x, _spread(scales, block, x))).view(torch.float8_e4m3fn)
    if format == "fp8":
        return Quantized(format, data, None, scales[..., 0, 0])
    return Quantized(format, data, scales)


def _quantize_mx(x, format, block, amax):
    """The round-up rule: the least power of two that clips nothing."""
    ratio = _divide(amax, 6 if format == "mxfp4" else 448).double().contiguous()
    scales = torch.bucketize(ratio, _table("e8m0", x.device)[:255]).clamp_max(254).to(torch.uint8)
    scaled = x.double() / _spread(_look_up("e8m0", scales), block, x)
    if format == "mxfp4":
        return Quantized(format, _nibble_pairs(_encode("e2m1", scaled)), scales)
    return Quantized(format, _encode("e4m3", scaled).view(torch.float8_e4m3fn), scales)


def _quantize_nvfp4(x, block, amax, global_scale):
    if global_scale is None:
        largest = amax.amax((-2, -1), keepdim=True)
        encoding = torch.where(largest == 0, 1, _divide(2688.0, largest))
        decoding = _divide(1.0, encoding)
    else:
        decoding = _per_matrix(global_scale, x).expand(*x.shape[:-2], 1, 1)
        encoding = _divide(1.0, decoding)
    scales = _encode("e4m3", amax * (encoding * (1 / 6)))
    step = _look_up("e4m3", scales).float() * _divide(1.0, encoding)
    inverse = torch.where(amax == 0, 0, _divide(1.0, step).clamp_max(torch.finfo().max))
    data = _nibble_pairs(_encode("e2m1", x * _spread(inverse, block, x)))
    return Quantized("nvfp4", data, scales.view(torch.float8_e4m3fn), decoding[..., 0, 0])


def _quantize_int4(x, block):
    scales = torch.maximum(_divide(_block_max(x, block) * 8, 7), _block_max(-x, block)).abs() / 8
    inverse = torch.where(scales == 0, 0, _divide(1.0, scales))
    codes = (x * _spread(inverse, block, x)).round().clamp(-8, 7).to(torch.int8).view(torch.uint8)
    return Quantized("int4", _nibble_pairs(codes & 15), scales.bfloat16())


def _quantize_int8(x, block, amax):
    scales = _divide(amax, 127)
    inverse = torch.where(scales == 0, 0, _divide(1.0, scales))
    return Quantized("int8", (x * _spread(inverse, block, x)).round().to(torch.int8), scales)


def quantize(x, format, global_scale=None, group_size=None):
    """Quantises finite [..., N, K]; `global_scale` is a calibrated decode multiplier."""
    x = x.float()
    block = _block_shape(format, *x.shape[-2:], group_size)
    if format == "int4":
        return _quantize_int4(x, block)._replace(group_size=group_size)
    amax = _block_max(x.abs(), block)
    if format == "int8":
        return _quantize_int8(x, block, amax)._replace(group_size=group_size)
    if format == "nvfp4":
        return _quantize_nvfp4(x, block, amax, global_scale)
    if format in ("mxfp4", "mxfp8"):
        return _quantize_mx(x, format, block, amax)
    return _quantize_fp8(x, format, block, amax, global_scale)._replace(group_size=group_size)


def round_trip(tokens, format, global_scale=None):
    """[T, K] as a layer's GEMM sees it. A global scale that is not given is measured per token."""
    if format is None:
        return tokens.double()
    return values(quantize(tokens[:, None], format, global_scale))[:, 0]
