"""Our quantisers and layouts against torchao and compressed-tensors, where the rule is the same."""

import importlib

import pytest
import torch

import narrowmm as nm
from checks import assert_same_bits
from narrowmm.compat import flashinfer

pytestmark = pytest.mark.slow  # the two packages take seconds to import


def load(module):
    package = module.partition(".")[0]
    pytest.importorskip(package, reason=f"needs {package}, from narrowmm's `test` extra")
    return importlib.import_module(module)


@pytest.fixture
def x():
    """FP32, on which the libraries' different orders of operations meet no ties."""
    return torch.randn(256, 384) * 2 ** (6 * torch.rand(256, 1))


def as_bytes(tensor):
    return tensor.view(torch.uint8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_mx_equals_torchao_rounding_up(x, format, dtype):
    mx = load("torchao.prototype.mx_formats.mx_tensor")
    x = x.to(dtype)
    x[3, 32:64] = 0
    element = torch.float4_e2m1fn_x2 if format == "mxfp4" else torch.float8_e4m3fn
    scales, data = mx.to_mx(x, element, 32, mx.ScaleCalculationMode.RCEIL)
    ours = nm.quantize(x, format)
    assert_same_bits(ours.scales, as_bytes(scales))
    assert_same_bits(as_bytes(ours.data), as_bytes(data))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_mx_decodes_torchao_rounding_down(x, format):
    mx = load("torchao.prototype.mx_formats.mx_tensor")
    element = torch.float4_e2m1fn_x2 if format == "mxfp4" else torch.float8_e4m3fn
    scales, data = mx.to_mx(x, element, 32, mx.ScaleCalculationMode.FLOOR)
    got = nm.QTensor(format, data, as_bytes(scales)).dequantize(torch.float32)
    assert_same_bits(got, mx.to_dtype(data, scales, element, 32, torch.float32))


def test_nvfp4_equals_torchao(x):
    nvfp4 = load("torchao.prototype.mx_formats.nvfp4_tensor")
    global_scale = nvfp4.per_tensor_amax_to_scale(x.abs().max())
    scales, data = nvfp4.nvfp4_quantize(x, 16, global_scale)
    ours = nm.quantize(x, "nvfp4")
    torch.testing.assert_close(ours.global_scale, global_scale, rtol=2**-22, atol=0)
    assert_same_bits(ours.scales, scales)
    assert_same_bits(ours.data, data)


def test_tiled_scales_equal_torchao(x):
    to_blocked = load("torchao.prototype.mx_formats.utils").to_blocked
    x = x[:200, :192].bfloat16()
    linear = nm.quantize(x, "mxfp4").scales
    assert_same_bits(flashinfer.block_scale_interleave(linear), to_blocked(linear))
    assert_same_bits(flashinfer.mxfp4_quantize(x)[1].flatten(), to_blocked(linear))


def compress(x, scheme, block, global_scale=None):
    """The scales, and the rounded values before scaling, of a compressed-tensors preset."""
    quantization = load("compressed_tensors.quantization")
    arguments = quantization.preset_name_to_scheme(scheme, ["Linear"]).weights
    blocks = x.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
    scales, zero_points = quantization.utils.calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale
    )
    quantize = load("compressed_tensors.quantization.lifecycle.forward").quantize
    return scales, quantize(x, scales, zero_points, arguments, global_scale=global_scale)


def test_nvfp4_equals_compressed_tensors(x):
    encode_scale = load("compressed_tensors.quantization.utils").generate_gparam(x.min(), x.max())
    scales, values = compress(x, "NVFP4", (1, 16), encode_scale)
    data = load("compressed_tensors.compressors.nvfp4.helpers").pack_fp4_to_uint8(values)
    ours = nm.quantize(x, "nvfp4")
    torch.testing.assert_close(ours.global_scale, 1 / encode_scale[0], rtol=2**-22, atol=0)
    assert_same_bits(ours.scales.float(), scales.float())
    assert_same_bits(ours.data, data)


@pytest.mark.parametrize(
    ("format", "scheme", "block"),
    [
        ("fp8", "FP8", (256, 384)),
        ("fp8_row", "FP8_DYNAMIC", (1, 384)),
        ("fp8_block", "FP8_BLOCK", (128, 128)),
    ],
)
def test_fp8_equals_compressed_tensors(x, format, scheme, block):
    scales, values = compress(x, scheme, block)
    ours = nm.quantize(x, format)
    assert_same_bits(ours.global_scale.view(1, 1) if format == "fp8" else ours.scales, scales)
    assert_same_bits(ours.data.float(), values.float())


def test_int4_words_of_compressed_tensors_differ_by_one_bit_a_nibble(x):
    pack_to_int32 = load("compressed_tensors.compressors.pack_quantized.helpers").pack_to_int32
    ours = nm.quantize(x, "int4")
    integers = ours.dequantize(torch.float32) / ours.scales.float().repeat_interleave(32, 1)
    words = pack_to_int32(integers.to(torch.int8), 4).contiguous()
    assert_same_bits(as_bytes(words) ^ 0x88, ours.data)
