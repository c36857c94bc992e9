"""The plug-in in vLLM's real layers, loaders and reloading."""

import itertools

import pytest
import torch
import vllm_layers
from stored_experts import (
    EXPERTS,
    SCHEMES,
    TOP_K,
    Checkpoint,
    assert_right,
    compressed_integers,
    inputs,
    memory_of,
    renormalized,
)
from torch.nn.functional import gelu, silu
from vllm_layers import IS_CPU_BUILD, RELOADS, Model, needs_cuda_platform

from narrowmm._serving import background, experts, storage
from narrowmm.vllm import _seams

# vLLM's own constructor refuses the others there, before narrowmm is asked.
ON_THE_CPU_BUILD = ("bf16", "fp8_block", "gpt_oss_mxfp4")
ALL = ON_THE_CPU_BUILD if IS_CPU_BUILD else tuple(SCHEMES)


@pytest.mark.parametrize("route_in_kernel", [True, False])
@pytest.mark.parametrize("scheme", ALL)
def test_each_scheme_gives_its_checkpoints_values(scheme, route_in_kernel):
    checkpoint = Checkpoint(scheme)
    model = Model(checkpoint, {"route_in_kernel": route_in_kernel})
    assert model.is_served
    assert model.experts.is_monolithic == route_in_kernel
    assert_right(model(*inputs()), checkpoint)


@needs_cuda_platform
@pytest.mark.parametrize("scheme", ["bf16", "fp8_block", "modelopt_nvfp4", "gptq", "awq"])
def test_a_model_in_fp16(scheme):
    checkpoint, (x, logits) = Checkpoint(scheme), inputs()
    model = Model(checkpoint, params_dtype=torch.float16)
    got = model(x.half(), logits.half())
    assert model.is_served and got.dtype == torch.float16
    assert_right(got, checkpoint)


@pytest.mark.parametrize("scheme", ALL)
def test_there_is_one_copy_of_the_weights(scheme):
    checkpoint = Checkpoint(scheme)
    model = Model(checkpoint)
    memory = memory_of(model)
    moe = model.layer.quant_method.experts.on(model.layer, None)
    assert {buffer.untyped_storage().data_ptr() for buffer in moe.buffers()} <= memory.keys()
    # Packing adds a few bytes to each row, and these rows are short. It also repeats an INT4 scale
    # and zero point, of 3 bytes, for every 32 weights. The loaded scales would add more.
    rows = sum(len(values) for values in checkpoint.values.values())
    stored = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    if "int4" in scheme or scheme in ("gptq", "awq"):
        for name in model.layer.quant_method.experts.storage.scheme.blocks:
            assert model.layer.get_parameter(f"w13_{name}").numel() == 0
        stored = rows * (256 // 2 + 3 * 256 // 32)
    assert sum(each.nbytes() for each in memory.values()) <= stored + 7 * rows


@pytest.mark.parametrize("scheme", ALL)
def test_an_expert_moves_with_the_rows_that_balancing_copies(scheme):
    checkpoint = Checkpoint(scheme)
    model = Model(checkpoint)
    assert model.layer.quant_method.supports_eplb
    order = torch.arange(EXPERTS).roll(3)
    for rows in model.experts.get_expert_weights():
        rows.data.copy_(rows.data[order])
    x, logits = inputs()
    assert_right(model(x, logits[:, order]), checkpoint)


@pytest.mark.parametrize("mode", RELOADS)
@pytest.mark.parametrize("scheme", ALL)
def test_a_reload_rewrites_all_that_is_read_at_the_same_addresses(scheme, mode):
    if (scheme, mode) == ("compressed_fp8_tensor", "layerwise"):
        pytest.skip("vLLM's own loader raises, on reading an input scale from the meta device")
    model = Model(Checkpoint(scheme))
    memory, moe = memory_of(model), model.layer.quant_method.experts.on(model.layer, None)
    for seed in (1, 2):
        for each in memory.values():  # as deep sleep does
            each.fill_(0xFF)
        checkpoint = Checkpoint(scheme, seed)
        model.reload(checkpoint, mode)
        assert memory_of(model).keys() == memory.keys()
        assert_right(moe(*inputs()), checkpoint)  # a CUDA graph would hold this one's addresses
        assert_right(model(*inputs()), checkpoint)


@pytest.mark.parametrize("kind", ["tp", "ep"])
@pytest.mark.parametrize("scheme", ALL)
def test_two_ranks_sum_to_the_layer(scheme, kind):
    checkpoint = Checkpoint(scheme, bias=scheme == "bf16" and not IS_CPU_BUILD)
    shares = [{f"{kind}_size": 2, f"{kind}_rank": r, "use_ep": kind == "ep"} for r in (0, 1)]
    ranks = [Model(checkpoint, share=share) for share in shares]
    assert all(rank.is_served for rank in ranks)
    assert_right(sum(rank(*inputs()).float() for rank in ranks), checkpoint)


@pytest.mark.parametrize(
    ("scheme", "width"),
    [pytest.param("fp8_block", 384, marks=needs_cuda_platform), ("gpt_oss_mxfp4", 160)],
)
def test_shards_that_cut_a_block(scheme, width):
    checkpoint = Checkpoint(scheme, width=width)
    ranks = [Model(checkpoint, share={"tp_size": 2, "tp_rank": rank}) for rank in (0, 1)]
    assert all(rank.is_served for rank in ranks)
    assert_right(sum(rank(*inputs()).float() for rank in ranks), checkpoint)
    for mode in RELOADS:
        for rank in ranks:
            rank.reload(checkpoint, mode)
        assert_right(sum(rank(*inputs()).float() for rank in ranks), checkpoint)


def _clamped(gate, up, alpha=1.0, beta=0.0):
    gate = gate.clamp(max=0.5)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-0.5, 0.5) + beta)


