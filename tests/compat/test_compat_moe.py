"""The compatible MoE calls, on weights prepared as upstream's callers prepare them."""

import inspect

import pytest
import torch

import oracle
from checks import Guards, assert_same_bits, capture
from compat_calls import call, finalized, prepared
from narrowmm import compat
from narrowmm.compat import flashinfer, trtllm
from upstream import RECIPES, Layer, block_major, pack_choices

ONE_PER_FUNCTION = ["bf16", "fp8", "deepseek", "nvfp4", "mxint4"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_raw_and_prepared_weights(recipe, device):
    has_bias = RECIPES[recipe].stem == "fp4_block_scale"
    layer = Layer(recipe, device, clamped=recipe != "fp8", biased=has_bias)
    for changes in ({}, prepared(layer)):
        got = call(layer, **changes)
        assert got.dtype == torch.bfloat16
        layer.check(got)


@pytest.mark.parametrize("recipe", ["bf16", "deepseek_blocked", "nvfp4"])
def test_many_tokens(recipe, device):
    layer = Layer(recipe, device, tokens=150, hidden=128, intermediate=128)
    layer.check(call(layer))


@pytest.mark.parametrize("recipe", ONE_PER_FUNCTION)
def test_routed_twin_with_expert_parallelism(recipe, device):
    layer = Layer(recipe, device, experts=8, local=4, offset=2, top_k=3)
    ids, weights = layer.choices()
    ids[0, 0] = -1
    weights = (weights * torch.tensor([1, -1, 1], device=device)).bfloat16()
    for choices in (pack_choices(ids, weights), (ids, weights), (ids, weights.float())):
        layer.check(call(layer, choices), (ids, weights))
    staged = call(layer, pack_choices(ids, weights), do_finalize=False)
    assert_same_bits(staged[1], weights)
    layer.check(finalized(*staged), (ids, weights))


@pytest.mark.parametrize("recipe", ONE_PER_FUNCTION)
def test_without_finalizing(recipe, device):
    layer = Layer(recipe, device, experts=8, local=4, offset=2, top_k=3)
    rows, weights, slot_to_row = call(layer, do_finalize=False)
    ids, want_weights = layer.choices()
    assert (rows.dtype, weights.dtype) == (torch.bfloat16, torch.bfloat16)
    assert (slot_to_row.dtype, slot_to_row.shape) == (torch.int32, (ids.numel(),))
    assert torch.equal(slot_to_row >= 0, ((ids >= 2) & (ids < 6)).flatten())
    torch.testing.assert_close(weights.double(), want_weights, rtol=2**-8, atol=0)
    layer.check(finalized(rows, weights, slot_to_row), (ids, weights))


@pytest.mark.parametrize(
    ("recipe", "activation"), [("nvfp4", "geglu"), ("nvfp4", "relu2"), ("fp8", "relu2")]
)
def test_other_activations(recipe, activation, device):
    layer = Layer(recipe, device, activation=activation, biased=recipe == "nvfp4")
    layer.check(call(layer))
    layer.check(call(layer, **prepared(layer)))


@pytest.mark.parametrize("method", range(10))
def test_routing_methods_and_replay(method):
    top_k = 1 if method == 3 else 2
    layer = Layer("bf16", "cpu", hidden=64, intermediate=64, experts=8, top_k=top_k)
    bias = torch.randn(8) / 4
    groups = (4, 2) if method == 2 else (1, 1)
    formula = (bias, *groups, 2.5) if method in (2, 7) else ()  # the others read none of it
    choices = oracle.route(layer.logits, oracle.ROUTING_METHODS[method], top_k, *formula)
    changes = {"routing_method_type": flashinfer.RoutingMethodType(method), "routing_bias": bias}
    changes |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
    layer.check(call(layer, **changes), choices)
    replay = torch.full((9, top_k), -7, dtype=torch.int16)
    layer.check(call(layer, routing_replay_out=replay, **changes), choices)
    assert replay.tolist() == choices[0].tolist() + [[-7] * top_k] * 4


def test_sigmoid_without_normalizing():
    layer = Layer("bf16", "cpu", hidden=64, intermediate=64)
    got = call(layer, routing_method_type=6, norm_topk_prob=False)
    layer.check(got, oracle.route(layer.logits, "sigmoid", 2))


def test_routing_scales_on_input(device):
    layer = Layer("fp8", device, top_k=1)
    changes = {"routing_method_type": 3, "use_routing_scales_on_input": True}
    choices = oracle.route(layer.logits, "llama4", 1)
    layer.check(call(layer, **changes), choices, scale_on_input=True)
    rows, _, slot_to_row = call(layer, do_finalize=False, **changes)
    layer.check(rows[slot_to_row], choices, scale_on_input=True)


def test_fused_shared_experts(device):
    layer = Layer("deepseek", device, shared=1)
    ids, weights = layer.choices()
    choices = (
        torch.nn.functional.pad(ids, (0, 1), value=4),
        torch.nn.functional.pad(weights, (0, 1), value=1),
    )
    layer.check(call(layer), choices)
    layer.check(finalized(*call(layer, do_finalize=False)), choices)


def test_per_token_scale(device):
    layer = Layer("nvfp4", device)
    scale = torch.linspace(0.5, 2, 5, device=device)
    layer.check(call(layer, per_token_scale=scale), x=oracle.values(layer.x) * scale[:, None])


def test_scale_tiles_with_padding_and_a_narrow_output(device):
    layer = Layer("mxfp4_bf16", device, hidden=160, intermediate=96, biased=True)
    with Guards(device) as guards:
        output = guards.empty((5, 144), torch.bfloat16)
        assert call(layer, output=output, enable_pdl=False) is output
        layer.check(output)


def test_mxfp8_in_blocks(device):
    layer = Layer("mxfp8", device)
    blocked = {
        name: block_major(layer.arguments[name]) for name in ("gemm1_weights", "gemm2_weights")
    }
    layer.check(call(layer, weight_layout=2, **blocked))


@pytest.mark.parametrize("recipe", ONE_PER_FUNCTION)
def test_no_tokens(recipe, device):
    layer = Layer(recipe, device)
    changes = {"routing_logits": layer.logits[:0], "hidden_states": layer.x.data[:0]}
    if (scales := layer.arguments.get("hidden_states_scale")) is not None:
        changes["hidden_states_scale"] = scales[:, :0] if recipe == "deepseek" else scales[:0]
    assert call(layer, **changes).shape == (0, 256)


def test_raw_weights_are_read_on_every_call(device):
    layer, other = Layer("mxint4", device), Layer("mxint4", device)
    with torch.inference_mode():
        call(layer)
        for name, value in layer.arguments.items():
            if name.startswith("gemm") and value is not None:
                value.copy_(other.arguments[name])
        other.check(call(layer, routing_logits=other.logits, hidden_states=other.x))


def test_trtllm_runner(device):
    layer = Layer("deepseek", device)
    names = list(inspect.signature(trtllm.fp8_block_scale_moe_runner).parameters)
    positional = [layer.arguments[name] for name in names[2:17]]
    layer.check(trtllm.fp8_block_scale_moe_runner(layer.logits, None, *positional))
    ids, weights = layer.choices()
    got = trtllm.fp8_block_scale_moe_runner(None, None, *positional, weights.bfloat16(), ids)
    layer.check(got, (ids, weights.bfloat16()))
    bias = torch.randn(4, device=device)
    got = trtllm.fp8_block_scale_moe_runner(layer.logits, bias, *positional[:-1], 5)
    layer.check(got, oracle.route(layer.logits, "minimax2", 2, bias))
    with pytest.raises(ValueError, match="act_type"):
        trtllm.fp8_block_scale_moe_runner(layer.logits, None, *positional, act_type=1)
    with pytest.raises(ValueError, match="topk_weights"):
        trtllm.fp8_block_scale_moe_runner(None, None, *positional, topk_ids=ids)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ONE_PER_FUNCTION)
