"""A layer's buffers and settings, and the calls that they make up."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from narrowmm._functions.activation import as_activation
from narrowmm._functions.fused import SETTINGS, layer_arguments
from narrowmm._functions.routing import Routing
from narrowmm._layers.module import PackedModule
from narrowmm._native.call import Description, ask, describe
from narrowmm._native.checks import check_device, check_int, check_shape, check_type, refuse_unused
from narrowmm._native.formats import FORMATS, float_format
from narrowmm._tensor.parts import per_matrix
from narrowmm._tensor.qtensor import Operand
from narrowmm._tensor.quantize import quantize_tokens

_BIASES = ("gate_bias", "up_bias", "down_bias")


class LayerState(PackedModule):
    """Every tensor of a layer is a buffer, and its spec is built once rather than on each call."""

    hidden_size: int
    num_experts: int
    _settings: dict[str, Any]  # the options that are not tensors

    def _hold_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Moves the options' tensors into buffers, and returns the rest."""
        settings: dict[str, Any] = dict(options)
        like = self._buffers["up"]
        for name in (*_BIASES, "expert_map"):
            tensor = settings.pop(name, None)
            if tensor is not None:
                check_type("MoE", name, tensor, Tensor)
                self._hold(name, tensor.int() if tensor.dtype == torch.int64 else tensor)
        # As tensors, so that load_weights() can change them under a captured graph.
        for name, shape in (("input_scale", ()), ("intermediate_scale", like.shape[:1])):
            scale = settings.pop(name, None)
            if scale is not None:
                self._hold(name, per_matrix("MoE", name, scale, shape, like))
        activation = as_activation("MoE", settings.get("activation", "swiglu"))
        numbers: dict[str, Any] = {}
        for name, value in activation._constants().items():
            if isinstance(value, Tensor):
                self._hold(name, per_matrix("MoE", name, value, like.shape[:1], like))
            else:
                numbers[name] = value
        settings["activation"] = type(activation)(activation.kind, **numbers)
        routing = settings.get("routing")
        if isinstance(routing, Routing) and routing.bias is not None:
            self._hold("routing_bias", routing.bias)
            settings["routing"] = replace(routing, bias=None)
        return settings

    def _hold_router(self, router: Tensor | None, bias: Tensor | None) -> None:
        if router is None:
            refuse_unused("MoE", "without router", router_bias=bias)
        elif self.routing is None:
            refuse_unused("MoE", "without routing", router=router)
        shapes = {
            "router": (self.num_experts, self.hidden_size),
            "router_bias": (self.num_experts,),
        }
        for name, tensor in (("router", router), ("router_bias", bias)):
            if tensor is not None:
                check_type("MoE", name, tensor, Tensor)
                float_format("MoE", f"the type of {name}", tensor.dtype)
                check_shape("MoE", name, tensor.shape, shapes[name])
                check_device("MoE", name, tensor, self._buffers["up"].device)
                self._hold(name, tensor)

    def _options(self) -> dict[str, Any]:
        """The options that fused_moe() would take for this layer."""
        buffers = self._buffers
        options: Any = dict(self._settings)
        options |= {
            name: tensor
            for name, tensor in buffers.items()
            if name in SETTINGS - {"router", "router_bias"}
        }
        constants = {name: buffers[name] for name in ("alpha", "beta", "limit") if name in buffers}
        options["activation"] = replace(options["activation"], **constants)
        if "routing_bias" in buffers:
            options["routing"] = replace(options["routing"], bias=buffers["routing_bias"])
        return options

    def _changed(self) -> None:
        (self._spec, inputs, _), _ = describe(
            "moe", layer_arguments("MoE", *self.weights(), self._options())
        )
        keys = {id(tensor): key for key, tensor in self._buffers.items()}
        self._keys = [keys[id(tensor)] for tensor in inputs]

    @property
    def routing(self) -> Routing | None:
        return self._options().get("routing")

    def weights(self) -> tuple[Operand | None, Operand, Operand]:
        """The layer's own gate, up and down, packed as fused_moe() takes them."""
        gate = self._operand("gate") if "gate" in self._weights else None
        return gate, self._operand("up"), self._operand("down")

    def _held(self) -> Description:
        return self._spec, tuple([self._buffers[key] for key in self._keys]), ()

    def _token_dtype(self, dtype: torch.dtype | None) -> torch.dtype:
        up = self._weight("up")
        return dtype or (up.data.dtype if FORMATS[up.format].is_float else torch.bfloat16)

    def _ask(
        self,
        question: str,
        tokens: int,
        top_k: int | None = None,
        dtype: torch.dtype | None = None,
        out_dtype: torch.dtype | None = None,
        masked: bool = False,
        quantized: bool = False,
    ) -> Any:
        """A call with so many tokens, which have shapes but no memory."""
        check_int("MoE", "the token count", tokens, 0)
        experts, _, hidden = self._weight("up").shape
        shape = (experts, tokens, hidden) if masked else (tokens, hidden)
        values = torch.empty(shape, dtype=self._token_dtype(dtype), device="meta")
        x: Operand = values
        if quantized and self.act_format is not None:
            scale = 1.0 if FORMATS[self.act_format].has_global_scale else None
            x, _ = quantize_tokens(values, self.act_format, scale, self._weight("up").column_phase)
        call: dict[str, Any] = {"x": x, "out_dtype": out_dtype}
        routing = self._settings.get("routing")
        if masked or routing is not None:
            refuse_unused("MoE", "with masked or a routing", top_k=top_k)
        if masked:
            call["rows"] = values.new_empty(experts, dtype=torch.int32)
        elif routing is not None:
            call["assume_logits"] = True
        elif top_k is None:
            raise ValueError("MoE: top_k is missing, expected one as the layer has no routing")
        else:
            check_int("MoE", "top_k", top_k, 1)
            call["ids"] = values.new_empty((tokens, top_k), dtype=torch.int32)
            call["weights"] = values.new_empty((tokens, top_k), dtype=torch.float32)
        return ask(question, call, self._held())
