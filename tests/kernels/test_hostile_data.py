"""No value on the device makes a kernel leave its buffers, and a bad token spoils only itself."""

import math

import pytest
import torch

import narrowmm as nm
import oracle
from checks import GEMM_BOUND, Guards, assert_rows_close, assert_same_bits, poison
from problems import (
    COMMON_PAIRS,
    MAINLOOP_PAIRS,
    NVFP4,
    QUANTIZED_PAIRS,
    Layer,
    random_tokens,
    random_weights,
    token_counts,
)

each_mainloop = pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)
WILD_INTEGERS = (-(2**31), -(2**16), -2, -1, 1000, 2**16, 2**30, 2**31 - 1)
WILD_FLOATS = (math.nan, math.inf, -math.inf, 3e38)


def wild(*shape, device, tame=8):
    """Extreme integers, mixed with ones below `tame`."""
    choices = torch.tensor([*WILD_INTEGERS, *range(tame)], dtype=torch.int32, device=device)
    return choices[torch.randint(len(choices), shape, device=device)]


@each_mainloop
def test_ids_out_of_range_contribute_nothing(device, pair):
    layer = Layer(device, pair)
    for tokens in token_counts(device):
        x, weights = layer.tokens(tokens), torch.rand(tokens, 2, device=device)
        ids = wild(tokens, 2, device=device)
        layer.check(x, ids=ids, weights=weights)
        # Cut to 32 bits, these would look valid.
        layer.check(x, ids=ids.long() + 2**32 * (ids % 2), weights=weights)


def test_an_offset_does_not_wrap_ids_into_range(device):
    layer = Layer(device, NVFP4, num_experts=16, expert_offset=8)
    ids = wild(19, 2, device=device, tame=16)
    layer.check(layer.tokens(19), ids=ids, weights=torch.rand(19, 2, device=device))


def test_map_entries_out_of_range_contribute_nothing(device):
    expert_map = torch.tensor([*WILD_INTEGERS, 8, *range(8)], dtype=torch.int32, device=device)
    layer = Layer(device, NVFP4, expert_map=expert_map)
    for tokens in token_counts(device):
        x, weights = layer.tokens(tokens), torch.rand(tokens, 2, device=device)
        ids = wild(tokens, 2, device=device, tame=18)
        local_ids = torch.where((ids >= 9) & (ids < 17), ids - 9, -1)
        layer.assert_right(layer.run(x, ids=ids, weights=weights), x, local_ids, weights)


@pytest.mark.parametrize("pair", dict.fromkeys(COMMON_PAIRS + QUANTIZED_PAIRS), ids=str)
def test_a_bad_token_spoils_only_its_own_row(device, pair):
    layer = Layer(device, pair)
    for tokens in token_counts(
        device, cpu=(19,), cuda=(19, 700) if pair in COMMON_PAIRS else (19,)
    ):
        x, logits = layer.tokens(tokens), layer.logits(tokens)
        want = layer.run(x, logits)
        for index, value in enumerate(WILD_FLOATS):
            x[2 * index, 5] = logits[2 * index + 8] = value
        got = layer.run(x, logits)
        assert_same_bits(got[1::2], want[1::2])
        assert_same_bits(got[16:], want[16:])
        assert got[0].isnan().any(), "a NaN token must not come out as numbers"


@pytest.mark.parametrize("method", oracle.ROUTING_METHODS)
def test_any_logits_give_distinct_ids_in_range(device, method):
    top_k = 1 if method == "llama4" else 6
    options = {"groups": 4, "top_groups": 2} if method == "deepseek_v3" else {}
    values = torch.tensor([*WILD_FLOATS, -3e38, 0], device=device)
    logits = values[torch.randint(len(values), (37, 60), device=device)]
    logits[: len(values)] = values[:, None]
    routing = nm.Routing(method, top_k=top_k, **options)
    ids = nm.route(logits, routing)[0]
    assert all(len(set(row) & set(range(60))) == top_k for row in ids.tolist()), ids
    assert_same_bits(ids, nm.route(logits.cpu(), routing)[0])


@pytest.mark.parametrize("pair", COMMON_PAIRS, ids=str)
def test_a_broken_expert_spoils_only_its_own_tokens(device, pair):
    layer = Layer(device, pair)
    x, logits = layer.tokens(19), layer.logits(19)
    want = layer.run(x, logits)
    for buffer in layer.moe.buffers():
        poison(buffer[3:4])
    spared = (layer.route(logits)["ids"] != 3).all(1)
    assert_same_bits(layer.run(x, logits)[spared], want[spared])


