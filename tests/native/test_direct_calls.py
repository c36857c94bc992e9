"""An eager call skips PyTorch's dispatcher, unless that would hide it or change its result."""

import contextlib
import io
import itertools
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import narrowmm as nm
from checks import assert_same_bits
from narrowmm._native import call as _call
from problems import NVFP4, Layer


def random(*shape, device):
    return torch.randn(shape, device=device).bfloat16()


@pytest.fixture
def operands(device):
    return random(6, 128, device=device), random(64, 128, device=device)


class Shard(torch.nn.Parameter):
    """A subclass that only carries attributes, as serving engines have them."""


def test_direct_calls_need_no_op_and_give_its_bits(device, operands, monkeypatch):
    x, w = operands
    layer = Layer(device, NVFP4)
    tokens, logits = layer.tokens(5), layer.logits(5)

    def results():
        return [
            nm.gemm(x, Shard(w, requires_grad=False)),
            nm.gemm(x, w, out=x.new_empty(6, 64)),
            nm.quantize(x, "fp8_row").dequantize(torch.float32),
            layer.moe(tokens, logits),
            layer.run(tokens, logits),
        ]

    with monkeypatch.context() as patch:
        patch.setattr(_call, "_run_directly", None)
        as_ops = results()
    monkeypatch.setattr(_call, "run_op", None)
    for got, want in zip(results(), as_ops, strict=True):
        assert type(got) is torch.Tensor
        assert_same_bits(got, want)


def outcome(call, *arguments, **options):
    try:
        result = call(*arguments, **options)
    except (TypeError, ValueError) as error:
        return type(error)
    return result.dtype, result.tolist()


@pytest.mark.parametrize(
    "options", [{}, {"out_dtype": torch.float32}, {"output_scale": 0.5}, {"max_sms": 8}], ids=str
)
def test_the_librarys_own_output_agrees_with_the_one_made_for_the_op(device, options, monkeypatch):
    leading = [(), (1,), (4,), (1, 4), (4, 4), (3, 4), (2, 2, 4)]
    xs = [random(*dims, 64, device=device) for dims in leading] + [random(device=device)]
    ws = [random(*dims, 64, device=device) for dims in leading]
    xs.append(nm.quantize(xs[4], "fp8_row"))
    ws += [nm.quantize(ws[4], "fp8_row"), nm.pack(nm.quantize(ws[4], "int4", group_size=32))]
    rows = torch.full((4,), 4, dtype=torch.int32, device=device)  # so that all of x is live

    def outcomes():
        return [
            (outcome(nm.gemm, x, w, **options), outcome(nm.grouped_gemm, x, w, rows, **options))
            for x, w in itertools.product(xs, ws)
        ]

    short = outcomes()
    assert all(sum(isinstance(pair[i], tuple) for pair in short) > 5 for i in range(2))
    monkeypatch.setattr(_call, "_run_directly", None)
    assert short == outcomes()


@pytest.mark.parametrize("mode", [TorchFunctionMode, TorchDispatchMode])
def test_a_mode_sees_the_call(operands, mode):
    seen = []

    def watch(self, function, types, args=(), kwargs=None):
        seen.append(str(function))
        return function(*args, **(kwargs or {}))

    hook = "__torch_function__" if mode is TorchFunctionMode else "__torch_dispatch__"
    with type("Watcher", (mode,), {hook: watch})():
        got = nm.gemm(*operands)
        nm.gemm(*operands, out=got)
    assert_same_bits(got, nm.gemm(*operands))
    assert [name.split(".")[1] for name in seen if "narrowmm." in name] == ["_run", "_run"]


def test_the_profiler_sees_the_call(operands):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        nm.gemm(*operands)
    assert "narrowmm::_run" in [event.name for event in profile.events()]


@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this PyTorch has no TorchScript files")
def test_a_saved_trace_holds_the_call(operands):
    x, w = operands
    file = io.BytesIO()

    def call(x):
        return nm.gemm(nm.quantize(x, "fp8_row").dequantize(torch.bfloat16), w)

    torch.jit.save(torch.jit.trace(call, x), file)
    file.seek(0)
    assert_same_bits(torch.jit.load(file)(-x), call(-x))


def test_a_function_transform_sees_the_call(operands):
    x, w = operands

    def weighted(weights):
        return weights.flatten() @ nm.gemm(x * weights.detach().mean(), w).flatten()

    assert_same_bits(torch.func.grad(weighted)(x.new_ones(6, 64)), nm.gemm(x, w))


def test_a_subclass_sees_the_call(operands):
    x, w = operands
    got = nm.gemm(TwoTensor(x, -x), w)
    assert_same_bits(got.a, nm.gemm(x, w))
    assert_same_bits(got.b, nm.gemm(-x, w))


def test_a_lazily_negated_scale_keeps_its_sign(device, operands):
    scale = torch.tensor([3 + 2j], device=device).conj().imag
    assert scale.is_neg()
    assert_same_bits(nm.gemm(*operands, output_scale=scale), nm.gemm(*operands, output_scale=-2.0))


def test_only_a_refusal_becomes_a_value_error(operands, monkeypatch):
    def as_newer_pytorch_calls_it(*arguments):
        try:
            return torch.ops.narrowmm._run(*arguments)
        except ValueError as error:
            raise RuntimeError(str(error)) from None

    monkeypatch.setattr(_call, "_run_directly", None)
    monkeypatch.setattr(_call, "run_op", as_newer_pytorch_calls_it)
    x, w = operands
    with pytest.raises(ValueError, match=r"bias has shape \[65\]"):
        nm.gemm(x, w, bias=x.new_zeros(65))
    with pytest.raises(RuntimeError):
        nm.gemm(x, w, bias=x.new_zeros(64).to_sparse())


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("error", [None, ValueError, RuntimeError])
def test_a_call_keeps_no_tensor_alive(operands, monkeypatch, error, direct):
    if not direct:
        monkeypatch.setattr(_call, "_run_directly", None)
    x, w = operands
    bias = x.new_zeros(65 if error is ValueError else 64)
    tensors = [x, w, bias.to_sparse() if error is RuntimeError else bias]
    before = [sys.getrefcount(tensor) for tensor in tensors]
    with pytest.raises(error) if error else contextlib.nullcontext():
        result = nm.gemm(x, w, bias=tensors[2])
        assert (result._use_count(), sys.getrefcount(result)) == (1, 2)
    assert [sys.getrefcount(tensor) for tensor in tensors] == before
    assert [tensor._use_count() for tensor in tensors] == [1, 1, 1]
