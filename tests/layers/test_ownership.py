"""A module shares all of its experts' tensors with the caller, or none of them."""

import copy
import itertools

import numpy
import pytest
import torch

import narrowmm as nm
from checks import LAYER_BOUND, assert_rows_close, assert_same_bits
from narrowmm._tensor.memory import overlap

E, H, I, T = 3, 128, 128, 4  # noqa: E741
FP8 = ["fp8", "fp8_row", "fp8_group", "fp8_block", "mxfp8"]


def matrices(format, *shape, device="cpu"):
    w = (torch.randn(shape, device=device) * (0.05 + torch.rand(()).item())).bfloat16()
    return w if format == "bf16" else nm.quantize(w, format)


def tensors_of(*operands):
    return [t for w in operands for t in (w._tensors if isinstance(w, nm.QTensor) else [w])]


def overwrite(targets, sources):
    for target, source in zip(tensors_of(*targets), tensors_of(*sources), strict=True):
        target.copy_(source)


def caller(device="cpu", dtype=torch.bfloat16):
    x = torch.randn(T, H, device=device).bfloat16().to(dtype)
    ids, weights = torch.arange(2 * T, device=device).view(T, 2) % E, x.new_ones(T, 2)
    return lambda layer: layer(x, ids=ids, weights=weights)


def fused(format, device="cpu", width=I, down_format=None):
    """An engine's tensors: w13, its bias, and down."""
    w13 = matrices(format, E, 2 * width, H, device=device)
    down = matrices(down_format or format, E, H, width, device=device)
    return w13, torch.randn(E, 2 * width, device=device), down


def halves(w13, bias, down, interleaved=False):
    width = w13.shape[1] // 2
    gate, up = slice(width), slice(width, None)
    if interleaved:
        gate, up = slice(0, None, 2), slice(1, None, 2)
    biases = {"gate_bias": bias[:, gate], "up_bias": bias[:, up]}
    return {"gate": w13[:, gate], "up": w13[:, up], "down": down, **biases}


