"""The kernels that run a whole layer for a few tokens, against the oracle."""

import pytest
import torch

import narrowmm as nm
import oracle
from checks import LAYER_BOUND, assert_rows_close, assert_same_bits, capture
from problems import BF16, FP8_BLOCK, INT4, MXFP4, NVFP4, Layer, Pair, random_weights

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

FP16_BOUND = 1.5e-3  # which an intermediate in BF16 would miss
# One for each way in which weights are decoded and scaled.
PAIRS = [
    BF16,
    MXFP4,
    NVFP4,
    INT4,
    FP8_BLOCK,
    Pair("fp8_row", "mxfp4"),
    Pair("fp8", "fp8"),
    Pair("bf16", "fp8_row"),
    Pair("bf16", "fp8_group"),
    Pair("bf16", "mxfp8"),
    Pair("fp16", "fp16"),
    Pair("fp16", "fp8_block"),
    Pair("fp16", "int4"),
    Pair("fp8_row", "int4"),
]


def decode_configs(layer, tokens):
    configs = [name for name in layer.moe.configs(tokens) if name.startswith("decode-")]
    assert configs, f"no decode config for {tokens} tokens of {layer.pair}"
    return configs


def check(layer, x, logits=None, **choices):
    """Vectors are never quantised, so every format is held to the bound of 16-bit tokens."""
    __tracebackhide__ = True
    config = decode_configs(layer, len(x))[0]
    got = layer.run(x, *(() if logits is None else (logits,)), config=config, **choices)
    choices = choices or layer.route(logits)
    options = {name: layer.options[name] for name in Layer.ORACLE_OPTIONS if name in layer.options}
    want = oracle.moe(x, *layer.matrices, **choices, activation=layer.activation, **options)
    bound = FP16_BOUND if x.dtype == torch.float16 else LAYER_BOUND
    assert_rows_close(got, want, bound, lambda: layer.describe(x, choices["ids"], config))
    return got


def check_counts(layer, *counts):
    __tracebackhide__ = True
    for count in counts:
        check(layer, layer.tokens(count), layer.logits(count))


def given(layer, tokens, top_k):
    ids = torch.rand(tokens, layer.num_experts, device="cuda").argsort()[:, :top_k].int()
    return {"ids": ids.contiguous(), "weights": torch.rand(tokens, top_k, device="cuda") + 0.1}


@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_every_format_with_rows_that_end_inside_a_unit(pair):
    layer = Layer("cuda", pair, hidden=1408, intermediate=384, top_k=3, biases=True)
    check_counts(layer, 1, 2, 5, 8)


@pytest.mark.parametrize("pair", [NVFP4, FP8_BLOCK], ids=str)
def test_every_listed_config(pair):
    layer = Layer("cuda", pair, hidden=1408, intermediate=384, top_k=3, biases=True)
    for count in (1, 7):
        for config in decode_configs(layer, count):
            layer.check_tokens(count, config=config)


@pytest.mark.parametrize(
    ("pair", "hidden", "intermediate"),
    [(BF16, 8, 8), (BF16, 200, 72), (NVFP4, 48, 16), (NVFP4, 336, 208), (FP8_BLOCK, 144, 272)],
    ids=str,
)
def test_sizes_that_fill_no_panel_or_block(pair, hidden, intermediate):
    check_counts(Layer("cuda", pair, hidden=hidden, intermediate=intermediate, top_k=3), 1, 6)


@pytest.mark.parametrize("pair", [NVFP4, FP8_BLOCK], ids=str)
@pytest.mark.parametrize(
    ("hidden", "intermediate", "max_sms"), [(7168, 256, None), (512, 4096, None), (384, 768, 3)]
)
def test_more_vectors_than_one_window_holds(pair, hidden, intermediate, max_sms):
    sizes = {"hidden": hidden, "intermediate": intermediate}
    check_counts(Layer("cuda", pair, top_k=6, max_sms=max_sms, biases=True, **sizes), 1, 3, 8)


