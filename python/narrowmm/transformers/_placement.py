"""Spreads a model over devices before narrowmm's modules are read, each straight to its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers.integrations import accelerate

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def one_device(device: Any, device_map: Any) -> Any:
    """The device of the whole model; None if `device_map` has more to say."""
    if device_map is None:
        return device
    if device is not None:
        raise ValueError("load: device and device_map are both given, expected only one")
    if isinstance(device_map, dict) or device_map in _STRATEGIES:
        return None
    try:
        return torch.device(device_map)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"load: device_map is {device_map!r}, expected a device, a dictionary of devices, or "
            f"one of {', '.join(_STRATEGIES)}"
        ) from None


def place(
    model: Any, sizes: Mapping[str, int], device_map: Any, max_memory: Any, offload_folder: Any
) -> dict[str, torch.device]:
    """Moves all but the modules that will take `sizes` bytes, and returns a device for each."""
    originals = {name: model.get_submodule(name) for name in sizes}
    rooms = {name: nn.Module() for name in sizes}
    for name, room in rooms.items():
        room.bytes = nn.Buffer(torch.empty(sizes[name], dtype=torch.uint8, device="meta"))
        model.set_submodule(name, room)
    if isinstance(device_map, str):
        device_map = accelerate.check_and_set_device_map(device_map)
        device_map = accelerate._get_device_map(model, device_map, max_memory, None)
    for room in rooms.values():
        del room.bytes
    devices = {name: _device_of(name, device_map) for name in sizes}
    places = {str(place) for place in device_map.values()}
    for name, place in devices.items():
        if str(place) == "disk" or (str(place) == "cpu" and places - {"cpu", "disk"}):
            raise ValueError(
                f"load: device_map offloads {name} to the {place}, but narrowmm's layers stay "
                "where they run. Use a narrower format or more GPUs, or load the model with "
                'from_pretrained and experts_implementation="narrowmm".'
            )
    if len(places) > 1:
        accelerate.accelerate_dispatch(model, None, device_map, offload_folder, None, False)
    else:
        model.to(next(iter(device_map.values())))
    for name, original in originals.items():
        model.set_submodule(name, original)
    return {name: torch.device(place) for name, place in devices.items()}


def _device_of(name: str, device_map: Mapping[str, Any]) -> Any:
    parents = [key for key in device_map if not key or f"{name}.".startswith(key + ".")]
    if not parents:
        raise ValueError(f"load: device_map has no device for {name}")
    return device_map[max(parents, key=len)]
