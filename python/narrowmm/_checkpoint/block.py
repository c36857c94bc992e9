"""Where one MoE block's tensors are. Each of them is given a part in the layer, or is refused."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from narrowmm._checkpoint.families.architecture import Architecture
from narrowmm._checkpoint.files import Files
from narrowmm._checkpoint.projections import Expert, Projection
from narrowmm._checkpoint.schemes import Schemes
from narrowmm._checkpoint.stored import Module, Stored

# What models call the block. Some keep parts of it directly under the layer.
_HOMES = ("mlp.", "block_sparse_moe.", "feed_forward.", "ffn.", "mixer.", "moe.")
_LOOSE = ("experts.", "router.", "share_expert.", "shared_expert", "shared_mlp.")
_OF_A_BLOCK = "(?:" + "|".join(map(re.escape, _HOMES + _LOOSE)) + ")"

# Gate, up and down. A name that stands twice is one tensor that holds both.
_NAMES = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "gate_up_proj", "down_proj"),
    ("input_linear", "input_linear", "output_linear"),
    ("mlp1_weight", "mlp1_weight", "mlp2_weight"),
)
_SHARED = ("shared_experts.", "shared_expert.", "share_expert.")
_ROUTERS = ("gate", "router", "router.layer", "router.proj")
_ROUTING_BIASES = (
    "gate.e_score_correction_bias",
    "e_score_correction_bias",
    "gate.bias",
    "router_bias",
)
_LATENT_IN = ("fc1_latent_proj", "routed_expert_down_proj")
_LATENT_OUT = ("fc2_latent_proj", "routed_expert_up_proj")


def layers_with_experts(names: Iterable[str], prefix: str) -> set[int]:
    marks = "|".join(("experts", "gate", "router", *(names[0] for names in _NAMES[3:])))
    pattern = re.compile(rf"{re.escape(prefix)}(\d{{1,9}})\.{_OF_A_BLOCK}?(?:{marks})\.")
    return {int(match[1]) for match in map(pattern.match, names) if match}


@dataclass(frozen=True)
class Place:
    """Where one expert's matrices are, or every expert's."""

    stems: dict[str, str]  # by role
    batch: tuple[int, ...]  # the number of experts, if they are stacked
    hidden: int
    width: int

    @property
    def is_fused(self) -> bool:
        return self.stems.get("gate") == self.stems["up"]

    def shape(self, role: str) -> tuple[int, ...]:
        if role == "down":
            return *self.batch, self.hidden, self.width
        return *self.batch, self.width * (1 + self.is_fused), self.hidden


class Block:
    """Making one opens no shard: the names alone tell what each tensor is for."""

    def __init__(
        self, files: Files, schemes: Schemes, model: Architecture, layers: str, layer: int
    ) -> None:
        self.files, self.schemes, self.model = files, schemes, model
        self._layer = f"{layers}{layer}."
        self._names = set(self._own(files.names))
        self._homes = [h for h in _HOMES if any(n.startswith(self._layer + h) for n in self._names)]
        self._used: set[str] = set()

        self._routed = self._find_routed()
        self.expert_tensors = frozenset(self._used)
        self._shared = None
        if model.shared_width:
            self._shared = self._place(_SHARED, (), model.hidden, model.shared_width)
        family = model.family
        self.router = self._module(_ROUTERS)
        self.shared_gate = self._module(["shared_expert_gate"]) if family.shared_gate else None
        self._latents = [self._module(names) for names in (_LATENT_IN, _LATENT_OUT) if model.latent]
        router = self.router.removeprefix(self._layer)
        self._vectors = {
            part: self._tensor(names)
            for part, names, is_used in (
                ("routing_bias", _ROUTING_BIASES, model.has_routing_bias),
                ("router_bias", [router + ".bias"], model.has_biases),
                ("token_experts", ["gate.tid2eid"], model.has_token_table),
                ("router_norm", ["router.scale"], family.scaled_router),
                ("expert_scale", ["router.per_expert_scale"], family.scaled_router),
                (
                    "latent_norm",
                    ["routed_expert_norm.weight"],
                    model.latent and model.has_latent_norm,
                ),
            )
            if is_used
        }
        self.refuse_unread()
        for name in files.adapter_names():
            if re.search(rf"\.{layer}\.{_OF_A_BLOCK}", name):
                files.refuse_adapter(f"changes this block, with {name}")

    def refuse_unread(self) -> None:
        """Call it again after reading: a shard may hold tensors that the index leaves out."""
        for name in sorted(self._names - self._used):
            raise ValueError(
                f"{self.files.describe(name)} has no part in the MoE block that config.json "
                "describes, so narrowmm would run without it"
            )
        for name in self._own(self.files.unlisted):
            raise ValueError(
                f"{self.files.source}/{self.files.unlisted[name]}: tensor {name} is not in the "
                "index, so narrowmm would run without it"
            )

    def routed(self, ids: range) -> list[Expert]:
        if not self._routed[0].batch:
            return [self._expert(self._routed[id], self._find(self._routed[id])) for id in ids]
        return [self._expert(self._routed[0], self._stacks, id) for id in ids]

    def shared(self) -> Expert:
        """All shared experts, as the one wide expert that is stored."""
        assert self._shared is not None
        return self._expert(self._shared, self._find(self._shared))

    def latents(self) -> list[Stored]:
        """The projections to the routed experts' width and back, if there are any."""
        if self.model.latent is None:
            return []
        shape = self.model.latent, self.model.hidden
        return [self.matrix(self._latents[0], *shape), self.matrix(self._latents[1], *shape[::-1])]

    def routed_modules(self, role: str) -> list[Module]:
        """Of all experts, whichever rank holds them."""
        return [self.schemes.module(place.stems[role], place.shape(role)) for place in self._routed]

    def matrix(self, stem: str, *shape: int) -> Stored:
        return self.schemes.find(self.schemes.module(stem, shape))

    def vector(self, part: str, *shape: int | None) -> Tensor | None:
        """A copy of a small tensor, if the block has that part. None stands for any size."""
        if part not in self._vectors:
            return None
        values = self.files.view(self._vectors[part])
        sizes = zip(shape, values.shape, strict=False)
        if values.ndim != len(shape) or any(due not in (None, size) for due, size in sizes):
            raise ValueError(
                f"{self.files.describe(self._vectors[part])} has shape {list(values.shape)}, "
                f"expected {list(shape)} from config.json"
            )
        return self.files.copy(values)

    def _own(self, names: Iterable[str]) -> list[str]:
        pattern, neighbours = re.escape(self._layer) + _OF_A_BLOCK, self.model.family.neighbours
        own = filter(re.compile(pattern).match, names)
        return [name for name in own if not (neighbours and re.search(neighbours, name))]

    def _spellings(self, names: Iterable[str]) -> list[str]:
        homes = [*(self._homes or _HOMES[:1]), ""]
        return [self._layer + home + name for name in names for home in homes]

    def _has(self, stem: str) -> bool:
        return not self._names.isdisjoint(self.schemes.tensors(stem).values())

    def _module(self, names: Sequence[str]) -> str:
        """The first of these that holds a weight. If none does, reading it says so."""
        stems = self._spellings(names)
        stem = next((stem for stem in stems if self.schemes.has_weight(stem)), stems[0])
        self._used.update(self.schemes.tensors(stem).values())
        return stem

    def _tensor(self, names: Sequence[str]) -> str:
        spellings = self._spellings(names)
        name = next((name for name in spellings if name in self._names), spellings[0])
        self._used.add(name)
        return name

    def _find_routed(self) -> list[Place]:
        model = self.model
        sizes = model.latent or model.hidden, model.intermediate
        pattern = re.compile(r"\.((?:experts\.)+)\d+\.")
        numbered = next(filter(None, map(pattern.search, sorted(self._names))), None)
        if numbered is None:
            return [self._place(["experts.", ""], (model.experts,), *sizes)]
        return [self._place([f"{numbered[1]}{id}."], (), *sizes) for id in range(model.experts)]

    def _place(
        self, prefixes: Sequence[str], batch: tuple[int, ...], hidden: int, width: int
    ) -> Place:
        choices = [[p + n for n in names] for p in self._spellings(prefixes) for names in _NAMES]
        present = (stems for stems in choices if self._has(stems[0]) or self._has(stems[1]))
        stems = dict(zip(("gate", "up", "down"), next(present, choices[0]), strict=True))
        if not self.model.activation.gated:
            del stems["gate"]
        for stem in stems.values():
            self._used.update(self.schemes.tensors(stem).values())
            self._used.add(self._bias(stem))
        return Place(stems, batch, hidden, width)

    def _bias(self, stem: str) -> str:
        name = stem.removesuffix("_weight") + "_bias"
        return name if name in self._names else stem + ".bias"

    @cached_property
    def _stacks(self) -> dict[str, Stored]:
        # Gate and up, or else down, is not square, so only one way round fits both.
        place, transposed = self._routed[0], self.model.family.transposed
        try:
            return self._find(place, transposed)
        except ValueError as error:
            if not place.is_fused:
                raise
            try:
                return self._find(place, not transposed)
            except ValueError:
                raise error from None

    def _find(self, place: Place, transposed: bool = False) -> dict[str, Stored]:
        has_halves = place.is_fused and not self.model.family.interleaved
        found = {}
        for role, stem in place.stems.items():
            layout = {"has_halves": has_halves and role != "down"}
            layout["transposed"] = transposed and place.is_fused
            found[role] = self.schemes.find(self.schemes.module(stem, place.shape(role), **layout))
        return found

    def _expert(self, place: Place, found: dict[str, Stored], id: int | None = None) -> Expert:
        expert = {}
        for role, stored in found.items():
            rows = range(stored.shape[-2])
            if place.is_fused and role != "down":
                half = int(role == "up")
                in_turn = self.model.family.interleaved
                rows = rows[half::2] if in_turn else rows[half * place.width :][: place.width]
            bias = self._bias(place.stems[role])
            # Some quantisers store a bias of zeros for every module.
            if not self.model.has_biases and bias in self._names:
                values = self.files.view(bias)
                if not values.is_meta and values.float().any():
                    stored.refuse(bias, "is not zero, but this family's experts have no biases")
            expert[role] = Projection(stored, id, rows, bias if self.model.has_biases else None)
        return expert
