"""The gradients of a layer and of routing, against float64 autograd on the dequantised weights."""

from functools import partial

import pytest
import torch

import narrowmm as nm
import oracle
from checks import assert_rows_close, assert_same_bits, capture
from gradient_checks import assert_gradients_close, gradients
from narrowmm._functions.activation import KINDS
from narrowmm._functions.gradients import layer as layer_gradients
from narrowmm._functions.routing import METHODS
from narrowmm._native.call import run
from problems import ALL_PAIRS, BF16, FP8_BLOCK, MXFP4, NVFP4, Layer, Pair, random_weights

SMALL = {"experts": 6, "hidden": 256, "intermediate": 128, "top_k": 3}
gpu = pytest.mark.gpu


def reference(layer, x, ids, weights, **more):
    options = {name: value for name, value in layer.options.items() if name != "num_experts"}
    options |= {"activation": layer.activation, "act_format": layer.pair.act_format}
    return oracle.differentiable_moe(x, *layer.matrices, ids, weights, **options, **more)


def check(layer, count=19, addends=()):
    """From ids and weights, to the output and the activation's results."""
    __tracebackhide__ = True
    x, choices = layer.tokens(count), layer.route(layer.logits(count))
    ids = choices["ids"]
    slots = (count, ids.shape[1] + layer.options.get("shared_experts", 0), layer.intermediate)
    seen = []

    def call(**inputs):
        seen.append(x.new_empty(slots))
        return layer.moe(**inputs, ids=ids, saved_intermediate=seen[-1]), seen[-1]

    def wanted(**inputs):
        return reference(layer, **inputs, ids=ids, intermediate=seen[0].detach())

    more = {name: torch.randn(slots, device=x.device).to(x.dtype) for name in addends}
    return assert_gradients_close(call, wanted, x=x, weights=choices["weights"], **more)


@pytest.mark.parametrize("pair", ALL_PAIRS, ids=str)
def test_every_pair_of_formats(pair):
    check(Layer("cpu", pair, **SMALL))


@gpu
@pytest.mark.parametrize(("pair", "count"), [(NVFP4, 700), (FP8_BLOCK, 19)])
def test_formats_on_the_gpu(pair, count):
    check(Layer("cuda", pair, **SMALL), count, ["gate_addend", "up_addend"])


@pytest.mark.parametrize(
    ("device", "name"),
    [("cpu", name) for name in KINDS if name != "none"]
    + [pytest.param("cuda", name, marks=gpu) for name in ("swiglu", "situ", "gelu")],
)
def test_every_activation_with_its_addends(device, name):
    kind = KINDS[name]
    sizes = [(128, 256), (128, 256), (256, 128)]
    matrices = [random_weights(6, *size, format="nvfp4", device=device) for size in sizes]
    numbers = {"alpha": torch.rand(6, device=device) + 1, "beta": 1.0, "limit": 1.5}
    layer = Layer(
        device,
        NVFP4,
        top_k=3,
        activation=name,
        matrices=matrices if kind.gated else [None, *matrices[1:]],
        **{constant: numbers[constant] for constant in kind.constants},
    )
    check(layer, addends=["gate_addend", "up_addend"][not kind.gated :])


