"""Low-rank terms on a layer, against float64 autograd on weights that have them added."""

import pytest
import torch
from torch.nn.functional import pad

import narrowmm as nm
from checks import assert_rows_close, assert_same_bits
from oracle.formats import values
from oracle.layer import activate

E, H, WIDTH, RANK = 6, 128, 64, 3
SHAPES = {"gate": (WIDTH, H), "up": (WIDTH, H), "down": (H, WIDTH)}


def problem(device, tokens=21, roles=tuple(SHAPES), dtype=torch.bfloat16, **options):
    """Expert 1 gets no token, and one choice is of no expert."""
    drawn = {role: torch.randn(E, n, k, device=device) / k**0.5 for role, (n, k) in SHAPES.items()}
    stored = {role: nm.quantize(w, "nvfp4") for role, w in drawn.items()}
    if "activation" in options:
        stored["gate"] = None
    layer = nm.MoE(**stored, **options)
    scores = torch.rand(tokens, layer.num_experts, device=device)
    scores[:, 1] = -1
    ids = scores.topk(2).indices
    ids[:1, 1] = -1
    x, weights = torch.randn(tokens, H, device=device).to(dtype), 0.2 + torch.rand_like(ids.float())
    terms = {
        role: tuple(
            (torch.randn(E, n, k, device=device) / k**0.5).requires_grad_()
            for n, k in ((RANK, SHAPES[role][1]), (SHAPES[role][0], RANK))
        )
        for role in roles
    }
    return layer, stored, (x.requires_grad_(), ids, weights.requires_grad_()), terms


def reference(stored, x, ids, weights, terms, options):
    merged = {role: values(w) for role, w in stored.items() if w is not None}
    merged |= {role: merged[role] + b.double() @ a.double() for role, (a, b) in terms.items()}
    shared = options.get("shared_experts", 0)
    local = ids - options.get("expert_offset", 0)
    here = pad((local >= 0) & (local < E - shared), (0, shared), value=True)
    local = pad(local.clamp(0, E - 1), (0, shared), value=E - 1)
    weights = pad(weights.double(), (0, shared), value=1)
    after = pad(torch.full_like(ids, options.get("output_scale", 1)), (0, shared), value=1) * here
    if "expert_scale" in options:
        after = after * options["expert_scale"][local]
    rows = x.double()[:, None].expand(*local.shape, H)
    if options.get("scale_on_input"):
        rows = rows * weights[..., None]
    else:
        after = after * weights

    def project(role, inputs):
        return (merged[role][local] @ inputs[..., None])[..., 0] if role in merged else None

    inner = activate(
        options.get("activation", "swiglu"), project("gate", rows), project("up", rows)
    )
    return (project("down", inner) * after[..., None]).sum(1)


def with_gradients(y, inputs, terms, towards=0):
    """Each expert's gradient is one row, and so are the routing weights'."""
    factors = [factor for term in terms.values() for factor in term]
    direction = torch.randn(y.shape, generator=torch.Generator().manual_seed(3))
    direction = (direction.to(y.device) + towards).bfloat16()
    dx, dw, *rest = torch.autograd.grad(y, [inputs[0], inputs[2], *factors], direction.to(y))
    return [y.detach(), dx, dw.view(1, -1), *(each.flatten(1) for each in rest)]


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ({}, {}),
        ({"tokens": 1}, {}),
        ({"tokens": 400}, {}),
        ({"dtype": torch.float16}, {}),
        ({"roles": ["gate"]}, {}),
        ({"roles": ["down"]}, {}),
        ({"roles": ["up", "down"]}, {"activation": "gelu"}),
        ({}, {"scale_on_input": True}),
        ({}, {"shared_experts": 1, "output_scale": 3, "expert_scale": True}),
        ({}, {"num_experts": 9, "expert_offset": 2}),
    ],
    ids=str,
)
def test_results_and_gradients(device, case, options):
    if "expert_scale" in options:
        options = options | {"expert_scale": 0.5 + torch.rand(E, device=device)}
    layer, stored, inputs, terms = problem(device, **case, **options)
    exact = reference(stored, *inputs, terms, options)
    # A lone token's weight has one sum for a gradient, which a random direction can cancel.
    towards = exact.detach().sign()
    ours, again = (
        with_gradients(nm.lora.run(layer, *inputs, **terms), inputs, terms, towards)
        for _ in range(2)
    )
    wanted = with_gradients(exact, inputs, terms, towards)
    for number, (got, repeated, want) in enumerate(zip(ours, again, wanted, strict=True)):
        assert_rows_close(got, want, 2e-2, f"tensor {number}")
        assert_same_bits(repeated, got)


def test_compiling_changes_no_gradient():
    layer, _, inputs, terms = problem("cpu", roles=["up", "down"])
    compiled = torch.compile(nm.lora.run, backend="aot_eager", fullgraph=True)
    got, wanted = (
        with_gradients(run(layer, *inputs, **terms), inputs, terms)
        for run in (compiled, nm.lora.run)
    )
    for each, want in zip(got, wanted, strict=True):
        assert_same_bits(each, want)


def test_no_tokens():
    layer, _, inputs, terms = problem("cpu", tokens=0)
    y = nm.lora.run(layer, *inputs, **terms)
    assert y.shape == (0, H)
    assert not torch.autograd.grad(y.sum(), terms["down"][1])[0].any()


def test_factors_that_do_not_fit_are_refused():
    layer, _, inputs, terms = problem("cpu", activation="gelu")
    a, b = terms["up"]
    for given, message in (
        ({"gate": (a, b)}, "the layer has no gate"),
        ({"up": (a[1:], b)}, r"up's a has shape \[5, 3, 128\], expected \[6, 3, 128\]"),
        ({"up": (a, b.mT)}, r"up's b has shape \[6, 3, 64\], expected \[6, 64, 3\]"),
        ({"down": (a.to("meta"), b)}, "down's a is on meta"),
    ):
        with pytest.raises(ValueError, match=message):
            nm.lora.run(layer, *inputs, **given)
    with pytest.raises(TypeError, match=r"up is a Tensor, expected \(a, b\)"):
        nm.lora.run(layer, *inputs, up=a)
