"""The modules that stand in for transformers' own, and where a model has those."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from narrowmm._layers.linear import Linear
from narrowmm._layers.moe import MoE


def _tokens_for(weight: Tensor, x: Tensor) -> Tensor:
    """`x` in a type that these weights can meet."""
    if weight.itemsize == 2:
        return x if x.dtype == weight.dtype else x.to(weight.dtype)
    return x if x.itemsize == 2 else x.bfloat16()


class Experts(nn.Module):
    """A layer, with the call of transformers' experts modules."""

    def __init__(self, layer: MoE) -> None:
        super().__init__()
        self.layer = layer
        self.num_experts = layer.num_experts

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        layer = self.layer
        x = _tokens_for(layer._buffers["up"], hidden_states)
        out_dtype = None if x is hidden_states else hidden_states.dtype
        return layer(x, ids=top_k_index, weights=top_k_weights, out_dtype=out_dtype)


class ModelLinear(Linear):
    """Takes and returns the model's own type, FP32 included."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        tokens = _tokens_for(self._buffers["weight"], x)
        return super().forward(tokens, out_dtype=None if tokens is x else x.dtype)


def llama4_forward(
    block: Any, experts: Callable[[Tensor, Tensor, Tensor], Tensor], hidden_states: Tensor
) -> tuple[Tensor, Tensor]:
    """Sends each token to its own experts, where the original sends it to all of them."""
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = block.router(x)
    ids = logits.topk(block.router.top_k, dim=1).indices
    return block.shared_expert(x) + experts(x, ids, scores.gather(1, ids)), logits


class Llama4Block(Llama4TextMoe):  # type: ignore[misc]
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        return llama4_forward(self, self.experts, hidden_states)


def find_experts(model: nn.Module) -> list[str]:
    """The names of the experts modules. Raises if one has a call that we do not know."""
    names = []
    for name, module in model.named_modules():
        kind = type(module)
        # transformers' decorator wraps the forward of every class that keeps to its interface.
        registered = hasattr(module, "is_transposed") and hasattr(kind.forward, "__wrapped__")
        if registered or kind.__name__ == "Llama4TextExperts":
            names.append(name)
        elif isinstance(module, Experts):
            raise ValueError(f"{name} already runs on narrowmm; load the model anew to change it")
        elif kind.__name__.endswith("Experts") or name.endswith(".experts"):
            raise ValueError(
                f"narrowmm does not recognise {name}, a {kind.__name__}: expected experts that use "
                "transformers' experts interface, or Llama 4's"
            )
    return names


def holder_of(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def put_experts(model: nn.Module, name: str, layer: MoE) -> None:
    block = holder_of(model, name)
    model.set_submodule(name, Experts(layer).train(block.training))
    if isinstance(block, Llama4TextMoe):
        block.__class__ = Llama4Block


def refuse_saving(*arguments: Any, **options: Any) -> NoReturn:
    raise RuntimeError(
        "save_pretrained: this model holds narrowmm layers, which from_pretrained would take for "
        "missing weights. Keep the original checkpoint, or save model.state_dict()."
    )
