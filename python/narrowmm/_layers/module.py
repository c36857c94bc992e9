"""What Linear and MoE share: packed weights that behave like a module's buffers."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from narrowmm._layers.direct_module import DirectModule
from narrowmm._native.checks import check_shape, check_type
from narrowmm._native.formats import FORMATS, float_format
from narrowmm._tensor.arrangement import Arrangement
from narrowmm._tensor.packing import check_loadable, copy_into, packed, plain
from narrowmm._tensor.parts import checked_parts
from narrowmm._tensor.qtensor import Operand, QTensor, as_qtensor, unwrapped

_SAME_SIZE_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _key(name: str, part: str) -> str:
    return name if part == "data" else f"{name}_{part}"


class PackedModule(DirectModule):
    """Holds one copy of its weights, as buffers. state_dict() gives the layout of checkpoints."""

    _buffers: dict[str, Tensor]  # type: ignore[assignment]

    def __init__(self, act_format: str | None) -> None:
        super().__init__()
        self.act_format = act_format
        # For each weight: its layout, and the buffer that holds each of its parts.
        self._weights: dict[str, tuple[Arrangement, dict[str, str]]] = {}

    def _changed(self) -> None:
        """Called once the weights' layout or type may have changed."""

    def _hold_weights(self, weights: Mapping[str, QTensor]) -> None:
        """Packs `weights`, and makes them buffers."""
        held = {name: packed(w._map(Tensor.detach), self.act_format) for name, w in weights.items()}
        pair = [name for name in ("gate", "up") if name in held]
        # Gate and up share a kernel, so both take the FP8 layout or neither does.
        if {held[name]._arrangement.layout for name in pair} == {"packed8", "packed16"}:
            held |= {name: packed(held[name], None) for name in pair}
        for name, w in held.items():
            self._hold_packed(name, w)

    def _hold_packed(self, name: str, w: QTensor) -> None:
        keys = {part: _key(name, part) for part in w._parts}
        for part, key in keys.items():
            self._hold(key, w._parts[part], keep_strides=part == "data" or w._is_single)
        self._weights[name] = (w._arrangement, keys)

    def _hold(self, key: str, tensor: Tensor, *, keep_strides: bool = False) -> None:
        tensor = tensor.detach() if keep_strides else tensor.detach().contiguous()
        # Loading in place must not write two buffers at once.
        others = [other for name, other in self._buffers.items() if name != key]
        if not tensor.is_meta and any(other.data_ptr() == tensor.data_ptr() for other in others):
            tensor = tensor.clone()
        self.register_buffer(key, tensor)

    def _weight(self, name: str) -> QTensor:
        arrangement, keys = self._weights[name]
        return QTensor._of(arrangement, {part: self._buffers[key] for part, key in keys.items()})

    def _operand(self, name: str) -> Operand:
        return unwrapped(self._weight(name))

    def _load(
        self, function: str, given: Mapping[str, object], experts: list[int] | None = None
    ) -> None:
        """Overwrites buffers in place, or only their rows `experts`, after checking all of them."""
        copies: list[tuple[Any, Any]] = []
        for name, value in given.items():
            if value is None:
                continue
            if name not in self._buffers:
                raise ValueError(
                    f"{function}: {name} was given, but the layer was built without such a tensor"
                )
            source: Any = value
            target: Any = self._buffers[name]
            if name in self._weights:
                source, target = as_qtensor(function, name, source), self._weight(name)
            elif isinstance(value, float | int):
                shape = target.shape if experts is None else (len(experts),)
                source = torch.full(shape, float(value))
            check_type(function, name, source, type(target))
            if isinstance(source, Tensor) and target.is_floating_point():
                float_format(function, f"the type of {name}", source.dtype)
            pairs = [(source, target)]
            if experts is not None and target.ndim > 0:
                check_shape(function, name, source.shape, (len(experts), *target.shape[1:]))
                pairs = [(source[index], target[expert]) for index, expert in enumerate(experts)]
            for source, target in pairs:
                if isinstance(source, QTensor):
                    check_loadable(function, name, source, target)
                else:
                    check_shape(function, name, source.shape, target.shape)
            copies += pairs
        # A source may be a view of what an earlier copy overwrites.
        held = {_memory_of(buffer) for buffer in self._buffers.values()}
        copies = [(_apart_from(held, source), target) for source, target in copies]
        # Unlike no_grad, inference mode may also write buffers that were made in it.
        with torch.inference_mode():
            for source, target in copies:
                if isinstance(source, QTensor):
                    copy_into(source, target)
                else:
                    target.copy_(source)

    def __getstate__(self) -> dict[str, Any]:
        # As QTensors, which pickle in the layout of checkpoints.
        weights = {name: self._weight(name) for name in self._weights}
        buffers = {key: self._buffers[key] for key in self._other_keys()}
        return {**super().__getstate__(), "_buffers": buffers, "_weights": weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_weights": {}})
        self._hold_weights(state["_weights"])
        self._changed()

    def _other_keys(self) -> list[str]:
        """The buffers that are no part of a weight."""
        weight_keys = {key for _, keys in self._weights.values() for key in keys.values()}
        return [key for key in self._buffers if key not in weight_keys]

    def _saved(self, name: str) -> QTensor:
        w = self._weight(name)
        return w if w.layout == "sparse" else plain(w)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        state = dict(self._buffers)
        for name in self._weights:
            state |= {_key(name, part): value for part, value in self._saved(name)._parts.items()}
        for key, value in state.items():
            destination[prefix + key] = value.contiguous()

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state = {
            key.removeprefix(prefix): value
            for key, value in state_dict.items()
            if key.startswith(prefix)
        }
        try:
            given = self._take_state(state, prefix, missing_keys)
            if local_metadata.get("assign_to_params_buffers"):
                self._assign(given)
            else:
                self._load("load_state_dict", given)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}{error}")
            return
        unexpected_keys += [prefix + key for key in state if strict]

    def _take_state(
        self, state: dict[str, Any], prefix: str, missing: list[str]
    ) -> dict[str, Operand]:
        """Moves this module's entries out of `state`, with each weight's parts put together."""
        given: dict[str, Operand] = {}
        for key in self._other_keys():
            if key in state:
                given[key] = state.pop(key)
            else:
                missing.append(prefix + key)
        for name, (arrangement, keys) in self._weights.items():
            names = [*keys, "scales"] if arrangement.is_packed() else [*keys]
            absent = [prefix + _key(name, part) for part in names if _key(name, part) not in state]
            found = {part: state.pop(_key(name, part), None) for part in names}
            missing += absent
            if absent and len(absent) < len(names):
                raise ValueError(f"{name} cannot be loaded without {', '.join(absent)}")
            if not absent:
                saved = arrangement if "metadata" in keys else arrangement.plain()
                data = found["data"]
                if FORMATS[saved.format].is_float and data.is_floating_point():
                    data = data.to(self._buffers[name].dtype)
                parts = checked_parts(
                    name, saved, data, found.get("scales"), found.get("global_scale")
                )
                if "metadata" in keys:
                    parts["metadata"] = found["metadata"]
                given[name] = QTensor._of(saved, parts)
        return given

    def _assign(self, given: Mapping[str, Operand]) -> None:
        for name, value in given.items():
            old = self._weight(name) if name in self._weights else self._buffers[name]
            check_shape("load_state_dict", name, value.shape, old.shape)
        self._hold_weights({name: w for name, w in given.items() if isinstance(w, QTensor)})
        for name, value in given.items():
            if isinstance(value, Tensor):
                self._hold(name, value.to(self._buffers[name].dtype))
        self._changed()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves every buffer, but casts only 16-bit weights, and only to the other 16-bit type."""
        castable = {name for name in self._weights if FORMATS[self._weight(name).format].is_float}
        moved = {}
        for key, buffer in self._buffers.items():
            if key in castable | {"router"} and fn(buffer.new_empty(0)).itemsize == 2:
                moved[key] = fn(buffer)
            else:
                moved[key] = fn(buffer.view(_SAME_SIZE_INTEGER[buffer.itemsize])).view(buffer.dtype)
        self._buffers.update(moved)
        for name, (arrangement, keys) in self._weights.items():
            if name in castable:
                format = float_format("to", "dtype", self._buffers[name].dtype)
                self._weights[name] = (arrangement._replace(format=format), keys)
            # Moving a view makes it contiguous, which may undo its alignment.
            if not arrangement.is_packed():
                self._hold_weights({name: self._weight(name)})
        self._changed()
        return self


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _apart_from(held: set[int], source: Operand) -> Operand:
    tensors = source._tensors if isinstance(source, QTensor) else (source,)
    return source.clone() if any(_memory_of(tensor) in held for tensor in tensors) else source