@pytest.mark.parametrize("pair", [BF16, INT4], ids=str)
def test_given_ids_may_repeat_or_be_out_of_range(pair):
    layer = Layer("cuda", pair, top_k=7, biases=True)
    ids = [[3, 3, 3, 3, 3, 3, 1], [-1, 8, 2**31 - 1, -(2**31), 9, -5, 8], [0, 7, -1, 3, 0, 64, 5]]
    ids = torch.tensor(ids, dtype=torch.int32, device="cuda")
    weights = torch.rand(3, 7, device="cuda").where((ids >= 0) & (ids < 8), torch.nan)
    x = layer.tokens(3)
    for rows in (slice(0, 1), slice(1, 2), slice(0, 3)):
        check(layer, x[rows], ids=ids[rows], weights=weights[rows])
    check(layer, x, ids=ids.long(), weights=weights)


def test_as_many_slots_as_it_takes_all_of_a_few_experts():
    layer = Layer("cuda", NVFP4, experts=20, hidden=256, intermediate=64, top_k=16)
    check_counts(layer, 1, 4, 8)


@pytest.mark.parametrize(
    ("experts", "method", "groups", "biased"),
    [
        (256, "deepseek_v3", 8, True),
        (896, "deepseek_v3", 1, True),
        (60, "softmax", 1, False),
        (160, "softmax", 8, False),
        (64, "renormalize", 1, True),
    ],
)
def test_ties_and_near_ties_choose_the_experts_that_route_does(experts, method, groups, biased):
    options = {"bias": torch.zeros(experts, device="cuda")} if biased else {}
    if groups > 1:
        options.update(groups=groups, top_groups=groups // 2)
    sizes = {"experts": experts, "hidden": 64, "intermediate": 32}
    layer = Layer("cuda", top_k=8, method=method, routing_options=options, **sizes)
    for count in (1, 8):
        x, logits = layer.tokens(count), layer.logits(count)
        near = logits.round() + logits * 1e-5
        holed = logits.where(logits > 1.9, torch.nan)
        ids = torch.empty(count, 8, dtype=torch.int32, device="cuda")
        for each in (logits, logits.round(), near, logits.bfloat16(), logits.round().half(), holed):
            layer.run(x, each, config=decode_configs(layer, count)[0], chosen_ids=ids)
            assert ids.tolist() == nm.route(each, layer.moe.routing)[0].tolist()
        check(layer, x, logits.round())


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "relu2"},
        {"activation": "geglu"},
        {"alpha": 1.702, "beta": 1.0, "limit": 0.7},
        {"scale_on_input": True},
        {"num_experts": 24, "expert_offset": 5},
        {"dependent_launch": False},
    ],
    ids=lambda options: "-".join(map(str, next(iter(options.items())))),
)
def test_options(options):
    check_counts(Layer("cuda", NVFP4, top_k=3, biases=True, **options), 1, 1, 1, 4)


