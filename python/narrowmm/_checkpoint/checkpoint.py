"""An opened checkpoint, whatever its family: its settings, and its linear modules."""

import os
from typing import Any, Self

import torch

from narrowmm._checkpoint.files import Files
from narrowmm._checkpoint.schemes import Schemes
from narrowmm._checkpoint.settings import Settings
from narrowmm._checkpoint.stored import Stored, input_scales
from narrowmm._native.formats import FORMATS
from narrowmm._tensor.precision import AUTO, Precision

_LAYERS = (
    "model.layers.",
    "language_model.model.layers.",
    "language_model.model.blocks.",  # Kimi K2.5, once transformers has saved it
    "model.language_model.layers.",
    "backbone.layers.",
    "layers.",
    "block.",
)
_HUB_OPTIONS = ("token", "cache_dir", "local_files_only")
_RUN_OPTIONS = ("batch_invariant", "fast_accum", "fast_sum", "max_sms", "dependent_launch")


class Checkpoint:
    """`precision`, `device` and `options` may be changed between reads."""

    def __init__(
        self,
        files: Files,
        precision: Precision,
        device: torch.device | str,
        function: str = "from_checkpoint",
        **options: Any,
    ) -> None:
        for name in options.keys() - _RUN_OPTIONS:
            raise TypeError(f"{function}: there is no option {name!r}")
        self.files, self.precision, self.options = files, precision, options
        self.function, self.device = function, torch.device(device)
        self.settings = Settings.read(files)
        self.schemes = Schemes(files, self.settings)

    @classmethod
    def open(
        cls,
        source: str | os.PathLike[str],
        *,
        function: str = "from_checkpoint",
        device: torch.device | str | None = None,
        quantize: str | None = None,
        group_size: int | None = None,
        search: bool = False,
        act_format: str | None = AUTO,
        revision: str | None = None,
        **options: Any,
    ) -> Self:
        """`function` is the user's call, for error messages."""
        precision = Precision(quantize, act_format, group_size, search).check(function, "quantize")
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        hub_options = {name: options.pop(name, None) for name in _HUB_OPTIONS}
        return cls(Files(source, revision, **hub_options), precision, device, function, **options)

    def layers_prefix(self) -> str:
        """What comes before a layer's number in its tensors' names."""
        for prefix in _LAYERS:
            if any(name.startswith(prefix) for name in self.files.names):
                return prefix
        raise ValueError(
            f"{self.files.source}: no tensor's name starts with {' or '.join(_LAYERS)}"
        )

    def quantized_modules(self) -> dict[str, tuple[str, ...]]:
        """The tensors of each quantised module that is no routed expert, by the module's name."""
        stems = dict.fromkeys(name.rpartition(".")[0] for name in self.files.names)
        return {
            stem: tuple(self.schemes.tensors(stem).values())
            for stem in stems
            if "experts" not in stem.split(".") and self.schemes.is_quantized_matrix(stem)
        }

    def linear(self, stem: str, shape: tuple[int, ...]) -> dict[str, Any]:
        """Linear's arguments, but for a bias, for the module `stem` as it is stored."""
        stored = self.schemes.find(self.schemes.module(stem, tuple(shape)))
        return self._linear(stored, self.precision.act_format)

    def _linear(self, stored: Stored, wanted: str | None) -> dict[str, Any]:
        act_format = stored.format and self.act_format(Precision(act_format=wanted), [stored])
        scales = input_scales(stored.module) if is_calibrated(act_format, [stored]) else None
        return {
            "weight": stored.whole().to(self.device),
            "act_format": act_format,
            "input_scale": None if scales is None else scales[0].to(self.device),
        }

    @staticmethod
    def act_format(precision: Precision, matrices: list[Stored]) -> str | None:
        """The format of the tokens that meet all these weights."""
        stored = (each.module.declared for each in matrices if each.format is not None)
        if precision.act_format == AUTO and not all(each.quantizes_tokens for each in stored):
            return None
        return precision.activations(*(each.format or precision.weights for each in matrices))


def is_calibrated(act_format: str | None, matrices: list[Stored]) -> bool:
    """Whether the input scales stored with these weights are in the units of these tokens."""
    is_own = all(each.format == act_format for each in matrices)
    return act_format is not None and is_own and FORMATS[act_format].has_global_scale