@needs_cuda_platform
@pytest.mark.parametrize(
    ("name", "constants", "formula"),
    [
        ("silu", {"swiglu_limit": 0.5}, _clamped),
        (
            "swigluoai_uninterleave",
            {"swiglu_limit": 0.5, "swiglu_alpha": 1.7, "swiglu_beta": 1.0},
            lambda gate, up: _clamped(gate, up, 1.7, 1.0),
        ),
        (
            "swiglustep",
            {"swiglu_limit": 0.5},
            lambda gate, up: silu(gate).clamp(max=0.5) * up.clamp(-0.5, 0.5),
        ),
        (
            "situ",
            {"activation_situ_beta": 0.5, "activation_situ_linear_beta": 2.0},
            lambda gate, up: (2 * gate).tanh() * gate.sigmoid() * (up / 2).tanh(),
        ),
        ("gelu", {}, lambda gate, up: gelu(gate) * up),
        ("gelu_tanh", {}, lambda gate, up: gelu(gate, approximate="tanh") * up),
        ("gelu_no_mul", {}, gelu),
        ("gelu_tanh_no_mul", {}, lambda up: gelu(up, approximate="tanh")),
        ("relu2_no_mul", {}, lambda up: up.relu().square()),
    ],
)
def test_activations(name, constants, formula):
    checkpoint = Checkpoint("bf16", gated=not name.endswith("no_mul"))
    model = Model(checkpoint, activation=name, **constants)
    assert model.is_served
    assert_right(model(*inputs()), checkpoint, activation=formula)


@needs_cuda_platform
@pytest.mark.parametrize("scheme", ["modelopt_nvfp4", "modelopt_fp8"])
def test_quantised_experts_without_a_gate(scheme):
    checkpoint = Checkpoint(scheme, gated=False)
    model = Model(checkpoint, activation="relu2_no_mul")
    assert_right(model(*inputs()), checkpoint, activation=lambda up: up.relu().square())


GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
BIAS = {"e_score_correction_bias": torch.linspace(-0.3, 0.3, EXPERTS)}


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scoring_func": "sigmoid"},
        {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5} | BIAS,
        {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5} | BIAS | GROUPS,
        {"routed_scaling_factor": 16.0} | GROUPS,
    ],
)
def test_the_kernel_routes_as_vllms_router_does(options, renormalize):
    if IS_CPU_BUILD and "scoring_func" in options and "topk_group" not in options:
        pytest.skip("vLLM's router for the CPU has no such routing")
    checkpoint = Checkpoint("bf16")
    model = Model(checkpoint, renormalize=renormalize, **options)
    assert model.experts.is_monolithic
    x, logits = inputs()
    weights, ids = model.experts.router.select_experts(x, logits)
    assert_right(model(x, logits), checkpoint, lambda logits: (ids, weights))


def test_a_router_that_chooses_otherwise_is_found_out(log, monkeypatch):
    router = vllm_layers.fused_moe.router.fused_moe_router.FusedMoERouter
    stock = router.select_experts

    def negated(self, hidden_states, router_logits, *more, **named):
        return stock(self, hidden_states, -router_logits, *more, **named)

    monkeypatch.setattr(router, "select_experts", negated)
    checkpoint = Checkpoint("bf16")
    assert_right(Model(checkpoint)(*inputs()), checkpoint, lambda logits: renormalized(-logits))
    assert "does not choose as" in log[-1]


def test_a_custom_router_may_weigh_the_input():
    def choose(hidden_states, gating_output, topk, renormalize):
        chosen, ids = gating_output.topk(topk)
        return chosen.sigmoid(), ids.int()

    checkpoint = Checkpoint("bf16")
    model = Model(checkpoint, custom_routing_function=choose, apply_router_weight_on_input=True)
    assert model.is_served and not model.experts.is_monolithic
    weights, ids = choose(*inputs(), TOP_K, False)
    assert_right(model(*inputs()), checkpoint, lambda logits: (ids, weights), scale_on_input=True)


