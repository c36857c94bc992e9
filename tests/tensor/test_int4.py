"""INT4 as checkpoints store it: scales in any float type, zero points, and whole-row groups."""

import pickle

import pytest
import torch

import narrowmm as nm
import oracle
from checks import FP16_GEMM_BOUND, GEMM_BOUND, assert_rows_close, assert_same_bits
from problems import INT4, Layer, balanced, random_int4, token_counts, uneven, with_codes

KINDS = [
    {"scale_dtype": dtype, "zero_points": zero_points}
    for dtype in (torch.bfloat16, torch.float16, torch.float32)
    for zero_points in (False, True)
]
each_kind = pytest.mark.parametrize(
    "kind", KINDS, ids=lambda kind: f"{kind['scale_dtype']}-{kind['zero_points']}"
)


def one_signed(w):
    return with_codes(w, w.data & 0x77)


def assert_same_tensors(got, want):
    assert (got.format, got.group_size, got.shape) == ("int4", want.group_size, want.shape)
    assert_same_bits(got.data, want.data)
    assert_same_bits(got.scales, want.scales)
    assert (got.zero_points is None) == (want.zero_points is None)
    assert want.zero_points is None or torch.equal(got.zero_points, want.zero_points)


@each_kind
@pytest.mark.parametrize("group_size", [32, 64, 128, -1])
def test_every_layout_holds_the_stored_values(device, kind, group_size):
    whole = random_int4(2, 32, 330, device=device, group_size=group_size, **kind)
    shard = whole[:, 3:, 168:]
    assert torch.equal(oracle.values(whole)[:, 3:, 168:].float(), shard.dequantize())
    for w in (whole, shard, whole[..., 136:]):
        packed = nm.pack(w)
        assert torch.equal(packed.dequantize(), w.dequantize())
        assert_same_tensors(nm.layouts.convert(packed), w)
    tiles = "linear" if group_size == -1 else "128x4"
    shuffled = nm.layouts.convert(whole, shuffle=32, scale_layout=tiles)
    assert_same_tensors(nm.layouts.convert(nm.pack(shuffled)), whole)


@pytest.mark.parametrize(
    ("group_size", "start", "side_bytes"),
    [(32, 0, 10), (64, 0, 10), (128, 0, 3), (-1, 0, 3), (128, 128, 3), (128, 64, 10)],
)
def test_packing_stores_a_wide_groups_scale_once_for_128_columns(group_size, start, side_bytes):
    w = random_int4(32, start + 1280, device="cpu", group_size=group_size)[:, start:]
    assert nm.pack(w).nbytes == 32 * (10 * (64 + side_bytes) + 2)


@each_kind
def test_saving_keeps_every_tensor(device, kind):
    w = random_int4(40, 256, device=device, **kind)
    assert_same_tensors(nm.layouts.convert(pickle.loads(pickle.dumps(nm.pack(w)))), w)
    assert_same_tensors(nm.stack([w, w])[1], w)
    saved, loaded = nm.Linear(w), nm.Linear(random_int4(40, 256, device=device, **kind))
    loaded.load_state_dict(saved.state_dict())
    x = uneven(3, 256, device=device).bfloat16()
    assert_same_bits(loaded(x), saved(x))


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_gemm(device, kind, dtype):
    bound = FP16_GEMM_BOUND if dtype == torch.float16 else GEMM_BOUND
    for group_size, tokens in zip((32, 128), token_counts(device, cuda=(3, 300)), strict=True):
        w = random_int4(200, 416, device=device, group_size=group_size, **kind)
        x = uneven(tokens, 416, device=device).to(dtype)
        for operand in (nm.pack(w), w):
            assert_rows_close(nm.gemm(x, operand), oracle.gemm(x, w), bound, operand.layout)


@pytest.mark.parametrize("kind", KINDS[2:], ids=str)
def test_only_the_weight_is_rounded_and_never_its_scale(device, kind):
    """Rounding both would put weights up to twice as far from their values."""
    w = balanced(random_int4(128, 256, device=device, **kind))
    x = torch.eye(256, dtype=torch.bfloat16, device=device)
    got, want = nm.gemm(x, nm.pack(w), out_dtype=torch.float32).T, oracle.values(w)
    half_a_step = torch.exp2(want.abs().log2().floor() - 8)
    assert ((got - want).abs() <= 1.05 * half_a_step).all()


