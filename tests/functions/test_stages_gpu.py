"""The kernels around the GEMM, on the GPU against the CPU backend."""

import math
import os

import pytest
import torch

import narrowmm as nm
from checks import LAYER_BOUND, Guards, assert_rows_close, assert_same_bits

pytestmark = pytest.mark.gpu

GPU = "cuda"
FORMATS = ["fp8", "fp8_row", "fp8_group", "fp8_block", "mxfp8", "mxfp4", "nvfp4", "int4"]
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def with_specials(x):
    """Row 0 is zeros, and every tenth row holds NaN, infinities and other extremes."""
    specials = torch.tensor([math.nan, math.inf, -math.inf, -0.0, 3e4, -100.0, 1e-39])
    chosen = torch.rand(x.shape) < 0.02
    chosen &= (torch.arange(x.shape[-2]) % 10 == 1)[:, None]
    x = torch.where(chosen, specials[torch.randint(len(specials), x.shape)], x)
    x[..., 0, :] = 0
    return x


def unaligned(x):
    """On the GPU, one element past an aligned address and with an odd row stride."""
    buffer = torch.zeros(*x.shape[:-1], x.shape[-1] + 3, dtype=x.dtype, device=GPU)
    return buffer[..., 1:-2].copy_(x)


def assert_same_parts(got, want):
    if isinstance(want, torch.Tensor):
        return assert_same_bits(got.cpu(), want)
    for name in ("global_scale", "scales", "data"):
        if getattr(want, name) is not None:
            assert_same_bits(getattr(got, name).cpu(), getattr(want, name), name)
    return None


def has_fp8_mma():
    """Without it, weights for FP8 tokens are packed for 16-bit arithmetic."""
    actual = "sm_{}{}".format(*torch.cuda.get_device_capability())
    capability = int((os.environ.get("NARROWMM_EMULATE") or actual).removeprefix("sm_"))
    return capability >= 89 and capability // 10 != 10


def routing_on(device, method, bias=None, **options):
    return nm.Routing(method, bias=None if bias is None else bias.to(device), **options)


@pytest.mark.parametrize(
    ("method", "experts", "options"),
    [
        ("renormalize", 128, {"top_k": 4}),
        ("softmax", 128, {"top_k": 32}),
        ("sigmoid_renormalize", 128, {"top_k": 7}),
        ("topk", 5, {"top_k": 5}),
        ("renormalize_naive", 1000, {"top_k": 16}),
        ("deepseek_v3", 256, {"top_k": 8, "groups": 8, "top_groups": 4, "scale": 2.5}),
        ("deepseek_v3", 60, {"top_k": 6, "groups": 3, "top_groups": 2}),
        ("minimax2", 384, {"top_k": 8}),
        ("deepseek_v3", 128, {"top_k": 8, "groups": 64, "top_groups": 5}),
        ("softmax", 4096, {"top_k": 3}),
    ],
)
def test_route(method, experts, options):
    logits = with_specials(3 * torch.randn(300, experts))
    logits[2] = math.nan
    logits[200:] = logits[200:].round()
    biased = method in ("deepseek_v3", "minimax2")
    for dtype in FLOATS:
        bias = (torch.randn(experts) / 4).round(decimals=1).to(dtype) if biased else None
        want = nm.route(logits.to(dtype), routing_on("cpu", method, bias, **options))
        got = nm.route(unaligned(logits.to(dtype)), routing_on(GPU, method, bias, **options))
        assert_same_bits(got[0].cpu(), want[0], dtype)
        torch.testing.assert_close(got[1].cpu(), want[1], rtol=2e-5, atol=1e-37, equal_nan=True)


def test_route_ranks_neighbouring_logits_as_the_cpu_does():
    """Such logits often round to one sigmoid, so a last bit that differs changes the order."""
    centres = (8 * torch.randn(4096, 1)).view(torch.int32)
    logits = (centres + torch.randint(0, 64, (4096, 384), dtype=torch.int32)).view(torch.float32)
    routing = nm.Routing("minimax2", top_k=32)
    assert_same_bits(nm.route(logits.to(GPU), routing)[0].cpu(), nm.route(logits, routing)[0])


@pytest.mark.parametrize(
    ("tokens", "experts", "tile_rows"), [(0, 4, 8), (1, 4000, 8), (37, 7, 1), (5000, 300, 24)]
)
def test_sort(tokens, experts, tile_rows):
    ids = torch.randint(-1, experts + 1, (tokens, 5))
    ids[::3, 1:4] = 2
    ids[1::7, 0] = 2**32 + 1
    expert_map = torch.randint(-2, experts, (experts,), dtype=torch.int32)

    def sorted_on(device):
        common = {"tile_rows": tile_rows, "num_experts": experts}
        placed = ids.to(device)
        for result in (
            nm.stages.sort(placed, experts - 2, expert_offset=1, shared_experts=2, **common),
            nm.stages.sort(placed.int(), experts - 2, expert_map=expert_map.to(device), **common),
        ):
            yield from (*result.tiles[1:], *result[1:])

    for index, (got, want) in enumerate(zip(sorted_on(GPU), sorted_on("cpu"), strict=True)):
        assert torch.equal(got.cpu(), want), f"output {index}"


