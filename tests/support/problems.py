"""Random operands and layers, each with the oracle's answer at hand."""

import math
from typing import NamedTuple

import torch

import narrowmm as nm
import oracle
from checks import (
    FAST_ACCUM_BOUND,
    FP16_GEMM_BOUND,
    GEMM_BOUND,
    LAYER_BOUND,
    Guards,
    assert_quantized_layer_close,
    assert_rows_close,
)

PLAIN_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# The step in which each format can store K.
K_STEP = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16, "int4": 2}


class Pair(NamedTuple):
    tokens: str
    weights: str

    def __str__(self):
        return f"{self.tokens}-{self.weights}"

    @property
    def dtype(self):
        return PLAIN_DTYPES.get(self.tokens, torch.bfloat16)

    @property
    def act_format(self):
        return None if self.tokens in PLAIN_DTYPES else self.tokens

    @property
    def k_step(self):
        return max(K_STEP.get(format, 1) for format in self)

    def gemm_bound(self, fast_accum=False):
        if fast_accum:
            return FAST_ACCUM_BOUND
        return FP16_GEMM_BOUND if self.tokens == "fp16" else GEMM_BOUND


BF16 = Pair("bf16", "bf16")
MXFP4 = Pair("bf16", "mxfp4")
NVFP4 = Pair("bf16", "nvfp4")
INT4 = Pair("bf16", "int4")
FP8_BLOCK = Pair("fp8_group", "fp8_block")
BF16_PAIRS = [Pair("bf16", format) for format in ("bf16", *oracle.QUANTIZED_FORMATS)]
FP16_PAIRS = [Pair("fp16", format) for format in ("fp16", *oracle.QUANTIZED_FORMATS)]
QUANTIZED_PAIRS = [
    Pair("fp8", "fp8"),
    Pair("fp8_row", "fp8_row"),
    FP8_BLOCK,
    Pair("fp8_row", "mxfp4"),
    Pair("mxfp8", "mxfp8"),
    Pair("mxfp8", "mxfp4"),
    Pair("mxfp4", "mxfp4"),
    Pair("nvfp4", "nvfp4"),
]
ALL_PAIRS = BF16_PAIRS + FP16_PAIRS + QUANTIZED_PAIRS
# The schemes that published checkpoints use.
COMMON_PAIRS = [BF16, MXFP4, NVFP4, INT4, FP8_BLOCK]
# One for each way in which weights reach the tensor cores: in place, decoded, and block-scaled.
MAINLOOP_PAIRS = [BF16, NVFP4, FP8_BLOCK]


def uneven(*shape, device, std=1.0):
    """Normal values whose size varies by matrix, row and block, so a misplaced scale shows."""
    *batches, rows, columns = shape
    values = torch.randn(shape, device=device) * std
    for height, width in ((max(rows, 1), columns), (1, columns), (128, 128), (1, 16)):
        grid = (*batches, math.ceil(rows / height), math.ceil(columns / width))
        factors = torch.exp2(torch.rand(grid, device=device) * 1.4 - 0.8)
        factors = factors.repeat_interleave(height, -2)[..., :rows, :]
        values *= factors.repeat_interleave(width, -1)[..., :columns]
    return values


def wrap(quantized):
    return nm.QTensor(*quantized[:4], group_size=quantized.group_size)


def stored(values, format, **options):
    """`values` as a tensor or QTensor of `format`, quantised by the oracle."""
    if format in PLAIN_DTYPES:
        return values.to(PLAIN_DTYPES[format])
    return wrap(oracle.quantize(values, format, **options))


def random_tokens(*shape, format, device):
    return stored(uneven(*shape, device=device), format)


def random_weights(*shape, format, device, **options):
    return stored(uneven(*shape, device=device, std=shape[-1] ** -0.5), format, **options)


