"""What engines pass to the compatible MoE calls besides a plain layer."""

import inspect
import io

import pytest
import torch
from torch.nn.functional import pad, silu

import oracle
from checks import LAYER_BOUND, Guards, assert_rows_close, assert_same_bits, is_poison, poison
from compat_calls import call, finalized, prepared
from narrowmm.compat import flashinfer, trtllm
from upstream import RECIPES, Layer, pack_choices, tile_scales

ONE_PER_FUNCTION = ["bf16", "fp8", "deepseek", "nvfp4", "mxint4"]
SMALL = {"hidden": 128, "intermediate": 128}


def with_shared_expert(layer):
    ids, weights = layer.choices()
    return pad(ids, (0, 1), value=4), pad(weights, (0, 1), value=1).float()


@pytest.mark.parametrize("recipe", ONE_PER_FUNCTION)
def test_a_workspace_is_used_if_it_is_large_enough(recipe, device):
    layer = Layer(recipe, device)
    for choices in (None, pack_choices(*layer.choices())):
        want = call(layer, choices, workspace_buffer=None)
        for size, is_used in ((1 << 24, True), (16, False)):
            with Guards(device) as guards:
                workspace = guards.workspace(size)
                assert_same_bits(call(layer, choices, workspace_buffer=workspace), want)
                assert is_poison(workspace) != is_used


@pytest.mark.parametrize("recipe", ONE_PER_FUNCTION)
def test_output_is_left_alone_without_finalizing(recipe, device):
    layer = Layer(recipe, device)
    output = poison(torch.empty(5, 256, dtype=torch.bfloat16, device=device))
    rows, weights, slot_to_row = call(layer, do_finalize=False, output=output)
    layer.check(finalized(rows, weights, slot_to_row), (layer.choices()[0], weights))
    assert is_poison(output)


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4_mxfp8"])
@pytest.mark.parametrize(("layout", "tile_rows"), [(0, 128), (1, 8), (2, None)])
def test_token_scales_in_each_layout(recipe, layout, tile_rows, device):
    layer = Layer(recipe, device, **SMALL)
    scales = layer.x.scales if tile_rows is None else tile_scales(layer.x.scales[None], tile_rows)
    layout = flashinfer.SfLayout(layout)
    layer.check(call(layer, hidden_states_scale=scales, hidden_states_scale_layout=layout))


@pytest.mark.parametrize("recipe", ["deepseek", "mxfp8", "nvfp4", "mxfp4_bf16", "mxint4"])
def test_padding_past_the_valid_sizes_is_not_read(recipe, device):
    layer = Layer(recipe, device, experts=2)
    layer.pad(hidden=512, intermediate=512)
    valid = {"valid_hidden_size": 200, "valid_intermediate_size": 256}
    for changes in ({}, prepared(layer, ((256, 200), (200, 256)))):
        got = call(layer, **valid | changes)
        assert got.shape == (5, 200)
        layer.check(got)


def test_biases_with_fp8_blocks(device):
    for recipe in ("deepseek", "deepseek_blocked", "mxfp8"):
        layer = Layer(recipe, device, biased=True, **SMALL)
        layer.check(call(layer))


@pytest.mark.parametrize("recipe", ["bf16", "fp8", "nvfp4"])
def test_swiglu_step_has_a_limit_of_seven_or_the_given_one(recipe, device):
    layer = Layer(recipe, device, activation="swiglu_step", gain=6, **SMALL)
    layer.check(call(layer), limit=7.0)
    limit = torch.linspace(1, 4, 4, device=device)
    layer.check(call(layer, gemm1_clamp_limit=limit / layer.unit(layer.up)), limit=limit)


def test_situ(device):
    layer = Layer("mxfp4_bf16", device, activation="situ", **SMALL)
    layer.check(call(layer), alpha=1.0, limit=1.0)
    alpha, beta = (torch.linspace(low, 2 * low, 4, device=device) for low in (0.5, 1.5))
    layer.check(call(layer, gemm1_alpha=alpha, gemm1_beta=beta), alpha=alpha, limit=beta)
    with pytest.raises(ValueError, match="gemm1_clamp_limit"):
        call(layer, gemm1_clamp_limit=beta)


