"""A wrong call is refused before any launch, by name, with what came and what was expected."""

import time

import pytest
import torch

import narrowmm as nm
from checks import is_poison, poison
from problems import NVFP4, Layer

BF16, INT32 = torch.bfloat16, torch.int32
CHOICES = {"logits": None, "ids": ((5, 2), INT32), "weights": ((5, 2), torch.float32)}
# Arguments that replace those of a good call, as (shape, type); then words of the message.
WRONG_CALLS = {
    "x_width": ({"x": ((5, 380), BF16)}, "x", "380", "384"),
    "x_type": ({"x": ((5, 384), torch.float64)}, "x", "float64"),
    "x_fp32": ({"x": ((5, 384), torch.float32)}, "x", "32", "16"),
    "logits_width": ({"logits": ((5, 7), torch.float32)}, "logits", "7", "8"),
    "logits_rows": ({"logits": ((4, 8), torch.float32)}, "logits", "4", "5"),
    "logits_type": ({"logits": ((5, 8), INT32)}, "logits", "int32"),
    "no_routing": ({"logits": None}, "logits", "ids"),
    "logits_and_ids": ({"ids": ((5, 2), INT32)}, "ids", "logits"),
    "ids_alone": (CHOICES | {"weights": None}, "weights"),
    "ids_type": (CHOICES | {"ids": ((5, 2), torch.float32)}, "ids", "float32", "int32"),
    "ids_rows": (CHOICES | {"ids": ((4, 2), INT32)}, "ids", "4", "5"),
    "weights_shape": (CHOICES | {"weights": ((5, 3), torch.float32)}, "weights", "3", "2"),
    "out_shape": ({"out": ((6, 384), BF16)}, "out", "6", "5"),
    "out_type": ({"out": ((5, 384), INT32)}, "out", "int32"),
    "workspace_size": ({"workspace": ((16,), torch.uint8)}, "workspace", "16"),
}


def assert_refused(call, *words):
    __tracebackhide__ = True
    with pytest.raises((ValueError, TypeError)) as caught:
        call()
    missing = [word for word in words if word not in str(caught.value)]
    assert not missing, f"{missing} not in: {caught.value}"


@pytest.mark.parametrize("name", WRONG_CALLS)
def test_a_wrong_layer_call(device, name):
    layer = Layer(device, NVFP4)
    changes, *words = WRONG_CALLS[name]
    out = poison(torch.empty(5, 384, dtype=BF16, device=device))
    arguments = {"x": layer.tokens(5), "logits": layer.logits(5), "out": out}
    for argument, form in changes.items():
        arguments[argument] = form and torch.zeros(form[0], dtype=form[1], device=device)
    assert_refused(lambda: layer.moe(**arguments), *words)
    assert is_poison(out)


def test_a_wrong_layer(device):
    gate, up, down = Layer(device, NVFP4).matrices
    other = nm.quantize(gate.dequantize(), "mxfp4")
    bias = torch.zeros(8, 100, device=device)
    for matrices, options, *words in [
        ((gate[:, :128], up, down), {}, "gate", "128", "256"),
        ((gate, up, down[:7]), {}, "down", "7", "8"),
        ((gate, up, up), {}, "down", "384", "256"),
        ((other, up, down), {}, "gate", "mxfp4", "nvfp4"),
        ((None, up, down), {}, "gate", "missing", "gated"),
        ((gate, up, down), {"activation": "gelu"}, "gate", "gelu"),
        ((gate, up, down), {"up_bias": bias}, "up_bias", "100", "256"),
        ((gate, up, down), {"act_format": "fp8_group"}, "fp8_group", "nvfp4"),
        ((gate, up, down), {"act_format": "fp9"}, "act_format", "fp9", "fp8"),
        ((gate, up, down), {"input_scale": 0.5}, "input_scale"),
        ((gate, up, down), {"fast_accum": True}, "fast_accum"),
        ((gate, up, down), {"num_experts": 10, "expert_offset": 4}, "expert_offset", "4", "10"),
        ((gate, up, down), {"routing": nm.Routing("topk", top_k=9)}, "top_k", "9", "8"),
        ((gate, up, down), {"top_k": 2}, "top_k"),
    ]:
        assert_refused(lambda m=matrices, o=options: nm.MoE(*m, **o), *words)


def test_a_wrong_gemm_or_format(device):
    x, w = (torch.zeros(shape, dtype=BF16, device=device) for shape in ((5, 64), (2, 48, 64)))
    nvfp4 = nm.quantize(w, "nvfp4")
    assert_refused(lambda: nm.gemm(x[:, :32], w[0]), "x", "32", "64")
    assert_refused(lambda: nm.gemm(x.half(), w[0]), "fp16", "bf16")
    assert_refused(lambda: nm.gemm(x, w[0], bias=x[0]), "bias", "64", "48")
    assert_refused(lambda: nm.grouped_gemm(x, w, [1, 2, 2]), "rows", "3", "2")
    assert_refused(lambda: nm.grouped_gemm(x, w, [4, 2]), "rows", "6", "5")
    assert_refused(lambda: nm.grouped_gemm(x, w, [6, -1]), "rows", "-1")
    assert_refused(lambda: nm.quantize(x, "int4", group_size=48), "group_size", "48", "32")
    scales = nvfp4.scales.view(torch.uint8)
    assert_refused(lambda: nm.QTensor("mxfp4", nvfp4.data, scales), "scales", "4]", "2]", "nvfp4")


def test_sizes_beyond_the_limits_are_refused_at_once(device):
    layer = Layer(device, NVFP4)
    start = time.process_time()
    assert_refused(lambda: layer.moe.workspace_bytes(2**31 - 1), "at most")
    logits = torch.zeros(1, 2**17, device=device)
    assert_refused(lambda: nm.route(logits, nm.Routing("topk", top_k=2)), "131072", "4096")
    assert_refused(lambda: nm.route(logits[:, :1024], nm.Routing("topk", top_k=33)), "top_k", "32")
    assert time.process_time() - start < 1


@pytest.mark.gpu
def test_running_out_of_memory_leaves_the_library_usable():
    layer = Layer("cuda", NVFP4)
    x, logits = layer.tokens(100_000), layer.logits(100_000)
    out = torch.empty_like(x)
    torch.cuda.empty_cache()
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**22) / total_bytes)
    try:
        for options in ({}, {"out": out}):  # no room for the output, then none for the scratch
            with pytest.raises(RuntimeError, match="out of memory"):
                layer.moe(x, logits, **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    layer.check_tokens(19)
