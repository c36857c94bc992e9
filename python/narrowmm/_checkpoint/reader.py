"""Builds a checkpoint's MoE layers, or one rank's share of them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from narrowmm._checkpoint.block import Block, layers_with_experts
from narrowmm._checkpoint.checkpoint import Checkpoint, is_calibrated
from narrowmm._checkpoint.families.architecture import Architecture, read_architecture
from narrowmm._checkpoint.families.layers import is_moe_layer
from narrowmm._checkpoint.projections import Expert, stacked
from narrowmm._checkpoint.stored import Module, Stored, input_scales
from narrowmm._functions.routing import Routing
from narrowmm._layers.linear import Linear
from narrowmm._layers.moe import MoE
from narrowmm._layers.shards import Parallel, check_parallel, expert_shard, intermediate_shard
from narrowmm._native.checks import check_int
from narrowmm._native.formats import FORMATS, LIMITS, QUANTIZED
from narrowmm._tensor.packing import pack
from narrowmm._tensor.precision import AUTO, SIXTEEN_BIT, Precision
from narrowmm._tensor.qtensor import QTensor

_WHOLE = (0, 1)
# Under one expert's input scale that is further above the others', their tokens would vanish.
_WIDEST_SPREAD = 2**10


def load_layer(
    source: str | os.PathLike[str],
    layer: int,
    *,
    ep: Parallel | None = None,
    tp: Parallel | None = None,
    **options: Any,
) -> MoE:
    """See MoE.from_checkpoint."""
    ep = check_parallel("from_checkpoint", "ep", ep)
    tp = check_parallel("from_checkpoint", "tp", tp)
    reader = Reader.open(source, **options)
    if ep[1] * tp[1] > 1 and reader.model.has_latent_norm:
        raise ValueError(
            "from_checkpoint: tp or ep is given, but this model normalises the sum of its experts, "
            "so shares do not add up to the layer. Use narrowmm.distributed."
        )
    return reader.layer(layer, ep, tp)


@dataclass(frozen=True)
class _Part:
    """An expert, and the part of its intermediate size to read."""

    expert: Expert
    cut: range


class Reader(Checkpoint):
    @cached_property
    def model(self) -> Architecture:
        """What all layers have in common. A block has its own layer's."""
        return read_architecture(self.settings, 0)

    @cached_property
    def moe_layers(self) -> list[int]:
        assert self.model  # so that an unknown family is named before its tensors are
        stored = layers_with_experts(self.files.names, self.layers_prefix())
        return sorted(layer for layer in stored if is_moe_layer(self.settings, layer))

    def block(self, layer: int) -> Block:
        check_int(self.function, "layer", layer, 0)
        layers = self.moe_layers
        if layer not in layers:
            listed = layers if len(layers) < 8 else [*layers[:3], "...", layers[-1]]
            raise ValueError(
                f"{self.function}: layer is {layer}, expected one of the MoE layers that "
                f"{self.files.source} holds: {', '.join(map(str, listed)) or 'there are none'}"
            )
        model = read_architecture(self.settings, layer)
        return Block(self.files, self.schemes, model, self.layers_prefix(), layer)

    def layer(self, layer: int, ep: Parallel = _WHOLE, tp: Parallel = _WHOLE) -> MoE:
        """The whole block. The first rank of `ep` holds the shared experts."""
        block = self.block(layer)
        model, options = block.model, self.routing(block)
        if not model.shared_width or ep[0] != 0:
            return self.routed(block, ep, tp, **options)
        wide = block.shared()
        if not self._can_join(block, wide):
            return self.routed(block, ep, tp, shared=self.shared_expert(block, tp), **options)
        cut = intermediate_shard(model.intermediate, *tp)
        starts = range(0, model.shared_width, model.intermediate)
        joined = [_Part(wide, range(cut.start + n, cut.stop + n)) for n in starts]
        return self.routed(block, ep, tp, joined, **options)

    def expert_share(self, layer: int, ep: Parallel) -> MoE:
        """One rank's routed experts, with the whole shared expert beside them."""
        block = self.block(layer)
        options = self.routing(block)
        if block.model.shared_width:
            options["shared"] = self.shared_expert(block)
        return self.routed(block, ep, **options)

    def routing(self, block: Block) -> dict[str, Any]:
        """The options that take a layer from its tokens to its routed experts, and back."""
        model = block.model
        options: dict[str, Any] = {
            "router": self._router(block, block.router, model.experts),
            "routing": replace(
                model.routing, bias=self._floats(block, "routing_bias", model.experts)
            ),
            "router_bias": self._floats(block, "router_bias", model.experts),
            "expert_scale": self._floats(block, "expert_scale", model.experts),
            "router_norm": self._norm(block, "router_norm", model.hidden, model.hidden**-0.5),
        }
        if (table := block.vector("token_experts", None, model.routing.top_k)) is not None:
            options["token_experts"] = table.to(self.device)
        if model.latent is not None:
            options["latent_in"], options["latent_out"] = map(self._latent, block.latents())
            options["latent_norm"] = self._norm(block, "latent_norm", model.latent)
        return {name: value for name, value in options.items() if value is not None}

    def routed(
        self,
        block: Block,
        ep: Parallel = _WHOLE,
        tp: Parallel = _WHOLE,
        joined: Sequence[_Part] = (),
        **options: Any,
    ) -> MoE:
        """The routed experts, then the shared ones that join their launches."""
        model = block.model
        ids = expert_shard(model.experts, *ep)
        cut = intermediate_shard(model.intermediate, *tp)
        parts = [_Part(expert, cut) for expert in block.routed(ids)]
        for projection in parts[0].expert.values():
            stored = projection.stored
            if stored.format is not None and self.precision.weights is not None:
                raise ValueError(
                    f"{self.function}: quantize is {self.precision.weights!r}, expected None: "
                    f"{self.files.describe(stored.data)} is already in {stored.format}"
                )
        if ep[1] > 1:
            options |= {"num_experts": model.experts, "expert_offset": ids.start}
        if joined:
            options["shared_experts"] = len(joined)
        if model.family.scale_on_input:
            options["scale_on_input"] = True
        if "expert_scale" in options:
            options["expert_scale"] = options["expert_scale"][ids.start : ids.stop]
        options |= self._experts([*parts, *joined], self.precision, tp)
        first = parts[0].expert
        if is_calibrated(options["act_format"], [each.stored for each in first.values()]):
            modules = {role: block.routed_modules(role) for role in first}
            for role in first:
                modules[role] += [part.expert[role].stored.module for part in joined]
            held = [*ids, *range(model.experts, model.experts + len(joined))]
            options |= self._calibration(modules, held)
        block.refuse_unread()
        return MoE(**options, activation=model.activation)

    def shared_expert(self, block: Block, tp: Parallel = _WHOLE) -> MoE:
        """A layer of one expert. Its router, if it has one, is the gate on its output."""
        model, expert, precision = block.model, block.shared(), self.precision
        stays_plain = expert["up"].stored.format is None and precision.weights not in QUANTIZED
        precision = _beside(precision, expert["up"].stored.format or precision.weights)
        cut = intermediate_shard(model.shared_width, *tp)
        options = self._experts([_Part(expert, cut)], precision, tp)
        if stays_plain:
            options.pop("fast_accum", None)
        if is_calibrated(options["act_format"], [each.stored for each in expert.values()]):
            options |= self._calibration({r: [p.stored.module] for r, p in expert.items()}, [0])
        if block.shared_gate and model.family.shared_gate:
            options["router"] = self._router(block, block.shared_gate, 1)
            options["routing"] = Routing(model.family.shared_gate, top_k=1)
        return MoE(**options, activation=model.shared_activation)

    def _can_join(self, block: Block, wide: Expert) -> bool:
        """Whether the shared expert can run as more experts in the routed ones' launches."""
        model, first = block.model, block.routed(range(1))[0]
        down = first["down"].stored
        unit = max(self.precision.block if down.format is None else down.block)
        return (
            not (model.family.shared_gate or model.family.scaled_router or model.latent)
            and vars(model.activation) == vars(model.shared_activation)
            and all(_kind(wide, role) == _kind(first, role) for role in first)
            and model.shared_width % model.intermediate == 0
            and model.shared_experts <= LIMITS["shared_experts"]
            # As several narrow experts, each must start at the same place within a scale block.
            and (model.shared_experts == 1 or model.intermediate % unit == 0)
        )

    def _experts(self, parts: list[_Part], precision: Precision, tp: Parallel) -> dict[str, Any]:
        """MoE's arguments for a stack of experts. The first rank of `tp` holds the down bias."""
        first = parts[0].expert
        matrices = [each.stored for part in parts for each in part.expert.values()]
        act_format = self.act_format(precision, matrices)
        arguments = self.options | {"gate": None, "act_format": act_format}
        for role in first:
            for stored in (part.expert[role].stored for part in parts):
                if stored.kind != first[role].stored.kind:
                    stored.refuse(
                        stored.data,
                        f"is quantised differently from {first[role].stored.data}; a layer's "
                        "experts must be alike",
                    )
            # Packing each projection in turn keeps one unpacked copy at most.
            weights = stacked(
                [p.expert[role].read(role, p.cut, precision, self.device) for p in parts]
            )
            arguments[role] = pack(weights, act_format=act_format)
            del weights
            if first[role].bias is not None and (role != "down" or tp[0] == 0):
                biases = [part.expert[role].read_bias(role, part.cut) for part in parts]
                arguments[role + "_bias"] = stacked(biases).to(self.device)
        return arguments

    def _calibration(self, modules: dict[str, list[Module]], held: list[int]) -> dict[str, Tensor]:
        """The input scales of the experts `held`. The layer measures those that are left out.

        Tokens are quantised once, with the widest range of any expert on any rank, so that an
        expert can move between ranks.
        """
        options = {}
        for name, roles in (("input_scale", ("gate", "up")), ("intermediate_scale", ("down",))):
            found = [input_scales(module) for role in roles for module in modules.get(role, ())]
            usable = [scales for scales in found if scales is not None]
            if len(usable) < len(found):
                continue
            every = torch.cat(usable)
            if name != "input_scale":
                options[name] = every[held].to(self.device)
            elif every.is_meta or every.max() <= _WIDEST_SPREAD * every.median():
                options[name] = every.max().to(self.device)
        return options

    def _router(self, block: Block, stem: str, experts: int) -> Tensor:
        router = block.matrix(stem, experts, block.model.hidden).whole()
        if isinstance(router, QTensor):
            router = router.dequantize(torch.float32)
        is_cast = self.precision.weights in SIXTEEN_BIT and router.itemsize == 2
        return router.to(self.device, SIXTEEN_BIT[str(self.precision.weights)] if is_cast else None)

    def _latent(self, stored: Stored) -> Linear:
        arguments = self._linear(stored, _beside(self.precision, stored.format).act_format)
        if isinstance(arguments["weight"], Tensor):
            cast = self.precision.weights if self.precision.weights in SIXTEEN_BIT else None
            arguments["weight"] = Precision(cast).apply(arguments["weight"])
        return Linear(**arguments, batch_invariant=self.options.get("batch_invariant", False))

    def _norm(
        self, block: Block, part: str, size: int, factor: float = 1
    ) -> torch.nn.Module | None:
        weight = self._floats(block, part, size)
        if weight is None:
            return None
        norm = torch.nn.RMSNorm(size, block.model.norm_epsilon, device="meta")
        norm.weight = torch.nn.Parameter(weight * factor, requires_grad=False)
        return norm

    def _floats(self, block: Block, part: str, size: int) -> Tensor | None:
        values = block.vector(part, size)
        return None if values is None else values.to(self.device, torch.float32)


def _beside(precision: Precision, format: str | None) -> Precision:
    """`act_format` is for the routed experts. A part that cannot meet it takes its own tokens."""
    if format not in QUANTIZED:
        return replace(precision, act_format=None)
    fits = precision.act_format is None or precision.act_format in FORMATS[str(format)].tokens
    return precision if fits else replace(precision, act_format=AUTO)


def _kind(expert: Expert, role: str) -> tuple[object, ...]:
    stored = expert[role].stored
    return stored.kind, stored.format and stored.module.declared.quantizes_tokens
