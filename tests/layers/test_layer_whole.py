"""What a layer takes and gives besides tokens and logits, all in its one call."""

import pytest
import torch

import narrowmm as nm
import oracle
from checks import (
    LAYER_BOUND,
    Guards,
    assert_rows_close,
    assert_same_bits,
    is_poison,
    poison,
)
from problems import BF16, FP8_BLOCK, NVFP4, Layer, Pair, token_counts

FP16 = Pair("fp16", "fp16")
HIDDEN, INTERMEDIATE = 160, 96


def small(device, pair=BF16, **options):
    return Layer(device, pair, **{"hidden": HIDDEN, "intermediate": INTERMEDIATE} | options)


def rebuilt(layer, **options):
    return nm.MoE(*layer.matrices, routing=layer.moe.routing, **layer.options, **options)


@pytest.mark.parametrize("hidden", [77, 1416])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_router_is_fp32_and_ignores_the_batch(device, dtype, hidden):
    router = torch.randn(11, hidden, device=device).to(dtype)
    bias = torch.randn(11, device=device)
    options = {"router": router, "router_bias": bias, "batch_invariant": True}
    layer = small(device, hidden=hidden, intermediate=16, experts=2, num_experts=11, **options)
    x = layer.tokens(300)
    with torch.autocast(device):
        logits = layer.moe.router_logits(x)
    assert logits.dtype == torch.float32
    assert_rows_close(logits, oracle.gemm(x, router, bias), 1e-5)
    shifted = torch.cat([x[:, :1], x], 1)[:, 1:]
    for count in (1, 13, 70):
        assert_same_bits(layer.moe.router_logits(x[-count:]), logits[-count:])
        assert_same_bits(layer.moe.router_logits(shifted[:count]), logits[:count])
        assert_same_bits(layer.run(x[:count]), layer.run(x[:count], logits[:count]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rounded_logits_tie_where_exact_ones_do_not(device, dtype):
    bias = 1 + torch.arange(8, device=device) / 4096  # all 1 in BF16
    router = torch.zeros(8, 256, device=device, dtype=dtype)
    layer = small(device, hidden=256, intermediate=128, router=router, router_bias=bias)
    rounding = rebuilt(layer, round_logits=True)
    for tokens in (1, 70):
        x, ties = layer.tokens(tokens), torch.ones(tokens, 8, device=device)
        assert_same_bits(rounding.router_logits(x), ties)
        assert_rows_close(rounding(x), layer.moe(x, ties), LAYER_BOUND)
        assert (rounding(x) - layer.moe(x)).norm() > 0.5 * layer.moe(x).norm()


def test_the_router_refuses_quantised_tokens(device):
    layer = small(device, FP8_BLOCK, router=torch.randn(8, HIDDEN, device=device))
    x = nm.quantize(layer.tokens(3), "fp8_group")
    with pytest.raises(ValueError, match=r"x is quantised.*pass logits"):
        layer.moe(x)
    layer.check(x, layer.logits(3))


@pytest.mark.parametrize("scale_on_input", [False, True])
def test_output_scale_spares_the_shared_experts(device, scale_on_input):
    whole = small(device, scale_on_input=scale_on_input)
    layer = rebuilt(whole, shared_experts=1, output_scale=2.5)
    for tokens in token_counts(device):
        x, logits = whole.tokens(tokens), torch.randn(tokens, 7, device=device)
        ids, weights = whole.route(logits).values()
        last = torch.full((tokens, 1), 7, device=device)
        routed = oracle.moe(x, *whole.matrices, ids, weights, scale_on_input=scale_on_input)
        shared = oracle.moe(x, *whole.matrices, last, torch.ones_like(last))
        assert_rows_close(layer(x, logits), 2.5 * routed + shared, LAYER_BOUND)


def test_output_scale_with_masked_rows(device):
    whole = small(device)
    x, rows = whole.tokens(24).view(8, 3, -1), torch.full((8,), 3, device=device).int()
    assert_same_bits(rebuilt(whole, output_scale=4)(x, rows=rows), 4 * whole.moe(x, rows=rows))


@pytest.mark.parametrize("given", [False, True], ids=["logits", "ids"])
@pytest.mark.parametrize("first_padded", [0, 1])
def test_padding_and_the_chosen_experts(device, given, first_padded):
    whole = small(device)
    layer = rebuilt(whole, shared_experts=1, batch_invariant=True)
    for tokens in token_counts(device):
        x, logits = whole.tokens(tokens), torch.randn(tokens, 7, device=device)
        ids, weights = nm.route(logits, layer.routing)
        choice = {"ids": ids.long(), "weights": weights} if given else {"logits": logits}
        padding = torch.arange(tokens, device=device) % 3 == first_padded
        want = layer(x, **choice).masked_fill(padding[:, None], 0)
        x[padding] = torch.nan
        with Guards(device) as guards:
            chosen_ids = guards.empty(ids.shape, torch.int32).fill_(99)
            chosen_weights = guards.empty(ids.shape, torch.float32)
            outputs = {"chosen_ids": chosen_ids, "chosen_weights": chosen_weights}
            assert_same_bits(layer(x, **choice, padding=padding, **outputs), want)
        assert_same_bits(chosen_ids, ids.masked_fill(padding[:, None], -1))
        assert_same_bits(chosen_weights, weights.masked_fill(padding[:, None], 0))


def test_ids_past_32_bits_choose_no_expert(device):
    layer = small(device)
    ids = torch.tensor([[2**32 + 1, 2**32], [-(2**32) + 1, 2**63 - 1]], device=device)
    choice = {"ids": ids, "weights": torch.ones(2, 2, device=device)}
    x, chosen = layer.tokens(2), torch.zeros_like(ids, dtype=torch.int32)
    assert not layer.moe(x, **choice, chosen_ids=chosen).any()
    assert (chosen == -1).all()
    assert (nm.stages.experts(layer.moe, x, **choice).slot_to_row == -1).all()
    assert (nm.stages.sort(ids, 8).slot_to_row == -1).all()
    assert not nm.stages.finalize(x, ids).any()


@pytest.mark.parametrize(
    ("pair", "activation"),
    [(BF16, "swiglu"), (FP16, "geglu"), (NVFP4, "relu2"), (FP8_BLOCK, "swiglu")],
    ids=str,
)
def test_addends_and_saved_values(device, pair, activation):
    layer = small(device, pair, activation=activation, biases=True, num_experts=10, expert_offset=1)
    matrices = dict(zip(("gate", "up", "down"), layer.matrices, strict=True))
    names = [name for name in ("gate", "up") if matrices[name] is not None]

    def project(name, rows, experts):
        every = oracle.gemm(rows, matrices[name], layer.options[f"{name}_bias"])
        return every[experts, torch.arange(len(experts))]

    for tokens in token_counts(device):
        x, logits = layer.tokens(tokens), layer.logits(tokens)
        ids, weights = layer.route(logits).values()
        experts = (ids.flatten().long() - 1).clamp(0, 7)
        here = (experts == ids.flatten() - 1)[:, None]
        shape = (tokens, 2, INTERMEDIATE)
        addends = torch.randn(tokens, 2, 2 * INTERMEDIATE, device=device).bfloat16().chunk(2, -1)
        options = {f"{name}_addend": each for name, each in zip(names, addends, strict=False)}
        with Guards(device) as guards:
            for name in [*names, "intermediate"]:
                options[f"saved_{name}"] = guards.empty(shape, torch.float32)
            got = layer.moe(x, logits, **options)

        rows = oracle.round_trip(x.double(), pair.act_format, None).repeat_interleave(2, 0)
        inputs = {"gate": None}
        for name in names:
            inputs[name] = project(name, rows, experts) + options[f"{name}_addend"].flatten(0, 1)
            assert_rows_close(options[f"saved_{name}"].flatten(0, 1), inputs[name] * here, 5e-3)
        hidden = oracle.activate(activation, inputs["gate"], inputs["up"])
        assert_rows_close(options["saved_intermediate"].flatten(0, 1), hidden * here, LAYER_BOUND)
        results = project("down", hidden, experts) * here * weights.view(-1, 1)
        # Quantising the intermediate to FP8 moves a row by 3% or so.
        bound = 6e-2 if pair.act_format else LAYER_BOUND
        assert_rows_close(got, results.view(tokens, 2, -1).sum(1), bound)


def test_expert_rows_are_sorted_and_dense(device):
    whole = small(device)
    layer = rebuilt(whole, shared_experts=1, num_experts=12, expert_offset=2, output_scale=0.5)
    for tokens in token_counts(device):
        x, logits = whole.tokens(tokens), torch.randn(tokens, 12, device=device)
        ids, weights = nm.route(logits, layer.routing)
        got = nm.stages.experts(layer, x, logits, tile_rows=16)
        slots = nm.stages.sort(
            ids, 7, tile_rows=1, num_experts=12, expert_offset=2, shared_experts=1
        )
        assert len(got.rows) % 16 == 0
        assert_same_bits(got.slot_to_row, slots.slot_to_row)
        assert_same_bits(got.weights, torch.nn.functional.pad(weights / 2, (0, 1), value=1.0))
        assert_rows_close(nm.stages.finalize(*got), layer(x, logits), LAYER_BOUND)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda x: {"up_addend": x.new_zeros(3, 1, INTERMEDIATE)}, "up_addend has shape"),
        (lambda x: {"saved_up": x.new_zeros(3, 2, 8)}, "saved_up has shape"),
        (lambda x: {"padding": x.new_zeros(4, dtype=torch.bool)}, "padding has shape"),
        (lambda x: {"chosen_weights": x.view(torch.float32)[0, :6]}, "chosen_weights.* overlaps"),
    ],
)
def test_a_wrong_extra_is_refused_before_anything_is_written(device, options, message):
    layer = small(device)
    x = layer.tokens(3)
    out = poison(torch.empty_like(x))
    with pytest.raises(ValueError, match=message):
        layer.moe(x, layer.logits(3), out=out, **options(x))
    assert is_poison(out)