@pytest.mark.parametrize("group_size", [32, 64, 128, -1])
def test_scales_that_are_applied_to_sums_round_no_weight(device, group_size):
    w = random_int4(256, 256, device=device, group_size=group_size)
    x = torch.eye(256, dtype=torch.bfloat16, device=device)
    for rows in (3, 256) if device == "cpu" else (3,):  # a GPU's wide tiles scale the weights
        got = nm.gemm(x[:rows], nm.pack(w), out_dtype=torch.float32)
        assert_rows_close(got, oracle.values(w).T[:rows], 1e-6)


@each_kind
@pytest.mark.parametrize("group_size", [32, 64, 128, -1])
def test_lopsided_rows_are_not_rounded_to_bf16(device, kind, group_size):
    w = one_signed(random_int4(256, 256, device=device, group_size=group_size, **kind))
    x = torch.eye(256, dtype=torch.bfloat16, device=device)
    for rows, operand in ((3, nm.pack(w)), (256, nm.pack(w)), (256, w)):
        got = nm.gemm(x[:rows], operand, out_dtype=torch.float32)
        assert_rows_close(got, oracle.values(w).T[:rows], 2e-5, operand.layout)


def some_rows_lopsided(rows, *shape, device):
    w = random_int4(*shape, device=device, group_size=32, **KINDS[0])
    w.data[..., rows, :] = one_signed(w).data[..., rows, :]
    return w


def test_packing_marks_the_lopsided_rows(device):
    rows = [0, 37, 95]
    marks = nm.pack(some_rows_lopsided(rows, 96, 1000, device=device)).data.flatten()[-96:]
    assert (marks != marks[1]).nonzero().flatten().tolist() == rows


@pytest.mark.gpu
def test_every_tile_finds_a_lone_lopsided_row():
    rows = [0, 575, 1099]
    w = some_rows_lopsided(rows, 1100, 320, device="cuda")
    x, packed = torch.eye(320, dtype=torch.bfloat16, device="cuda"), nm.pack(w)
    for config in ("t32w1s1c2d4b1k2", "t64w3s2c2d4b1k1", "t144w2s2c2d3b1k1", "t288w2s1c1d4b1k1"):
        got = nm.gemm(x, packed, out_dtype=torch.float32, config=config).T
        assert_rows_close(got[rows], oracle.values(w)[rows], 2e-5, config)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_short_tiles_each_get_their_own_rows_exponents(dtype):
    """With one stage for a tile, the ring holds the exponents of several."""
    w = random_int4(40, 1100, 128, device="cuda", group_size=32, **KINDS[0])
    w.scales.mul_(torch.exp2(torch.randint(-30, 30, (40, 1100, 1), device="cuda")))
    x = uneven(40, 30, 128, device="cuda").to(dtype)
    want = oracle.gemm(x, w).mT
    for config in ("t32w2s2c2d3b1k1", "t48w3s1c2d3b1k1"):
        got = nm.gemm(x, nm.pack(w), out_dtype=torch.float32, config=config, max_sms=5)
        assert_rows_close(got.mT, want, 2 * GEMM_BOUND, config)


