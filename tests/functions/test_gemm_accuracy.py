"""Dense and grouped GEMM against the oracle: every pair, config, layout and kind of sparsity."""

from random import Random

import pytest
import torch

import narrowmm as nm
import oracle
from checks import Guards, assert_rows_close, assert_same_bits
from problems import (
    ALL_PAIRS,
    BF16,
    BF16_PAIRS,
    COMMON_PAIRS,
    FP8_BLOCK,
    K_STEP,
    MXFP4,
    NVFP4,
    QUANTIZED_PAIRS,
    Layer,
    Pair,
    random_tokens,
    random_weights,
    stored,
    token_counts,
)

CONFIG_SHARDS = 16


def check_gemm(pair, x, w, operand, *rows, **options):
    """`operand` is `w` in the layout under test."""
    __tracebackhide__ = True
    want = oracle.grouped_gemm(x, w, *rows) if rows else oracle.gemm(x, w)
    with Guards(x.device) as guards:
        scratch_bytes = nm.stages.gemm_workspace_bytes(x, operand, *rows, **options)
        buffers = {"out": guards.empty(want.shape, pair.dtype)}
        buffers["workspace"] = guards.workspace(scratch_bytes)
        got = (nm.grouped_gemm if rows else nm.gemm)(x, operand, *rows, **buffers, **options)

    def context():
        config = options.get("config") or nm.stages.gemm_configs(x, operand, *rows, **options)[0]
        return f"{pair}: x {list(x.shape)}, w {list(w.shape)}, rows {rows}, config {config}"

    assert_rows_close(got, want, pair.gemm_bound(options.get("fast_accum")), context)
    return got


def operands(pair, device, tokens, *weight_shape):
    x = random_tokens(tokens, weight_shape[-1], format=pair.tokens, device=device)
    w = random_weights(*weight_shape, format=pair.weights, device=device)
    return x, w, nm.pack(w, act_format=pair.act_format)


@pytest.mark.parametrize("pair", ALL_PAIRS, ids=str)
def test_every_pair(device, pair):
    rows = [5, 0, 1, 9]
    x, w, packed = operands(pair, device, sum(rows) + 3, 4, 200, 416)
    on_host = check_gemm(pair, x, w, packed, rows)
    assert not on_host[sum(rows) :].any()
    check_gemm(pair, x, w, packed, torch.tensor(rows, dtype=torch.int32, device=device))


@pytest.mark.parametrize("pair", [*COMMON_PAIRS, Pair("fp8", "fp8")], ids=str)
def test_dense(device, pair):
    for tokens in token_counts(device, cuda=(1, 19, 1100)):
        check_gemm(pair, *operands(pair, device, tokens, 328, 1024))


@pytest.mark.parametrize("pair", COMMON_PAIRS, ids=str)
def test_a_long_sum_with_few_outputs(device, pair):
    check_gemm(pair, *operands(pair, device, 3, 64, 28672))


@pytest.mark.gpu
@pytest.mark.parametrize("pair", COMMON_PAIRS, ids=str)
def test_more_tiles_than_sms(pair):
    rows = [700, 0, 129, 1, 1000]
    check_gemm(pair, *operands(pair, "cuda", sum(rows), 5, 4104, 320), rows)


@pytest.mark.parametrize("pair", BF16_PAIRS, ids=str)
def test_one_hot_tokens_pick_each_weight(device, pair):
    """No sum hides a weight that is decoded from the wrong place."""
    _, w, packed = operands(pair, device, 1, 136, 288)
    identity = torch.eye(288, dtype=torch.bfloat16, device=device)
    got = torch.cat([nm.gemm(part, packed) for part in identity.split(8)])
    # Two roundings to BF16: of the decoded weight, and of the output.
    torch.testing.assert_close(got.double(), oracle.values(w).T, rtol=2**-7, atol=0)


def check_configs(pair, choose):
    rows = torch.tensor([270, 0, 7, 65], dtype=torch.int32, device="cuda")
    x, w, packed = operands(pair, "cuda", 342, 4, 328, 2208)
    configs = nm.stages.gemm_configs(x, packed, rows)
    assert configs and len(set(configs)) == len(configs)
    failures = []
    for config in choose(sorted(configs)):
        try:
            check_gemm(pair, x, w, packed, rows, config=config)
        except AssertionError as error:
            failures.append((config, error))
    assert not failures, f"{[config for config, _ in failures]} fail, first:\n{failures[0][1]}"


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("pair", BF16_PAIRS + QUANTIZED_PAIRS, ids=str)
def test_a_few_valid_configs(pair):
    check_configs(pair, lambda configs: Random(str(pair)).sample(configs, min(3, len(configs))))


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("shard", range(CONFIG_SHARDS))
@pytest.mark.parametrize("pair", BF16_PAIRS + QUANTIZED_PAIRS, ids=str)
def test_every_valid_config(pair, shard):
    check_configs(pair, lambda configs: configs[shard::CONFIG_SHARDS])