def test_shared_experts_and_an_expert_map():
    expert_map = torch.tensor([4, -1, 0, 5, 9, 2, 1, -1, 3, 3], dtype=torch.int32, device="cuda")
    layer = Layer("cuda", top_k=4, shared_experts=2, num_experts=10, expert_map=expert_map)
    for count in (1, 7):
        x, choices = layer.tokens(count), given(layer, count, 4)
        got = layer.run(x, **choices, config=decode_configs(layer, count)[0])
        local = expert_map[choices["ids"].long()]
        shared = torch.tensor([6, 7], device="cuda").expand(count, 2)
        ids = torch.cat([local.where(local < 6, -1), shared], 1)
        weights = torch.cat([choices["weights"], torch.ones_like(shared)], 1)
        layer.assert_right(got, x, ids, weights)

        logits, padding = layer.logits(count), torch.arange(count, device="cuda") % 3 == 1
        config = decode_configs(layer, count)[0]
        ids, weights = nm.route(logits, layer.moe.routing)
        want = layer.run(x, ids=ids, weights=weights, padding=padding, config=config)
        got = layer.run(x, logits, padding=padding, config=config)
        assert_same_bits(got, want.masked_fill(padding[:, None], 0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_layers_own_router(dtype):
    router = (torch.randn(300, 1040, device="cuda") / 32).to(dtype)
    bias = torch.randn(300, device="cuda")
    sizes = {"experts": 300, "hidden": 1040, "intermediate": 16}
    layer = Layer("cuda", top_k=4, router=router, router_bias=bias, **sizes)
    for count in (1, 5):
        x = layer.tokens(count)
        got = layer.run(x, config=decode_configs(layer, count)[0])
        layer.assert_right(got, x, **layer.route(oracle.gemm(x, router, bias).float()))


@pytest.mark.parametrize("pair", [NVFP4, FP8_BLOCK], ids=str)
def test_a_bad_token_spoils_only_its_own_row(pair):
    layer = Layer("cuda", pair, top_k=3)
    x, logits = layer.tokens(6), layer.logits(6)
    want = check(layer, x, logits)
    x[1, 5], x[4, 300] = torch.nan, torch.inf
    got = layer.run(x, logits, config=decode_configs(layer, 6)[0])
    assert_same_bits(got[[0, 2, 3, 5]], want[[0, 2, 3, 5]])
    assert not got[[1, 4]].isfinite().any()


def test_a_bad_expert_spoils_only_the_tokens_that_choose_it():
    layer = Layer("cuda", top_k=2)
    x = layer.tokens(3)
    choices = given(layer, 3, 2) | {"ids": torch.tensor([[0, 1], [1, 2], [2, 3]]).int().cuda()}
    want = check(layer, x, **choices)
    for matrix in layer.matrices:
        matrix[0] = torch.nan
    got = layer.run(x, **choices, config=decode_configs(layer, 3)[0])
    assert_same_bits(got[1:], want[1:])
    assert got[0].isnan().all()


@pytest.mark.parametrize("pair", [FP8_BLOCK, NVFP4], ids=str)
@pytest.mark.parametrize("exponent", [-40, 40])
def test_values_far_outside_the_range_of_fp16(pair, exponent):
    layer = Layer("cuda", pair, top_k=3)
    check(layer, layer.tokens(2) * 2.0**exponent, layer.logits(2))


def test_interleaved_gate_and_up_rows():
    both = random_weights(8, 512, 384, format="bf16", device="cuda")
    down = random_weights(8, 384, 256, format="bf16", device="cuda")
    check_counts(Layer("cuda", top_k=3, matrices=[both[:, 0::2], both[:, 1::2], down]), 1, 4)


def test_calls_in_a_graph_that_each_overwrite_their_tokens():
    router = (torch.randn(8, 1408, device="cuda") / 38).bfloat16()
    layer = Layer("cuda", NVFP4, hidden=1408, intermediate=384, top_k=3, biases=True, router=router)
    config = decode_configs(layer, 2)[0]
    x = layer.tokens(2)
    want = x
    for _ in range(6):
        want = layer.moe(want, config=config)
        torch.cuda.synchronize()
    state = x.clone()
    layer.moe(state, out=state, config=config)
    graph, _ = capture(lambda: [layer.moe(state, out=state, config=config) for _ in range(6)])
    for _ in range(20):
        state.copy_(x)
        graph.replay()
        assert_same_bits(state, want)


@pytest.mark.parametrize(
    "options",
    [
        {"pair": Pair("nvfp4", "nvfp4")},
        {"pair": Pair("fp8", "fp8"), "input_scale": 0.01, "intermediate_scale": 0.01},
    ],
    ids=["nvfp4", "calibrated"],
)
def test_activations_whose_rounding_matters_do_without_it(options):
    assert not any(name.startswith("decode-") for name in Layer("cuda", **options).moe.configs(1))


def test_it_is_the_default_for_few_bytes_only():
    def default(intermediate, tokens):
        sizes = [(intermediate, 4096), (intermediate, 4096), (4096, intermediate)]
        matrices = [torch.empty(8, *size, dtype=torch.bfloat16, device="meta") for size in sizes]
        return nm.MoE(*matrices).configs(tokens, top_k=2)[0]

    assert default(256, 1).startswith("decode-")
    assert default(256, 9).startswith("t")
    assert default(14336, 1).startswith("t")


def test_a_layer_warms_up_for_one_of_its_configs():
    layer = Layer("cuda")
    config = decode_configs(layer, 2)[-1]
    layer.moe.warmup(2, config=config)
    layer.check_tokens(2, config=config)


def test_batch_invariant_layers_do_without_it():
    config = decode_configs(Layer("cuda"), 1)[0]
    layer = Layer("cuda", batch_invariant=True)
    assert config not in layer.moe.configs(1)
    with pytest.raises(ValueError, match="batch_invariant is set"):
        layer.check_tokens(1, config=config)