@pytest.mark.parametrize(
    ("tokens", "slots", "width", "dtype"),
    [(1, 8, 7168, torch.bfloat16), (4500, 9, 2048, torch.bfloat16), (5, 2, 37, torch.float32)],
)
def test_finalize(tokens, slots, width, dtype):
    """Small integers make every sum exact."""
    rows = torch.randint(-8, 9, (50, width)).to(dtype)
    slot_to_row = torch.randint(-2, 52, (tokens, slots), dtype=torch.int32)
    weights = torch.randint(1, 4, (tokens, slots)).to(dtype)
    want = nm.stages.finalize(rows, slot_to_row, weights)
    with Guards(GPU) as guards:
        inputs = [guards.copy(part) for part in (rows, slot_to_row, weights)]
        got = nm.stages.finalize(*inputs, out=guards.empty(want.shape, dtype))
        assert_same_bits(got.cpu(), want)
        narrow = nm.stages.finalize(*inputs, out=unaligned(torch.zeros(tokens, width - 3)))
        assert_same_bits(narrow.to(dtype).cpu(), want[:, :-3])


@pytest.mark.parametrize("format", FORMATS)
def test_quantize_and_dequantize(format):
    for shape in [(2, 131, 288), (3, 9056)]:
        x = torch.randn(shape) * torch.logspace(-3, 3, shape[-2])[:, None]
        x = with_specials(x).bfloat16()
        want = nm.quantize(x, format)
        assert_same_parts(nm.quantize(x.to(GPU), format), want)
        assert_same_parts(nm.quantize(unaligned(x), format), want)
        got = want.to(GPU).dequantize().cpu()
        torch.testing.assert_close(got, want.dequantize(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", ["fp8_row", "fp8_group"])
def test_quantize_aligned_tokens(format, dtype):
    for rows, columns in [(3, 128), (131, 2944), (5, 8192), (40000, 128)]:
        x = with_specials(torch.randn(rows, columns) * torch.logspace(-25, 25, rows)[:, None])
        x = x.to(dtype)
        assert_same_parts(nm.quantize(x.to(GPU), format), nm.quantize(x, format))


def test_quantize_divides_exactly():
    """Values lie within a few bits of the ties between FP8 codes, under scales of every size."""
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (codes[1:] + codes[:-1]) / 2
    scales = torch.exp2(torch.empty(4096, 1).uniform_(-100, 100))
    near = [(ties * scales).view(torch.int32) + step for step in (-1, 0, 1)]
    x = torch.cat([448 * scales, *(part.view(torch.float32) for part in near)], dim=1)
    x[::2] *= -1
    assert_same_parts(nm.quantize(x.to(GPU), "fp8_row"), nm.quantize(x, "fp8_row"))


@pytest.mark.parametrize(
    ("format", "act_format"),
    [("mxfp4", None), ("mxfp4", "fp8_row"), ("nvfp4", None), ("int4", None)],
)
def test_pack_and_unpack(format, act_format):
    whole = nm.quantize(torch.randn(2, 45, 2400), format)
    for w in (whole, whole.narrow(-1, 16, 96)):
        packed = nm.pack(w.to(GPU), act_format=act_format)
        assert_same_parts(packed, nm.pack(w, act_format=act_format if has_fp8_mma() else None))
        assert_same_parts(nm.layouts.convert(packed), w)


def test_pack_finds_scales_too_far_apart_for_fp8():
    w = nm.quantize(torch.randn(3, 40, 256), "mxfp4")
    fitting = nm.pack(w.to(GPU), act_format="fp8_row")
    w.scales[2, 39, 7] -= 20
    got = nm.pack(w.to(GPU), act_format="fp8_row")
    assert_same_parts(got, nm.pack(w, act_format="fp8_row"))
    assert torch.equal(got.data[0], fitting.data[0]) != has_fp8_mma()


@pytest.mark.parametrize("format", ["bf16", "mxfp8", "nvfp4"])
def test_convert(format):
    x = torch.randn(2, 96, 256).bfloat16()
    w = x if format == "bf16" else nm.quantize(x, format)
    for layout, scale_layout, shuffle in [
        ("column_major", "8x4", 0),
        ("block_major", "128x4", 32),
        ("row_major", "128x4", 16),
    ]:
        options = {"layout": layout, "shuffle": shuffle}
        if format != "bf16":
            options["scale_layout"] = scale_layout
        got = nm.layouts.convert(w.to(GPU), **options)
        assert_same_parts(got, nm.layouts.convert(w, **options))
        assert_same_parts(nm.layouts.convert(got), w)


def constant_experts(device, experts, **options):
    """Expert e maps a positive token to (e + 1) times its square, so a misplaced row shows."""
    identity = torch.eye(128, dtype=torch.bfloat16).repeat(experts, 1, 1)
    down = identity * torch.arange(1, experts + 1)[:, None, None]
    up, down = identity.to(device), down.bfloat16().to(device)
    return nm.MoE(None, up, down, activation="relu2", batch_invariant=True, **options)


@pytest.mark.parametrize("tokens", [1, 3, 8, 9, 128, 129, 3000])
@pytest.mark.parametrize("scale_on_input", [False, True])
def test_dispatch(tokens, scale_on_input):
    """One token, one warp, one block, a cluster and two launches, with most experts elsewhere."""
    x = (torch.rand(tokens, 128) + 0.5).bfloat16()
    logits = torch.randn(tokens, 256)
    logits[:, 40] += 3
    routing = nm.Routing("deepseek_v3", top_k=8, groups=8, top_groups=4)
    options = {"num_experts": 256, "expert_offset": 32, "shared_experts": 1}
    cpu, gpu = (
        constant_experts(device, 65, routing=routing, scale_on_input=scale_on_input, **options)
        for device in ("cpu", GPU)
    )
    with Guards(GPU) as guards:
        workspace = guards.workspace(gpu.workspace_bytes(tokens))
        got = gpu(x.to(GPU), logits.to(GPU), workspace=workspace)
    assert_rows_close(got.cpu(), cpu(x, logits), LAYER_BOUND)
    ids, weights = nm.route(logits.to(GPU), routing)
    assert_same_bits(gpu(unaligned(x), ids=ids.long(), weights=weights), got)
