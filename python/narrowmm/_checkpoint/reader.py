"""Builds a checkpoint's MoE layers, or one rank's share of them."""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from narrowmm._checkpoint.families import Settings, read_architecture
from narrowmm._checkpoint.files import Files
from narrowmm._checkpoint.projections import ROLES, Block, Expert, stacked
from narrowmm._checkpoint.schemes import read_scheme
from narrowmm._functions.activation import Activation
from narrowmm._functions.routing import Routing
from narrowmm._layers.moe import MoE
from narrowmm._layers.shards import Parallel, check_parallel, expert_shard, intermediate_shard
from narrowmm._layers.shared_expert import MoEWithSharedExpert, SharedExpert
from narrowmm._native.checks import check_int
from narrowmm._native.formats import QUANTIZED
from narrowmm._tensor.packing import pack
from narrowmm._tensor.precision import AUTO, Precision
from narrowmm._tensor.qtensor import QTensor

_LAYERS = (
    "model.layers.",
    "language_model.model.layers.",
    "model.language_model.layers.",
    "layers.",
    "block.",
)
_BLOCKS = (".mlp.", ".block_sparse_moe.", ".feed_forward.")
_RUN_OPTIONS = ("batch_invariant", "fast_accum", "max_sms", "dependent_launch")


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
    return Reader.open(source, **options).layer(layer, ep, tp)


@dataclass(frozen=True)
class _Part:
    """An expert, and the part of its intermediate size to read."""

    expert: Expert
    cut: range


