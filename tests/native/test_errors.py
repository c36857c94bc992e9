"""A bad call raises before anything runs, and names the argument, what came and what is needed."""

import re

import pytest
import torch

import narrowmm as nm
from checks import assert_same_bits
from narrowmm import layouts, stages

E, H, I, T = 4, 128, 64, 6  # noqa: E741


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


def quantized(format, *shape):
    return nm.quantize(ones(*shape), format)


X, W, UP, DOWN, LOGITS = ones(T, H), ones(I, H), ones(E, I, H), ones(E, H, I), ones(T, E)
IDS, CHOSEN = ones(T, 2, dtype=torch.int32), ones(T, 2)
CODES = ones(I, H // 2, dtype=torch.uint8)
TOP2 = nm.Routing("renormalize", top_k=2)


def layer(gate=UP, up=UP, down=DOWN, routing=TOP2, **options):
    return nm.MoE(gate, up, down, routing=routing, **options)


def huge(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


# Each message is given in parts, separated by "...".
CASES = {
    "format is 'fp6'...nvfp4": lambda: nm.quantize(W, "fp6"),
    "x is torch.int32...bfloat16": lambda: nm.quantize(W.int(), "fp8"),
    "x has shape [128]...2 dimensions": lambda: nm.quantize(W[0], "fp8"),
    "is 127...even": lambda: nm.quantize(W[:, 1:], "int4"),
    "group_size is 48...32, 64 or 128": lambda: nm.quantize(W, "int4", group_size=48),
    "group_size is 32...mxfp4": lambda: nm.quantize(W, "mxfp4", group_size=32),
    "global_scale has no effect": lambda: nm.quantize(W, "mxfp4", global_scale=2.0),
    "global_scale is 0.0...positive": lambda: nm.quantize(W, "fp8", global_scale=0.0),
    "global_scale has shape [3], expected [4]": lambda: nm.quantize(
        UP, "fp8", global_scale=ones(3)
    ),
    "scales has shape [64, 8], expected [64, 4]...format='nvfp4'": lambda: nm.QTensor(
        "mxfp4", CODES, CODES[:, :8]
    ),
    "scales has shape [64, 2]...group_size=64": lambda: nm.QTensor("int4", CODES, ones(I, 2)),
    "scales is missing": lambda: nm.QTensor("int4", CODES),
    "global_scale is missing": lambda: nm.QTensor("nvfp4", CODES, CODES[:, :8]),
    "data is torch.bfloat16...float8_e4m3fn": lambda: nm.QTensor("fp8", W, None, 1.0),
    "columns 1 to 128 split a byte": lambda: quantized("int4", I, H)[:, 1:],
    "start is 60 and length is 8...64": lambda: quantized("int4", I, H).narrow(0, 60, 8),
    "slice before packing": lambda: nm.pack(quantized("int4", I, H))[:8],
    "tensors[1] is format=mxfp4...format=int4": lambda: nm.stack(
        [quantized("int4", I, H), quantized("mxfp4", I, H)]
    ),
    "w is format=int4...expected format=mxfp4": lambda: nm.pack(
        quantized("int4", I, H), out=nm.pack(quantized("mxfp4", I, H))
    ),
    "more than two that are not zero...prune": lambda: layouts.compress(W),
    "N is 24...32": lambda: layouts.convert(W[:24], shuffle=32),
    "scale_layout is '128x4'...linear": lambda: layouts.convert(W, scale_layout="128x4"),
    # GEMM
    "x is a list": lambda: nm.gemm([1.0], W),
    "w is a NoneType": lambda: nm.gemm(X, None),
    "bias is a float": lambda: nm.gemm(X, W, bias=1.0),
    "x is torch.float64": lambda: nm.gemm(X.double(), W),
    "w is torch.float8_e4m3fn...QTensor": lambda: nm.gemm(X, W.to(torch.float8_e4m3fn)),
    "x is fp32 and w is bf16...tokens in bf16": lambda: nm.gemm(X.float(), W),
    "x is fp16 and w is bf16...tokens in bf16": lambda: nm.gemm(X.half(), W),
    "x is fp8 and w is nvfp4...bf16 or fp16 or nvfp4": lambda: nm.gemm(
        quantized("fp8", T, H), quantized("nvfp4", I, H)
    ),
    "packed for FP8 tokens, but x is bf16": lambda: nm.gemm(
        X, nm.pack(quantized("mxfp4", I, H), act_format="fp8_row")
    ),
    "x has shape [6, 128] and w [128, 64]...same K": lambda: nm.gemm(X, W.T),
    "x has shape [3, 6, 128]...same batch": lambda: nm.gemm(ones(3, T, H), UP),
    "x holds 2 matrices": lambda: nm.gemm(quantized("fp8", 2, T, H), quantized("fp8", I, H)),
    "expected 1 to 131072 columns": lambda: nm.gemm(X[:, :0], W[:, :0]),
    "bias has shape [63], expected [64]": lambda: nm.gemm(X, W, bias=ones(63)),
    "token_scale has shape [5], expected [6]": lambda: nm.gemm(X, W, token_scale=ones(5)),
    "out has shape [6, 63], expected [6, 64]": lambda: nm.gemm(X, W, out=ones(T, 63)),
    "out is a transposed": lambda: nm.gemm(X, W, out=ones(I, T).T),
    "out overlaps x": lambda: nm.gemm(X, ones(H, H), out=X),
    "out overlaps w": lambda: nm.gemm(X, W, out=W[:T, :I]),
    "out is torch.bfloat16...float32": lambda: nm.gemm(X, W, out=ones(T, I), out_dtype=torch.float),
    "out_dtype is torch.int8": lambda: nm.gemm(X, W, out_dtype=torch.int8),
    "out_global_scale is missing": lambda: nm.gemm(X, W, out_format="nvfp4"),
    "no option 'fast'": lambda: nm.gemm(X, W, fast=True),
    "fast_accum has no effect on bf16": lambda: nm.gemm(X, W, fast_accum=True),
    "backend is 'cutlass'...cublaslt": lambda: nm.gemm(X, W, backend="cutlass"),
    'config is "cublaslt"...CUDA': lambda: nm.gemm(X, W, backend="cublaslt"),
    'config is "a, 100% b"': lambda: nm.gemm(X, W, config="a, 100% b"),
    "max_sms is -1": lambda: nm.gemm(X, W, max_sms=-1),
    "gemm: gate is missing": lambda: nm.gemm(X, W, activation="swiglu"),
    "gemm: gate and gate_bias have no effect": lambda: nm.gemm(X, W, gate=W),
    "8 columns into a scale block...16": lambda: nm.gemm(X[:, 8:], quantized("mxfp8", I, H)[:, 8:]),
    "x has column_phase 0, expected 64": lambda: nm.gemm(
        quantized("fp8_group", T, 64), quantized("fp8_block", I, H)[:, 64:]
    ),
    "['cpu', 'meta']": lambda: nm.gemm(X, W.to("meta")),
    "rows has 3 counts, expected 4": lambda: nm.grouped_gemm(X, UP, [1, 1, 1]),
    "rows add up to 8...6": lambda: nm.grouped_gemm(X, UP, [2, 2, 2, 2]),
    "rows is -1": lambda: nm.grouped_gemm(X, UP, [2, -1, 2, 2]),
    "rows[1] is 7, expected 0 to 6": lambda: nm.grouped_gemm(ones(E, T, H), UP, [0, 7, 0, 0]),
    "rows is torch.bfloat16...int32": lambda: nm.grouped_gemm(X, UP, ones(E)),
    "shared_x have no effect": lambda: nm.grouped_gemm(ones(E, T, H), UP, [1] * E, row_alignment=8),
    "x has shape [2147483648, 128]...at most": lambda: stages.gemm_configs(huge(2**31, H), W),
    # Routing and activations
    "method is 'best'...softmax": lambda: nm.Routing("best", top_k=1),
    "top_k is 2.0...int": lambda: nm.Routing("softmax", top_k=2.0),
    "top_k is 2, expected 1 for llama4": lambda: nm.Routing("llama4", top_k=2),
    "bias has no effect on method topk": lambda: nm.Routing("topk", top_k=1, bias=ones(E)),
    "groups has no effect": lambda: nm.Routing("minimax2", top_k=1, groups=2),
    "top_k is 5, expected 1 to 4": lambda: nm.route(LOGITS, nm.Routing("topk", top_k=5)),
    "groups is 3...4 experts": lambda: nm.route(
        LOGITS, nm.Routing("deepseek_v3", top_k=1, groups=3)
    ),
    "top_k is 3...2 experts": lambda: nm.route(
        LOGITS, nm.Routing("deepseek_v3", top_k=3, groups=2)
    ),
    "routing_bias has shape [3], expected [4]": lambda: nm.route(
        LOGITS, nm.Routing("minimax2", top_k=1, bias=ones(3))
    ),
    "logits is 5000, expected 1 to 4096": lambda: nm.route(ones(1, 5000), TOP2),
    "kind is 'silu'...swiglu": lambda: nm.Activation("silu"),
    "alpha has no effect on gelu": lambda: nm.Activation("gelu", alpha=2.0),
    "limit is -1...positive": lambda: nm.Activation(limit=-1),
    # Building a layer
    "moe: gate is missing": lambda: layer(gate=None),
    "moe: gate and gate_bias have no effect": lambda: layer(activation="relu2"),
    "gate_bias have no effect": lambda: layer(None, activation="gelu", gate_bias=ones(E, I)),
    "up has shape [64, 128]...three": lambda: layer(up=W),
    "down has shape [4, 64, 128], expected [4, 128, 64]": lambda: layer(down=UP),
    "gate has shape [4, 32, 128], expected [4, 64, 128]": lambda: layer(gate=UP[:, :32]),
    "gate is row_major fp8, expected row_major bf16": lambda: layer(quantized("fp8", E, I, H)),
    "x is fp8 and w is bf16": lambda: layer(act_format="fp8"),
    "input_scale has no effect on bf16": lambda: layer(input_scale=1.0),
    "down_bias has shape [4, 64], expected [128] or [4, 128]": lambda: layer(down_bias=ones(E, I)),
    "alpha has shape [3], expected [4]": lambda: layer(activation=nm.Activation(alpha=ones(3))),
    "expert_offset is 6...8": lambda: layer(num_experts=8, expert_offset=6),
    "expert_map has shape [4], expected 8": lambda: layer(num_experts=8, expert_map=IDS[:E, 0]),
    "expert_offset has no effect": lambda: layer(expert_offset=1, expert_map=IDS[:, 0]),
    "out_features is 129...128": lambda: layer(out_features=H + 1),
    "router has shape [128, 4], expected [4, 128]": lambda: layer(router=ones(H, E)),
    "router_bias has no effect": lambda: layer(router_bias=ones(E)),
    "routing is a str": lambda: layer(routing="softmax"),
    "no option 'topk'": lambda: layer(topk=2),
    "Linear: input_scale has no effect": lambda: nm.Linear(W, input_scale=1.0),
    "weight has shape [4, 64, 128]": lambda: nm.Linear(UP),
    # Calling a layer
    "x has shape [6, 64], expected [6, 128]": lambda: layer()(X[:, :I], LOGITS),
    "x is fp32...bf16": lambda: layer()(X.float(), LOGITS),
    "x is fp8...act_format": lambda: layer()(quantized("fp8", T, H), LOGITS),
    "logits has shape [6, 5], expected [6, 4]": lambda: layer()(X, ones(T, 5)),
    "logits has shape [3, 2, 4]...[2, 3, 128]": lambda: layer()(X.view(2, 3, H), ones(3, 2, E)),
    "logits is missing": lambda: layer()(X),
    "routing is missing": lambda: layer(routing=None)(X, LOGITS),
    "ids has no effect with logits": lambda: layer()(X, LOGITS, ids=IDS, weights=CHOSEN),
    "weights is missing": lambda: layer()(X, ids=IDS),
    "ids is torch.bfloat16...int32": lambda: layer()(X, ids=CHOSEN, weights=CHOSEN),
    "ids has shape [5, 2], expected [6, 2]": lambda: layer()(X, ids=IDS[1:], weights=CHOSEN[1:]),
    "weights has shape [6, 4], expected [6, 2]": lambda: layer()(X, ids=IDS, weights=LOGITS),
    "out has shape [6, 64], expected 128": lambda: layer()(X, LOGITS, out=ones(T, I)),
    "without being x itself": lambda: layer()(X[1:], LOGITS[1:], out=X[:-1]),
    "workspace has 16 bytes, expected at least": lambda: layer()(X, LOGITS, workspace=ones(8)),
    "workspace overlaps x": lambda: layer()(X, LOGITS, workspace=X),
    "top_k is missing": lambda: layer(routing=None).warmup(8),
    "experts is [4]...below 4": lambda: layer().load_weights(UP[:1], experts=[4]),
    "up_bias was given": lambda: layer().load_weights(up_bias=ones(E, I)),
}


@pytest.mark.parametrize("message", CASES)
def test_refuses(message):
    pattern = ".*".join(re.escape(part) for part in message.split("..."))
    with pytest.raises((ValueError, TypeError), match=pattern):
        CASES[message]()


def test_a_refused_load_changes_nothing():
    moe = layer(UP.clone(), UP.clone(), DOWN.clone())
    want = moe(X, LOGITS)
    with pytest.raises(ValueError, match=re.escape("down has shape [4, 64, 128]")):
        moe.load_weights(2 * UP, 2 * UP, UP)
    assert_same_bits(moe(X, LOGITS), want)


def test_weights_that_do_not_fit_the_fp8_layout_are_not_loaded_into_it():
    narrow, wide = quantized("mxfp4", E, H, H), quantized("mxfp4", E, H, H)
    wide.scales[..., 0] += 20
    with pytest.raises(ValueError, match="too wide a range"):
        layer(narrow, narrow, narrow, act_format="fp8_row").load_weights(wide)
    mixed = layer(narrow, wide, narrow, act_format="fp8_row")
    assert_same_bits(mixed.weights()[1].dequantize(), wide.dequantize())


@pytest.mark.gpu
def test_mixed_devices():
    with pytest.raises(ValueError, match=r"x is on cpu, expected .* cuda:0"):
        nm.gemm(X, W.cuda())
    with pytest.raises(ValueError, match=r"logits is on cpu, expected .* cuda:0"):
        layer().cuda()(X.cuda(), LOGITS)
