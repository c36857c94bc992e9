"""Activations, value by value against the float64 oracle."""

import math

import pytest
import torch

import narrowmm as nm
import oracle
from checks import LAYER_BOUND, assert_rows_close
from narrowmm._functions.activation import KINDS

GATED = [name for name, kind in KINDS.items() if kind.gated]
CASES = [
    *((name, {}) for name in KINDS),
    ("swiglu", {"alpha": 1.702, "beta": 1.0, "limit": 7.0}),
    ("situ", {"alpha": 4.0}),
    ("situ", {"alpha": 4.0, "limit": 25.0}),
    ("swiglu_step", {"limit": 0.75}),
]


def on_pairs(gate, up, activation, device, **options):
    """The activation of each gate with each up. They enter as biases, so they are exact."""
    gate, up = (values.to(device) for values in torch.cartesian_prod(gate, up).T.contiguous())
    w = torch.zeros(len(up), 64, dtype=torch.bfloat16, device=device)
    if activation.gated:
        options.update(gate=w, gate_bias=gate)
    out = nm.gemm(w[:1], w, bias=up, activation=activation, out_dtype=torch.float32, **options)
    return gate.cpu().double(), up.cpu().double(), out[0].cpu().double()


@pytest.mark.parametrize(("name", "constants"), CASES, ids=str)
def test_an_activation_follows_its_formula(device, name, constants):
    sizes = torch.cat([torch.logspace(-6, 3, 28), torch.tensor([0.99, 1.01, 6.2, 6.3])])
    values = torch.cat([sizes, -sizes])
    gate, up, got = on_pairs(values, values, nm.Activation(name, **constants), device)
    want = oracle.activate(name, gate, up, **constants)
    # The left tail of GELU is a difference of numbers near 1, so its error follows the inputs.
    tail = 3e-7 * up.abs() * (gate.abs() if name in GATED else 1) if "ge" in name else 1e-30
    assert ((got - want).abs() <= 2e-5 * want.abs() + tail).all()


def test_swiglu_step_clamps_after_the_silu(device):
    activation = nm.Activation("swiglu_step", limit=1.0)
    got = on_pairs(torch.tensor([1.25, 5.0]), torch.tensor([-3.0]), activation, device)[2]
    assert got.tolist() == pytest.approx([-0.971625, -1.0], rel=1e-5)


@pytest.mark.parametrize("name", GATED)
def test_an_activation_without_a_limit_makes_nothing_finite(device, name):
    """A tensor for the limit takes a GPU off its plainest epilogue."""
    odd = torch.tensor([math.inf, -math.inf, math.nan])
    unlimited = torch.full((1,), torch.finfo(torch.float32).max, device=device)
    for activation in (nm.Activation(name), nm.Activation(name, limit=unlimited)):
        assert not on_pairs(torch.tensor([0.5]), odd, activation, device)[2].isfinite().any()
        assert on_pairs(odd[2:], torch.tensor([0.5]), activation, device)[2].isnan().all()


@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize(
    ("name", "constants"),
    [
        ("situ", {"alpha": [4, 0.5, 1], "limit": [25, 1, 0.3]}),
        ("swiglu_step", {"limit": [7, 1, 0.3]}),
    ],
    ids=["situ", "swiglu_step"],
)
def test_a_layer_takes_constants_for_each_expert(device, name, constants, tokens):
    constants = {key: torch.tensor(values) for key, values in constants.items()}
    gate, up, down = torch.randn(3, 3, 128, 128).bfloat16() / 6
    x, logits = torch.randn(tokens, 128).bfloat16(), torch.randn(tokens, 3)
    choices = oracle.route(logits, "renormalize", 2)
    want = oracle.moe(x, gate, up, down, *choices, activation=name, **constants)
    layer = nm.MoE(
        *(w.to(device) for w in (gate, up, down)),
        routing=nm.Routing("renormalize", top_k=2),
        activation=nm.Activation(name, **{key: t.to(device) for key, t in constants.items()}),
    )
    assert_rows_close(layer(x.to(device), logits.to(device)).cpu(), want, LAYER_BOUND)


@pytest.mark.parametrize(
    ("name", "constants", "message"),
    [
        ("situ", {"beta": 4.0}, "beta has no effect on situ"),
        ("situ", {"alpha": 0.0}, "alpha is 0.0, expected a positive"),
        ("swiglu_step", {"alpha": 1.702}, "alpha has no effect on swiglu_step"),
        ("swiglu", {"alpha": math.nan}, "alpha is nan, expected a finite"),
    ],
)
def test_a_constant_that_cannot_work_is_refused(name, constants, message):
    with pytest.raises(ValueError, match=message):
        nm.Activation(name, **constants)


@pytest.mark.parametrize("channels", [64, 7], ids=["vector_stores", "single_stores"])
def test_an_fp8_result_saturates_only_finite_values(device, channels):
    bias = torch.zeros(channels, device=device)
    bias[:5] = torch.tensor([math.inf, -math.inf, math.nan, 1e6, -3])
    w = torch.zeros(channels, 64, dtype=torch.bfloat16, device=device)
    got = nm.gemm(w[:2], w, bias=bias, out_format="fp8", out_global_scale=0.5).dequantize().cpu()
    assert not got[:, :3].isfinite().any()
    assert got[:, 3:6].tolist() == [[224, -3, 0]] * 2