def test_compiles_to_one_graph(recipe, device):
    layer = Layer(recipe, device)
    packed = pack_choices(*layer.choices())
    changes = prepared(layer)
    for name, members in (
        ("routing_method_type", flashinfer.RoutingMethodType),
        ("weight_layout", flashinfer.WeightLayout),
        ("fp8_quantization_type", flashinfer.Fp8QuantizationType),
    ):
        if name in layer.arguments:
            layer.arguments[name] = members(layer.arguments[name])

    def run():
        staged = finalized(*call(layer, do_finalize=False))
        return call(layer), call(layer, packed), call(layer, **changes), staged

    torch.compiler.reset()
    with torch.inference_mode():
        compiled = torch.compile(run, fullgraph=True, backend="aot_eager")()
    for got, want in zip(compiled, run(), strict=True):
        assert_same_bits(got, want)


@pytest.mark.slow
def test_one_compilation_serves_all_token_counts():
    layer = Layer("nvfp4", "cpu")
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for tokens, stance in ((3, "default"), (6, "default"), (11, "fail_on_recompile")):
        layer.logits = torch.randn(tokens, 4)
        changes = layer.new_tokens(tokens)
        with torch.compiler.set_stance(stance):
            layer.check(compiled(layer, **changes))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ONE_PER_FUNCTION)
