"""The plug-in in SGLang's real layers, loaders and weight updates."""

import logging
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from sglang_layers import (
    CPU,
    IS_OLD,
    SGLANG_SCHEMES,
    Block,
    DefaultModelLoader,
    Model,
    checkpoint_of,
    deepep,
    fused_moe,
    moe_utils,
    named,
    quantization,
    standard,
    start,
)
from torch.nn.functional import gelu, silu

# isort: split
import stored_experts
from stored_experts import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    assert_near,
    assert_right,
    compressed_integers,
    memory_of,
)

import narrowmm as nm
from narrowmm._serving import experts, storage
from narrowmm.sglang import _choice, _hooks, _router, _seams

# SGLang's own constructors refuse these on an H100, or narrowmm leaves them to it.
NOT_SERVED = {"compressed_mxfp8", "compressed_int4_zeros"} | (
    {"compressed_nvfp4"} if IS_OLD else set()
)
ALL = [scheme for scheme in SGLANG_SCHEMES if scheme not in NOT_SERVED]
DEEPEP = {"moe_a2a_backend": "deepep"}


@pytest.fixture(autouse=True)
def log(monkeypatch, caplog):
    """The plug-in's lines, as if in a new process."""
    monkeypatch.setattr(_hooks._log, "said", set())
    monkeypatch.setattr(experts, "_checked_kinds", set())
    caplog.set_level(logging.INFO, "sglang.narrowmm")
    return lambda: [each.getMessage() for each in caplog.records if each.name == "sglang.narrowmm"]


def inputs(count=24, top_k=TOP_K):
    x, logits = stored_experts.inputs(count)
    chosen, ids = logits.topk(top_k)
    return x, ids, chosen.softmax(-1)


def captured(model):
    """Reads only the addresses that the weights have now, as a CUDA graph would."""
    moe = model.experts.narrowmm.moe(model.experts)
    return lambda x, ids, weights: moe(x, ids=ids, weights=weights)


@pytest.mark.parametrize("scheme", ALL)
def test_each_scheme_gives_its_checkpoints_values_from_one_copy(scheme, log):
    checkpoint = checkpoint_of(scheme)
    model = Model(checkpoint)
    assert model.is_served, log()
    assert_right(model(*inputs()), checkpoint)
    assert model(*inputs(0)).shape == (0, HIDDEN)
    moe = model.experts.narrowmm.moe(model.experts)
    assert {each.untyped_storage().data_ptr() for each in moe.buffers()} <= memory_of(model).keys()


@pytest.mark.parametrize("kind", ["tp", "ep"])
@pytest.mark.parametrize("scheme", ALL)
def test_two_ranks_sum_to_the_layer_before_and_after_an_update(scheme, kind):
    checkpoint = checkpoint_of(scheme)
    ranks = [Model(checkpoint, {f"moe_{kind}_size": 2, f"moe_{kind}_rank": r}) for r in (0, 1)]
    assert all(rank.is_served for rank in ranks)
    assert_right(sum(rank(*inputs()).float() for rank in ranks), checkpoint)
    checkpoint = checkpoint_of(scheme, 1)
    for rank in ranks:
        rank.update(named(checkpoint))
    assert_right(sum(rank(*inputs()).float() for rank in ranks), checkpoint)


def test_a_rank_may_hold_fewer_experts_than_a_token_chooses():
    checkpoint = checkpoint_of("mxfp4")
    shares = [{"moe_ep_size": 4, "moe_ep_rank": rank} for rank in range(4)]
    total = sum(Model(checkpoint, share, top_k=4)(*inputs(top_k=4)).float() for share in shares)
    assert_near(total, checkpoint.output(*inputs(top_k=4)), checkpoint.scheme)


@pytest.mark.parametrize("scheme", ALL)
def test_an_expert_moves_with_the_rows_that_balancing_copies(scheme):
    checkpoint = checkpoint_of(scheme)
    model = Model(checkpoint)
    graph, order = captured(model), torch.arange(EXPERTS).roll(3)
    for name, parameter in model.experts.named_parameters():
        if moe_utils.filter_moe_weight_param_global_expert(name, parameter, EXPERTS):
            parameter.data.copy_(parameter.data[order])
    x, ids, weights = inputs()
    assert_right(graph(x, order.argsort()[ids], weights), checkpoint)