@pytest.mark.parametrize("pair", [NVFP4, FP8_BLOCK], ids=str)
def test_a_layer_runs_the_config_that_it_is_given(device, pair):
    layer = Layer(device, pair)
    configs = layer.moe.configs(19)
    for config in {configs[0], configs[len(configs) // 2], configs[-1]}:
        layer.check_tokens(19, config=config)
    with pytest.raises(ValueError, match="config"):
        layer.check_tokens(19, config="no-such-config")


@pytest.mark.parametrize(
    "layout",
    [
        {"layout": "row_major"},
        {"layout": "column_major"},
        {"layout": "block_major", "shuffle": 32},
        {"shuffle": 16},
        {"shuffle": 32, "scale_layout": "128x4"},
        {"scale_layout": "8x4"},
    ],
    ids=lambda layout: "-".join(map(str, layout.values())),
)
@pytest.mark.parametrize("pair", COMMON_PAIRS, ids=str)
def test_layouts_run_pack_and_convert_back(device, pair, layout):
    if pair.weights not in K_STEP:
        layout = {name: value for name, value in layout.items() if name != "scale_layout"}
    rows = [5, 7]
    x, w, packed = operands(pair, device, 12, 2, 160, 768)
    laid_out = nm.layouts.convert(w, **layout)
    check_gemm(pair, x, w, laid_out, rows)
    repacked = nm.pack(laid_out, act_format=pair.act_format)
    assert_same_bits(nm.grouped_gemm(x, repacked, rows), nm.grouped_gemm(x, packed, rows))
    for source in (laid_out, packed):
        assert_same_bits(oracle.values(nm.layouts.convert(source)), oracle.values(w))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "pair", [NVFP4, MXFP4, Pair("fp16", "mxfp4"), Pair("bf16", "mxfp8")], ids=str
)
def test_scales_in_128x4_tiles_that_no_tile_lines_up_with(pair):
    """Tiles start halfway through 128 rows, and the last rows and the last stage are short."""
    rows = [70, 3]
    x, w, _ = operands(pair, "cuda", sum(rows), 2, 416, 640)
    tiled = nm.layouts.convert(w, shuffle=32, scale_layout="128x4")
    for config in ["t8w1s1c4d3b1k1", "t16w1s1c1d3b1k1", "t32w3s1c2d2b1k1", "t48w2s2c1d3b1k1"]:
        check_gemm(pair, x, w, tiled, rows, config=config)


@pytest.mark.parametrize(
    "pair",
    [BF16, Pair("fp16", "fp16"), Pair("fp8", "fp8"), Pair("fp8_row", "fp8_row"), FP8_BLOCK, MXFP4],
    ids=str,
)
def test_sparse_weights(device, pair):
    for tokens in token_counts(device, cpu=(9,), cuda=(9, 300)):
        x, w, _ = operands(pair, device, tokens, 3, 200, 544)
        pruned = nm.layouts.prune(w)
        assert (oracle.values(pruned) == 0).double().mean() >= 0.5
        sparse = nm.layouts.compress(pruned)
        assert 2 * sparse.data.nbytes == w.data.nbytes
        assert torch.equal(sparse.dequantize(), oracle.values(pruned).float())
        packed = nm.pack(sparse, act_format=pair.act_format)
        check_gemm(pair, x, pruned, packed, [2, 0, tokens - 2])


def test_mxfp4_scales_too_far_apart_for_fp8_stay_exact(device):
    pair = Pair("fp8_row", "mxfp4")
    values = torch.randn(64, 256, device=device)
    values[:, :32] *= 2.0**20
    tokens = torch.randn(9, 256, device=device)
    tokens[:, :32] = 0  # only the small blocks count
    w = stored(values, "mxfp4")
    check_gemm(pair, stored(tokens, "fp8_row"), w, nm.pack(w, act_format="fp8_row"))


@pytest.mark.parametrize("pair", COMMON_PAIRS, ids=str)
def test_valid_sizes_ignore_what_lies_beyond(device, pair):
    x, w, _ = operands(pair, device, 12, 160, 512)
    x.data.view(torch.uint8)[:, 320 * x.data.itemsize :] = 0xFF
    check_gemm(pair, x[:9, :320], oracle.values(w)[:100, :320], w[:100, :320])


def test_an_unsupported_pair_names_a_supported_one(device):
    x = random_tokens(4, 128, format="nvfp4", device=device)
    w = random_weights(64, 128, format="int4", device=device)
    with pytest.raises(ValueError, match=r"(?s)(?=.*nvfp4)(?=.*int4)(?=.*bf16)"):
        nm.gemm(x, w)


@pytest.mark.parametrize("start", [32, 64, 96, 224])
@pytest.mark.parametrize("format", ["fp8_block", "fp8_group", "int4"])
def test_a_shard_finds_its_scales_when_a_stage_is_shorter_than_a_block(device, format, start):
    options = {"group_size": 128} if format == "int4" else {}
    whole = random_weights(72, 640, format=format, device=device, **options)
    x = random_tokens(40, 384, format="bf16", device=device)
    want = x.double() @ oracle.values(whole)[:, start : start + 384].T
    # A stage of one chunk has 64 columns.
    for config in ["t48w2s1c1d4b1k1", "t48w2s1c2d3b1k1"] if device == "cuda" else [None]:
        got = nm.gemm(x, whole.narrow(1, start, 384), config=config)
        assert_rows_close(got, want, BF16.gemm_bound(), f"config {config}")
