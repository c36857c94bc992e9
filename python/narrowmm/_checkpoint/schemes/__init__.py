"""A file for each scheme. Every file in this folder is found without being listed.

A file defines one or both of:
- `SCHEME`, a subclass of `Stored` that recognises and reads one module's tensors;
- `METHODS`, from a `quant_method` to a function that takes the checkpoint's quantisation settings
  and returns another, which says what they declare about the module of a given name.
"""

import importlib
import pkgutil
import re
from collections.abc import Callable
from typing import Any

import torch

from narrowmm._checkpoint.files import Files
from narrowmm._checkpoint.settings import Section, Settings
from narrowmm._checkpoint.stored import CALIBRATION, DATA, FLOATS, SCALES, Declared, Module, Stored

_FILES = [importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]
_SCHEMES: list[type[Stored]] = [file.SCHEME for file in _FILES if hasattr(file, "SCHEME")]
_METHODS: dict[str, Callable[[Section], Callable[[str], Declared]]] = {
    name: method for file in _FILES for name, method in getattr(file, "METHODS", {}).items()
}
_CODES = sorted({end for scheme in _SCHEMES for end in scheme.CODES})
# Only FP8 and FP4 tokens are ever calibrated here, and only by a scale.
SPARE = {*CALIBRATION, "input_zero_point", "input_amax", "input_quantizer._amax"}
_ZEROS = ("weight_zero_point",)  # which some producers also save for a symmetric scheme
_ENDINGS = {*DATA, *SCALES, *SPARE, *_CODES, *_ZEROS}.union(*(s.ENDINGS for s in _SCHEMES))
# transformers' fused parameters take "_" for ".".
_SUFFIXES = [(joint + end if end else "", end) for end in sorted(_ENDINGS) for joint in "_."]
# Types and shapes show all else about a scheme, but not these.
_REARRANGES = re.compile("rotat|hadamard|smooth|permut|shuffl|swizzl|interleav|transpos|layout")


class Schemes:
    """Tells each module's scheme from its own tensors and from what is declared about it."""

    def __init__(self, files: Files, settings: Settings) -> None:
        self._files = files
        config = settings.section("quantization_config")
        if not config.values:
            config = settings.section("compression_config")
        self._where = settings.section("quantization_config").where
        # ModelOpt has a file of its own, of which config.json may repeat all or only a part.
        if not config.values or "modelopt" in str(config.values.get("quant_method")):
            name = "hf_quant_config.json"
            whole = Settings(f"{files.source}/{name}", files.json(name, required=False))
            own = whole.section("quantization") if "quantization" in whole.values else whole
            where = config.where if config.values else own.where
            config = Section(where, own.values | config.values)
        self._declare: Callable[[str], Declared] = lambda stem: Declared()
        if config.values:
            if "quant_algo" in config.values:
                config.values.setdefault("quant_method", "modelopt")
            method = config.choice("quant_method", *_METHODS)
            for key, value in config.values.items():
                if value and _REARRANGES.search(key):
                    config.refuse(key, "but narrowmm reads weights only as they usually lie")
            self._declare = _METHODS[method](config)

    def tensors(self, stem: str) -> dict[str, str]:
        """The names, by ending, of what any scheme would store for the module `stem`."""
        names = self._files.names
        return {ending: stem + suffix for suffix, ending in _SUFFIXES if stem + suffix in names}

    def has_weight(self, stem: str) -> bool:
        return self._weight(self.tensors(stem)) is not None

    def is_quantized_matrix(self, stem: str) -> bool:
        name = self._weight(self.tensors(stem))
        data = None if name is None else self._files.view(name)
        return data is not None and data.ndim == 2 and data.dtype not in FLOATS

    def module(self, stem: str, shape: tuple[int, ...], **layout: Any) -> Module:
        return Module(self._files, stem, self.tensors(stem), shape, self._declare(stem), **layout)

    def find(self, module: Module) -> Stored:
        """Checks that the module's weight is there in its shape, and that nothing is left over."""
        name = self._weight(module.names) or module.stem + ".weight"
        dtype = self._files.view(name).dtype
        described = f"{self._files.describe(name)} is {dtype}"
        if dtype not in FLOATS:
            if module.declared.objection:
                raise ValueError(f"{module.declared.objection} (for {module.stem})")
            # OpenAI's own files declare nothing.
            if module.declared.method is None and not name.endswith("blocks"):
                raise ValueError(f"{described}, but {self._where} is missing")
        scheme = next((scheme for scheme in _SCHEMES if scheme.recognises(module)), None)
        if scheme is None:
            scales = module.dtype(*SCALES) or "no"
            raise ValueError(f"{described} with {scales} scales, an unsupported scheme")
        stored = scheme(module)
        for ending in sorted(module.names.keys() - module.taken - SPARE):
            if ending not in _ZEROS or not _is_zero(self._files.view(module.names[ending])):
                stored.refuse(
                    module.names[ending],
                    f"belongs to an unsupported scheme: {stored.format or 'unquantised'} weights "
                    "would run without it",
                )
        return stored

    @staticmethod
    def _weight(names: dict[str, str]) -> str | None:
        return next((names[ending] for ending in (*DATA, *_CODES) if ending in names), None)


def _is_zero(zero_points: torch.Tensor) -> bool:
    """In packed words, zeros would stand for -8."""
    is_packed = zero_points.dtype == torch.int32
    return not is_packed and (zero_points.is_meta or not zero_points.float().any())