@pytest.mark.parametrize("scheme", ALL)
def test_an_update_in_parts_refills_released_memory_at_the_same_addresses(scheme):
    model = Model(checkpoint_of(scheme))
    memory, graph = memory_of(model), captured(model)
    for seed, filling in ((1, 0xFF), (2, 0)):
        for name in model.experts.narrowmm.experts.storage.names:
            model.experts.get_parameter(name).untyped_storage().fill_(filling)
        checkpoint = checkpoint_of(scheme, seed)
        tensors = named(checkpoint)
        for is_scale in (seed == 1, seed != 1):
            model.update([each for each in tensors if ("scale" in each[0]) == is_scale])
        assert memory_of(model).keys() == memory.keys()
        assert_right(graph(*inputs()), checkpoint)


@pytest.mark.parametrize("scheme", ALL)
def test_an_update_of_one_projection_keeps_the_others(scheme):
    checkpoint, other = checkpoint_of(scheme), checkpoint_of(scheme, 1)
    model = Model(checkpoint)
    graph = captured(model)
    model.update([each for each in named(other) if "down_proj" in each[0]])
    for expert in range(EXPERTS):
        checkpoint.values[expert, "down"] = other.values[expert, "down"]
        checkpoint.biases[expert, "down"] = other.biases[expert, "down"]
    assert_right(graph(*inputs()), checkpoint)


@pytest.mark.parametrize("scheme", ["fp8_block", "gpt_oss_mxfp4", "awq"])
def test_loading_and_processing_again_is_an_update_from_disk(scheme):
    model, checkpoint = Model(checkpoint_of(scheme)), checkpoint_of(scheme, 1)
    graph = captured(model)
    with model.world():
        if not IS_OLD:
            DefaultModelLoader.restore_weights_before_loading(model, CPU)
        DefaultModelLoader.load_weights_and_postprocess(model, named(checkpoint), CPU)
    assert_right(graph(*inputs()), checkpoint)


def test_loaders_may_run_in_threads_and_outside_an_update():
    model, checkpoint = Model(checkpoint_of("mxfp4")), checkpoint_of("mxfp4", 1)
    with model.world(), ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda each: model.load_weights([each]), named(checkpoint)))
    assert_right(model(*inputs()), checkpoint)


def test_a_direct_update_takes_the_parameters_as_they_were_loaded():
    model, checkpoint = Model(checkpoint_of("gpt_oss_mxfp4")), checkpoint_of("gpt_oss_mxfp4", 1)
    with mock.patch.object(DefaultModelLoader, "load_weights_and_postprocess"):
        source = Model(checkpoint)
    with source.world():
        source.load_weights(named(checkpoint))
    graph = captured(model)
    model.update(list(source.named_parameters()), "direct")
    assert_right(graph(*inputs()), checkpoint)


def test_a_failed_update_leaves_the_layer_serving():
    checkpoint = checkpoint_of("modelopt_nvfp4")
    model = Model(checkpoint)
    graph = captured(model)
    with pytest.raises(RuntimeError, match="must match the size"):
        model.update([("experts.0.up_proj.weight", torch.zeros(256, 3, dtype=torch.uint8))])
    assert_right(graph(*inputs()), checkpoint)


def _clamped(gate, up):
    gate = gate.clamp(max=1)
    return gate * (1.5 * gate).sigmoid() * (up.clamp(-1, 1) + 1)


