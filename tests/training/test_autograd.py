"""What PyTorch's users expect of a backward, and the error where there is none."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn import Parameter
from torch.utils.checkpoint import checkpoint

import narrowmm as nm
from checks import assert_rows_close, assert_same_bits
from gradient_checks import gradients
from narrowmm import stages
from narrowmm._functions.gradients import gemm, layer
from narrowmm.distributed import ExpertParallel, TensorParallel
from problems import NVFP4, Layer

E, H, I, T = 4, 128, 64, 9  # noqa: E741
ROUTING = nm.Routing("renormalize", top_k=2)


def randn(*shape):
    return (torch.randn(shape) / 8).bfloat16()


def experts():
    return randn(E, I, H), randn(E, I, H), randn(E, H, I)


def small_model():
    """A linear layer, then experts with a router and terms of their own."""
    linear = nm.Linear(nm.quantize(randn(H, H), "nvfp4"), act_format="nvfp4")
    moe = Layer("cpu", NVFP4, experts=E, hidden=H, intermediate=I, router=randn(E, H)).moe

    def model(x, addend):
        hidden = x.new_empty(len(x), 2, I)
        y = moe(linear(x), up_addend=addend, saved_intermediate=hidden)
        y += x
        return y, hidden

    return model, {"x": randn(T, H), "addend": randn(T, 2, I)}


def backward_gradients(call, inputs, like):
    leaves = {name: each.clone().requires_grad_() for name, each in inputs.items()}
    torch.autograd.backward(call(*leaves.values()), like)
    return {name: each.grad for name, each in leaves.items()}


WRAPPERS = {
    "checkpoint": lambda f: lambda *inputs: checkpoint(f, *inputs, use_reentrant=False),
    "reentrant": lambda f: lambda *inputs: checkpoint(f, *inputs, use_reentrant=True),
    "autocast": torch.autocast("cpu", torch.bfloat16),
    "compiled": lambda f: torch.compile(f, fullgraph=True, backend="aot_eager", dynamic=True),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrappers_change_no_gradient(wrap):
    model, inputs = small_model()
    want, like = gradients(model, inputs)
    for name, got in backward_gradients(wrap(model), inputs, like).items():
        assert_same_bits(got, want[name])


def test_a_tracked_call_writes_what_an_untracked_one_does():
    moe = nm.MoE(*experts(), routing=ROUTING)
    x, logits, padding = randn(T, H), torch.randn(T, E), torch.arange(T) == 2

    def written(logits):
        outputs = {name: torch.empty(T, 2, I) for name in ("saved_gate", "saved_up")}
        outputs |= {"chosen_ids": torch.empty(T, 2, dtype=torch.int32), "out": torch.empty(T, H)}
        outputs |= {"chosen_weights": torch.empty(T, 2), "saved_intermediate": torch.empty(T, 2, I)}
        assert moe(x, logits, padding=padding, **outputs) is outputs["out"]
        return outputs

    want, got = written(logits), written(logits.clone().requires_grad_())
    for name in want:
        assert_same_bits(got[name], want[name], name)
    assert all(got[name].requires_grad for name in ("out", "chosen_weights", "saved_intermediate"))
    with pytest.raises(ValueError, match=r"out has shape \[9, 64\]"):
        moe(x.requires_grad_(), logits, out=torch.empty(T, I))


def test_no_tokens():
    router = Parameter(randn(E, H))
    x = randn(0, H).requires_grad_()
    nm.MoE(*experts(), router=router, routing=ROUTING)(x).sum().backward()
    assert x.grad.shape == (0, H)
    assert router.grad.count_nonzero() == 0


def test_inference_never_comes_near(monkeypatch):
    for module in (gemm, layer):
        monkeypatch.setattr(module, "run", None)
    x, w = randn(T, H), randn(I, H)
    moe = nm.MoE(*experts(), router=randn(E, H), routing=ROUTING)
    for call in (moe, nm.Linear(w), lambda x: nm.gemm(x, w)):
        assert not call(x).requires_grad
        with torch.no_grad():
            assert not call(x.clone().requires_grad_()).requires_grad


def test_a_router_learns_after_a_copy_a_load_or_a_late_start():
    x, moe = randn(T, H), nm.MoE(*experts(), router=randn(E, H), routing=ROUTING)
    moe.router.requires_grad_()
    assert not moe.state_dict()["router"].requires_grad
    for each in (copy.deepcopy(moe), moe):
        router = each.router
        each.load_state_dict(moe.state_dict())
        each.half()(x.half()).square().sum().backward()
        assert each.router is router
        assert router.grad.count_nonzero() > 0


@pytest.mark.gpu
def test_a_router_moves_with_its_layer():
    router = Parameter(randn(E, H))
    moe = nm.MoE(*experts(), router=router, routing=ROUTING).cuda()
    assert moe.router is router
    assert router.is_cuda


def frozen_calls():
    gate, up, down = experts()
    logits, routing = torch.randn(T, E), {"routing": ROUTING}
    w, scale = nm.quantize(up[0], "nvfp4"), Parameter(torch.ones(I))
    return {
        "up": lambda x: nm.MoE(gate, Parameter(up), down, **routing)(x, logits),
        "down_bias": lambda x: nm.fused_moe(
            x, gate, up, down, logits, down_bias=Parameter(randn(E, H)), **routing
        ),
        "router": lambda x: nm.MoE(gate, up, down, router=Parameter(randn(E, H)) * 2, **routing)(x),
        "weight": nm.Linear(Parameter(up[0])),
        "bias": nm.Linear(w, scale, act_format="nvfp4"),
        "channel_scale": lambda x: nm.gemm(x, w, channel_scale=scale),
    }


@pytest.mark.parametrize("name", frozen_calls())
@pytest.mark.parametrize("learns_x", [False, True])
def test_a_frozen_tensor_that_requires_grad_is_named(name, learns_x):
    x = randn(T, H).requires_grad_(learns_x)
    loss = frozen_calls()[name](x).sum() + x.sum()
    with pytest.raises(RuntimeError, match=f"no backward for {name}, which it holds frozen"):
        loss.backward(inputs=[x] if learns_x else None)


def test_a_module_built_without_grad_is_frozen_on_purpose():
    w, x = Parameter(randn(I, H)), randn(T, H).requires_grad_()
    with torch.no_grad():
        linear = nm.Linear(w)
    linear(x).sum().backward()
    assert_rows_close(x.grad, w.detach().double().sum(0).expand(T, H), 1e-2)


def test_calls_without_a_backward_say_so():
    gate, up, down = experts()
    moe, x = nm.MoE(gate, up, down, routing=ROUTING), randn(T, H).requires_grad_()
    rows = torch.tensor([2, 3, 0, 4], dtype=torch.int32)
    for y in (
        nm.grouped_gemm(x, up, rows),
        moe(x.expand(E, T, H), rows=rows),
        stages.experts(moe, x, torch.randn(T, E)).rows,
    ):
        with pytest.raises(RuntimeError, match="no backward for this call"):
            y.sum().backward()


@pytest.mark.parametrize("kind", [TensorParallel, ExpertParallel])
def test_a_parallel_layer_gives_no_partial_gradient(kind):
    shared = nm.MoE(*(w[:1] for w in experts()))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        parallel = kind(nm.MoE(*experts(), routing=ROUTING))
        parallel.shared = shared  # which has a backward, and so would hide the other's loss
        y = parallel(randn(T, H).requires_grad_(), torch.randn(T, E))
    finally:
        dist.destroy_process_group()
    with pytest.raises(RuntimeError, match="no backward for this call"):
        y.sum().backward()


def test_a_second_derivative_is_refused():
    x = randn(T, H).requires_grad_()
    y = nm.MoE(*experts(), routing=ROUTING)(x, torch.randn(T, E))
    (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        first.sum().backward()