@pytest.mark.parametrize("intermediate", [1, 77, 131])
def test_the_padding_of_the_intermediate_is_never_multiplied(device, intermediate):
    layer = Layer(device, intermediate=intermediate)
    x, logits = layer.tokens(19), layer.logits(19)
    scratch = torch.zeros(layer.moe.workspace_bytes(19), dtype=torch.uint8, device=device)
    want = layer.moe(x, logits, workspace=scratch)
    assert_same_bits(layer.moe(x, logits, workspace=poison(scratch)), want)
    assert want.isfinite().all()


def run_guarded(pair, device, x_shape, out_rows, rows, **options):
    x = random_tokens(*x_shape, 256, format=pair.tokens, device=device)
    w = random_weights(4, 136, 256, format=pair.weights, device=device)
    packed = nm.pack(w)
    with Guards(device) as guards:
        options["out"] = guards.empty((*out_rows, 136), torch.bfloat16)
        scratch_bytes = nm.stages.gemm_workspace_bytes(x, packed, rows, **options)
        got = nm.grouped_gemm(x, packed, rows, workspace=guards.workspace(scratch_bytes), **options)
    return x, w, got


@pytest.mark.parametrize("counts", [[3, -5, 2**31 - 1, 2**31 - 1], [-(2**31), 30, 30, 1], [-1] * 4])
@each_mainloop
def test_row_counts_are_clamped(device, pair, counts):
    rows = torch.tensor(counts, dtype=torch.int32, device=device)
    x, w, got = run_guarded(pair, device, (40,), (40,), rows)
    assert_rows_close(got, oracle.grouped_gemm(x, w, rows.clamp(0, 40)), GEMM_BOUND)
    run_guarded(pair, device, (40,), (40,), rows, row_alignment=16)

    x, w, got = run_guarded(pair, device, (4, 20), (4, 20), rows)
    live = torch.arange(20, device=device) < rows[:, None]
    assert_rows_close(got[live], oracle.gemm(x, w)[live], GEMM_BOUND)
    assert got[~live].isnan().all()


@each_mainloop
def test_a_route_out_of_range_reads_zeros(device, pair):
    route = wild(40, device=device, tame=12)
    x, w, got = run_guarded(pair, device, (11,), (40,), [10] * 4, route=route)
    gathered = oracle.values(x)[route.clamp(0, 10)] * ((route >= 0) & (route < 11))[:, None]
    assert_rows_close(got, oracle.grouped_gemm(gathered, w, [10] * 4), GEMM_BOUND)


@pytest.mark.parametrize("live", [-(2**31), -1, 5, 6, 2**31 - 1])
@each_mainloop
def test_wild_tile_tables_stay_inside_the_buffers(device, pair, live):
    batch, limit = wild(5, device=device, tame=5), wild(5, device=device, tame=45)
    batch[0], limit[0] = 2, 8
    tiles = nm.stages.Tiles(8, batch, limit, torch.tensor([live], dtype=torch.int32, device=device))
    x, w, got = run_guarded(pair, device, (40,), (40,), tiles)
    if live > 0:
        assert_rows_close(got[:8], oracle.gemm(x, w)[2, :8], GEMM_BOUND)
    else:
        assert got.isnan().all()


def test_finalize_skips_rows_out_of_range(device):
    slot_to_row = wild(19, 3, device=device, tame=9)
    with Guards(device) as guards:
        rows = guards.copy(torch.randn(8, 72, device=device).bfloat16())
        got = nm.stages.finalize(rows, slot_to_row, out=guards.empty((19, 72), torch.float32))
    inside = (slot_to_row >= 0) & (slot_to_row < 8)
    assert_rows_close(
        got, (rows[slot_to_row.clamp(0, 7)].double() * inside[..., None]).sum(1), 1e-6
    )


@each_mainloop
def test_wild_masked_counts_in_a_layer(device, pair):
    layer = Layer(device, pair, experts=4)
    x = random_tokens(4, 40, layer.hidden, format="bf16", device=device)
    rows = torch.tensor([2**31 - 1, -(2**31), 41, 3], dtype=torch.int32, device=device)
    assert_same_bits(layer.run(x, rows=rows), layer.run(x, rows=rows.clamp(0, 40)))