ACTIVATIONS = {
    "gelu": ({"activation": "gelu"}, lambda gate, up: gelu(gate) * up),
    "step": ({"gemm1_clamp_limit": 0.5}, lambda g, u: silu(g).clamp(max=0.5) * u.clamp(-0.5, 0.5)),
    "limit": ({"swiglu_limit": 0.5}, lambda g, u: silu(g.clamp(max=0.5)) * u.clamp(-0.5, 0.5)),
    "alpha": (
        {"gemm1_alpha": 1.5, "gemm1_clamp_limit": 1.0, "gate_up_interleaved": False},
        _clamped,
    ),
    "situ": (
        {"activation": "situ", "gemm1_alpha": 0.7, "gemm1_clamp_limit": 1.5},
        lambda gate, up: 0.7 * (gate / 0.7).tanh() * gate.sigmoid() * 1.5 * (up / 1.5).tanh(),
    ),
    "relu2": ({"activation": "relu2"}, lambda up: up.relu().square()),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    options, formula = ACTIVATIONS[name]
    checkpoint = checkpoint_of("bf16", gated=name != "relu2")
    assert_right(Model(checkpoint, **options)(*inputs()), checkpoint, activation=formula)


def test_16_bit_gpt_oss_loads_with_gate_and_up_taking_turns():
    checkpoint = checkpoint_of("gpt_oss_mxfp4")

    def load_weights(model, weights):
        for source, suffix in ((checkpoint.values, ""), (checkpoint.biases, "_bias")):
            gate, up, down = (
                torch.stack([source[expert, name] for expert in range(EXPERTS)])
                for name in ("gate", "up", "down")
            )
            for stem, tensor in (("w13", torch.stack([gate, up], 2).flatten(1, 2)), ("w2", down)):
                parameter = model.experts.get_parameter(f"{stem}_weight{suffix}")
                parameter.weight_loader(parameter, tensor, f"{stem}_weight{suffix}", stem)

    checkpoint.scheme = "bf16"
    with mock.patch.object(Model, "load_weights", load_weights):
        model = Model(checkpoint, use_weight_loader_fused=True)
    assert model.is_served
    assert_right(model(*inputs()), checkpoint)


def test_fp16():
    checkpoint, (x, ids, weights) = checkpoint_of("bf16"), inputs()
    model = Model(checkpoint, params_dtype=torch.float16)
    assert model.is_served
    assert_right(model(x.half(), ids, weights), checkpoint)


def test_weights_on_the_input():
    checkpoint = checkpoint_of("bf16")
    model = Model(checkpoint, apply_router_weight_on_input=True)
    assert_right(model(*inputs()), checkpoint, scale_on_input=True)


@pytest.fixture
def on_a_gpu(monkeypatch):
    """Where models leave routed_scaling_factor to the method."""
    monkeypatch.setattr(_choice, "is_cuda", lambda: True)


@pytest.mark.parametrize("scheme", ["bf16", "fp8_block", "modelopt_nvfp4", "gpt_oss_mxfp4"])
def test_the_routed_scaling_factor_is_applied_once(scheme, on_a_gpu):
    checkpoint = checkpoint_of(scheme)
    model = Model(checkpoint, routed_scaling_factor=2.5)
    x, ids, weights = inputs()
    if model.experts.should_fuse_routed_scaling_factor_in_topk:
        weights = 2.5 * weights
    assert_right(model(x, ids, weights) / 2.5, checkpoint)


QWEN3 = "qwen3_moe.Qwen3MoeSparseMoeBlock"


@pytest.mark.parametrize("name", _router._BLOCKS)
def test_a_known_block_is_routed_by_narrowmm_before_and_after_its_router_changes(name, log):
    checkpoint = checkpoint_of("gpt_oss_mxfp4" if "gpt_oss" in name else "bf16")
    model, (x, _, _) = Block(checkpoint, name=name), inputs()
    assert "with its router" in log()[0]
    for _ in range(2):
        assert_near(model(x), checkpoint.output(x, *model.choices(x)), checkpoint.scheme)
        model.draw_router()


def test_a_block_that_does_not_renormalize():
    checkpoint, (x, _, _) = checkpoint_of("fp8_block"), inputs()
    model = Block(checkpoint, name=QWEN3, renormalize=False)
    assert model.experts.narrowmm.experts.routing.method == "softmax"
    assert_near(model(x), checkpoint.output(x, *model.choices(x)), checkpoint.scheme)


ROUTED_BY_SGLANG = [
    ("on several ranks", {"share": {"moe_ep_size": 2}}),
    ("balanced", {"arguments": {"ep_dispatch_algorithm": "static"}}),
    ("recorded", {"arguments": {"enable_return_routed_experts": True}}),
    ("recorded", {"arguments": {"expert_distribution_recorder_mode": "stat"}}),
    ("LoRA is enabled", {"arguments": {"enable_lora": True}}),
]


@pytest.mark.parametrize(("reason", "options"), ROUTED_BY_SGLANG)
def test_a_router_that_sglang_needs_is_left_running(reason, options, log):
    model, (x, _, _) = Block(checkpoint_of("bf16"), name=QWEN3, **options), inputs()
    assert reason in log()[0]
    assert model.router(x)[0].shape == (len(x), EXPERTS)
    assert model.block.topk.forward.__self__ is model.block.topk


def _sent(model, x, mode):
    """Tokens and their scales, in the type that the layer's dispatcher would send."""
    dispatcher = model.experts.dispatcher._inners[0]
    if not getattr(dispatcher, f"_{mode}_dispatcher").use_fp8:
        return x, None
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1).clamp(min=1e-4) / 448
    codes = (groups / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn)
    return codes, scales.mT.contiguous().mT if mode == "low_latency" else scales


