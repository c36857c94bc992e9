"""Saying what a plug-in needs of a layer or of its engine, and does not find."""

import pkgutil
from collections.abc import Callable
from typing import Any


def require(condition: object, reason: str) -> None:
    """A ValueError leaves the layer to the engine."""
    if not condition:
        raise ValueError(reason)


def find(name: str, differs: Callable[[str], Exception]) -> Any:
    """What the engine has under a name such as "module:Class.method"."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise differs(f"it has no {name}") from error
