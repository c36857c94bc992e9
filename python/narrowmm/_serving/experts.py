"""One of an engine's layers of experts, from loading to serving."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from narrowmm._functions.activation import Activation
from narrowmm._functions.routing import Routing, route
from narrowmm._layers.module import TABLES
from narrowmm._layers.moe import MoE
from narrowmm._serving import background
from narrowmm._serving.comparison import CHECKED_TOKENS, compare
from narrowmm._serving.reference import expected_output
from narrowmm._serving.schemes import Parameters
from narrowmm._serving.storage import Replace, Storage, parameters_of, plain
from narrowmm._tensor.packing import packed
from narrowmm._tensor.precision import Precision, format_of
from narrowmm._tensor.qtensor import Operand, as_qtensor

# From so many tokens, cuBLAS makes a router's logits sooner than the layer's own GEMM does.
MANY_TOKENS = 2048
_checked_kinds: set[str] = set()


@dataclass(eq=False)
class Experts:
    """Runs the weights that lie in a layer's parameters. It keeps no tensor of its own."""

    storage: Storage
    activation: Activation
    dtype: torch.dtype
    top_k: int
    max_tokens: int
    scale_on_input: bool = False
    batch_invariant: bool = False
    output_scale: float = 1.0
    routing: Routing | None = None  # for calls with logits
    router: Module | None = None  # the engine's linear layer that makes them, for calls without
    round_logits: bool = True  # as that layer does, unless it was built to give FP32
    _moe: MoE | None = field(default=None, repr=False)
    _addresses: list[int] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        self._names = self.storage.names

    def try_out(self, parameters: Parameters) -> None:
        """Raises a ValueError that says why, if such parameters cannot be served. Meta will do."""
        if self.dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(f"its tokens are {self.dtype}, and not of 16 bits")
        weights = self.storage.loaded(parameters)
        moe = self._build(weights, self.storage.loaded_biases(parameters), None)
        moe.workspace_bytes(self.max_tokens, top_k=self.top_k)
        for name, operand in weights.items():
            w = as_qtensor("MoE", name, operand)
            if not w._info.is_packable and (w._is_stand_in or packed(w, moe.act_format) is not w):
                raise ValueError(f"its {name} weights {list(w.shape)} cannot be read in place")

    @torch.no_grad()
    def load(self, layer: Module, expert_map: Tensor | None, replace: Replace) -> None:
        """Takes up what the loaders have written, the first time or again."""
        parameters = parameters_of(layer)
        if self.storage.is_packed(parameters):
            return  # nothing was written since the last time
        shapes = [(parameters[name].dtype, parameters[name].shape) for name in self._names]
        device = parameters[self._names[0]].device
        kind = repr((self._settings(), shapes, device, expert_map is None))
        check = None if kind in _checked_kinds else self._new_check(parameters, expert_map)
        del parameters
        self.storage.prepare(layer, replace)
        if self._moe is None:
            moe = self._on(layer, expert_map)
            if check:  # so, the first of its kind
                self._warm_up(moe)
                self._check_router(moe)
        # A reload may pass parameters that the engine then copies over the first ones, and drops.
        if check and check(self._build(*self.storage.served(parameters_of(layer)), expert_map)):
            _checked_kinds.add(kind)

    def on(self, layer: Module, expert_map: Tensor | None) -> MoE:
        """The MoE on this layer's parameters, with all its kernels compiled."""
        background.finish()
        return self._on(layer, expert_map)

    def logits_ahead(self, x: Tensor) -> Tensor | None:
        """The router's logits, or None where the layer had better make them itself."""
        if len(x) < MANY_TOKENS or self.batch_invariant or not self.round_logits:
            return None
        router = self._router()
        return torch.nn.functional.linear(x, router["router"], router.get("router_bias"))

    def _on(self, layer: Module, expert_map: Tensor | None) -> MoE:
        """It is built anew if the engine has moved a parameter."""
        held: Any = layer._parameters
        addresses = [held[name].data_ptr() for name in self._names]
        router = self.router._parameters.values() if self.router else ()
        for table in (expert_map, self.routing.bias if self.routing else None, *router):
            addresses.append(0 if table is None else table.data_ptr())
        if self._moe is None or addresses != self._addresses:
            parameters = parameters_of(layer)
            moe = self._build(*self.storage.served(parameters), expert_map, self._router())
            _refuse_copies(moe, parameters)
            self._moe, self._addresses = moe, addresses
        return self._moe

    def _settings(self) -> tuple[object, ...]:
        routing = self.routing and (
            self.routing.method,
            self.routing.groups,
            self.routing.top_groups,
            self.routing.bias is None,
        )
        layout = (self.storage.names, self.storage.interleaved)
        options = (self.dtype, self.top_k, self.output_scale, self.max_tokens)
        flags = (self.scale_on_input, self.batch_invariant, self.round_logits)
        router = self.router and [each is None for each in self.router._parameters.values()]
        return layout, self.activation, routing, router, options, flags

    def _router(self) -> dict[str, Tensor]:
        held = self.router._parameters if self.router else {}
        parts = {"router": held.get("weight"), "router_bias": held.get("bias")}
        return {name: plain(part) for name, part in parts.items() if part is not None}

    def _build(
        self,
        weights: dict[str, Operand],
        biases: dict[str, Tensor],
        expert_map: Tensor | None,
        router: dict[str, Tensor] | None = None,
    ) -> MoE:
        options: dict[str, Any] = {
            "activation": self.activation,
            "routing": self.routing,
            "act_format": Precision().activations(format_of(weights["up"])),
            "expert_map": expert_map,
            "scale_on_input": self.scale_on_input,
            "batch_invariant": self.batch_invariant,
            **biases,
            **(router or {}),
        }
        if router:
            options["round_logits"] = self.round_logits
        if self.output_scale != 1:
            options["output_scale"] = self.output_scale
        return MoE(weights.get("gate"), weights["up"], weights["down"], **options)

    def _warm_up(self, moe: MoE) -> None:
        warm_up = partial(moe.warmup, self.max_tokens, dtype=self.dtype)
        background.start(partial(warm_up, top_k=self.top_k))
        if self.routing is not None:
            padding = torch.empty(self.max_tokens, dtype=torch.bool, device="meta")
            background.start(partial(warm_up, padding=padding))

    def _check_router(self, moe: MoE) -> None:
        """By its logits, as a near tie would change the layer's output by much."""
        if router := self._router():
            weight, generator = router["router"], torch.Generator().manual_seed(0)
            x = torch.randn(CHECKED_TOKENS[-1], weight.shape[1], generator=generator, device="cpu")
            x = x.to(weight)
            want = x.float() @ weight.float().T + router.get("router_bias", 0)
            name = f"the router of {moe}"
            compare(name, lambda tokens: moe.router_logits(x[:tokens]), want, self.dtype, False)

    def _new_check(
        self, parameters: Parameters, expert_map: Tensor | None
    ) -> Callable[[MoE], bool]:
        """Works the reference out now. The result compares a layer with it, after packing.

        That raises if they differ, and returns false if the weights are no numbers to compare.
        """
        local = len(parameters[self._names[0]])
        up = self.storage.loaded(parameters, slice(1))["up"]
        count = min(CHECKED_TOKENS[-1], self.max_tokens)
        draw: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
        experts = local if expert_map is None else len(expert_map)
        x = torch.randn(count, up.shape[-1], dtype=self.dtype, **draw).to(up.device)
        logits = torch.randn(count, experts, dtype=torch.float32, **draw).to(up.device)
        if self.routing is None:
            weights, ids = logits.sigmoid().topk(min(self.top_k, experts))
            choices = {"ids": ids.int(), "weights": weights}
        else:
            ids, weights = route(logits, self.routing)
            choices = {"logits": logits}
        ids = ids if expert_map is None else expert_map[ids.long()]
        want = self.output_scale * expected_output(
            self.storage, parameters, self.activation, x, ids, weights, self.scale_on_input
        )

        def check(moe: MoE) -> bool:
            def run(tokens: int) -> Tensor:
                return moe(x[:tokens], **{name: each[:tokens] for name, each in choices.items()})

            return compare(str(moe), run, want, self.dtype, moe.act_format is not None)

        return check


def _refuse_copies(moe: MoE, parameters: Parameters) -> None:
    """A copy would go stale, with no sign of it, when the engine moves or reloads an expert."""
    memory = {each.untyped_storage().data_ptr() for each in parameters.values()}
    for name, buffer in moe.named_buffers():
        if name not in TABLES and buffer.untyped_storage().data_ptr() not in memory:
            raise RuntimeError(f"narrowmm: {name} of {moe} cannot be read where the engine has it")