OPTIONS = {
    "biases": {"biases": True, "output_scale": 2.5},
    "shared": {"shared_experts": 2, "output_scale": 0.5, "top_k": 2},
    "on input": {"scale_on_input": True, "biases": True, "shared_experts": 1, "output_scale": 2.0},
    "a rank's share": {"num_experts": 16, "expert_offset": 4},
    "odd sizes": {"hidden": 147, "intermediate": 77},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(device, options):
    scale = torch.rand(6, device=device) + 0.5
    check(Layer(device, BF16, **SMALL | options, expert_scale=scale))


def test_gate_and_up_as_alternate_rows_of_one_matrix(device):
    both = random_weights(6, 2 * 144, 256, format="fp8_row", device=device)
    down = random_weights(6, 256, 144, format="fp8_row", device=device)
    shuffled = nm.layouts.convert(both, shuffle=32)  # one GEMM then computes both halves
    halves = [shuffled[:, 1::2], shuffled[:, 0::2]]
    matrices = [both[:, 1::2], both[:, 0::2], down]
    layer = Layer(device, Pair("bf16", "fp8_row"), top_k=3, matrices=matrices)
    layer.moe = partial(nm.fused_moe, gate=halves[0], up=halves[1], down=down)
    check(layer, addends=["up_addend"])


def test_a_weight_on_rounded_input():
    check(Layer("cpu", Pair("nvfp4", "nvfp4"), **SMALL, scale_on_input=True))


@pytest.mark.parametrize("slab_bytes", [1, 5 << 17])
def test_slabs_change_nothing(device, monkeypatch, slab_bytes):
    def in_small_slabs(function, arguments, *rest, **more):
        small = {"slab_bytes": slab_bytes} if function == "moe_backward" else {}
        return run(function, arguments | small, *rest, **more)

    monkeypatch.setattr(layer_gradients, "run", in_small_slabs)
    layer = Layer(device, NVFP4, experts=11, hidden=384, intermediate=128, top_k=3)
    for count in (1, 40):  # the first leaves slabs with no rows
        check(layer, count)


@gpu
def test_many_experts_in_default_slabs():
    check(Layer("cuda", MXFP4, experts=300, hidden=320, intermediate=320, top_k=4), 2000)


@pytest.mark.parametrize("method", METHODS)
def test_every_routing_method(device, method):
    options = {"top_k": 1 if method == "llama4" else 4, "scale": 2.5}
    if method == "deepseek_v3":
        options |= {"groups": 4, "top_groups": 2, "bias": torch.randn(72, device=device) / 8}
    routing = nm.Routing(method, **options)
    inputs = {"logits": torch.randn(37, 72, device=device) * 2}
    got, like = gradients(lambda logits: nm.route(logits, routing)[1], inputs)
    want, _ = gradients(lambda logits: oracle.route(logits, method, **options)[1], inputs, like)
    assert_rows_close(got["logits"], want["logits"], 1e-4)


def test_masked_logits_get_zeros():
    logits = torch.randn(5, 8).index_fill(1, torch.arange(3, 8), -torch.inf)
    for method in ("softmax", "renormalize", "sigmoid_renormalize", "sqrtsoftplus"):
        routing = nm.Routing(method, top_k=4)
        got, _ = gradients(lambda logits: nm.route(logits, routing)[1], {"logits": logits})  # noqa: B023
        assert got["logits"][:, 3:].count_nonzero() == 0
        assert got["logits"][:, :3].isfinite().all()


def routed_reference(layer, x, logits):
    return reference(layer, x, *oracle.route(logits, **layer.route_arguments))[0]


@pytest.mark.parametrize("method", METHODS)
def test_from_logits(method):
    layer = Layer("cpu", NVFP4, **SMALL | {"top_k": 1 if method == "llama4" else 3}, method=method)
    assert_gradients_close(
        layer.moe,
        lambda x, logits: routed_reference(layer, x, logits),
        x=layer.tokens(19),
        logits=layer.logits(19),
    )


@pytest.mark.parametrize("learns_x", [False, True])
def test_a_trainable_router(device, learns_x):
    layer = Layer(device, NVFP4, **SMALL)
    routing, tokens = layer.moe.routing, layer.tokens(64)

    def call(router, router_bias, x=tokens):
        return nm.MoE(*layer.matrices, router=router, router_bias=router_bias, routing=routing)(x)

    def wanted(router, router_bias, x=tokens):
        return routed_reference(layer, x.double(), x.double() @ router.T + router_bias)

    inputs = {"router": torch.randn(6, 256) / 16, "router_bias": torch.randn(6) / 4}
    inputs = {name: each.to(device) for name, each in inputs.items()}
    assert_gradients_close(call, wanted, **inputs, **{"x": tokens} if learns_x else {})


def test_padded_tokens_get_zeros_whatever_they_hold(device):
    router = (torch.randn(5, 256, device=device) / 16).requires_grad_()
    layer = Layer(device, BF16, **SMALL, shared_experts=1, router=router)
    padding = torch.arange(19, device=device) % 3 == 0
    x, gradient = (layer.tokens(19).masked_fill(padding[:, None], torch.nan) for _ in range(2))
    real = x[~padding].requires_grad_()
    want = torch.autograd.grad(layer.moe(real), (real, router), gradient[~padding])
    x.requires_grad_()
    got = torch.autograd.grad(layer.moe(x, padding=padding), (x, router), gradient)
    assert got[0][padding].count_nonzero() == 0
    assert_rows_close(got[0][~padding], want[0], 1e-2)
    assert_rows_close(got[1], want[1], 1e-2)


def test_fewer_columns_out_and_tokens_in_batches():
    layer = Layer("cpu", NVFP4, **SMALL)
    options = {"routing": layer.moe.routing, "out_features": 200, "out_dtype": torch.float32}

    def wanted(x, logits):
        y = routed_reference(layer, x.flatten(0, 1), logits.flatten(0, 1))
        return y[:, :200].unflatten(0, (2, 9))

    assert_gradients_close(
        lambda x, logits: nm.fused_moe(x, *layer.matrices, logits, **options),
        wanted,
        x=layer.tokens(18).unflatten(0, (2, 9)),
        logits=layer.logits(18).unflatten(0, (2, 9)).bfloat16(),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_block_with_latent_projections_and_a_shared_expert(dtype):
    layer = Layer("cpu", NVFP4, **SMALL)
    shared = Layer("cpu", NVFP4, experts=1, hidden=192, intermediate=64, top_k=1)
    into, out_of = (
        random_weights(*size, format="nvfp4", device="cpu") for size in ((256, 192), (192, 256))
    )
    block = nm.MoE(
        *layer.matrices,
        routing=layer.moe.routing,
        latent_in=nm.Linear(into),
        latent_out=nm.Linear(out_of),
        shared=shared.moe,
    )

    def wanted(x, logits):
        routed = routed_reference(layer, x @ oracle.values(into).T, logits)
        return routed @ oracle.values(out_of).T + routed_reference(shared, x, logits[:, :1])

    assert_gradients_close(block, wanted, x=shared.tokens(19).to(dtype), logits=layer.logits(19))


def test_reruns_give_the_same_bits(device):
    layer = Layer(device, NVFP4, **SMALL)
    count = 19 if device == "cpu" else 700
    inputs = {"x": layer.tokens(count), "logits": layer.logits(count)}
    first, like = gradients(layer.moe, inputs)
    for _ in range(3):
        for name, again in gradients(layer.moe, inputs, like)[0].items():
            assert_same_bits(again, first[name])


@gpu
def test_a_graph_can_hold_both_passes():
    """A capture fails if anything waits for the device."""
    layer = Layer("cuda", NVFP4, **SMALL)
    inputs = {"x": layer.tokens(700), "logits": layer.logits(700)}
    _, like = gradients(layer.moe, inputs)
    graph, got = capture(lambda: gradients(layer.moe, inputs, like)[0])
    inputs["logits"].copy_(layer.logits(700))
    graph.replay()
    for name, want in gradients(layer.moe, inputs, like)[0].items():
        assert_same_bits(got[name], want)
