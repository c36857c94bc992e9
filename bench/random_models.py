"""Real models' configs, with seeded random tensors under their checkpoints' names.

Embeddings outweigh what each layer adds to them, so tokens stay unlike and spread over the experts.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

Tensors = Iterator[tuple[str, Tensor]]

_E2M1_DEVIATION = 2.93  # over its 16 codes
_AWQ_GROUP = 128
_WEAK = 0.25  # the gain of the projections that write to the residual stream
_KEPT = ["lm_head", "*self_attn*", "*mlp.gate"]
_QUANTIZATIONS: dict[str, dict[str, Any]] = {
    "mxfp4": {"quant_method": "mxfp4"},
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": _KEPT},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": _AWQ_GROUP, "zero_point": True}
    | {"modules_to_not_convert": [name.strip("*") for name in _KEPT]},
}


@dataclass(frozen=True)
class Model:
    """gpt-oss if its scheme is MXFP4, and else Qwen3. Only FP8 quantises the attention too."""

    scheme: str
    layers: int
    hidden: int
    width: int
    experts: int
    top_k: int
    heads: tuple[int, int, int]  # of queries, of keys, and their size
    vocabulary: int

    def tiny(self) -> "Model":
        return Model(self.scheme, 2, 256, 256, 8, 2, (4, 2, 64), 512)

    def weight_bytes(self) -> float:
        """Roughly."""
        experts = 3 * self.experts * self.width * {"bf16": 2, "fp8": 1}.get(self.scheme, 0.6)
        attention = 4 * (self.heads[0] + self.heads[1]) * self.heads[2]
        return self.hidden * (self.layers * (experts + attention) + 4 * self.vocabulary)

    def cache_bytes(self, tokens: int) -> int:
        return 4 * tokens * self.layers * self.heads[1] * self.heads[2]

    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = {
            "dtype": "bfloat16",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.width,
            "num_experts_per_tok": self.top_k,
            "num_attention_heads": self.heads[0],
            "num_key_value_heads": self.heads[1],
            "head_dim": self.heads[2],
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": False,
        }
        if self.scheme == "mxfp4":
            config |= {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss"}
            config |= {"num_local_experts": self.experts, "swiglu_limit": 7.0}
        else:
            config |= {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
            config |= {"num_experts": self.experts, "moe_intermediate_size": self.width}
            config["norm_topk_prob"] = True
        if self.scheme != "bf16":
            config["quantization_config"] = dict(_QUANTIZATIONS[self.scheme])
        if self.scheme == "fp8":
            routers = [f"model.layers.{layer}.mlp.gate" for layer in range(self.layers)]
            config["quantization_config"]["ignored_layers"] = ["lm_head", *routers]
        return config

    def tensors(self, device: torch.device, seed: int = 0) -> Tensors:
        draw = _Draw(torch.Generator(device).manual_seed(seed))
        yield "model.embed_tokens.weight", draw.normal(1, self.vocabulary, self.hidden)
        yield "lm_head.weight", draw.normal(2 / self.hidden**0.5, self.vocabulary, self.hidden)
        yield "model.norm.weight", draw.ones(self.hidden)
        for layer in range(self.layers):
            for part in (self._attention(draw), self._experts(draw)):
                yield from ((f"model.layers.{layer}.{name}", tensor) for name, tensor in part)

    def _attention(self, draw: "_Draw") -> Tensors:
        queries, keys, size = self.heads
        yield "input_layernorm.weight", draw.ones(self.hidden)
        shapes = {"q": (queries * size, self.hidden), "o": (self.hidden, queries * size)}
        for name in "qkvo":
            rows, columns = shapes.get(name, (keys * size, self.hidden))
            scheme = "fp8" if self.scheme == "fp8" else "bf16"
            for key, stack in draw.matrices(scheme, 1, rows, columns, name == "o").items():
                yield f"self_attn.{name}_proj.{key}", stack[0]
            if self.scheme == "mxfp4":
                yield f"self_attn.{name}_proj.bias", draw.normal(0.01, rows)
        if self.scheme == "mxfp4":
            yield "self_attn.sinks", draw.normal(1, queries)
        else:
            yield from ((f"self_attn.{name}_norm.weight", draw.ones(size)) for name in "qk")

    def _experts(self, draw: "_Draw") -> Tensors:
        count, hidden, width = self.experts, self.hidden, self.width
        yield "post_attention_layernorm.weight", draw.ones(hidden)
        popularity = draw.normal(0.25, count, 1).exp()
        router = draw.normal(hidden**-0.5, count, hidden) * popularity
        if self.scheme == "mxfp4":
            yield "mlp.router.weight", router
            yield "mlp.router.bias", draw.normal(0.1, count)
            for name, shape in (("gate_up", (2 * width, hidden)), ("down", (hidden, width))):
                stacks = draw.matrices("mxfp4", count, *shape, name == "down")
                stacks["bias"] = draw.normal(0.02, count, shape[0])
                yield from ((f"mlp.experts.{name}_proj_{key}", t) for key, t in stacks.items())
            return
        yield "mlp.gate.weight", router
        for name in ("gate", "up", "down"):
            shape = (hidden, width) if name == "down" else (width, hidden)
            for key, stack in draw.matrices(self.scheme, count, *shape, name == "down").items():
                yield from ((f"mlp.experts.{e}.{name}_proj.{key}", t) for e, t in enumerate(stack))


@dataclass(frozen=True)
class _Draw:
    generator: torch.Generator

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.generator.device)

    def ones(self, size: int) -> Tensor:
        return self._empty((size,), torch.bfloat16).fill_(1)

    def normal(self, deviation: float, *shape: int) -> Tensor:
        return self._empty(shape, torch.bfloat16).normal_(0, deviation, generator=self.generator)

    def near(self, size: float, *shape: int) -> Tensor:
        values = self._empty(shape, torch.float32)
        return values.uniform_(0.7 * size, 1.3 * size, generator=self.generator)

    def codes(self, *shape: int) -> Tensor:
        return self._empty(shape, torch.uint8).random_(generator=self.generator)

    def matrices(self, scheme: str, count: int, n: int, k: int, weak: bool) -> dict[str, Tensor]:
        deviation = (_WEAK if weak else 1) / k**0.5
        if scheme == "bf16":
            return {"weight": self.normal(deviation, count, n, k)}
        if scheme == "fp8":
            return {
                "weight": self.normal(64, count, n, k).clamp(-448, 448).to(torch.float8_e4m3fn),
                "weight_scale_inv": self.near(deviation / 64, count, n // 128, k // 128),
            }
        if scheme == "awq":
            groups = k // _AWQ_GROUP
            return {
                "qweight": self.codes(count, k, n // 2).view(torch.int32),
                # Each is 7 or 8, so that a group's mean is near zero, as in trained weights.
                "qzeros": ((self.codes(count, groups, n // 2) & 0x11) + 0x77).view(torch.int32),
                "scales": self.near(deviation / 4.6, count, groups, n).bfloat16(),
            }
        step = deviation / _E2M1_DEVIATION
        if scheme == "mxfp4":
            exponents = self.codes(count, n, k // 32) % 2 + math.floor(127 + math.log2(step))
            return {"blocks": self.codes(count, n, k // 32, 16), "scales": exponents}
        same = self.ones(count).float()
        return {
            "weight": self.codes(count, n, k // 2),
            "weight_scale": self.near(128, count, n, k // 16).to(torch.float8_e4m3fn),
            "weight_scale_2": same * step / 128,
            "input_scale": same / 256,
        }


_GPT_OSS = Model("mxfp4", 24, 2880, 2880, 32, 4, (64, 8, 64), 201088)
_QWEN = Model("bf16", 48, 2048, 768, 128, 8, (32, 4, 128), 151936)
MODELS = {
    "gpt-oss-20b": _GPT_OSS,
    "gpt-oss-120b-16-layers": replace(_GPT_OSS, layers=16, experts=128),
    **{f"qwen3-30b-a3b-{s}": replace(_QWEN, scheme=s) for s in ("fp8", "nvfp4")},
    **{
        f"qwen3-30b-a3b-{s}-24-layers": replace(_QWEN, scheme=s, layers=24) for s in ("bf16", "awq")
    },
}
