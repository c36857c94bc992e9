"""Loading, casting, tracing and warming a module keep its numbers right."""

import math

import pytest
import torch

import narrowmm as nm
from checks import assert_same_bits

E, H, T = 2, 128, 4


def randn(*shape, device="cpu"):
    return (torch.randn(shape, device=device) / 4).bfloat16()


def experts(format, device="cpu"):
    given = [randn(E, H, H, device=device) for _ in range(3)]
    return given if format == "bf16" else [nm.quantize(w, format) for w in given]


def routed(matrices, device="cpu", **options):
    routing = nm.Routing("deepseek_v3", top_k=2, bias=torch.rand(E, device=device))
    return nm.MoE(*matrices, router=torch.randn(E, H, device=device), routing=routing, **options)


@pytest.fixture
def default_fp16():
    torch.set_default_dtype(torch.float16)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", ["input_scale", "intermediate_scale"])
@pytest.mark.parametrize("bad", [0.0, -1.0, math.nan, math.inf, 1e-42, 1e39])
def test_a_scale_that_cannot_work_is_refused(name, bad):
    matrices, x = experts("fp8"), randn(T, H)
    layer = routed(matrices, act_format="fp8", **{name: 0.01})
    linear = nm.Linear(matrices[0][0], act_format="fp8", input_scale=0.01)
    want, tensor = layer(x), torch.tensor(bad, dtype=torch.float64).float()
    for value in (bad, tensor):
        with pytest.raises(ValueError, match=f"MoE: {name}"):
            routed(matrices, act_format="fp8", **{name: value})
        with pytest.raises(ValueError, match=f"load_weights: {name}"):
            layer.load_weights(*experts("fp8"), **{name: value})
        with pytest.raises(ValueError, match=f"fused_moe: {name}"):
            nm.fused_moe(x, *matrices, x[:, :E], act_format="fp8", **{name: value})
        with pytest.raises(ValueError, match="Linear: input_scale"):
            nm.Linear(matrices[0][0], act_format="fp8", input_scale=value)
        with pytest.raises(ValueError, match="load_weights: input_scale"):
            linear.load_weights(input_scale=value)
    state = {key: value.clone() for key, value in layer.state_dict().items()}
    state[name].view(-1)[-1] = tensor
    for assign in (False, True):
        with pytest.raises(RuntimeError, match=f"load_state_dict: {name}"):
            layer.load_state_dict(state, assign=assign)
    assert_same_bits(layer(x), want)


@pytest.mark.parametrize("form", [float, torch.tensor, lambda number: torch.tensor([number])])
def test_a_number_serves_for_some_experts(form, device):
    options = {"act_format": "fp8", "input_scale": 1.0, "intermediate_scale": 1.0}
    layer = routed(experts("fp8", device), device, **options)
    layer.load_weights(input_scale=form(0.25), intermediate_scale=form(0.5), experts=[1])
    assert (layer.input_scale.item(), layer.intermediate_scale.tolist()) == (0.25, [1.0, 0.5])


@pytest.mark.usefixtures("default_fp16")
@pytest.mark.parametrize("first", [lambda: 1.0, lambda: torch.ones(E)])
def test_scales_are_fp32_under_any_default_type(first):
    layer = routed(experts("fp8"), act_format="fp8", intermediate_scale=first())
    layer.load_weights(intermediate_scale=1e-8)
    assert_same_bits(layer.intermediate_scale, torch.full((E,), 1e-8, dtype=torch.float32))


def test_autocast_changes_no_logit(device):
    layer, x = routed(experts("bf16", device), device), randn(T, H, device=device)
    want = layer(x), layer.router_logits(x)
    torch.testing.assert_close(
        want[1].double(), x.double() @ layer.router.double().T, atol=1e-4, rtol=0
    )
    with torch.autocast(device, torch.bfloat16):
        assert_same_bits(layer(x), want[0])
        assert_same_bits(layer.router_logits(x), want[1])
        torch.testing.assert_close(layer.router_logits(x.float()), want[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "int4"])
def test_no_cast_touches_anything_but_16_bit_weights(format):
    options = {"act_format": "fp8", "input_scale": 1e-8} if format == "fp8" else {}
    layer = routed(
        experts(format), down_bias=torch.randn(E, H), expert_map=torch.arange(E), **options
    )
    model = torch.nn.Sequential(nm.Linear(experts(format)[0][0], torch.randn(H)), layer)
    want = {key: value.clone() for key, value in model.state_dict().items()}
    model.type(torch.bfloat16).half().to(torch.float64).type(torch.int8).float()
    for key, value in model.state_dict().items():
        assert_same_bits(value, want[key], key)


