"""The gradients of gemm() and Linear."""

import pytest
import torch

import narrowmm as nm
import oracle
from checks import assert_same_bits
from gradient_checks import assert_gradients_close, gradients
from narrowmm import layouts
from narrowmm._functions.gradients import gemm as gemm_gradients
from narrowmm._native.call import run
from problems import PLAIN_DTYPES, QUANTIZED_PAIRS, random_int4, random_weights, uneven

N, K, T = 200, 320, 19


def tokens(*shape, device, dtype=torch.bfloat16):
    return uneven(*shape, device=device).to(dtype)


def assert_expands_exactly(w, values):
    """The gradient of an identity matrix is the weights, each rounded to BF16."""
    eye = torch.eye(len(values), dtype=torch.bfloat16, device=values.device)
    got = run("gemm_backward", {"w": w, "gradient": eye, "out": eye.new_empty(values.shape)})
    torch.testing.assert_close(got.double(), values, rtol=2**-8 * 1.01, atol=1e-7)


@pytest.mark.parametrize("format", [*PLAIN_DTYPES, *oracle.QUANTIZED_FORMATS])
def test_every_weight_of_every_format(device, format):
    w = random_weights(N, K, format=format, device=device)
    assert_expands_exactly(nm.pack(w), oracle.values(w))


@pytest.mark.parametrize(
    ("scale_dtype", "zero_points"), [(torch.float16, True), (torch.float32, False)]
)
def test_int4_as_checkpoints_hold_it(device, scale_dtype, zero_points):
    w = random_int4(N, K, device=device, scale_dtype=scale_dtype, zero_points=zero_points)
    assert_expands_exactly(nm.pack(w), oracle.values(w))


def test_other_layouts_and_shards(device):
    w = random_weights(256, K, format="nvfp4", device=device)
    values = oracle.values(w)
    assert_expands_exactly(w, values)
    assert_expands_exactly(nm.pack(w[3:150, 24:300]), values[3:150, 24:300])
    w = random_weights(N, K, format="mxfp4", device=device)
    assert_expands_exactly(nm.pack(w, act_format="fp8_row"), oracle.values(w))
    w = random_weights(K, N, format="bf16", device=device).T
    assert_expands_exactly(w, w.double())


def test_shuffled_rows_with_their_scales():
    w = random_weights(256, K, format="fp8_row", device="cpu")
    scale = torch.rand(256) + 0.5
    assert_gradients_close(
        lambda x: nm.gemm(x, layouts.convert(w, shuffle=32), channel_scale=scale),
        lambda x: x @ oracle.values(w).T * scale,
        x=tokens(T, K, device="cpu"),
    )


@pytest.mark.parametrize("pair", QUANTIZED_PAIRS, ids=str)
def test_a_linear_layer_passes_straight_through_its_rounding(pair):
    w = random_weights(N, K, format=pair.weights, device="cpu")
    layer = nm.Linear(w, torch.randn(N), act_format=pair.act_format)
    x = tokens(2, T, K, device="cpu")
    assert_gradients_close(layer, lambda x: x @ oracle.values(w).T, x=x)
    assert_same_bits(layer(x.clone().requires_grad_()), layer(x))


@pytest.mark.parametrize("slab_bytes", [1, 2 * K * 256 * 2])
@pytest.mark.parametrize("shape", [(3, T, K), (T, K)], ids=["batched", "shared"])
def test_slabs_of_columns_and_of_batches(device, monkeypatch, slab_bytes, shape):
    def in_small_slabs(function, arguments, *rest, **more):
        small = {"slab_bytes": slab_bytes} if function == "gemm_backward" else {}
        return run(function, arguments | small, *rest, **more)

    monkeypatch.setattr(gemm_gradients, "run", in_small_slabs)
    w = random_weights(3, N, K, format="nvfp4", device=device)
    assert_gradients_close(
        lambda x: nm.gemm(x, nm.pack(w)),
        lambda x: x @ oracle.values(w).mT,
        x=tokens(*shape, device=device),
    )


@pytest.mark.parametrize("batches", [(), (3,)])
@pytest.mark.parametrize("dtype", PLAIN_DTYPES.values())
def test_plain_weights_and_biases_get_theirs(batches, dtype):
    by_token, by_channel = torch.rand(*batches, T) + 0.5, torch.rand(*batches, N) + 0.5

    def reference(x, w, bias):
        return x @ w.mT * by_token[..., None] * by_channel[..., None, :] + bias

    assert_gradients_close(
        lambda **given: nm.gemm(**given, token_scale=by_token, channel_scale=by_channel),
        reference,
        x=tokens(*batches, T, K, device="cpu", dtype=dtype),
        w=tokens(*batches, N, K, device="cpu", dtype=dtype),
        bias=torch.randn(N),
    )


def test_a_fused_activation(device):
    gate, up = (random_weights(2, N, K, format="bf16", device=device) for _ in range(2))
    scale = torch.tensor([0.5, 3.0], device=device)
    activation = nm.Activation(alpha=1.7, beta=1.0)

    def call(x, bias):
        return nm.gemm(x, up, gate=gate, gate_bias=bias, activation=activation, output_scale=scale)

    def reference(x, bias):
        sums = (x @ gate.double().mT + bias[:, None], x @ up.double().mT)
        return oracle.activate("swiglu", *sums, 1.7, 1.0) * scale[:, None, None]

    x, bias = tokens(2, T, K, device=device), torch.randn(2, N, device=device)
    assert_gradients_close(call, reference, x=x, bias=bias)


def test_out_takes_part_in_autograd():
    w = random_weights(N, K, format="nvfp4", device="cpu")

    def into_out(call):
        def written(x):
            out = torch.empty(T, N)
            call(x, out=out)
            return out

        return written

    for call in (lambda x, out: nm.gemm(x, w, out=out), nm.Linear(w, act_format="nvfp4")):
        x = tokens(T, K, device="cpu")
        assert_gradients_close(into_out(call), lambda x: x @ oracle.values(w).T, x=x)


@pytest.mark.parametrize("shape", [(K,), (0, K), (2, 0, K)])
def test_one_token_and_none(shape):
    inputs = {"x": torch.ones(shape).bfloat16(), "w": tokens(N, K, device="cpu")}
    got, like = gradients(nm.gemm, inputs)
    want, _ = gradients(lambda x, w: x @ w.T, inputs, like)
    torch.testing.assert_close(got, want, rtol=2e-2, atol=1e-2)
