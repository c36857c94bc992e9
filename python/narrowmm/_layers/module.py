"""What Linear and MoE share: packed weights that behave like a module's buffers.

A module borrows all of its weights' tensors from the caller, with their biases, scales and
constants, or it owns copies of them all. A change in place is so seen whole or not at all. What
only chooses experts, such as a router or an expert_map, is always borrowed.
"""

from collections.abc import Callable, Mapping
from itertools import combinations
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from narrowmm._layers.direct_module import DirectModule
from narrowmm._native.call import Description, describe
from narrowmm._native.formats import LIMITS, float_format
from narrowmm._tensor.arrangement import Arrangement
from narrowmm._tensor.memory import overlap, same_storage, same_view
from narrowmm._tensor.packing import packed
from narrowmm._tensor.qtensor import Operand, QTensor, unwrapped

# The buffers that belong to no weight.
TABLES = frozenset(
    {"router", "router_bias", "router_norm", "routing_bias", "expert_map", "token_experts"}
)
# Those that can get a gradient. The module holds the caller's very tensor, if that is a leaf.
LEARNED = ("router", "router_bias", "router_norm")
# Numbers that the kernels read as FP32. Borrowed ones of another type are converted on each call.
NUMBERS = frozenset({"input_scale", "intermediate_scale", "expert_scale", "alpha", "beta", "limit"})
# No pickle holds these. They are worked out from the rest, or are about tensors of the caller's.
_NOT_PICKLED = ("_text", "_keys", "_unloaded", "_watched", "_frozen")
_PICKLED_BY_0_1_0 = ("_spec", "_logits_spec", "_choices_spec", "_router_options")


def state_key(name: str, part: str) -> str:
    return name if part == "data" else f"{name}_{part}"