@pytest.mark.parametrize("scheme", ["bf16", "fp8_block", "fp8_tensor", "gpt_oss_mxfp4"])
def test_deepeps_dispatch_outputs(scheme, on_a_gpu):
    checkpoint, (x, ids, weights) = checkpoint_of(scheme), inputs()
    local, normal, low_latency = EXPERTS // 2, torch.zeros(x.shape), torch.zeros(x.shape)
    for rank in (0, 1):
        share = {"moe_ep_size": 2, "moe_ep_rank": rank}
        with mock.patch("sglang.srt.layers.deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM", True):
            model = Model(checkpoint, share, DEEPEP, routed_scaling_factor=2.5)
        assert type(model.experts).__name__ == "DeepEPMoE"
        assert (_sent(model, x, "normal")[1] is not None) == (scheme == "fp8_block")
        own = torch.where(ids // local == rank, ids % local, -1)
        for count in (0, len(x)):  # a rank may receive nothing
            tokens = _sent(model, x[:count], "normal")
            sent = deepep.DeepEPNormalDispatchOutput(*tokens, own[:count], weights[:count], [])
            result = model.experts.run_moe_core(sent)
            assert isinstance(result, deepep.DeepEPNormalCombineInput)
            normal[:count] += result.hidden_states

        slots = [(own == expert).nonzero(as_tuple=True) for expert in range(local)]
        batches = torch.full((local, 32, HIDDEN), torch.nan, dtype=torch.bfloat16)
        for batch, (rows, _) in zip(batches, slots, strict=True):
            batch[: len(rows)] = x[rows]
        counts = torch.tensor([len(rows) for rows, _ in slots], dtype=torch.int32)
        tokens = _sent(model, batches, "low_latency")
        sent = deepep.DeepEPLLDispatchOutput(*tokens, ids, weights, counts, 6)
        result = model.experts.run_moe_core(sent)
        assert isinstance(result, deepep.DeepEPLLCombineInput)
        for batch, slot in zip(result.hidden_states, slots, strict=True):
            low_latency[slot[0]] += result.topk_weights[slot][:, None] * batch[: len(slot[0])]
    assert_right(normal, checkpoint)  # the model applies routed_scaling_factor after a combine
    assert_right(low_latency, checkpoint)


def test_a_call_that_goes_round_deepep_is_scaled_as_any_other(on_a_gpu):
    checkpoint, (x, ids, weights) = checkpoint_of("bf16"), inputs()
    model = Model(checkpoint, arguments=DEEPEP, routed_scaling_factor=2.5)
    sent = standard.StandardDispatchOutput(
        x, None, fused_moe.StandardTopKOutput(weights, ids, None)
    )
    assert_right(model.experts.run_moe_core(sent).hidden_states / 2.5, checkpoint)
    with pytest.raises(ValueError, match="has quantised the tokens for another backend"):
        model.experts.run_moe_core(sent._replace(hidden_states_scale=weights))


FALLBACKS = {
    "LoRA is enabled": {"arguments": {"enable_lora": True}},
    "how many experts a token takes": {"top_k": None},
    "weights are offloaded": {"arguments": {"cpu_offload_gb": 1}},
    "rows before their sum": {"no_combine": True, "inplace": False},
    "no gated activation gelu, swiglu_limit=3": {"activation": "gelu", "swiglu_limit": 3},
    "its tokens are torch.float32": {"params_dtype": torch.float32},
    "only some models leave routed_scaling_factor": {"routed_scaling_factor": 2.5},
    "output-dtype is fp8": {"arguments": DEEPEP | {"deepep_dispatcher_output_dtype": "fp8"}},
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_a_layer_that_cannot_be_served_keeps_its_method_with_one_line(reason, log):
    stock = quantization.unquant.UnquantizedFusedMoEMethod
    with mock.patch.object(stock, "process_weights_after_loading") as process:
        models = [Model(checkpoint_of("bf16"), **FALLBACKS[reason]) for _ in range(2)]
    assert [call.args for call in process.mock_calls] == [(each.experts,) for each in models]
    assert all(each.experts.quant_method.apply.__func__ is stock.apply for each in models)
    (line,) = log()
    assert "layers.0.experts" in line
    assert "left to SGLang's UnquantizedFusedMoEMethod" in line
    assert reason in line


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (compressed_integers(32, bits=8), "its integers have 8 bits"),
        (compressed_integers(32, symmetric=False), "zero points"),
        (SGLANG_SCHEMES["gptq"][0] | {"desc_act": True}, "its groups are reordered"),
        ({"quant_method": "w8a8_int8"}, "does not read that scheme"),
    ],
)
def test_other_schemes_are_left_to_sglang(settings, reason, log):
    with mock.patch.object(DefaultModelLoader, "load_weights_and_postprocess"):
        model = Model(checkpoint_of("bf16"), settings=settings)
    choose, process = model.experts.quant_method.process_weights_after_loading, mock.Mock()
    with model.world():
        choose.func(choose.args[0], process, choose.args[2], model.experts)
    process.assert_called_once_with(model.experts)
    (line,) = log()
    assert reason in line