def test_vllm_routes_if_it_needs_the_choices():
    def return_them(config):
        config.aux_output_config.enable_return_routed_experts = True

    checkpoint = Checkpoint("bf16")
    balanced = {"ep_size": 2, "use_ep": True, "enable_eplb": True}
    for model in (Model(checkpoint, edit=return_them), Model(checkpoint, share=balanced)):
        assert model.is_served and not model.experts.is_monolithic


def test_rows_that_fill_a_graph_go_to_no_expert():
    model, padding = Model(Checkpoint("bf16")), torch.arange(32) >= 20
    whole, masked = model(*inputs()), model(*inputs(), is_padding=padding)
    assert torch.equal(masked[:20], whole[:20])
    assert whole[20:].all(1).any() and not masked[20:].any()


@needs_cuda_platform
def test_batch_invariance_is_passed_on(monkeypatch):
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True, raising=False)
    model = Model(Checkpoint("bf16"))
    assert model.layer.quant_method.experts.on(model.layer, None)._settings["batch_invariant"]
    x, logits = inputs()
    assert torch.equal(model(x[:1], logits[:1]), model(x, logits)[:1])


@needs_cuda_platform
def test_biases_in_a_gptq_checkpoint_are_added_though_the_model_expects_none():
    checkpoint = Checkpoint("gptq", bias=True)
    checkpoint.bias = False
    assert_right(Model(checkpoint)(*inputs()), checkpoint)


def test_a_parameter_that_was_given_new_memory_is_followed():
    model = Model(Checkpoint("bf16"))
    before = model(*inputs())
    model.layer.w2_weight.data = 2 * model.layer.w2_weight.data
    assert torch.equal(model(*inputs()), 2 * before)


@pytest.mark.parametrize("flag", [None, False])
def test_nothing_changes_without_the_flag(flag, log):
    method = Model(Checkpoint("bf16"), flag, load=False).layer.quant_method
    assert type(method) is vllm_layers.fused_moe.UnquantizedFusedMoEMethod
    assert log == []


@pytest.mark.parametrize("flag", ["true", 1, {"routing": "vllm"}, {"route_in_kernel": "no"}])
def test_a_wrong_flag_is_refused(flag):
    with pytest.raises(ValueError, match="expected true, false or"):
        Model(Checkpoint("bf16"), flag)


EXCHANGED = {"dp_size": 2, "use_ep": True, "all2all_backend": "alltoall_batched"}


def _offload(config):
    config.offload_config.uva.cpu_offload_gb = 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"edit": _offload}, "weights are offloaded"),
        ({"swiglu_alpha": 2.0}, "swiglu_alpha=2.0 has no sure meaning"),
        pytest.param(
            {"share": EXCHANGED}, "exchanged by alltoall_batched", marks=needs_cuda_platform
        ),
        pytest.param(
            {"quantization": compressed_integers(128, bits=8)}, "8 bits", marks=needs_cuda_platform
        ),
        pytest.param({"width": 100}, "cannot be read in place", marks=needs_cuda_platform),
    ],
)
def test_a_layer_that_cannot_be_served_keeps_vllms_method(options, reason, log):
    options = dict(options)
    checkpoint = Checkpoint("bf16", width=options.pop("width", 256))
    models = [Model(checkpoint, flag, load=False, **options) for flag in (True, True, None)]
    assert type(models[0].layer.quant_method) is type(models[2].layer.quant_method)
    shapes = [{name: p.shape for name, p in model.named_parameters()} for model in models]
    assert shapes[0] == shapes[2]
    [line] = log
    assert "layers.0.experts" in line and reason in line


def test_a_version_whose_seams_differ_is_named(monkeypatch):
    base = vllm_layers.fused_moe.FusedMoEMethodBase
    monkeypatch.setattr(base, "apply_monolithic", lambda self, layer, x, scores: None)
    with pytest.raises(RuntimeError, match=r"does not fit vLLM 0\.3.*apply_monolithic takes"):
        Model(Checkpoint("bf16"))
    monkeypatch.delattr(base, "apply_monolithic")
    with pytest.raises(RuntimeError, match=r"has no .*apply_monolithic"):
        _seams.check_seams()


def test_a_wrong_result_stops_the_start(monkeypatch):
    stock, calls = storage.pack, itertools.count()

    def faulty(w, out):
        return stock(w[list(range(len(w)))[::-1]] if next(calls) == 0 else w, out=out)

    monkeypatch.setattr(storage, "pack", faulty)
    with pytest.raises(RuntimeError, match="differs from plain PyTorch"):
        Model(Checkpoint("gpt_oss_mxfp4"))


def test_each_kind_is_checked_and_compiled_once(monkeypatch):
    checks, warmed = [], []
    stock = experts.expected_output
    monkeypatch.setattr(experts, "expected_output", lambda *a: checks.append(1) or stock(*a))
    monkeypatch.setattr(experts.MoE, "warmup", lambda moe, most, **_: warmed.append((moe, most)))
    for scheme in ("bf16", "bf16", "fp8_block"):
        Model(Checkpoint(scheme))
    background.finish()
    assert len(checks) == 2
    assert len(set(warmed)) == 2 and {most for _, most in warmed} == {64}