def test_graph_replays_with_new_routing(recipe):
    layer = Layer(recipe, "cuda")

    def run():
        return call(layer), finalized(*call(layer, do_finalize=False))

    run()
    graph, results = capture(run)
    layer.logits.normal_()
    graph.replay()
    for result in results:
        layer.check(result)


@pytest.mark.parametrize(
    ("recipe", "name", "change"),
    [
        ("bf16", "activation_type", lambda _: 12),
        ("bf16", "top_k", lambda _: 10**9),
        ("nvfp4", "valid_hidden_size", lambda _: 257),
        ("nvfp4", "hidden_states_scale_layout", lambda _: 3),
        ("bf16", "routing_method_type", lambda _: 10),
        ("bf16", "weight_layout", lambda _: 1),
        ("bf16", "gemm1_weights", lambda w: w.flatten(1, 2)),
        ("bf16", "gemm2_weights", lambda w: w.float()),
        ("bf16", "intermediate_size", lambda size: size // 2),
        ("bf16", "local_num_experts", lambda count: count - 1),
        ("bf16", "output", lambda _: torch.empty(4, 256, dtype=torch.bfloat16)),
        ("bf16", "routing_replay_out", lambda _: torch.empty(5, 2, dtype=torch.int32)),
        ("fp8", "output2_scales_scalar", lambda scales: scales[:1]),
        ("deepseek", "hidden_states_scale", lambda scales: scales.T),
        ("deepseek", "gemm1_weights_scale", lambda scales: scales[:, :2]),
        ("deepseek", "fp8_quantization_type", lambda _: 0),
        ("nvfp4", "gemm2_weights_scale", lambda scales: scales[:, :128]),
        ("nvfp4", "hidden_states_scale", lambda _: None),
        ("nvfp4", "gemm1_bias", lambda _: torch.zeros(4, 256)),
        ("nvfp4", "gemm1_alpha", lambda _: torch.ones(4, dtype=torch.float64)),
    ],
)
def test_a_bad_argument_is_refused_by_name(recipe, name, change):
    layer = Layer(recipe, "cpu")
    with pytest.raises((ValueError, TypeError), match=name):
        call(layer, **{name: change(layer.arguments.get(name))})


def test_what_cannot_be_honoured_is_refused():
    layer = Layer("nvfp4", "cpu", biased=True)
    with pytest.raises(ValueError, match="gemm1_lora_delta"):
        call(layer, pack_choices(*layer.choices()), gemm1_lora_delta=torch.zeros(5, 2, 512))
    for name in ("nvfp4_4over6", "localized_weights", "localized_sm_count", "fc2_input_out"):
        with pytest.raises(ValueError, match=name):
            call(layer, **{name: 1})
    changes = prepared(layer)
    for name in ("gemm1_bias", "gemm2_weights_scale"):
        with pytest.raises(ValueError, match=name):
            call(layer, **changes | {name: layer.arguments[name]})
    raw = (layer.arguments["gemm2_weights"], layer.arguments["gemm2_weights_scale"])
    changes["gemm2_weights"] = compat.prepare(*raw, format="nvfp4", shuffled=False)
    with pytest.raises(ValueError, match=r"gemm2_weights.*shuffled"):
        call(layer, **changes)
