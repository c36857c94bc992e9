"""The value of "narrowmm" in --additional-config."""

from dataclasses import dataclass
from typing import Any

from narrowmm_plugins import vllm_flag


@dataclass(frozen=True)
class Flag:
    route_in_kernel: bool = True
    gate: bool = True
    linear: bool = True


def read_flag(config: Any) -> Flag | None:
    """None if the plug-in is off."""
    value = vllm_flag(config)
    if isinstance(value, bool):
        return Flag() if value else None
    is_known = isinstance(value, dict) and value.keys() <= vars(Flag()).keys()
    if not is_known or not all(isinstance(each, bool) for each in value.values()):
        raise ValueError(
            f'narrowmm: --additional-config has "narrowmm": {value!r}, expected true, false or '
            'an object such as {"route_in_kernel": false, "linear": false}'
        )
    return Flag(**value)
