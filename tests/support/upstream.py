"""Operands as callers of TensorRT-LLM and FlashInfer prepare them, from the index formulas.

Nothing here imports narrowmm.
"""

from dataclasses import dataclass

import torch

import oracle
from checks import LAYER_BOUND, assert_quantized_layer_close, assert_rows_close, poison


def up_to(size, multiple):
    return (size + multiple - 1) // multiple * multiple


def _movable(x):
    return x.view(torch.uint8) if x.element_size() == 1 else x


def interleave(x):
    """Row i of each batch comes from row (i % 2) * I + i / 2."""
    i = torch.arange(x.shape[1])
    return _movable(x)[:, i % 2 * (x.shape[1] // 2) + i // 2].view(x.dtype)


def shuffle(x, run):
    """Row p of each batch, with j = p % run, comes from row p - j + (j % 8) * run / 8 + j / 8."""
    p = torch.arange(x.shape[1])
    j = p % run
    return _movable(x)[:, p - j + j % 8 * (run // 8) + j // 8].view(x.dtype)


def tile_scales(scales, tile_rows=128):
    """[B, R, C] linear scales in 128x4 or 8x4, shaped [B, padded R, padded C]."""
    batches, rows, columns = scales.shape
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    tile = r // tile_rows * (up_to(columns, 4) // 4) + c // 4
    if tile_rows == 128:
        offset = tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    else:
        offset = tile * 32 + r % 8 * 4 + c % 4
    tiled = _movable(scales).new_zeros(batches, up_to(rows, tile_rows), up_to(columns, 4))
    tiled.view(batches, -1)[:, offset] = _movable(scales)
    return tiled.view(scales.dtype)


def block_major(data):
    """Byte b of row n goes to ((b / 128) * N + n) * 128 + b % 128."""
    raw = data.view(torch.uint8)
    batches, rows, row_bytes = raw.shape
    n, b = torch.arange(rows)[:, None], torch.arange(row_bytes)
    blocked = raw.new_empty(batches, row_bytes // 128, rows, 128)
    blocked.view(batches, -1)[:, (b // 128 * rows + n) * 128 + b % 128] = raw
    return blocked.view(data.dtype)


def pack_choices(ids, weights):
    return ids << 16 | weights.bfloat16().view(torch.int16).int() & 0xFFFF


def fp4_operand(format, batches, rows, columns, device):
    """Random values as (quantised with a global scale of 1, codes, 128x4 scale bytes)."""
    magnitude = 2 ** (3 * torch.rand(batches, rows, columns // 16, device=device))
    values = torch.randn(batches, rows, columns, device=device) * magnitude.repeat_interleave(16, 2)
    q = oracle.quantize(values, format, 1.0 if format == "nvfp4" else None)
    return q, q.data, tile_scales(q.scales).view(torch.uint8)


@dataclass(frozen=True)
class Recipe:
    stem: str  # the function is trtllm_<stem>_moe
    weights: str
    tokens: str | None
    block_major: bool = False
    shuffle: int = 32


RECIPES = {
    "bf16": Recipe("bf16", "bf16", None, block_major=True),
    "fp8": Recipe("fp8_per_tensor_scale", "fp8", "fp8"),
    "deepseek": Recipe("fp8_block_scale", "fp8_block", "fp8_group", shuffle=0),
    "deepseek_blocked": Recipe("fp8_block_scale", "fp8_block", "fp8_group", True, 16),
    "mxfp8": Recipe("fp8_block_scale", "mxfp8", "mxfp8"),
    "nvfp4": Recipe("fp4_block_scale", "nvfp4", "nvfp4"),
    "mxfp4_bf16": Recipe("fp4_block_scale", "mxfp4", None),
    "mxfp4_mxfp8": Recipe("fp4_block_scale", "mxfp4", "mxfp8"),
    "mxfp4": Recipe("fp4_block_scale", "mxfp4", "mxfp4"),
    "mxfp4_fp8": Recipe("fp4_block_scale", "mxfp4", "fp8"),
    "mxint4": Recipe("mxint4_block_scale", "int4", None, block_major=True),
}
_ACTIVATION_TYPES = {"swiglu": 3, "geglu": 4, "relu2": 6, "swiglu_step": 7, "situ": 10}
_GLOBALLY_SCALED = ("fp8", "nvfp4")


class Layer:
    """A random layer in real units, and `arguments`: the same layer as upstream takes it."""

    def __init__(
        self,
        recipe,
        device,
        *,
        tokens=5,
        hidden=256,
        intermediate=256,
        experts=4,
        top_k=2,
        local=None,
        offset=0,
        shared=0,
        activation="swiglu",
        clamped=False,
        biased=False,
        gain=1,
    ):
        self.recipe, self.device = RECIPES[recipe], device
        self.batches = (local or experts) + shared
        self.gated = activation != "relu2"
        self.logits = torch.randn(tokens, experts, device=device)
        self.hidden, self.gain = hidden, gain
        tokens_arguments = self.new_tokens(tokens)
        self.up = self._weights(intermediate, hidden)
        # One limit serves gate and up only if they share a global scale.
        limited = clamped or activation == "swiglu_step"
        gate_scale = getattr(self.up, "global_scale", None) if limited else None
        self.gate = self._weights(intermediate, hidden, gate_scale) if self.gated else None
        self.down = self._weights(hidden, intermediate)
        self.options = {"activation": activation, "expert_offset": offset}
        self.intermediate_scale = None
        if self.recipe.tokens in _GLOBALLY_SCALED:
            self.intermediate_scale = self._per_expert(0.1, 0.2)
        self.arguments = {
            "num_experts": experts,
            "top_k": top_k,
            "n_group": None,
            "topk_group": None,
            "intermediate_size": intermediate,
            "local_expert_offset": offset,
            "local_num_experts": local or experts,
            "routed_scaling_factor": None,
            "routing_method_type": 1,
        }
        if shared:
            self.arguments["num_fused_shared_experts"] = shared
        if activation != "swiglu":
            self.arguments["activation_type"] = _ACTIVATION_TYPES[activation]
        self.arguments |= tokens_arguments
        self._add_weights("gemm1_weights", [self.up, self.gate] if self.gated else [self.up])
        self._add_weights("gemm2_weights", [self.down])
        self._add_options()
        self._add_scalars(clamped)
        if biased:
            self._add_biases(hidden, intermediate)

    def _per_expert(self, low, high):
        return torch.empty(self.batches, device=self.device).uniform_(low, high)

    @staticmethod
    def _quantize(values, format, global_scale=None):
        if format in (None, "bf16"):
            return values.bfloat16()
        return oracle.quantize(values, format, global_scale)

    def _weights(self, rows, columns, global_scale=None):
        """Magnitudes vary by row and by expert, so that a misplaced scale shows."""
        values = torch.randn(self.batches, rows, columns, device=self.device) / columns**0.5
        values *= torch.rand(self.batches, rows, 1, device=self.device) + 0.5
        values *= self.gain * self._per_expert(0.5, 1.5)[:, None, None]
        return self._quantize(values, self.recipe.weights, global_scale)

    def _arrange(self, parts, per_row=True):
        stacked = torch.cat([_movable(part) for part in parts], 1).view(parts[0].dtype)
        if len(parts) == 2 and self.recipe.weights != "fp8_block":
            stacked = interleave(stacked)
        return shuffle(stacked, self.recipe.shuffle) if per_row and self.recipe.shuffle else stacked

    def _add_weights(self, name, parts):
        data = self._arrange([part.data for part in parts])
        self.arguments[name] = block_major(data) if self.recipe.block_major else data
        if self.recipe.weights == "fp8_block":
            self.arguments[f"{name}_scale"] = self._arrange([p.scales for p in parts], False)
        elif self.recipe.weights not in ("bf16", "fp8"):
            scales = tile_scales(self._arrange([part.scales for part in parts]))
            # FlashInfer's FP4 call takes even UE8M0 scales typed as E4M3.
            as_e4m3 = self.recipe.weights == "mxfp4"
            self.arguments[f"{name}_scale"] = (
                scales.view(torch.float8_e4m3fn) if as_e4m3 else scales
            )

    def new_tokens(self, count):
        """Draws `x`, and returns the arguments that hold it."""
        values = torch.randn(count, self.hidden, device=self.device)
        format = self.recipe.tokens
        self.x = self._quantize(values, format, 0.011 if format in _GLOBALLY_SCALED else None)
        return self._token_arguments(self.x)

    def _token_arguments(self, x):
        arguments = {"hidden_states": x.data}
        if self.recipe.stem in ("fp8_block_scale", "fp4_block_scale"):
            scales = getattr(x, "scales", None)
            arguments["hidden_states_scale"] = (
                scales.T.contiguous() if self.recipe.tokens == "fp8_group" else scales
            )
        return arguments

    def _add_options(self):
        recipe = self.recipe
        if recipe.stem == "fp8_per_tensor_scale":
            self.arguments["use_routing_scales_on_input"] = False
        elif recipe.stem == "fp8_block_scale":
            self.arguments["use_shuffled_weight"] = recipe.shuffle != 0
            self.arguments["weight_layout"] = 2 if recipe.block_major else 0
            self.arguments["fp8_quantization_type"] = 2 if recipe.weights == "mxfp8" else 1
        elif recipe.stem == "fp4_block_scale":
            self.arguments.update(gemm1_bias=None, gemm2_bias=None)
        if recipe.stem in ("fp4_block_scale", "mxint4_block_scale"):
            self.arguments.update(gemm1_alpha=None, gemm1_beta=None, gemm1_clamp_limit=None)

    def unit(self, weights):
        """The real value of one accumulator unit, per expert."""
        if self.intermediate_scale is None:
            return torch.ones(self.batches, device=self.device)
        tokens = self.intermediate_scale if weights is self.down else self.x.global_scale
        own = weights.global_scale
        return tokens * (torch.ones(self.batches, device=self.device) if own is None else own)

    def _add_scalars(self, clamped):
        scalars = [None] * 3
        if self.intermediate_scale is not None:
            first = (self.unit(self.up) if self.gated else 1) / self.intermediate_scale
            gate = self.unit(self.gate if self.gated else self.up)
            scalars = [first, gate, self.unit(self.down)]
        word = {"fp8_per_tensor_scale": "scales", "fp4_block_scale": "scale"}.get(self.recipe.stem)
        if word:
            names = (
                f"output1_{word}_scalar",
                f"output1_{word}_gate_scalar",
                f"output2_{word}_scalar",
            )
            self.arguments.update(zip(names, scalars, strict=True))
        if clamped:
            alpha, beta, limit = (self._per_expert(low, 2 * low) for low in (1.0, 0.5, 0.6))
            self.options.update(alpha=alpha, beta=beta, limit=limit)
            unit = self.unit(self.up)
            self.arguments.update(
                gemm1_alpha=alpha, gemm1_beta=beta / unit, gemm1_clamp_limit=limit / unit
            )

    def _add_biases(self, hidden, intermediate):
        def bias(name, width):
            self.options[f"{name}_bias"] = torch.randn(self.batches, width, device=self.device) / 2
            return self.options[f"{name}_bias"] / self.unit(getattr(self, name))[:, None]

        first = [bias(name, intermediate) for name in ("up", "gate")[: 1 + self.gated]]
        self.arguments["gemm1_bias"] = self._arrange(first)
        self.arguments["gemm2_bias"] = self._arrange([bias("down", hidden)])

    def pad(self, hidden, intermediate):
        """Pads x and the weights with what upstream never reads. Their scales there are NaN."""

        def padded(operand, rows, columns):
            if torch.is_tensor(operand):
                return grown(operand, rows, columns)
            height, width = oracle.values(operand).shape[-2:]
            parts = {
                name: grown(
                    part, part.shape[-2] * rows // height, part.shape[-1] * columns // width
                )
                for name in ("data", "scales")
                if (part := getattr(operand, name)) is not None
            }
            return operand._replace(**parts)

        def grown(part, rows, columns):
            result = part.new_empty((*part.shape[:-2], rows, columns))
            poison(result)
            _movable(result)[..., : part.shape[-2], : part.shape[-1]] = _movable(part)
            return result

        first = [padded(w, intermediate, hidden) for w in (self.up, self.gate)]
        self._add_weights("gemm1_weights", first)
        self._add_weights("gemm2_weights", [padded(self.down, self.hidden, intermediate)])
        self.arguments |= self._token_arguments(padded(self.x, len(self.logits), hidden))
        self.arguments["intermediate_size"] = intermediate

    def choices(self):
        return oracle.route(self.logits, "renormalize", self.arguments["top_k"])

    def check(self, got, choices=None, x=None, **options):
        """Compares with the oracle, which takes `choices`, `x` and `options` if given."""
        x = self.x if x is None else x
        operands = (x, self.gate, self.up, self.down, *(choices or self.choices()))
        options |= self.options
        columns = got.shape[1]
        exact = oracle.moe(*operands, **options)[:, :columns]
        if self.recipe.tokens is None:
            assert_rows_close(got, exact, LAYER_BOUND)
            return
        options |= {"act_format": self.recipe.tokens, "intermediate_scale": self.intermediate_scale}
        assert_quantized_layer_close(got, exact, oracle.moe(*operands, **options)[:, :columns])
