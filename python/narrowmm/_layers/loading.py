"""Giving a module new values: load_weights(), and state dicts in the layout of checkpoints."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from narrowmm._functions.scales import as_numbers, check_calibrated
from narrowmm._layers.module import NUMBERS, TABLES, PackedModule, state_key
from narrowmm._native.checks import check_shape, check_type
from narrowmm._native.formats import float_format, member_of
from narrowmm._tensor.memory import can_hold, same_bits, same_storage, write
from narrowmm._tensor.packing import check_loadable, copy_into, fits_layout, packed, plain
from narrowmm._tensor.parts import checked_parts
from narrowmm._tensor.qtensor import Operand, QTensor, as_qtensor
from narrowmm._tensor.quantize import allocate

Experts = list[int] | None


class LoadableModule(PackedModule):
    """Loads in place, so that captured graphs stay valid, and changes nothing if it refuses."""

    def _load(self, function: str, given: Mapping[str, object], experts: Experts = None) -> None:
        """Overwrites buffers, or only their rows `experts`."""
        sources = {
            name: self._source(function, name, value, experts)
            for name, value in given.items()
            if value is not None
        }
        for name, source in sources.items():
            if self._target(name).device.type == "meta" != source.device.type:
                raise ValueError(
                    f"{function}: the module is on the meta device, which keeps no values; call "
                    "to_empty(device=...) first"
                )
            if isinstance(source, QTensor):
                if self._unloaded:
                    self._lay_out_for(name, source, experts)
                target = self._weight(name)
                like = target if experts is None else target[: len(experts)]
                check_loadable(function, name, source, like)
        self._make_room(function, sources, experts)
        # A source may be a view of what an earlier copy overwrites.
        sources = {name: self._apart(source) for name, source in sources.items()}
        # Unlike no_grad, inference mode may also write buffers that were made in it.
        with torch.inference_mode():
            for name, source in sources.items():
                _copy(source, self._target(name), experts)
        self._mark_loaded(sources, experts)

    def _mark_loaded(self, given: Mapping[str, Operand], experts: Experts) -> None:
        filled = [name for name in given if self._target(name).device.type != "meta"]
        self._unloaded = {
            (name, index)
            for name, index in self._unloaded
            if name not in filled or (experts is not None and index not in experts)
        }

    def _target(self, name: str) -> Operand:
        return self._weight(name) if name in self._weights else self._buffers[name]

    def _source(self, function: str, name: str, value: Any, experts: Experts) -> Operand:
        """`value`, checked against the shape and the kind of what it replaces."""
        if name not in self._weights and name not in self._buffers:
            raise ValueError(
                f"{function}: {name} was given, but the layer was built without such a tensor"
            )
        target = self._target(name)
        shape = tuple(target.shape)
        if experts is not None and shape:
            shape = (len(experts), *shape[1:])
        source: Operand
        if isinstance(target, QTensor):
            source = _with_scales_like(as_qtensor(function, name, value), target)
        elif name in NUMBERS or (isinstance(value, Real) and target.is_floating_point()):
            source = as_numbers(function, name, value, shape)
            check_calibrated(function, name, source)
        else:
            check_type(function, name, value, Tensor)
            source = value
            if target.is_floating_point():
                float_format(function, f"the type of {name}", value.dtype)
            elif value.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"{function}: {name} is {value.dtype}, expected int32 or int64")
            elif value.itemsize > target.itemsize:
                source = value.clamp(-1, torch.iinfo(target.dtype).max)  # stays out of range
        check_shape(function, name, source.shape, shape)
        return source

    def _lay_out_for(self, name: str, source: QTensor, experts: Experts) -> None:
        """Takes back what was chosen on the meta device, if the values turn out not to suit it."""
        target = self._weight(name)
        wanted, held = source._arrangement.plain(), target._arrangement.plain()
        if source.format != target.format or wanted._replace(format=held.format) != held:
            return
        if wanted != held and (experts is None or not self._loaded(name)):
            self._replace(name, source, self.act_format, [])
        elif wanted == held and not fits_layout(source, target):
            pair = [each for each in ("gate", "up") if each in self._weights]
            for each in pair if name in pair else [name]:
                self._replace(each, self._weight(each), None, self._loaded(each))

    def _loaded(self, name: str) -> list[int]:
        matrices = range(self._weight(name).shape[:-2].numel())
        return [index for index in matrices if (name, index) not in self._unloaded]

    def _replace(self, name: str, like: QTensor, act_format: str | None, kept: list[int]) -> None:
        """Gives a weight new memory, in the format of `like`, and keeps its matrices `kept`."""
        old = self._weight(name)
        blank = allocate("load", like._arrangement.plain(), old.shape, old.data.to("meta"))
        new = packed(blank, act_format)._map(
            lambda part: part.new_empty_strided(part.shape, part.stride(), device=old.device)
        )
        for index in kept:
            copy_into(*((old, new) if old._is_single else (old[index], new[index])))
        self._put(name, new)
        self._describe()

    def _make_room(self, function: str, sources: Mapping[str, Operand], experts: Experts) -> None:
        """Borrowed memory may be too small for new values: expanded, shared or of a narrow type."""
        wanted = {}
        for key, buffer in self._buffers.items():
            shared = sum(other is buffer for other in self._buffers.values()) > 1
            if shared or 0 in buffer.stride() or (key in NUMBERS and buffer.dtype != torch.float32):
                wanted[key] = self._after_loading(key, sources, experts)
        for key, values in wanted.items():
            buffer = self._buffers[key]
            twins = [wanted[other] for other in wanted if self._buffers[other] is buffer]
            held = values.to(buffer.dtype).to(values.dtype)
            if can_hold(buffer, values) and all(same_bits(held, each) for each in twins):
                continue
            # Only a CUDA graph can depend on the addresses.
            if buffer.is_cuda and not self._unloaded:
                raise ValueError(
                    f"{function}: the new {key} does not fit the tensor that the layer shares with "
                    f"its caller, which is {buffer.dtype} and may hold one value for several "
                    "experts, or for both gate and up; build the layer from separate, full tensors"
                )
            weights, others = self._tensors()
            others |= {key: others[key].contiguous() for key in wanted.keys() & TABLES}
            self._hold(weights, others, copy=True)
            return

    def _after_loading(self, key: str, sources: Mapping[str, Operand], experts: Experts) -> Tensor:
        values = self._buffers[key].clone(memory_format=torch.contiguous_format)
        values = values.float() if key in NUMBERS else values
        for name, source in sources.items():
            if isinstance(source, QTensor):
                parts = [part for part, each in self._weights[name][1].items() if each == key]
                if parts:
                    whole = source if parts[0] == "global_scale" else plain(source)
                    _copy(whole._parts[parts[0]], values, experts)
            elif name == key:
                _copy(source, values, experts)
        return values

    def _apart(self, source: Operand) -> Operand:
        tensors = source._tensors if isinstance(source, QTensor) else (source,)
        held = any(same_storage(a, b) for a in tensors for b in self._buffers.values())
        return source.clone() if held else source

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        weights, others = self._tensors()
        for name, w in weights.items():
            for part, tensor in (w if w.layout == "sparse" else plain(w))._parts.items():
                destination[prefix + state_key(name, part)] = tensor.contiguous()
        for key, tensor in others.items():
            values = (tensor.float() if key in NUMBERS else tensor).contiguous()
            destination[prefix + key] = values if keep_vars else values.detach()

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
        children = tuple(f"{prefix}{name}." for name in self._modules)
        state = {
            key.removeprefix(prefix): value
            for key, value in state_dict.items()
            if key.startswith(prefix) and not key.startswith(children)
        }
        try:
            given = self._take_state(state, prefix, missing_keys)
            if local_metadata.get("assign_to_params_buffers"):
                self._assign(given)
            elif all(buffer.is_meta for buffer in self._buffers.values()):
                self._assign({name: value.clone() for name, value in given.items()})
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
        weights, others = self._tensors()
        missing += [prefix + key for key in others if key not in state]
        given: dict[str, Operand] = {key: state.pop(key) for key in others if key in state}
        for name, w in weights.items():
            parts = (w if w.layout == "sparse" else plain(w.to("meta")))._parts
            keys = {part: state_key(name, part) for part in [*parts, "zero_points"]}
            absent = [prefix + keys[part] for part in parts if keys[part] not in state]
            missing += absent
            if absent and len(absent) < len(parts):
                raise ValueError(f"{name} cannot be loaded without {', '.join(absent)}")
            if not absent:
                found = {part: state.pop(key) for part, key in keys.items() if key in state}
                given[name] = _stored_like(name, w, found)
        return given

    def _assign(self, given: Mapping[str, Operand]) -> None:
        """Takes these tensors in place of the old ones."""
        weights, others = self._tensors()
        for name, value in given.items():
            source = self._source("load_state_dict", name, value, None)
            if isinstance(value, QTensor):
                weights[name] = value
            elif isinstance(source, Tensor):
                others[name] = source if name in NUMBERS else value
        self._hold(weights, others)
        self._mark_loaded(given, None)


def _copy(source: Any, target: Any, experts: Experts) -> None:
    pairs = [(source, target)]
    if experts is not None and target.ndim > 0:
        pairs = [(source[index], target[expert]) for index, expert in enumerate(experts)]
    for source, target in pairs:
        if isinstance(source, QTensor):
            copy_into(source, target)
        else:
            write(target, source)


def _stored_like(name: str, w: QTensor, found: dict[str, Any]) -> QTensor:
    """The weight that a state dict's tensors make up, in the place of `w`."""
    for part, tensor in found.items():
        check_type("load_state_dict", state_key(name, part), tensor, Tensor)
    data, scales, zero_points = found["data"], found.get("scales"), found.get("zero_points")
    scale_dtype = getattr(scales, "dtype", None)
    info, _ = member_of(name, w._info, w.group_size, scale_dtype, zero_points is not None)
    arrangement = w._arrangement if w.layout == "sparse" else w._arrangement.plain()
    arrangement = arrangement._replace(format=info.name)
    if info.is_float and data.is_floating_point():
        data = data.to(w.data.dtype)
    parts = checked_parts(name, arrangement, data, scales, found.get("global_scale"), zero_points)
    if "metadata" in found:
        parts["metadata"] = found["metadata"]
    result = QTensor._of(arrangement, parts)
    result._is_stand_in = not all(same_storage(parts[part], found[part]) for part in parts)
    return result


def _with_scales_like(source: QTensor, target: QTensor) -> QTensor:
    """`source` with its scales in the target's type, if that changes none of them."""
    given, held = source._info, target._info
    alike = given.family == held.family and given.has_zero_points == held.has_zero_points
    if given == held or not alike:
        return source
    stored = plain(source)
    scales = stored._parts["scales"].to(held.scale_dtype)
    if not same_bits(scales.to(given.scale_dtype), stored._parts["scales"]):
        return source
    parts = {name: part.contiguous() for name, part in (stored._parts | {"scales": scales}).items()}
    return QTensor._of(stored._arrangement._replace(format=held.name), parts)
