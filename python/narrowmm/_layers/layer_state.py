"""A layer's buffers and settings, and the calls that they make up."""

from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from narrowmm._functions.activation import Activation, as_activation
from narrowmm._functions.fused import SETTINGS, layer_arguments, new_layer_output
from narrowmm._functions.gradients.layer import track_layer
from narrowmm._functions.routing import Routing
from narrowmm._functions.scales import held_numbers
from narrowmm._layers.loading import LoadableModule
from narrowmm._layers.module import NUMBERS
from narrowmm._native.call import Arguments, ask, run
from narrowmm._native.checks import check_int, refuse_unused
from narrowmm._native.formats import FORMATS
from narrowmm._tensor.qtensor import Operand, QTensor
from narrowmm._tensor.quantize import quantize_tokens


class LayerState(LoadableModule):
    """Every tensor of a layer is a buffer, and is described once rather than on each call."""

    _function = "moe"
    hidden_size: int
    num_experts: int
    _settings: dict[str, Any]  # the options that are not tensors

    def _take_tensors(self, options: Arguments, up: QTensor) -> dict[str, Tensor]:
        """Keeps the options that are no tensors as settings, and returns the others."""
        for name in options.keys() - SETTINGS:
            raise TypeError(f"MoE: there is no option {name!r}")
        settings = {name: value for name, value in options.items() if value is not None}
        names = [
            key for key, each in settings.items() if key in NUMBERS or isinstance(each, Tensor)
        ]
        tensors = {name: settings.pop(name) for name in names}
        activation = as_activation("MoE", settings.get("activation", Activation()))
        numbers: dict[str, Any] = {}
        for name, value in activation._constants().items():
            (tensors if isinstance(value, Tensor) else numbers)[name] = value
        settings["activation"] = Activation(activation.kind, **numbers)
        routing = settings.get("routing")
        if isinstance(routing, Routing) and routing.bias is not None:
            tensors["routing_bias"] = routing.bias
            settings["routing"] = replace(routing, bias=None)
        for name in tensors.keys() & NUMBERS:
            shape = () if name == "input_scale" else up.shape[:1]
            tensors[name] = held_numbers("MoE", name, tensors[name], shape, up.device)
        self._settings = settings
        return tensors

    def _options(self) -> dict[str, Any]:
        """The options that fused_moe() would take for this layer's experts."""
        buffers = self._buffers
        options = dict(self._settings)
        options.update({key: buffers[key] for key in buffers if key in SETTINGS})
        activation = options["activation"]
        constants = {
            each.name: buffers[each.name] for each in fields(activation) if each.name in buffers
        }
        options["activation"] = replace(activation, **constants)
        if "routing_bias" in buffers:
            options["routing"] = self.routing
        return options

    def _arguments(self) -> dict[str, Any]:
        return layer_arguments("MoE", *self.weights(), self._options())

    @property
    def routing(self) -> Routing | None:
        routing: Routing | None = self._settings.get("routing")
        bias = self._buffers.get("routing_bias")
        return routing if routing is None or bias is None else replace(routing, bias=bias)

    def weights(self) -> tuple[Operand | None, Operand, Operand]:
        """The layer's own gate, up and down, packed as fused_moe() takes them."""
        gate = self._operand("gate") if "gate" in self._weights else None
        return gate, self._operand("up"), self._operand("down")

    def _run(self, arguments: Arguments) -> Tensor:
        """One call of the library, with the layer's own arguments added to these."""
        if self._watched and self._is_learning():
            return self._track(arguments)
        return run("moe", arguments, self._new_output, self._description(), self._track)

    def _track(self, arguments: Arguments) -> Tensor:
        return track_layer(self._new_output, {**self._arguments(), **arguments}, self._frozen)

    def _ask(self, question: str, arguments: Arguments) -> Any:
        return ask(question, arguments, self._description())

    def _columns(self) -> int:
        """Of the experts' sum."""
        return self._settings.get("out_features") or self._weight("down").shape[1]

    def _new_output(self, arguments: Arguments) -> Tensor:
        only_routes = arguments.get("last_stage") == "router"
        return new_layer_output(self.num_experts if only_routes else self._columns(), arguments)

    def _token_dtype(self, dtype: torch.dtype | None) -> torch.dtype:
        up = self._weight("up")
        return dtype or (up.data.dtype if up._info.is_float else torch.bfloat16)

    def _probes(
        self,
        tokens: int,
        top_k: int | None = None,
        dtype: torch.dtype | None = None,
        out_dtype: torch.dtype | None = None,
        masked: bool = False,
        quantized: bool = False,
    ) -> list[dict[str, Any]]:
        """Each way to call the layer with so many tokens, which have shapes but no memory."""
        check_int("MoE", "the token count", tokens, 0)
        up = self._weight("up")
        experts, _, hidden = up.shape
        shape = (experts, tokens, hidden) if masked else (tokens, hidden)
        values = torch.empty(shape, dtype=self._token_dtype(dtype), device="meta")
        x: Operand = values
        if quantized and self.act_format is not None:
            scale = 1.0 if FORMATS[self.act_format].has_global_scale else None
            x, _ = quantize_tokens(values, self.act_format, scale, up.column_phase)
        common = {"x": x, "out_dtype": out_dtype}
        if masked:
            refuse_unused("MoE", "with masked", top_k=top_k)
            return [common | {"rows": values.new_empty(experts, dtype=torch.int32)}]

        probes: list[dict[str, Any]] = []
        routing = self.routing
        if routing is not None:
            if top_k not in (None, routing.top_k):
                raise ValueError(f"MoE: top_k is {top_k}, expected the routing's, {routing.top_k}")
            top_k = routing.top_k
            probes.append(common | {"assume_logits": True})
            if x is values and "router" in self._options():
                probes.append(common)
        if top_k is None:
            raise ValueError("MoE: top_k is missing, expected one as the layer has no routing")
        check_int("MoE", "top_k", top_k, 1)
        ids = values.new_empty((tokens, top_k), dtype=torch.int32)
        return [*probes, common | {"ids": ids, "weights": ids.float()}]