@pytest.mark.parametrize("recipe", ["bf16", "mxint4"])
def test_a_lora_delta_is_added_before_the_activation_which_is_returned(recipe, device):
    layer = Layer(recipe, device)
    ids, weights = layer.choices()
    delta = torch.randn(5, 2, 512, device=device).bfloat16()
    up, gate = (
        torch.einsum("tknh,th->tkn", oracle.values(w)[ids.long()], layer.x.double()) + part
        for w, part in zip((layer.up, layer.gate), delta.chunk(2, -1), strict=True)
    )
    activated = silu(gate) * up
    down = oracle.values(layer.down)[ids.long()]
    want = torch.einsum("tkhn,tkn,tk->th", down, activated, weights)

    choices = (ids, weights.float())
    output, indices, got = call(layer, choices, gemm1_lora_delta=delta)
    assert_rows_close(output, want, LAYER_BOUND)
    assert_rows_close(got[indices], activated.flatten(0, 1), LAYER_BOUND)
    *staged, got = call(layer, choices, gemm1_lora_delta=delta, do_finalize=False)
    assert_rows_close(finalized(*staged), want, LAYER_BOUND)
    assert_rows_close(got[staged[2]], activated.flatten(0, 1), LAYER_BOUND)


def test_given_choices_may_list_the_shared_experts(device):
    layer = Layer("nvfp4", device, shared=1, **SMALL)
    ids, weights = with_shared_expert(layer)
    for choices in ((ids, weights), (ids[:, :2], weights[:, :2])):
        layer.check(call(layer, choices), (ids, weights))


def test_trtllm_runner_takes_shared_experts_after_top_k_and_a_number_as_limit(device):
    layer = Layer("deepseek", device, shared=1, **SMALL)
    runner = trtllm.fp8_block_scale_moe_runner
    names = list(inspect.signature(runner).parameters)[:17]
    names.insert(10, "num_fused_shared_experts")
    given = {"routing_logits": layer.logits, "routing_bias": None} | layer.arguments
    want = runner(*[given[name] for name in names], None, None, 0, 0.5)
    layer.check(want, with_shared_expert(layer), limit=0.5)
    for count in range(19):
        named = {name: given[name] for name in names[count:]}
        got = runner(*[given[name] for name in names[:count]], **named, gemm1_clamp_limit=0.5)
        assert_same_bits(got, want, f"{count} positional arguments")
    with pytest.raises(ValueError, match="gemm1_clamp_limit"):
        runner(*[given[name] for name in names], gemm1_clamp_limit=torch.nan)


def test_ids_past_32_bits_are_out_of_range(device):
    layer = Layer("bf16", device, **SMALL)
    ids, weights = layer.choices()
    wide = ids.long()
    wide[:, 0] += 2**32
    ids[:, 0] = -1
    layer.check(call(layer, (wide, weights.float())), (ids, weights))


def test_an_output_that_overlaps_another_argument_is_refused(device):
    layer = Layer("nvfp4", device, **SMALL)
    output = torch.zeros(5, 128, dtype=torch.bfloat16, device=device)
    for name, view in (
        ("routing_replay_out", output.view(torch.int16).flatten()[:10].view(5, 2)),
        ("per_token_scale", output.view(torch.float32)[0, :5]),
        ("output2_scale_scalar", output.view(torch.float32)[0, :4]),
    ):
        with pytest.raises(ValueError, match="overlap"):
            call(layer, output=output, **{name: view})


def test_tokens_past_the_limit_are_refused_before_memory_is_taken():
    layer = Layer("mxfp4_fp8", "cpu", **SMALL)
    many = {"hidden_states": layer.x.data[:1], "routing_logits": layer.logits[:1]}
    with pytest.raises(ValueError, match="hidden_states"):
        call(layer, **{name: value.expand(2**40, -1) for name, value in many.items()})


@pytest.mark.parametrize("recipe", RECIPES)
def test_prepared_weights_share_nothing_with_their_source_and_survive_a_pickle(recipe):
    layer = Layer(recipe, "cpu", experts=2, biased=RECIPES[recipe].stem == "fp4_block_scale")
    changes = prepared(layer)
    want = call(layer, **changes)
    for name in changes:
        if layer.arguments[name] is not None:
            poison(layer.arguments[name])
    assert_same_bits(call(layer, **changes), want)
    torch.save(changes, file := io.BytesIO())
    assert b"narrowmm.compat._" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same_bits(call(layer, **loaded), want)