def test_without_the_flag_nothing_is_served(log):
    assert Model(checkpoint_of("bf16")).is_served
    assert not Model(checkpoint_of("bf16"), arguments={"moe_runner_backend": "auto"}).is_served
    assert len(log()) == 1


def test_the_draft_models_flag_alone_is_refused():
    with pytest.raises(ValueError, match="needs --moe-runner-backend narrowmm too"):
        start(moe_runner_backend="auto", speculative_moe_runner_backend="narrowmm")


def test_deterministic_inference_makes_the_layer_batch_invariant():
    for is_set in (False, True):
        model = Model(checkpoint_of("bf16"), arguments={"enable_deterministic_inference": is_set})
        assert model.experts.narrowmm.experts.batch_invariant == is_set


def test_a_wrong_number_stops_the_load(monkeypatch):
    stock = storage.pack
    monkeypatch.setattr(storage, "pack", lambda w, out: stock(w, out=out)[0].data[:4096].zero_())
    with pytest.raises(RuntimeError, match="differs from plain PyTorch"):
        Model(checkpoint_of("mxfp4"))


def test_each_kind_of_call_is_warmed_up_while_loading():
    arguments = DEEPEP | {"chunked_prefill_size": 96}
    with (
        mock.patch.object(nm.MoE, "warmup", autospec=True, side_effect=nm.MoE.warmup) as warmup,
        mock.patch("sglang.srt.layers.deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM", True),
    ):
        Model(checkpoint_of("fp8_block"), {"moe_ep_size": 2}, arguments)
    calls = {
        (call.args[1], call.kwargs.get("masked", False), call.kwargs.get("quantized", False))
        for call in warmup.mock_calls
    }
    assert calls == {(96, False, False), (96, False, True), (256, True, False), (256, True, True)}


def test_torch_compile_leaves_the_call_as_it_is():
    checkpoint = checkpoint_of("gpt_oss_mxfp4")
    model, (x, ids, weights) = Model(checkpoint), inputs()
    choices = fused_moe.StandardTopKOutput(weights, ids.int(), None)
    sent = model.experts.dispatcher.dispatch(x, choices)
    core = torch.compile(model.experts.run_moe_core, backend="eager")
    assert_right(core(sent).hidden_states, checkpoint)


def test_a_version_with_other_seams_is_refused_at_start_up(monkeypatch):
    start()
    monkeypatch.setattr(fused_moe.FusedMoE, "run_moe_core", lambda self, tokens: None)
    with pytest.raises(RuntimeError, match=r"does not fit SGLang .*takes no dispatch_output"):
        start()
    monkeypatch.delattr(fused_moe.FusedMoE, "run_moe_core")
    with pytest.raises(RuntimeError, match=r"it has no .*run_moe_core.*tested with SGLang 0\.5"):
        start()


def test_an_untested_version_with_the_same_seams_is_served_with_a_warning(monkeypatch, log):
    assert _seams.version() in _seams.TESTED
    monkeypatch.setattr("sglang.__version__", "9.0.0")
    assert Model(checkpoint_of("bf16")).is_served
    assert "SGLang is 9.0.0; only 0.5.17 and 1.0.1 were tested" in log()[0]