class Reader:
    def __init__(
        self, files: Files, precision: Precision, device: torch.device | str, **options: Any
    ) -> None:
        for name in options.keys() - _RUN_OPTIONS:
            raise TypeError(f"from_checkpoint: there is no option {name!r}")
        self.files, self.precision, self.options = files, precision, options
        self.device = torch.device(device)
        self.settings = Settings(files)
        self.model = read_architecture(self.settings)
        self.scheme = read_scheme(self.settings, files.json("hf_quant_config.json", required=False))

    @classmethod
    def open(
        cls,
        source: str | os.PathLike[str],
        *,
        device: torch.device | str | None = None,
        quantize: str | None = None,
        group_size: int | None = None,
        act_format: str | None = AUTO,
        revision: str | None = None,
        **options: Any,
    ) -> "Reader":
        precision = Precision(quantize, act_format, group_size).check("from_checkpoint", "quantize")
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        return cls(Files(source, revision), precision, device, **options)

    def layers_prefix(self) -> str:
        """What comes before a layer's number in its tensors' names."""
        for prefix in _LAYERS:
            if any(name.startswith(prefix) for name in self.files.names):
                return prefix
        raise ValueError(
            f"{self.files.source}: no tensor's name starts with {' or '.join(_LAYERS)}"
        )

    def block(self, layer: int) -> Block:
        check_int("from_checkpoint", "layer", layer, 0)
        layers = list(self.model.moe_layers)
        if layer not in layers:
            listed = layers if len(layers) < 8 else [*layers[:3], "...", layers[-1]]
            raise ValueError(
                f"from_checkpoint: layer is {layer}, expected one of the MoE layers of "
                f"{self.settings.where}: {', '.join(map(str, listed))}"
            )
        layers_prefix = self.layers_prefix()
        prefixes = [f"{layers_prefix}{layer}{block}" for block in _BLOCKS]
        present = (p for p in prefixes if any(name.startswith(p) for name in self.files.names))
        return Block(self.files, self.scheme, self.model, next(present, prefixes[0]))

    def layer(self, layer: int, ep: Parallel = (0, 1), tp: Parallel = (0, 1)) -> MoE:
        """The whole block. The first rank of `ep` holds the shared experts."""
        block = self.block(layer)
        options = self.routing(block)
        if not self.model.shared_experts or ep[0] != 0:
            return self.routed(block, ep, tp, **options)
        wide, first = block.shared(), block.routed(range(1))[0]
        count, width = self.model.shared_experts, self.model.intermediate
        alike = all(wide[role].stored.kind == first[role].stored.kind for role in ROLES)
        # As several narrow experts, each must start at the same place within a scale block.
        if alike and (count == 1 or width % max(self._block(first)) == 0):
            cut = intermediate_shard(width, *tp)
            cuts = [range(cut.start + n * width, cut.stop + n * width) for n in range(count)]
            return self.routed(block, ep, tp, [_Part(wide, cut) for cut in cuts], **options)
        result = self.routed(block, ep, tp, make=MoEWithSharedExpert, **options)
        result.shared = self.shared_expert(block, tp)
        return result

    def routing(self, block: Block) -> dict[str, Any]:
        """The options that let a layer route its own tokens."""
        model = self.model
        stem, stored = block.router()
        router = stored.read(None, range(model.experts), range(model.hidden))
        if isinstance(router, QTensor):
            router = router.dequantize(torch.float32)
        options: dict[str, Any] = {"router": router.to(self.device)}
        if self.precision.weights in ("bf16", "fp16") and router.itemsize == 2:
            options["router"] = self.precision.apply(options["router"])
        bias = None
        if model.has_routing_bias:
            bias = self._vector(block, stem + ".e_score_correction_bias")
        if model.has_biases:
            options["router_bias"] = self._vector(block, stem + ".bias")
        routing = Routing(model.routing, top_k=model.top_k, bias=bias, **model.routing_options)
        return options | {"routing": routing}

    def routed(
        self,
        block: Block,
        ep: Parallel = (0, 1),
        tp: Parallel = (0, 1),
        shared: list[_Part] | None = None,
        make: type[MoE] = MoE,
        **options: Any,
    ) -> MoE:
        """The routed experts. The first rank of `tp` holds the down bias."""
        model = self.model
        ids = expert_shard(model.experts, *ep)
        cut = intermediate_shard(model.intermediate, *tp)
        parts = [_Part(expert, cut) for expert in block.routed(ids)]
        stored = parts[0].expert["up"].stored
        if stored.format is not None and self.precision.weights is not None:
            raise ValueError(
                f"quantize is {self.precision.weights!r}, expected None: "
                f"{self.files.describe(stored.data)} is already in {stored.format}"
            )
        if model.has_biases:
            for role, bias in block.biases(ids, cut).items():
                if role != "down" or tp[0] == 0:
                    options[role + "_bias"] = bias.to(self.device)
        if ep[1] > 1:
            options |= {"num_experts": model.experts, "expert_offset": ids.start}
        if shared:
            options["shared_experts"] = len(shared)
        if model.scale_on_input:
            options["scale_on_input"] = True
        return make(**self._experts(parts + (shared or []), self.precision), **options)

    def shared_expert(self, block: Block, tp: Parallel = (0, 1)) -> SharedExpert:
        expert = block.shared()
        precision = self.precision
        stays_plain = expert["up"].stored.format is None and precision.weights not in QUANTIZED
        if stays_plain:
            precision = replace(precision, act_format=None)
        cut = intermediate_shard(len(expert["up"].rows), *tp)
        arguments = self._experts([_Part(expert, cut)], precision)
        if stays_plain:
            arguments.pop("fast_accum", None)
        return SharedExpert(**arguments)

    def activations(self, precision: Precision, *formats: str | None) -> str | None:
        """The act_format for weights stored in these formats."""
        weights_only = precision.act_format == AUTO and not self.scheme.quantizes_activations
        chosen = precision.activations(*(format or precision.weights for format in formats))
        return None if weights_only else chosen

    def _experts(self, parts: list[_Part], precision: Precision) -> dict[str, Any]:
        """MoE's arguments for a stack of experts."""
        stored = [parts[0].expert[role].stored for role in ROLES]
        act_format = self.activations(precision, *(each.format for each in stored))
        activation = Activation(self.model.activation, **self.model.activation_options)
        arguments = self.options | {"activation": activation, "act_format": act_format}
        # Packing each projection in turn keeps one unpacked copy at most.
        for role in ROLES:
            weights = stacked([self._read(part, role, parts[0], precision) for part in parts])
            arguments[role] = pack(weights, act_format=act_format)
            del weights
        if all(each.input_scale and each.format == act_format for each in stored):
            gate, up, down = (self._input_scales(parts, role) for role in ROLES)
            # The tokens are quantised once for all experts, with the widest range.
            arguments["input_scale"] = torch.maximum(gate, up).max()
            arguments["intermediate_scale"] = down
        return arguments

    def _read(self, part: _Part, role: str, first: _Part, precision: Precision) -> Any:
        projection, model = part.expert[role], first.expert[role].stored
        if projection.stored.kind != model.kind:
            raise ValueError(
                f"{self.files.describe(projection.stored.data)} is quantised differently from "
                f"{model.data}, or only one has an input scale; a layer's experts must be alike"
            )
        return projection.read(*projection.shard(role, part.cut), precision, self.device)

    def _input_scales(self, parts: list[_Part], role: str) -> Tensor:
        projections = [part.expert[role] for part in parts]
        scales = [each.stored.read_input_scale(each.expert) for each in projections]
        return torch.stack([scale for scale in scales if scale is not None]).to(self.device)

    def _block(self, expert: Expert) -> tuple[int, int]:
        stored = expert["down"].stored
        return self.precision.block if stored.format is None else stored.block

    def _vector(self, block: Block, name: str) -> Tensor:
        values = self.files.copy(block.vector(name, self.model.experts))
        return values.to(self.device, torch.float32)
