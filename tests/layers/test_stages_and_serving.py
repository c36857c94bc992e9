"""The layer's stages one by one, and what serving engines ask of a layer."""

import pytest
import torch

import narrowmm as nm
import oracle
from checks import LAYER_BOUND, assert_rows_close, assert_same_bits, is_poison, repeatable
from problems import (
    COMMON_PAIRS,
    FP8_BLOCK,
    MAINLOOP_PAIRS,
    NVFP4,
    Layer,
    random_tokens,
    token_counts,
)

each_mainloop = pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)


def test_sort_gives_the_worked_example(device):
    ids = torch.tensor([[0, -1], [0, 2], [0, -1], [2, 0], [0, -1]], device=device)
    slots = nm.stages.sort(ids, 3, tile_rows=4)
    assert slots.tiles.live.item() == 3
    assert slots.tiles.batch[:3].tolist() == [0, 0, 2]
    assert slots.tiles.limit[:3].tolist() == [4, 5, 10]
    assert slots.route[:12].tolist() == [0, 1, 2, 3, 4, -1, -1, -1, 1, 3, -1, -1]
    assert (slots.counts.tolist(), slots.padded_rows.item()) == ([5, 0, 2], 12)


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "tile"),
    [(1, 8, 256, 8), (19, 2, 8, 4), (300, 16, 1024, 8), (5000, 6, 60, 128)],
)
def test_sort_orders_by_expert_then_slot(device, tokens, top_k, experts, tile):
    ids = torch.randint(-1, experts + 8, (tokens, top_k), dtype=torch.int32, device=device)
    slots = nm.stages.sort(ids, experts, tile_rows=tile, num_experts=experts + 8, expert_offset=3)
    members = [[] for _ in range(experts)]
    for slot, expert in enumerate(ids.flatten().tolist()):
        if 3 <= expert < experts + 3:
            members[expert - 3].append(slot)
    row_to_slot = [slot for each in members for slot in each + [-1] * (-len(each) % tile)]
    rows = {slot: row for row, slot in enumerate(row_to_slot)}
    assert slots.counts.tolist() == [len(each) for each in members]
    assert slots.padded_rows.item() == len(row_to_slot) == slots.tiles.live.item() * tile
    assert slots.row_to_slot[: len(row_to_slot)].tolist() == row_to_slot
    assert slots.route[: len(row_to_slot)].tolist() == [slot // top_k for slot in row_to_slot]
    assert slots.slot_to_row.flatten().tolist() == [rows.get(s, -1) for s in range(ids.numel())]


@pytest.mark.parametrize("columns", [77, 384])
def test_finalize(device, columns):
    rows = torch.randn(50, columns, device=device).bfloat16()
    slot_to_row = torch.randint(-1, 50, (19, 3), dtype=torch.int32, device=device)
    weights = torch.randn(19, 3, device=device)
    want = (rows[slot_to_row].double() * (weights * (slot_to_row >= 0))[..., None]).sum(1)
    got = nm.stages.finalize(rows, slot_to_row, weights, out_dtype=torch.float32)
    assert_rows_close(got, want, 1e-6)
    narrow = nm.stages.finalize(rows, slot_to_row, weights, out_features=70)
    assert_same_bits(narrow, got[:, :70].bfloat16())


@each_mainloop
def test_a_layer_stage_by_stage(device, pair):
    layer = Layer(device, pair, biases=True, num_experts=12, expert_offset=2)
    x, logits = layer.tokens(19), layer.logits(19)
    got = nm.stages.finalize(*nm.stages.experts(layer.moe, x, logits))
    layer.assert_right(got, x, **layer.route(logits))


@each_mainloop
def test_shared_experts(device, pair):
    whole = Layer(device, pair, biases=True)
    routing = nm.Routing("renormalize", top_k=2)
    options = {"routing": routing, "act_format": pair.act_format, **whole.options}
    layer = nm.MoE(*whole.matrices, shared_experts=2, **options)
    for tokens in token_counts(device):
        x, logits = whole.tokens(tokens), torch.randn(tokens, 6, device=device)
        ids, weights = oracle.route(logits, "renormalize", 2)
        shared = torch.tensor([6, 7], device=device).expand(tokens, 2)
        ids, weights = torch.cat([ids, shared], 1), torch.cat([weights, torch.ones_like(shared)], 1)
        whole.assert_right(layer(x, logits), x, ids, weights)


def test_a_padded_hidden_size(device):
    padded = Layer(device, NVFP4)
    layer = nm.MoE(*padded.matrices, routing=padded.moe.routing, out_features=300)
    for tokens in token_counts(device):
        x, logits = padded.tokens(tokens), padded.logits(tokens)
        want = oracle.moe(x, *padded.matrices, **padded.route(logits))[:, :300]
        assert_rows_close(layer(x, logits), want, LAYER_BOUND)


@each_mainloop
def test_fused_moe_on_the_callers_tensors(device, pair):
    layer = Layer(device, pair, biases=True)
    packed = [nm.pack(matrix, act_format=pair.act_format) for matrix in layer.matrices]
    options = {"routing": layer.moe.routing, "act_format": pair.act_format, **layer.options}
    x, logits = layer.tokens(19), layer.logits(19)
    workspace = torch.empty(layer.moe.workspace_bytes(19), dtype=torch.uint8, device=device)
    got = nm.fused_moe(x, *packed, logits, workspace=workspace, **options)
    assert_same_bits(got, layer.check(x, logits))
    unpacked = nm.fused_moe(x, *layer.matrices, logits, **options)
    layer.assert_right(unpacked, x, **layer.route(logits))


@each_mainloop
def test_load_weights_of_some_experts_under_a_graph(device, pair):
    layer, donor = Layer(device, pair), Layer(device, pair)
    x, logits = layer.tokens(19), layer.logits(19)
    replay = repeatable(lambda: layer.moe(x, logits), device)
    for experts in ([5, 0, 2], [1, 3, 4, 6, 7]):
        layer.moe.load_weights(*(matrix[experts] for matrix in donor.matrices), experts=experts)
    assert_same_bits(replay(), donor.check(x, logits))


@each_mainloop
def test_experts_move_by_copying_their_rows_under_a_graph(device, pair):
    expert_map = torch.arange(8, dtype=torch.int32, device=device)
    layer = Layer(device, pair, biases=True, expert_map=expert_map)
    x, logits = layer.tokens(19), layer.logits(19)
    want = layer.check(x, logits)
    replay = repeatable(lambda: layer.moe(x, logits), device)
    for name, buffer in layer.moe.named_buffers():
        if name != "expert_map":
            assert buffer.is_contiguous() and len(buffer) == 8, name
            rows = buffer.view(8, -1).view(torch.uint8)
            rows.copy_(rows.roll(3, 0))
    layer.moe.expert_map.copy_((expert_map + 3) % 8)
    assert_same_bits(replay(), want)


@pytest.mark.parametrize("pair", COMMON_PAIRS, ids=str)
def test_tensor_parallel_shards_that_cut_scale_blocks(device, pair):
    whole = Layer(device, pair, intermediate=384)
    gate, up, down = whole.matrices
    exact = [oracle.values(matrix) for matrix in whole.matrices]
    middle = 208 if pair == FP8_BLOCK else 200  # FP8 shards start at a multiple of 16
    for cut in (slice(middle), slice(middle, None)):
        rank = Layer(device, pair, matrices=[gate[:, cut], up[:, cut], down[:, :, cut]])
        rank.matrices = [exact[0][:, cut], exact[1][:, cut], exact[2][:, :, cut]]
        for tokens in token_counts(device):
            rank.check_tokens(tokens)


@pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)
def test_gate_and_up_as_interleaved_rows(device, pair):
    whole = Layer(device, pair)
    fused, exact = whole.matrices[0], oracle.values(whole.matrices[0])
    down = whole.matrices[2][:, :, :128]
    if pair == FP8_BLOCK:  # every other row of a block is no longer a block
        down = nm.quantize(down.dequantize(), fused[:, 0::2].format)
        pair = pair._replace(tokens="bf16")
    layer = Layer(device, pair, matrices=[fused[:, 0::2], fused[:, 1::2], down])
    layer.matrices = [exact[:, 0::2], exact[:, 1::2], oracle.values(down)]
    layer.check_tokens(19)


