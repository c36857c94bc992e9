"""narrowmm computes a router's logits itself, where vLLM would in a launch of its own."""

from types import SimpleNamespace

import pytest
import torch
from stored_experts import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    Checkpoint,
    assert_near,
    inputs,
    memory_of,
    renormalized,
)
from vllm_layers import RELOADS, Loaded, Model, needs_cuda_platform, world

from narrowmm._serving import experts

pytestmark = needs_cuda_platform


def new_gate(own_class=False, **options):
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

    kind = type("OwnGate", (GateLinear,), {}) if own_class else GateLinear
    with world(Loaded(None).config):
        return kind(HIDDEN, EXPERTS, **{"bias": True, "params_dtype": torch.bfloat16} | options)


def load_gate(gate):
    for parameter in (gate.weight, gate.bias):
        parameter.weight_loader(parameter, torch.randn(parameter.shape) / 8)


class Gated(Model):
    def load_weights(self, checkpoint):
        super().load_weights(checkpoint)
        load_gate(self.experts._modules["gate"])


def assert_routes_by(gate, got, checkpoint):
    x, _ = inputs()
    logits = x.float() @ gate.weight.float().T + gate.bias
    logits = logits.to(gate.out_dtype or x.dtype).float()
    assert_near(got, checkpoint.output(x, *renormalized(logits)), checkpoint.scheme)


@pytest.mark.parametrize("mode", RELOADS)
def test_the_runners_gate_is_read_in_place_and_not_run(mode, monkeypatch):
    checkpoint, gate, (x, _) = Checkpoint("modelopt_nvfp4"), new_gate(), inputs()
    model = Gated(checkpoint, gate=gate)
    monkeypatch.setattr(type(gate.quant_method), "apply", None)
    assert_routes_by(gate, model(x, x), checkpoint)
    moe = model.layer.quant_method.experts.on(model.layer, None)
    model.reload(checkpoint, mode)
    assert moe.router.untyped_storage().data_ptr() in memory_of(model)
    assert_routes_by(gate, moe(x), checkpoint)  # as a captured graph would
    assert_routes_by(gate, model(x, x), checkpoint)


def test_many_tokens_get_their_logits_from_pytorch(monkeypatch):
    checkpoint, gate, (x, _) = Checkpoint("bf16"), new_gate(), inputs()
    model = Gated(checkpoint, gate=gate)
    served = model.layer.quant_method.experts
    monkeypatch.setattr(experts, "MANY_TOKENS", len(x))
    assert served.logits_ahead(x[1:]) is None
    assert served.logits_ahead(x).shape == (len(x), EXPERTS)
    assert_routes_by(gate, model(x, x), checkpoint)
    monkeypatch.setattr(served, "batch_invariant", True)
    assert served.logits_ahead(x) is None


@pytest.mark.parametrize(
    ("flag", "options"),
    [
        ({"gate": False}, {}),
        ({"route_in_kernel": False}, {}),
        (True, {"own_class": True}),
        (True, {"params_dtype": torch.float32, "out_dtype": torch.float32}),
    ],
)
def test_other_gates_stay_with_vllm(flag, options):
    gate = new_gate(**options)
    model = Gated(Checkpoint("bf16"), flag, gate=gate)
    assert model.experts.gate is gate and model.layer.quant_method.experts.router is None


def test_wrong_logits_stop_the_start(monkeypatch):
    stock = experts.MoE.router_logits
    monkeypatch.setattr(experts.MoE, "router_logits", lambda moe, x: stock(moe, x).flip(1))
    with pytest.raises(RuntimeError, match=r"the router of .* differs from plain PyTorch"):
        Gated(Checkpoint("bf16"), gate=new_gate())


def test_the_traced_block_of_gpt_oss_has_no_gate():
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.models.gpt_oss import MLPBlock

    model, graphs = Loaded(True), []
    sizes = SimpleNamespace(num_local_experts=EXPERTS, num_experts_per_tok=TOP_K)
    sizes.hidden_size = sizes.intermediate_size = HIDDEN
    config = SimpleNamespace(**vars(model.config))
    config.model_config = SimpleNamespace(hf_config=sizes)
    with world(model.config) as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.bfloat16)
        block = model.block = MLPBlock(config, 0)
        model.load_weights = lambda _: [each.data.normal_(0, 0.1) for each in block.parameters()]
        gate = block.router
        model.load(None)
    x, _ = inputs()
    with torch.inference_mode(), set_forward_context(None, model.config, num_tokens=len(x)):
        with torch._dynamo.config.patch(disable=False):
            got = torch.compile(block, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)(
                x
            )
        moe = block.experts.routed_experts.quant_method.experts.on(
            block.experts.routed_experts, None
        )
        want = moe(x, x.float() @ gate.weight.float().T + gate.bias)
    assert_near(got, want.float(), "bf16")
    assert "linear" not in graphs[0].code and "moe_forward" in graphs[0].code