def random_int4(*shape, device, scale_dtype=torch.float16, zero_points=True, group_size=128):
    """INT4 weights as a checkpoint may hold them, with scales that use every bit of their type."""
    *leading, columns = shape
    blocks = (*leading, 1 if group_size == -1 else math.ceil(columns / group_size))
    data = torch.randint(256, (*leading, columns // 2), dtype=torch.uint8, device=device)
    scales = (torch.rand(blocks, device=device) + 0.5) / (6 * columns**0.5)
    zeros = torch.randint(-8, 8, blocks, dtype=torch.int8, device=device) if zero_points else None
    return nm.QTensor(
        "int4", data, scales.to(scale_dtype), zero_points=zeros, group_size=group_size
    )


def with_codes(w, data):
    """INT4 weights with other codes, and zero points of 0 if they have any."""
    zeros = None if w.zero_points is None else torch.zeros_like(w.zero_points)
    return nm.QTensor("int4", data, w.scales, zero_points=zeros, group_size=w.group_size)


def balanced(w):
    """Without the lopsided rows that random zero points make."""
    return with_codes(w, w.data)


def skewed_logits(tokens, experts, device):
    """Expert 1 gets most tokens and the next ones ever fewer; the first and the last get none."""
    logits = torch.randn(tokens, experts, device=device)
    logits += 4 / torch.arange(experts, device=device).clamp_min(1)
    logits[:, 0] = logits[:, -1] = -30
    return logits


class Layer:
    """An nm.MoE with random weights, and what the oracle needs to know of it."""

    ACTIVATION_OPTIONS = ("alpha", "beta", "limit")
    ORACLE_OPTIONS = (
        *ACTIVATION_OPTIONS,
        *("gate_bias", "up_bias", "down_bias", "input_scale", "intermediate_scale"),
        *("scale_on_input", "expert_offset"),
    )

    def __init__(
        self,
        device,
        pair=BF16,
        *,
        experts=8,
        hidden=384,
        intermediate=256,
        top_k=2,
        method="renormalize",
        routing_options=None,
        activation="swiglu",
        biases=False,
        matrices=None,
        **options,
    ):
        self.device, self.pair, self.activation = device, pair, activation
        self.route_arguments = {"method": method, "top_k": top_k, **(routing_options or {})}
        if matrices is None:
            sizes = [(intermediate, hidden), (intermediate, hidden), (hidden, intermediate)]
            matrices = [
                random_weights(experts, *size, format=pair.weights, device=device) for size in sizes
            ]
            if "glu" not in activation:
                matrices[0] = None
        self.matrices = matrices
        self.experts, self.intermediate, self.hidden = matrices[1].shape
        self.num_experts = options.get("num_experts", self.experts)
        for name, matrix in zip(("gate", "up", "down"), matrices, strict=True):
            if biases and matrix is not None:
                options[f"{name}_bias"] = torch.randn(matrix.shape[:2], device=device) / 2
        self.options = options

        shaping = {name: options[name] for name in self.ACTIVATION_OPTIONS if name in options}
        self.moe = nm.MoE(
            *matrices,
            routing=nm.Routing(method, top_k=top_k, **(routing_options or {})),
            activation=nm.Activation(activation, **shaping),
            act_format=pair.act_format,
            **{name: value for name, value in options.items() if name not in shaping},
        )

    def tokens(self, count):
        return uneven(count, self.hidden, device=self.device).to(self.pair.dtype)

    def logits(self, count):
        return torch.randn(count, self.num_experts, device=self.device)

    def route(self, logits):
        ids, weights = oracle.route(logits, **self.route_arguments)
        return {"ids": ids, "weights": weights.float()}

    def run(self, x, *logits, **options):
        """Calls the layer with its output and scratch poisoned and between guard bands."""
        masked = "rows" in options
        with Guards(self.device) as guards:
            out = guards.empty(x.shape, options.pop("out_dtype", self.pair.dtype))
            workspace = guards.workspace(self.moe.workspace_bytes(x.shape[-2], masked=masked))
            x = guards.copy(x) if torch.is_tensor(x) else x
            return self.moe(x, *logits, out=out, workspace=workspace, **options)

    def describe(self, x, ids, config=None):
        counts = (ids.flatten()[:, None] == torch.arange(self.num_experts, device=ids.device)).sum(
            0
        )
        if config is None and self.device != "cpu":
            config = self.moe.configs(x.shape[0])[0]
        return (
            f"{self.pair} {self.activation} on {self.device}: T={x.shape[0]} H={self.hidden} "
            f"I={self.intermediate} E={self.experts}, options {sorted(self.options)}\n"
            f"rows per expert {counts.tolist()[:32]}, first ids {ids[:8].tolist()}\n"
            f"config {config}"
        )

    def assert_right(self, got, x, ids, weights, config=None):
        __tracebackhide__ = True
        options = {name: self.options[name] for name in self.ORACLE_OPTIONS if name in self.options}

        def expected(act_format):
            arguments = (x, *self.matrices, ids, weights)
            return oracle.moe(
                *arguments, activation=self.activation, act_format=act_format, **options
            )

        def context():
            return self.describe(x, ids, config)

        if self.pair.act_format is None:
            assert_rows_close(got, expected(None), LAYER_BOUND, context)
        else:
            assert_quantized_layer_close(got, expected(None), expected(self.pair.tokens), context)

    def check(self, x, logits=None, *, ids=None, weights=None, **options):
        """Runs on logits, or on ids and weights, and compares with the oracle."""
        __tracebackhide__ = True
        if logits is None:
            choices = {"ids": ids, "weights": weights}
            got = self.run(x, **choices, **options)
        else:
            choices = self.route(logits)
            got = self.run(x, logits, **options)
        self.assert_right(got, x, **choices, config=options.get("config"))
        return got

    def check_tokens(self, count, **options):
        __tracebackhide__ = True
        return self.check(self.tokens(count), self.logits(count), **options)


def token_counts(device, *, cpu=(1, 19), cuda=(1, 19, 700)):
    """Few and many tokens take different kernels on a GPU; the CPU stays quick."""
    return cpu if device == "cpu" else cuda
