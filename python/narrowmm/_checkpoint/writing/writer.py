"""Writes a model's tensors shard by shard, and then the files that describe them."""

import json
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from narrowmm._checkpoint.files import INDEX, NOT_FOR_TRANSFORMERS, SINGLE_FILE, Files
from narrowmm._checkpoint.writing.encoding import scheme_of, tensors_of
from narrowmm._tensor.packing import plain
from narrowmm._tensor.qtensor import Operand, QTensor

# What load needs, beyond the layout, to give a model its own bits back.
NOTES = "narrowmm.json"
VOCABULARY_FILES = (
    "tekken.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
)
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
)
_UNITS = {"": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}


def size_in_bytes(argument: str, size: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG]I?B)?", str(size).upper())
    if match is None:
        raise ValueError(f"{argument} is {size!r}, expected bytes or a size such as '2GB'")
    return int(float(match[1]) * _UNITS[match[2] or ""])


class Writer:
    """Holds one shard in memory at most."""

    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self._folder, self._shard_bytes = folder, shard_bytes
        self._pending: dict[str, Tensor] = {}
        self._shards: list[list[str]] = []
        self._pending_bytes = self._total_bytes = 0
        self._groups: dict[str, dict[str, None]] = {}  # each scheme, in JSON, and its targets
        self._ignored: dict[str, None] = {}
        self._misleads_transformers = False
        self.notes: dict[str, Any] = {"multipliers": {}, "act_formats": {}}

    def add(self, name: str, tensor: Tensor) -> None:
        """A tensor that is not quantised."""
        if tensor.ndim == 2 and name.endswith(".weight"):
            self.ignore(name.removesuffix(".weight"))
        self._add(name, tensor)

    def ignore(self, stem: str) -> None:
        """Says that the module of this name is not quantised."""
        self._ignored[_target(stem)] = None

    def add_matrix(
        self, stem: str, weight: QTensor, act_format: str | None, input_scale: Tensor | None
    ) -> None:
        weight = plain(weight)
        scheme = scheme_of(weight, act_format, input_scale is not None)
        self._groups.setdefault(json.dumps(scheme), {})[_target(stem)] = None
        for ending, tensor in tensors_of(weight, input_scale).items():
            name = f"{stem}.{ending}"
            if ending.endswith("global_scale"):
                # These divide, and not every FP32 number is the reciprocal of another.
                multiplier = tensor.cpu()
                tensor = 1 / multiplier
                if 1 / tensor != multiplier:
                    self.notes["multipliers"][name] = multiplier.item()
            self._add(name, tensor)

    def add_expert(
        self, down: str, index: int, parts: Mapping[str, Operand], act_format: str | None
    ) -> None:
        """`down` names any down matrix of the layer in 16 bits. `parts` have MoE's names."""
        for role, stem in expert_stems(down, index).items():
            weight, bias = parts.get(role), parts.get(role + "_bias")
            if isinstance(weight, QTensor):
                scale = parts.get("intermediate_scale" if role == "down" else "input_scale")
                assert not isinstance(scale, QTensor)
                self.add_matrix(stem, weight, act_format, scale)
                self._misleads_transformers |= _is_misread(down, weight)
            elif weight is not None:
                self.add(stem + ".weight", weight)
            if isinstance(bias, Tensor):
                self._add(stem + ".bias", bias)

    def copy_files(self, source: Files, names: Iterable[str]) -> None:
        for name in names:
            if (path := source.find(name)) is not None:
                shutil.copyfile(path, self._folder / name)

    def has_any(self, names: Iterable[str]) -> bool:
        return any((self._folder / name).exists() for name in names)

    def finish(self, config: Mapping[str, Any]) -> None:
        self._flush()
        count = len(self._shards)
        shard_of: dict[str, str] = {}
        for number, names in enumerate(self._shards):
            shard = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else SINGLE_FILE
            (self._folder / str(number)).rename(self._folder / shard)
            shard_of |= dict.fromkeys(names, shard)
        if count > 1:
            self._json(
                INDEX, {"metadata": {"total_size": self._total_bytes}, "weight_map": shard_of}
            )
        if any(self.notes.values()):
            self._json(NOTES, self.notes)
        stale = ("quantization_config", "transformers_weights")
        config = {key: value for key, value in config.items() if key not in stale}
        if self._groups:
            config["quantization_config"] = self._quantization_config()
        # transformers decodes all experts by one scheme, too.
        if self._misleads_transformers or len(self._groups) > 1:
            # from_pretrained raises, and quotes this. Other programs do not read the key.
            config["transformers_weights"] = NOT_FOR_TRANSFORMERS
        self._json("config.json", config)

    def _quantization_config(self) -> dict[str, Any]:
        groups = [json.loads(s) | {"targets": list(names)} for s, names in self._groups.items()]
        if len(groups) == 1:
            groups[0]["targets"] = ["Linear"]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": list(self._ignored),
        }

    def _add(self, name: str, tensor: Tensor) -> None:
        if self._pending and self._pending_bytes + tensor.nbytes > self._shard_bytes:
            self._flush()
        layout = torch.contiguous_format
        self._pending[name] = tensor.detach().to("cpu", copy=True, memory_format=layout)
        self._pending_bytes += tensor.nbytes
        self._total_bytes += tensor.nbytes

    def _flush(self) -> None:
        """A shard has only its number until all have been counted."""
        try:
            save_file(self._pending, self._folder / str(len(self._shards)), {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"a shard could not be written in {self._folder}: {error}") from None
        self._shards.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0

    def _json(self, name: str, content: Mapping[str, Any]) -> None:
        (self._folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _is_misread(down: str, weight: QTensor) -> bool:
    """transformers joins experts from their codes and block scales alone, without an error.

    In families that it expects fused, it may make up random ones.
    """
    if not re.search(r"\.experts\.\d", down):
        return True
    info = weight._info
    return info.has_zero_points or (info.has_global_scale and info.scale_dtype is not None)


def _target(stem: str) -> str:
    """One pattern stands for all experts of a layer."""
    match = re.fullmatch(r"(.*\.experts)\.\d+\.\w+", stem)
    return stem if match is None else rf"re:{re.escape(match[1])}\.\d+\.\w+$"


def expert_stems(down: str, index: int) -> dict[str, str]:
    """Quantised experts are stored one by one, under the names that their family has for that."""
    down = down.removesuffix(".weight")
    block = re.sub(r"(\.experts(\.\d+)?)?\.\w+$", "", down)
    names = ("w1", "w3", "w2") if down.endswith(".w2") else ("gate_proj", "up_proj", "down_proj")
    stems = (f"{block}.experts.{index}.{name}" for name in names)
    return dict(zip(("gate", "up", "down"), stems, strict=True))