class PackedModule(DirectModule):
    """Holds one copy of its weights, as buffers."""

    _function: ClassVar[str]  # of the library, which a call runs
    # Follows a weight's name in the key of its data, if a subclass needs the bare name.
    _data_suffix: ClassVar[str] = ""
    _buffers: dict[str, Tensor]  # type: ignore[assignment]

    def __init__(self, act_format: str | None) -> None:
        super().__init__()
        self.act_format = act_format
        # For each weight: its layout, and the buffer that holds each of its parts.
        self._weights: dict[str, tuple[Arrangement, dict[str, str]]] = {}
        # The matrices of a module from the meta device that have had no values yet.
        self._unloaded: set[tuple[str, int]] = set()
        # For each tensor that required grad but is held detached, an empty one that stands for it.
        self._frozen: dict[str, Tensor] = {}

    def _arguments(self) -> dict[str, Any]:
        """What every call says about the module's own tensors and settings."""
        raise NotImplementedError

    def _describe(self) -> None:
        """Works out the description of _arguments(). Call it once a buffer has been replaced."""
        (self._text, inputs, _), _ = describe(self._function, self._arguments())
        keys = {id(tensor): key for key, tensor in self._buffers.items()}
        self._keys = [keys[id(tensor)] for tensor in inputs]
        self._watched = [key for key in ("router", "router_bias") if key in keys.values()]
        self._watched += self._frozen

    def _is_learning(self) -> bool:
        """Whether a tensor of the module's own, which run() does not look at, requires grad."""
        for key in self._watched:
            if key in self._frozen or self._buffers[key].requires_grad:
                return torch.is_grad_enabled()
        return False

    def _description(self) -> Description:
        if self._unloaded and not torch.compiler.is_compiling():
            on_gpu = self._buffers[self._keys[0]].is_cuda
            if on_gpu and torch.cuda.is_current_stream_capturing():
                self._unloaded.clear()  # the graph holds the addresses and layouts from now on
        buffers, tensors = self._buffers, []
        for key in self._keys:  # quicker than a comprehension
            tensors.append(buffers[key])
        return self._text, tuple(tensors), ()

    def _hold(
        self, weights: Mapping[str, QTensor], others: Mapping[str, Tensor], *, copy: bool = False
    ) -> None:
        """Makes buffers of all the module's tensors. It copies them all if any needs a copy."""
        for name, w in weights.items():  # packing takes memory
            count, depth = w.shape[:-2].numel(), w.shape[-1]
            most = LIMITS["experts"] + LIMITS["shared_experts"]
            if count > most or depth > LIMITS["depth"]:
                raise ValueError(
                    f"{type(self).__name__}: {name} has shape {list(w.shape)}, expected at most "
                    f"{LIMITS['experts']} experts and {LIMITS['depth']} columns"
                )
        copy = copy or any(w._is_stand_in for w in weights.values())
        given = {name: w.data for name, w in weights.items()} | dict(others)
        weights = {name: w._map(Tensor.detach) for name, w in weights.items()}
        others = {key: tensor.detach() for key, tensor in others.items()}
        companions = [tensor for key, tensor in others.items() if key not in TABLES]
        formats, held = self._packed(weights)
        copy = copy or any(held[name] is not w for name, w in weights.items())
        copy = copy or _are_entangled(list(weights.values()), companions)
        for name, w in weights.items():
            if copy and held[name] is w:
                held[name] = packed(w, formats[name], copy=True)
        for key, tensor in others.items():
            if key in TABLES:  # copied only if a load would otherwise write two buffers at once
                rest = [other for name, other in others.items() if name != key]
                rest += [part for w in held.values() for part in w._tensors]
                private = any(overlap(tensor, other) for other in rest)
            else:
                private = copy
            others[key] = _copied(key, tensor) if private else tensor
            if key in LEARNED and not private and given[key].is_leaf:
                others[key] = given.pop(key)
        for key, tensor in given.items():
            if tensor.requires_grad and torch.is_grad_enabled():
                self._frozen[key] = torch.empty(0, device="cpu", requires_grad=True)
        self._buffers.clear()
        for name, w in held.items():
            self._put(name, w)
        self._buffers.update(others)
        self._describe()

    def _packed(
        self, weights: Mapping[str, QTensor]
    ) -> tuple[dict[str, str | None], dict[str, QTensor]]:
        """The act_format that each weight is packed for, and the result."""
        formats: dict[str, str | None] = dict.fromkeys(weights, self.act_format)
        held = {name: packed(w, self.act_format) for name, w in weights.items()}
        pair = [name for name in ("gate", "up") if name in held]
        # Gate and up share a kernel, so both take the FP8 layout or neither does.
        if {held[name]._arrangement.layout for name in pair} == {"packed8", "packed16"}:
            formats |= dict.fromkeys(pair)
            held |= {name: packed(weights[name], None) for name in pair}
        for name, w in weights.items():
            relaid = held[name]._arrangement != w._arrangement
            if relaid and w.layout == "packed" and not w.data.is_contiguous():
                raise ValueError(
                    f"{type(self).__name__}: {name} lies in bytes of the caller's, in a layout "
                    f"that does not suit this module; pack it with act_format={formats[name]!r}"
                )
        return formats, held

    def _put(self, name: str, w: QTensor) -> None:
        keys = {part: state_key(name, part) for part in w._parts}
        keys["data"] += self._data_suffix
        for part, key in keys.items():
            # Halves of one weight share a scale. As one object, named_buffers() gives it once.
            tensor = w._parts[part]
            others = [other for each, other in self._buffers.items() if each != key]
            self._buffers[key] = next((each for each in others if same_view(each, tensor)), tensor)
        self._weights[name] = (w._arrangement, keys)
        if w.data.is_meta:
            self._unloaded = self._unloaded | {(name, i) for i in range(w.shape[:-2].numel())}

    def _weight(self, name: str) -> QTensor:
        arrangement, keys = self._weights[name]
        return QTensor._of(arrangement, {part: self._buffers[key] for part, key in keys.items()})

    def _operand(self, name: str) -> Operand:
        return unwrapped(self._weight(name))

    def _tensors(self) -> tuple[dict[str, QTensor], dict[str, Tensor]]:
        """The weights, and the buffers that are no part of one."""
        parts = {key for _, keys in self._weights.values() for key in keys.values()}
        others = {key: tensor for key, tensor in self._buffers.items() if key not in parts}
        return {name: self._weight(name) for name in self._weights}, others

    def __getstate__(self) -> dict[str, Any]:
        # As QTensors, which pickle in the layout of checkpoints.
        weights, others = self._tensors()
        state = super().__getstate__()
        kept = {key: value for key, value in state.items() if key not in _NOT_PICKLED}
        return kept | {"_buffers": others, "_weights": weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        kept = {key: value for key, value in state.items() if key not in _PICKLED_BY_0_1_0}
        empty: dict[str, Any] = {"_buffers": {}, "_weights": {}, "_unloaded": set(), "_frozen": {}}
        super().__setstate__(kept | empty)
        self._hold(state["_weights"], state["_buffers"])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves every buffer, but casts only 16-bit weights, and only to the other 16-bit type."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        old = dict(self._buffers)
        floats = {keys["data"] for n, (_, keys) in self._weights.items() if self._is_float(n)}
        new = {key: _applied(fn, tensor, key in floats) for key, tensor in old.items()}
        kept = [key for key in old if new[key] is old[key] and key not in TABLES]
        changed = len(kept) < len(old.keys() - TABLES)
        if changed:
            new |= {key: _copied(key, old[key]) for key in kept}
        self._buffers.update(new)
        for name in self._weights if changed else ():
            w = self._weight(name)
            if w._info.is_float:
                format = float_format("to", "dtype", w.data.dtype)
                w = QTensor._of(w._arrangement._replace(format=format), w._parts)
            # Moving a view makes it contiguous, which may undo its alignment.
            self._put(name, w if w.layout == "packed" else packed(w, self.act_format))
        self._describe()
        return self

    def _is_float(self, name: str) -> bool:
        return self._weight(name)._info.is_float


def _applied(fn: Callable[[Tensor], Tensor], tensor: Tensor, castable: bool) -> Tensor:
    if tensor.requires_grad:  # as with a parameter, whoever holds it must see it move
        moved = _applied(fn, tensor.detach(), castable)
        if moved.is_meta != tensor.is_meta:
            return moved.requires_grad_()
        tensor.data = moved
        return tensor
    probe = fn(tensor.new_empty(0))
    if probe.dtype == tensor.dtype or (castable and probe.dtype in (torch.bfloat16, torch.float16)):
        return fn(tensor)
    return tensor.to(probe.device)


def _copied(key: str, tensor: Tensor) -> Tensor:
    dtype = torch.float32 if key in NUMBERS else tensor.dtype
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True).contiguous()


def _are_entangled(weights: list[QTensor], companions: list[Tensor]) -> bool:
    """Whether writing one tensor would change another, but for a scale that two halves share."""
    parts = [(part, tensor, w.data) for w in weights for part, tensor in w._parts.items()]
    parts += [("data", tensor, tensor) for tensor in companions]
    return any(
        overlap(first, second)
        and not (part == other != "data" and same_view(first, second) and same_storage(data, more))
        for (part, first, data), (other, second, more) in combinations(parts, 2)
    )
