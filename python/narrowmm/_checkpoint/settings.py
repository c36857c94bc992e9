"""Checked access to the objects in a model's JSON files."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

from narrowmm._checkpoint.files import Files

_MOST_LAYERS = 4096


def _same_word(known: object, given: str) -> bool:
    return isinstance(known, str) and known.lower() == given.lower()


class Section:
    """One JSON object. A key whose value is null counts as absent."""

    def __init__(self, where: str, values: Mapping[str, Any]) -> None:
        self.where = where
        self.values = {key: value for key, value in values.items() if value is not None}

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.values.get(key)
        if value is None:
            return default
        if kind is float and type(value) is int and abs(value) < 2**1000:
            value = float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            self.refuse(key, f"expected {kind.__name__}")
        return value

    def strings(self, key: str) -> list[str]:
        items = self.get(key, list, [])
        if not all(isinstance(item, str) for item in items):
            self.refuse(key, "expected a list of strings")
        return list(items)

    def section(self, key: str) -> "Section":
        """The object under a key; empty if there is none."""
        return Section(self.name(key), self.get(key, dict, {}))

    def choice(self, key: str, *supported: Any) -> Any:
        """The key's value, as `supported` spells it. It may be absent only if None is supported."""
        value = self.values.get(key)
        if isinstance(value, str):
            value = next((each for each in supported if _same_word(each, value)), value)
        if value not in supported:
            choices = ", ".join(repr(choice) for choice in supported if choice is not None)
            self.refuse(key, f"an unsupported scheme; expected {choices or None}")
        return value

    def name(self, key: str) -> str:
        return f"{self.where}.{key}"

    def refuse(self, key: str, why: str) -> NoReturn:
        raise ValueError(f"{self.name(key)} is {reprlib.repr(self.values.get(key))}, {why}")


class Settings(Section):
    """A whole file. In config.json, the text model's keys stand over those around them."""

    def __init__(self, where: str, whole: Mapping[str, Any]) -> None:
        super().__init__(where, whole)
        self.whole = whole
        text = self.get("text_config", dict, {})
        self.values |= self.section("text_config").values
        self.nulls = {key for key in (*whole, *text) if key not in self.values} - {"text_config"}
        self.values.pop("text_config", None)

    @classmethod
    def read(cls, files: Files) -> "Settings":
        settings = cls(f"{files.source}/config.json", files.json("config.json"))
        for key in ("num_hidden_layers", "num_nextn_predict_layers"):
            if not 0 <= settings.get(key, int, 0) <= _MOST_LAYERS:
                settings.refuse(key, f"expected 0 to {_MOST_LAYERS}")
        return settings

    def of_layer(self, layer: int) -> "Settings":
        """With the values that transformers' `per_layer_config` gives this layer."""
        changes = self.section("per_layer_config")
        values = {key: value for key, value in self.values.items() if key != "per_layer_config"}
        for key in changes.values:
            if key.isdecimal() and int(key) == layer:
                values |= changes.get(key, dict)
        return Settings(self.where, dict.fromkeys(self.nulls) | values)

    def section(self, key: str) -> Section:
        return Section(f"{self.where}: {key}", self.get(key, dict, {}))

    def name(self, key: str) -> str:
        return f'{self.where}: "{key}"'
