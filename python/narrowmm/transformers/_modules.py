"""The modules that stand in for transformers' own. Pickles of converted models name them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from narrowmm._layers.linear import Linear
from narrowmm._layers.moe import MoE
from narrowmm._tensor.qtensor import QTensor
from narrowmm.lora import Factors
from narrowmm.lora import run as run_adapted
from narrowmm.transformers._calls import llama4_forward, run_with_norm
from narrowmm.transformers._decoded import Decoded

Terms = Mapping[str, Factors] | None  # an adapter's, for gate, up and down


def _tokens_for(weight: QTensor, x: Tensor) -> Tensor:
    """`x` in a type that these weights can meet."""
    if weight._info.is_float:
        return x if x.dtype == weight.data.dtype else x.to(weight.data.dtype)
    return x if x.itemsize == 2 else x.bfloat16()


def refuse_adapter(keys: list[str]) -> None:
    """PEFT passes over modules that it cannot adapt, and then over their adapters' tensors."""
    if keys:
        raise ValueError(
            f"{keys[0]} belongs to an adapter for a module that runs on narrowmm, and would be "
            "left out: the adapter's config does not target it"
        )


class _StandIn(nn.Module):
    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        inner = [key for key in state_dict if key.startswith(prefix) and "." in key[len(prefix) :]]
        children = tuple(f"{prefix}{name}." for name in self._modules)
        refuse_adapter([key for key in inner if not key.startswith(children)])
        super()._load_from_state_dict(state_dict, prefix, *rest)


class Experts(_StandIn):
    """A layer, with the call of the transformers experts module that it replaces."""

    _apply_norm: Callable[..., Tensor] | None = None
    # How the replaced module held its weights, which an adapter follows. Old pickles do not say.
    form: Mapping[str, Any] = {
        "parameters": ("gate_up_proj", "up_proj", "down_proj"),
        "dtype": torch.bfloat16,
        "transposed": False,
        "is_transposed": False,
        "interleaved": None,
    }

    def __init__(self, layer: MoE, original: Any) -> None:
        super().__init__()
        self.layer = layer
        self.num_experts = layer.num_experts
        if getattr(original, "has_post_expert_norm", False):
            self.post_expert_norm = original.post_expert_norm
            self._apply_norm = type(original)._apply_post_expert_norm

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, terms: Terms = None
    ) -> Tensor:
        if self._apply_norm is None:
            return self._run(hidden_states, top_k_index, top_k_weights, terms)
        run = functools.partial(self._run, terms=terms)
        norm = functools.partial(self._apply_norm, self)
        return run_with_norm(run, norm, self.num_experts, hidden_states, top_k_index, top_k_weights)

    def _run(self, hidden_states: Tensor, ids: Tensor, weights: Tensor, terms: Terms) -> Tensor:
        x = _tokens_for(self.layer._weight("up"), hidden_states)
        out_dtype = None if x is hidden_states else hidden_states.dtype
        if terms:
            return run_adapted(self.layer, x, ids, weights, out_dtype=out_dtype, **terms)
        return self.layer(x, ids=ids, weights=weights, out_dtype=out_dtype)

    def replaced_parameters(self) -> int:
        weights = sum(w.shape.numel() for w in self.layer.weights() if w is not None)
        return weights + sum(b.numel() for n, b in self.layer.named_buffers() if n.endswith("bias"))


class ModelLinear(_StandIn, Linear):
    """Takes and returns the model's own type, FP32 included, and shows its weight in that type."""

    _data_suffix = "_data"
    _dtype = torch.bfloat16
    _flipped = False  # the replaced module held [in_features, out_features]

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self._decoded()
        held = self._weight("weight")
        like = torch.empty(held.shape, dtype=self._dtype, device="meta")
        return Decoded(self._decoded, like.T if self._flipped else like, held.device)

    @property
    def bias(self) -> Tensor | None:
        return self._buffers.get("bias")

    def _decoded(self) -> Tensor:
        values = self._weight("weight").dequantize(self._dtype)
        return values.T if self._flipped else values

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._dtype = fn(self._weight("weight").data.new_empty(0, dtype=self._dtype)).dtype
        return super()._apply(fn, recurse)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        tokens = _tokens_for(self._weight("weight"), x)
        return super().forward(tokens, out_dtype=None if tokens is x else x.dtype)

    def replaced_parameters(self) -> int:
        return self.out_features * (self.in_features + (self.bias is not None))


class Llama4Block(Llama4TextMoe):  # type: ignore[misc]
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        return llama4_forward(self, self.experts, hidden_states)


def stand_ins(model: nn.Module) -> dict[str, Experts | ModelLinear]:
    return {name: m for name, m in model.named_modules() if isinstance(m, Experts | ModelLinear)}


def refuse_saving(*arguments: Any, **options: Any) -> None:
    """The save_pretrained of a model that version 0.1.0 pickled."""
    raise RuntimeError("save_pretrained: run `del model.save_pretrained` on this unpickled model")
