"""Block-scaled FP8 with tokens as the MMA's A operand, and the quantiser in its epilogue."""

import pytest
import torch

import narrowmm as nm
import oracle
from checks import GEMM_BOUND, Guards, assert_rows_close, assert_same_bits
from problems import FP8_BLOCK, Layer, Pair, random_tokens, random_weights, skewed_logits

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

FLIPPED = "t128w2s2c1d4b1k1f"
TAILED = "t152w2s2c1d4b1k1f"
SHORT_TAILED = "t144w2s2c1d4b1k1f"
ONE_SLAB = ["t64w1s1c4d3b1k1f", "t128w2s1c2d3b1k1f"]
UNFLIPPED = "t128w2s1c2d3b1k1"
# Around each border of a warpgroup's tokens and of a tile's, and more than one group of tiles.
ROWS = [0, 1, 63, 64, 65, 128, 129, 137, 152, 153, 193, 300, 2500]


def operands(tokens, *weight_shape):
    return (
        random_tokens(tokens, weight_shape[-1], format="fp8_group", device="cuda"),
        random_weights(*weight_shape, format="fp8_block", device="cuda"),
    )


def both_ways(x, w, rows, dtype=torch.bfloat16, **options):
    """The flipped result, which a tile with a tail and the other orientation must match."""
    results = []
    for config in (FLIPPED, TAILED, SHORT_TAILED, UNFLIPPED):
        with Guards("cuda") as guards:
            out = guards.empty((x.shape[0], w.shape[-2]), dtype)
            results.append(nm.grouped_gemm(x, w, rows, out=out, config=config, **options))
    for other in results[1:]:
        assert_same_bits(other, results[0])
    return results[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("n", "k"), [(72, 128), (328, 1056), (1024, 256)])
def test_ragged_rows(n, k, dtype):
    x, w = operands(sum(ROWS) + 5, len(ROWS), n, k)
    assert_rows_close(both_ways(x, w, ROWS, dtype), oracle.grouped_gemm(x, w, ROWS), GEMM_BOUND)


@pytest.mark.parametrize("side", [64, 32])
@pytest.mark.parametrize(("n", "k"), [(72, 128), (328, 1056)])
def test_smaller_blocks(n, k, side):
    x = random_tokens(sum(ROWS), k, format="fp8_group", device="cuda")
    blocks = torch.rand(2, len(ROWS), -(-n // side), -(-k // side), device="cuda") * 8 + 0.1
    spread = blocks.repeat_interleave(side, -2).repeat_interleave(side, -1)[..., :n, :k]
    values = torch.randn_like(spread) * spread / k**0.5
    w, gate = (nm.quantize(each, "fp8_block", group_size=side) for each in values)
    want = oracle.grouped_gemm(x, w, ROWS)
    assert_rows_close(nm.grouped_gemm(x, w, ROWS, config=FLIPPED), want, GEMM_BOUND)
    got = nm.grouped_gemm(x, w, ROWS, gate=gate, activation="swiglu", config=FLIPPED)
    want *= torch.nn.functional.silu(oracle.grouped_gemm(x, gate, ROWS))
    assert_rows_close(got, want, 2 * GEMM_BOUND)
    if side == 64:  # smaller blocks leave no registers for a tail
        tailed = nm.grouped_gemm(x, w, ROWS, gate=gate, activation="swiglu", config=SHORT_TAILED)
        assert_same_bits(tailed, got)


@pytest.mark.parametrize("kind", ["swiglu", "geglu", "geglu_tanh", "gelu", "relu2", None])
def test_each_batch_has_its_own_numbers(kind):
    rows = [70, 0, 300]
    x, w = operands(sum(rows), 3, 200, 384)
    numbers = torch.tensor([0.5, 1, 2], device="cuda")
    options = {"activation": kind, "output_scale": numbers.flip(0)}
    if kind and "glu" in kind:
        options["gate"] = operands(1, 3, 200, 384)[1]
        both_ways(x, w, rows, **options)
        options["activation"] = nm.Activation(kind, alpha=numbers, beta=0.25, limit=numbers)
    assert both_ways(x, w, rows, **options).any()


def test_a_dense_shard():
    x, w = operands(300, 640, 512)
    got = nm.gemm(x[:, 128:], w[128:520, 128:], config=FLIPPED)
    want = oracle.values(x)[:, 128:] @ oracle.values(w)[128:520, 128:].T
    assert_rows_close(got, want, GEMM_BOUND)


@pytest.mark.parametrize("config", ONE_SLAB)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 72, 128), (130, 328, 1056), (300, 8200, 640)])
def test_one_slab(config, m, n, k):
    x, w = operands(m, n, k)
    with Guards("cuda") as guards:
        got = nm.gemm(x, w, out=guards.empty((m, n), torch.bfloat16), config=config)
    assert_same_bits(got, nm.gemm(x, w, config=UNFLIPPED))
    assert_rows_close(got, oracle.values(x) @ oracle.values(w).T, GEMM_BOUND)
    with pytest.raises(ValueError, match="in one slab"):
        nm.gemm(x, w, gate=w, activation="swiglu", config=config)


