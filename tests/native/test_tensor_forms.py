"""Tensors as people pass them give the right result, or an error that names the argument."""

import re

import pytest
import torch

import narrowmm as nm
import oracle
from checks import GEMM_BOUND, assert_rows_close, assert_same_bits, poison
from problems import BF16, MAINLOOP_PAIRS, NVFP4, Layer, random_tokens, random_weights


def _inside(tensor, shape, index):
    view = poison(tensor.new_empty(shape))[index]
    return view.view(tensor.shape).copy_(tensor) if len(shape) == 1 else view.copy_(tensor)


# Each gives the same values in other memory, with NaN between them.
FORMS = {
    "transposed": lambda t: t.mT.contiguous().mT,
    "odd_offset": lambda t: _inside(t, (t.numel() + 1,), slice(1, None)),
    "odd_row_stride": lambda t: _inside(t, (*t.shape[:-1], t.shape[-1] + 3), (..., slice(-3))),
    "wider_rows": lambda t: _inside(t, (*t.shape[:-1], t.shape[-1] + 64), (..., slice(64, None))),
    "strided_columns": lambda t: _inside(
        t, (*t.shape[:-1], 2 * t.shape[-1]), (..., slice(0, None, 2))
    ),
}
each_form = pytest.mark.parametrize("form", FORMS)


@each_form
@pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)
def test_a_layers_inputs(device, pair, form):
    layer, reform = Layer(device, pair), FORMS[form]
    x, logits = layer.tokens(19), layer.logits(19)
    choices = layer.route(logits)
    layer.assert_right(layer.moe(reform(x), reform(logits)), x, **choices)
    reformed = {name: reform(tensor) for name, tensor in choices.items()}
    layer.assert_right(layer.moe(x, **reformed), x, **choices)


@each_form
@pytest.mark.parametrize("pair", MAINLOOP_PAIRS, ids=str)
def test_a_layers_weights(device, pair, form):
    def reform(w):
        if torch.is_tensor(w):
            return FORMS[form](w)
        return nm.QTensor(w.format, FORMS[form](w.data), FORMS[form](w.scales), w.global_scale)

    plain = Layer(device, pair, biases=True)
    biases = {name: FORMS[form](bias) for name, bias in plain.options.items()}
    Layer(device, pair, matrices=[*map(reform, plain.matrices)], **biases).check_tokens(19)


@each_form
def test_gemm_operands(device, form):
    x = random_tokens(19, 256, format="bf16", device=device)
    w = random_weights(136, 256, format="bf16", device=device)
    for operands in ((FORMS[form](x), w), (x, FORMS[form](w))):
        assert_rows_close(nm.gemm(*operands), oracle.gemm(x, w), GEMM_BOUND)
    assert_same_bits(nm.quantize(FORMS[form](x), "nvfp4").data, nm.quantize(x, "nvfp4").data)


@each_form
def test_an_output_is_written_exactly_or_refused(device, form):
    layer = Layer(device, NVFP4)
    x, logits = layer.tokens(19), layer.logits(19)
    w = nm.pack(random_weights(384, 384, format="nvfp4", device=device))
    for call in (lambda **out: layer.moe(x, logits, **out), lambda **out: nm.gemm(x, w, **out)):
        out = FORMS[form](torch.zeros_like(x))
        try:
            call(out=out)
        except ValueError as error:
            assert re.search(r"\bout\b", str(error)) and form != "wider_rows", error
            continue
        assert_same_bits(out, call())
        everything = out.new_empty(0).set_(out.untyped_storage())
        assert (~everything.isnan()).sum() == out.numel(), "wrote between the elements"


def test_leading_dimensions_and_expanded_tokens(device):
    layer = Layer(device, NVFP4)
    x, logits = layer.tokens(18), layer.logits(18)
    want = layer.check(x, logits).view(2, 3, 3, -1)
    assert_same_bits(layer.moe(x.view(2, 3, 3, -1), logits.view(2, 3, 3, -1)), want)
    swapped = (tensor.view(2, 3, 3, -1).transpose(0, 1) for tensor in (x, logits))
    assert_same_bits(layer.moe(*swapped), want.transpose(0, 1))
    repeated = x[:1].expand(18, -1)
    layer.assert_right(layer.moe(repeated, logits), repeated, **layer.route(logits))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_int64_ids_and_16_bit_logits_and_weights(device, dtype):
    layer = Layer(device, NVFP4)
    x, logits = layer.tokens(19), layer.logits(19).to(dtype)
    layer.check(x, logits)
    choices = layer.route(logits)
    layer.check(x, ids=choices["ids"].long(), weights=choices["weights"].to(dtype))


def test_parameters_run_and_a_backward_raises(device):
    plain = Layer(device, BF16)
    layer = Layer(device, BF16, matrices=[*map(torch.nn.Parameter, plain.matrices)])
    x, logits = layer.tokens(19).requires_grad_(), layer.logits(19)
    got = layer.moe(x, logits)
    layer.assert_right(got, x, **layer.route(logits))
    with pytest.raises(RuntimeError, match="no backward for gate, up, down"):
        got.sum().backward()


def test_inference_mode(device):
    with torch.inference_mode():
        layer = Layer(device, NVFP4)
        layer.check_tokens(19)
    layer.check_tokens(19)


def test_overlapping_outputs_are_refused(device):
    x = random_tokens(20, 384, format="bf16", device=device)
    with pytest.raises(ValueError, match="out"):
        nm.gemm(x, random_weights(384, 384, format="bf16", device=device), out=x)
    layer = Layer(device, NVFP4)
    with pytest.raises(ValueError, match="out"):
        layer.moe(x[:19], layer.logits(19), out=x[1:])
    with pytest.raises(ValueError, match="out"):
        layer.moe(x[:19], layer.logits(19), out=x[19:].expand(19, -1))