@pytest.mark.gpu
def test_a_lopsided_row_changes_no_other_row_under_batch_invariant():
    w = nm.pack(some_rows_lopsided([70], 512, 320, device="cuda"))
    x = uneven(100, 320, device="cuda").bfloat16()
    first, *others = (
        nm.gemm(x, w, out_dtype=torch.float32, batch_invariant=True, config=config)
        for config in ("t8w1s1c4d4b2k1", "t48w3s1c2d4b1k1", "t112w2s2c1d4b1k1")
    )
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.gpu
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_bf16_tokens_meet_every_fp16_scale(group_size, zero_points):
    scales = torch.arange(-(2**15), 2**15, device="cuda").short().view(torch.float16)
    scales = scales[:, None].repeat(1, 128 // group_size)
    drawn = random_int4(
        len(scales), 128, device="cuda", group_size=group_size, zero_points=zero_points
    )
    w = nm.QTensor("int4", drawn.data, scales, zero_points=drawn.zero_points, group_size=group_size)
    x = torch.eye(128, dtype=torch.bfloat16, device="cuda")
    got, want = nm.gemm(x, nm.pack(w), out_dtype=torch.float32).T, oracle.values(w)
    finite = scales[:, 0].isfinite()
    half_a_step = torch.exp2(want.abs().log2().floor() - 8)
    assert ((got - want).abs() <= 1.05 * half_a_step)[finite].all()
    assert not got[~finite].isfinite().any()


@pytest.mark.gpu
@pytest.mark.parametrize("codes", [balanced, one_signed])
@pytest.mark.parametrize("group_size", [32, 128])
def test_bf16_tokens_meet_every_bf16_scale(group_size, codes):
    """Each row also has a scale that is up to 2^120 times smaller."""
    scales = torch.arange(-(2**15), 2**15, device="cuda").short().view(torch.bfloat16)
    scales = scales[~(scales.abs() < 2.0**-120) | (scales == 0), None].repeat(1, 256 // group_size)
    scales[:, -1] = (scales[:, 0].abs() * 2.0**-120).clamp_min(2.0**-120)
    kind = {"group_size": group_size, **KINDS[0]}
    data = codes(random_int4(len(scales), 256, device="cuda", **kind)).data
    w = nm.QTensor("int4", data, scales, group_size=group_size)
    x = torch.eye(256, dtype=torch.bfloat16, device="cuda")
    got, want = nm.gemm(x, nm.pack(w), out_dtype=torch.float32).T, oracle.values(w)
    inside = scales[:, 0].abs() < 2.0**121
    half_a_step = torch.exp2(want.abs().log2().floor() - 8)
    right = (got - want).abs() <= half_a_step
    assert right[inside].all()
    assert (right | ~got.isfinite()).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_stages_that_hold_half_a_scales_columns(dtype):
    x = uneven(70, 704, device="cuda").to(dtype)
    for rows in (40, 200):  # the first is so narrow that scales are applied to sums
        w = random_int4(rows, 704, device="cuda")
        for config in ("t48w2s1c1d4b1k1", "t32w1s2c1d3b1k1"):
            got = nm.gemm(x, nm.pack(w), config=config)
            assert_rows_close(got, oracle.gemm(x, w), GEMM_BOUND, config)


@pytest.mark.parametrize("group_size", [32, 128, -1])
def test_layer_with_zero_points(device, group_size):
    sizes = [(128, 384), (128, 384), (384, 128)]
    matrices = [random_int4(4, *size, device=device, group_size=group_size) for size in sizes]
    layer = Layer(device, INT4, matrices=matrices)
    for tokens in token_counts(device):
        layer.check_tokens(tokens)


@pytest.mark.parametrize("group_size", [32, 128])
def test_layer_whose_weights_all_have_one_sign(device, group_size):
    """With rounded weights, one row in fifty would exceed the bound."""
    kind = {"scale_dtype": torch.bfloat16, "zero_points": False, "group_size": group_size}
    sizes = [(128, 384), (128, 384), (384, 128)]
    matrices = [one_signed(random_int4(4, *size, device=device, **kind)) for size in sizes]
    layer = Layer(device, INT4, matrices=matrices)
    for tokens in token_counts(device):
        layer.check_tokens(tokens)


def test_zero_points_outside_the_codes_are_refused_or_give_nan(device):
    w = random_int4(96, 256, device=device)
    with pytest.raises(ValueError, match="subtract 8"):
        unsigned = w.zero_points.cpu() + 8
        nm.QTensor("int4", w.data.cpu(), w.scales.cpu(), zero_points=unsigned, group_size=128)
    w.zero_points[5, 1] = 8
    spoiled = torch.zeros(96, 256, dtype=torch.bool, device=device)
    spoiled[5, 128:] = True
    x = torch.ones(1, 256, dtype=torch.bfloat16, device=device)
    for operand in (w, nm.pack(w)):
        assert torch.equal(operand.dequantize().isnan(), spoiled)
        assert torch.equal(nm.gemm(x, operand)[0].isnan(), spoiled.any(1))


def test_what_cannot_have_zero_points_refuses_them():
    w = random_int4(8, 128, device="cpu", group_size=32)
    scales = torch.zeros(8, 4, dtype=torch.uint8)
    with pytest.raises(ValueError, match="zero_points has no effect: mxfp4"):
        nm.QTensor("mxfp4", w.data, scales, zero_points=w.zero_points)
    with pytest.raises(ValueError, match="has zero points"):
        nm.layouts.prune(w)
    x = torch.ones(8, 32, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="only holds stored weights"):
        nm.gemm(x, torch.ones(128, 32, dtype=torch.bfloat16), out=w)