def test_what_a_flipped_tile_cannot_do_is_refused():
    x, w = operands(300, 640, 512)
    for weights, options in [
        (w[64:], {}),
        (w, {"bias": torch.ones(640, device="cuda")}),
        (w, {"out_dtype": torch.float32}),
        (w, {"batch_invariant": True}),
    ]:
        with pytest.raises(ValueError, match="can be flipped"):
            nm.gemm(x, weights, config=FLIPPED, **options)


def layer_configs():
    both = (FLIPPED, UNFLIPPED)
    return [f"{TAILED}+{TAILED}", *(f"{first}+{second}" for first in both for second in both)]


@pytest.mark.parametrize(
    ("activation", "intermediate", "dtype"),
    [
        ("swiglu", 256, torch.bfloat16),
        ("swiglu", 384, torch.float16),
        ("relu2", 384, torch.bfloat16),
        ("geglu", 160, torch.bfloat16),  # no whole groups, so a second pass quantises
    ],
)
def test_the_epilogue_quantises_like_a_second_pass(activation, intermediate, dtype):
    layer = Layer("cuda", FP8_BLOCK, intermediate=intermediate, activation=activation)
    x, logits = layer.tokens(1500).to(dtype), skewed_logits(1500, 8, "cuda")
    first, *others = (layer.check(x, logits, config=config) for config in layer_configs())
    for got in others:
        assert_same_bits(got, first)


def test_extreme_tokens_are_quantised_like_a_second_pass():
    layer = Layer("cuda", FP8_BLOCK)
    x, logits = layer.tokens(700), layer.logits(700)
    x[:160] *= torch.exp2(torch.arange(-80.0, 80, device="cuda"))[:, None].to(x.dtype)
    x[200], x[201, 3], x[202, 7] = 0, torch.nan, torch.inf
    first, *others = (layer.run(x, logits, config=config) for config in layer_configs())
    assert first[:130].isfinite().all() and first[203:].isfinite().all()
    assert first[201:203].isnan().all()
    for got in others:
        torch.testing.assert_close(got, first, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "options",
    [{"dependent_launch": False}, {"max_sms": 3}, {"num_experts": 20, "expert_offset": 5}],
    ids=str,
)
def test_layer_options(options):
    layer = Layer("cuda", FP8_BLOCK, **options)
    layer.check_tokens(3000, config=layer_configs()[0])


def test_routing_weights_on_the_input_rule_out_a_flipped_first_gemm():
    layer = Layer("cuda", FP8_BLOCK, method="llama4", top_k=1, scale_on_input=True)
    with pytest.raises(ValueError, match="can be flipped"):
        layer.check_tokens(3000, config=f"{FLIPPED}+{FLIPPED}")
    layer.check_tokens(3000, config=f"{UNFLIPPED}+{FLIPPED}")


def test_masked_rows():
    layer = Layer("cuda", FP8_BLOCK, experts=4)
    x = layer.tokens(4 * 300).view(4, 300, -1)
    counts = [300, 0, 64, 150]
    rows = torch.tensor(counts, dtype=torch.int32, device="cuda")
    first, *others = (layer.run(x, rows=rows, config=config) for config in layer_configs())
    for expert, count in enumerate(counts):
        assert first[expert, :count].isfinite().all()
        for got in others:
            assert_same_bits(got[expert, :count], first[expert, :count])


def test_handed_over_scales_are_never_those_of_the_call_before():
    layer = Layer("cuda", FP8_BLOCK, experts=32, hidden=1024, intermediate=384, top_k=4)
    flipped, *_, unflipped = layer_configs()
    calls = [(layer.tokens(2000) * 4.0**step, layer.logits(2000)) for step in range(3)]
    wanted = [layer.moe(*call, config=unflipped) for call in calls]
    results = [layer.moe(*call, config=flipped) for call in calls * 50]
    for got, want in zip(results, wanted * 50, strict=True):
        assert_same_bits(got, want)


def test_a_tail_is_added_to_its_tokens():
    layer = Layer("cuda", FP8_BLOCK, hidden=1056, intermediate=128, fast_sum=True)
    layer.check_tokens(570, config=layer_configs()[0])


def test_many_tokens_flip_by_default_and_other_formats_never():
    assert Layer("cuda", FP8_BLOCK, experts=64).moe.configs(8192)[0].count("f") == 2
    others = Layer("cuda", Pair("fp8_row", "fp8_row"), experts=64).moe.configs(8192)
    assert not any("f" in config for config in others)