@pytest.mark.parametrize(
    ("pair", "input_format"),
    [(NVFP4, "bf16"), (FP8_BLOCK, "bf16"), (FP8_BLOCK, "fp8_group")],
    ids=str,
)
def test_masked_input(device, pair, input_format):
    layer = Layer(device, pair, experts=4)
    counts = torch.tensor([40, 0, 1, 17], dtype=torch.int32, device=device)
    x = random_tokens(4, 40, layer.hidden, format=input_format, device=device)
    out = layer.run(x, rows=counts)
    live = torch.arange(40, device=device) < counts[:, None]
    assert is_poison(out[~live])
    ids = live.nonzero()[:, :1]
    tokens = oracle.values(x)[live]
    layer.assert_right(out[live], tokens, ids, torch.ones_like(ids))


@pytest.mark.gpu
@pytest.mark.parametrize("max_sms", [1, 21])
@each_mainloop
def test_max_sms(pair, max_sms):
    layer = Layer("cuda", pair, max_sms=max_sms)
    for tokens in (1, 700):
        layer.check_tokens(tokens)
    x = random_tokens(4096, layer.hidden, format=pair.tokens, device="cuda")
    arguments = (x, layer.moe.weights()[1], [512] * 8)
    limited = nm.stages.gemm_grid_blocks(*arguments, max_sms=max_sms)
    assert 0 < limited <= max_sms < nm.stages.gemm_grid_blocks(*arguments)