def test_a_cast_of_16_bit_weights_spares_the_router():
    layer = routed(experts("bf16")).type(torch.float16)
    assert (layer.up.dtype, layer.router.dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize("way", ["to_empty", "assign", "copy", "by expert"])
@pytest.mark.parametrize("wide", range(3))
def test_values_choose_the_layout_of_a_layer_from_meta(way, wide, device):
    matrices, x = experts("mxfp4", device), randn(T, H, device=device)
    matrices[wide].scales[1, :, 0] -= 17
    chosen = {"ids": torch.arange(E, device=device).repeat(T, 1), "weights": x.new_ones(T, E)}
    want = nm.MoE(*matrices, act_format="fp8_row")
    layer = nm.MoE(*experts("mxfp4", "meta"), act_format="fp8_row")
    if way in ("to_empty", "by expert"):
        layer.to_empty(device=device)
    if way == "by expert":
        for expert in range(E):
            layer.load_weights(*(w[[expert]] for w in matrices), experts=[expert])
    else:
        layer.load_state_dict(want.state_dict(), assign=way == "assign")
    assert_same_bits(layer(x, **chosen), want(x, **chosen))


def test_a_layer_on_meta_does_not_drop_what_it_is_given():
    with pytest.raises(ValueError, match="to_empty"):
        nm.MoE(*experts("bf16", "meta")).load_weights(*experts("bf16"))


def test_int4_scales_of_another_type_load_exactly_or_not_at_all():
    q, x = nm.quantize(randn(H, H), "int4"), randn(T, H)
    exact, fine = (
        nm.QTensor("int4", q.data, s) for s in (q.scales.float(), q.scales.float() * 1.001)
    )
    zero_points = torch.randint(-8, 8, q.scales.shape, dtype=torch.int8)
    shifted = nm.QTensor("int4", q.data, q.scales, zero_points=zero_points)
    linear = nm.Linear(nm.quantize(randn(H, H), "int4"))
    linear.load_state_dict(nm.Linear(exact).state_dict())
    for other in map(nm.Linear, (fine, shifted)):
        with pytest.raises(RuntimeError, match="weight is format=int4"):
            linear.load_state_dict(other.state_dict(), strict=False)
        assert_same_bits(linear(x), nm.Linear(q)(x))
        blank = nm.Linear(q.to("meta")).to_empty(device="cpu")
        blank.load_state_dict(other.state_dict())
        assert_same_bits(blank(x), other(x))


TRACERS = {
    "export": lambda module, x: torch.export.export(
        module, (x,), dynamic_shapes=[{1: torch.export.Dim("tokens")}]
    ).module(),
    "strict export": lambda module, x: torch.export.export(module, (x,), strict=True).module(),
    "compile": lambda module, x: torch.compile(module, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.slow
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS.keys())
def test_tracing_as_the_first_call(trace):
    def linear(format, act_format, **options):
        return nm.Linear(experts(format)[0][0], randn(H), act_format=act_format, **options)

    w13, _, down = experts("fp8")
    model = torch.nn.Sequential(
        linear("fp8", "fp8"),
        linear("fp8_block", "fp8_group"),
        linear("nvfp4", "nvfp4", input_scale=0.01),
        routed([w13[:, :64], w13[:, 64:], down[..., :64]], act_format="fp8"),
        routed(experts("nvfp4"), shared=nm.MoE(*(w[:1] for w in experts("bf16")))),
    )
    x = randn(1, T, H)
    assert_same_bits(trace(model, x)(x), model(x))


def test_a_layer_with_routing_takes_its_own_top_k():
    layer = routed(experts("bf16"))
    layer.warmup(T, top_k=2)
    assert layer.workspace_bytes(T, top_k=2) == layer.workspace_bytes(T)
    with pytest.raises(ValueError, match="top_k is 1, expected the routing's, 2"):
        layer.warmup(T, top_k=1)


def test_sizes_past_a_limit_are_refused_before_memory_is_taken():
    matrices, x = experts("fp8"), randn(1, 1, H).expand(2, 2**30, H)
    block = routed(matrices, shared=nm.MoE(*(w[:1] for w in matrices)))
    for module in (routed(matrices), block, nm.Linear(matrices[0][0], act_format="fp8")):
        with pytest.raises(ValueError, match="x "):
            module(x)
    with pytest.raises(ValueError, match="experts is"):
        block.load_weights(experts=range(10**12))
    with pytest.raises(ValueError, match=r"top_k|ids"):
        nm.MoE(*matrices).warmup(T, top_k=10**9)
    one = x[0, 0, 0]
    with pytest.raises(ValueError, match=r"Linear: weight has shape .* columns"):
        nm.Linear(one.expand(2**20, 2**20))
    with pytest.raises(ValueError, match=r"MoE: gate has shape .* 4096 experts"):
        nm.MoE(*[one.expand(10**5, 4096, 4096)] * 3)
    with pytest.raises(ValueError, match="route: the number of experts"):
        nm.route(one.expand(2**20, 2**20), nm.Routing("softmax", top_k=1))
    ids = one.int().expand(64, 2**24)
    with pytest.raises(ValueError, match="experts: top_k"):
        nm.stages.experts(nm.MoE(*matrices), x[0, :64], ids=ids, weights=one.expand(ids.shape))


def test_a_workspace_can_be_sized_for_addends(device):
    layer, x = routed(experts("bf16", device), device), randn(T, H, device=device)
    addend = randn(T, 2, H, device=device)
    size = layer.workspace_bytes(T, up_addend=addend.to("meta"))
    layer.warmup(T, up_addend=addend.to("meta"))
    y = layer(x, up_addend=addend, workspace=x.new_empty(size, dtype=torch.uint8))
    assert_same_bits(y, layer(x, up_addend=addend))
    assert not torch.equal(y, layer(x))