@pytest.mark.parametrize("format", ["bf16", *FP8])
def test_halves_of_one_tensor_are_shared_whole(format, device):
    run, held, new = caller(device), fused(format, device), fused(format, device)
    layer = nm.MoE(**halves(*held))
    old = [each.clone() for each in held]
    overwrite(held, new)
    assert_same_bits(run(layer), run(nm.MoE(**halves(*new))))
    layer.load_weights(**halves(*old))
    for got, want in zip(tensors_of(*held), tensors_of(*old), strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize(
    ("format", "width", "down_format", "interleaved"),
    [
        ("nvfp4", I, None, False),
        ("bf16", I, "int4", False),
        ("bf16", 36, None, False),  # down's rows need aligning
        ("fp8_block", 192, None, False),  # the halves meet inside a scale block
        ("fp8_block", I, None, True),  # every other row takes a copy of its scales
    ],
)
def test_a_copy_of_any_tensor_is_a_copy_of_all(format, width, down_format, interleaved):
    run, (held, new) = caller(), (fused(format, "cpu", width, down_format) for _ in range(2))
    layer = nm.MoE(**halves(*held, interleaved))
    before = run(layer)
    overwrite(held, new)
    assert_same_bits(run(layer), before)
    layer.load_weights(**halves(*fused(format, "cpu", width, down_format), interleaved))
    for got, want in zip(tensors_of(*held), tensors_of(*new), strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize(("columns", "shares"), [(768, True), (200, False)])
def test_a_linear_layer_with_block_scales(columns, shares):
    held, new = ([matrices("fp8_block", 256, columns), torch.randn(256)] for _ in range(2))
    x = torch.randn(T, columns).bfloat16()
    linear, packed, before = nm.Linear(*held), nm.pack(held[0]), held[0].dequantize()
    want = nm.Linear(*new)(x) if shares else linear(x)
    overwrite(held, new)
    assert_same_bits(linear(x), want)
    assert_same_bits(packed.dequantize(), new[0].dequantize() if shares else before)


def test_scales_that_need_converting_end_the_sharing_of_the_bias():
    w, bias, x = matrices("fp8_row", I, H), torch.randn(I), matrices("bf16", T, H)
    linear = nm.Linear(nm.QTensor("fp8_row", w.data, w.scales.bfloat16()), bias)
    before = linear(x)
    overwrite([w, bias], [matrices("fp8_row", I, H), torch.randn(I)])
    assert_same_bits(linear(x), before)


def test_a_cast_ends_the_sharing_of_biases_too():
    run, held = caller(dtype=torch.float16), fused("bf16")
    layer = nm.MoE(**halves(*held)).half()
    before = run(layer)
    overwrite(held, fused("bf16"))
    assert_same_bits(run(layer), before)


@pytest.mark.parametrize(("format", "shares"), [("fp8_row", True), ("mxfp4", False)])
def test_assigning_a_state_dict(format, shares):
    run = caller()
    layer, first, second = (nm.MoE(**halves(*fused(format))) for _ in range(3))
    state = copy.deepcopy(first.state_dict())
    layer.load_state_dict(state, assign=True)
    overwrite(state.values(), second.state_dict().values())
    assert_same_bits(run(layer), run(second if shares else first))


def test_one_tensor_given_twice_can_be_loaded_with_two():
    run, w, bias = caller(), matrices("fp8", E, I, H), torch.zeros(E, I)
    before = w.dequantize()
    layer, new = nm.MoE(w, w, w, gate_bias=bias, up_bias=bias), halves(*fused("fp8"))
    layer.load_weights(**new)
    assert_same_bits(run(layer), run(nm.MoE(**new)))
    assert_same_bits(w.dequantize(), before)
    assert not bias.any()


def test_halves_with_one_global_scale_cannot_hold_two(device):
    run, held = caller(device), fused("fp8", device)
    layer, before = nm.MoE(**halves(*held)), held[0].dequantize()
    new = halves(*held) | {name: matrices("fp8", E, I, H, device=device) for name in ("gate", "up")}
    if device == "cuda":  # a graph may hold the addresses
        with pytest.raises(ValueError, match="gate_global_scale does not fit"):
            layer.load_weights(**new)
    else:
        layer.load_weights(**new)
        assert_same_bits(run(layer), run(nm.MoE(**new)))
    assert_same_bits(held[0].dequantize(), before)


@pytest.mark.parametrize("format", ["fp8", "fp8_block", "nvfp4"])
@pytest.mark.parametrize("width", [I, 192])
def test_experts_move_with_the_rows_of_the_buffers(format, width):
    run, table = caller(), torch.arange(E)
    layer = nm.MoE(**halves(*fused(format, width=width)), expert_map=table)
    before = run(layer)
    for name, buffer in layer.named_buffers():
        if name != "expert_map":
            buffer.copy_(torch.cat([buffer[-1:], buffer[:-1]]))
    table.copy_((table + 1) % E)
    assert_same_bits(run(layer), before)


@pytest.mark.parametrize("format", ["bf16", "nvfp4"])
def test_tables_of_any_type_and_stride_stay_live(format, device):
    table = torch.arange(E, device=device).repeat_interleave(2)[::2]
    bias = torch.zeros(E, 2, dtype=torch.bfloat16, device=device)[:, 0]
    routing = nm.Routing("deepseek_v3", top_k=1, bias=bias)
    layer = nm.MoE(**halves(*fused(format, device)), expert_map=table, routing=routing)
    x, logits = matrices("bf16", T, H, device=device), torch.randn(T, E, device=device)
    layer(x, logits)
    bias[2] = 4
    chosen = {"ids": table[2:].expand(T, 1).clone(), "weights": torch.ones_like(logits[:, :1])}
    assert_rows_close(layer(x, logits), layer(x, **chosen), LAYER_BOUND)
    table.fill_(-1)
    assert not layer(x, logits).any()


def test_numbers_of_any_type_stay_live_with_shared_weights(device):
    run, arguments = caller(device), halves(*fused("fp8", device)) | {"act_format": "fp8"}
    scale, limit = (torch.ones((), dtype=torch.bfloat16, device=device) for _ in range(2))
    layer = nm.MoE(**arguments, intermediate_scale=scale, activation=nm.Activation(limit=limit))
    run(layer)
    scale.fill_(0.25), limit.fill_(3)
    limits = torch.full((E,), 3.0, device=device)
    want = nm.MoE(**arguments, intermediate_scale=0.25, activation=nm.Activation(limit=limits))
    assert_same_bits(run(layer), run(want))


def test_overlap_is_never_missed_and_spares_halves():
    base = torch.zeros(3, 8, 6, dtype=torch.int16)
    cuts = [slice(None), slice(4), slice(4, None), slice(3, 5), slice(0, None, 2), slice(1, 7, 2)]
    views = [base[a:, b, c:d] for a in (0, 2) for b in cuts for c, d in ((0, 3), (2, 6), (3, 6))]
    for first, second in itertools.product(views, repeat=2):
        truth = numpy.shares_memory(first.numpy(), second.numpy())
        assert overlap(first, second) >= truth
    for first, second in (cuts[1:3], cuts[4:]):
        assert not overlap(base[:, first], base[:, second])


@pytest.mark.parametrize(
    ("format", "act_format"),
    [("nvfp4", None), ("int4", None), ("int4", "fp8_row"), ("mxfp4", "fp8_row")],
)
def test_experts_in_the_callers_bytes(format, act_format, device):
    run, table = caller(device), torch.arange(E, dtype=torch.int32, device=device)
    given = [matrices(format, E, I, H, device=device) for _ in range(3)]
    size = nm.packed_size(given[0].to("meta"))
    w13, w2 = (torch.empty(E, n * size, dtype=torch.uint8, device=device) for n in (2, 1))
    places = [w13[:, :size], w13[:, size:], w2]
    for w, place in zip(given, places, strict=True):
        assert_same_bits(nm.pack(w, act_format=act_format, out=place).dequantize(), w.dequantize())
    layer = nm.MoE(*map(nm.wrap_packed, places), act_format=act_format, expert_map=table)
    want = run(nm.MoE(*given, act_format=act_format))
    assert_same_bits(run(layer), want)
    for buffer in (w13, w2):
        buffer.copy_(buffer.roll(1, 0))
    table.copy_((table + 1) % E)
    assert_same_bits(run(layer), want)
    layer.load_weights(down=given[0])
    assert_same_bits(nm.wrap_packed(w2.cpu())[1].dequantize(), given[0][1].dequantize().cpu())


def test_bytes_that_pack_did_not_leave_are_refused():
    w = matrices("mxfp4", E, 32, 64)
    rows = torch.zeros(E, nm.packed_size(w), dtype=torch.uint8)
    with pytest.raises(ValueError, match="does not end with a label"):
        nm.wrap_packed(rows)
    with pytest.raises(ValueError, match=r"out has shape \[3, 16\]"):
        nm.pack(w, out=rows[:, :16])
    packed = nm.pack(w, out=rows)
    with pytest.raises(ValueError, match="data has shape"):
        nm.wrap_packed(rows[:, 16:])
    packed.data[1, -1] += 4  # the next version's mark
    with pytest.raises(ValueError, match="another layout"):
        nm.wrap_packed(rows)
    nm.pack(w[1], act_format="fp8_row", out=rows[1])
    with pytest.raises(ValueError, match="differ in format, shape or layout"):
        nm.wrap_packed(rows)
