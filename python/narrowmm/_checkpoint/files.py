"""A model's JSON and safetensors files, in a folder or on the Hugging Face Hub."""

import json
import os
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import torch
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError, safe_open

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

# Pages of a mapped file count as the process's memory until it is closed.
_MAPPED_BYTES_LIMIT = 8 << 20

_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}


class Files:
    """Finds tensors by name. A shard is downloaded and opened only when it is needed."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.source = os.fspath(source)
        self._revision = revision
        self._open_shards: dict[str, Any] = {}
        self._mapped_bytes = 0
        self._shard_of: dict[str, str] | None = None
        self._paths: dict[str, Path] = {}
        folder = Path(self.source).expanduser()
        self._folder = folder if folder.is_dir() else None
        if self._folder is not None and revision is not None:
            raise ValueError(f"revision={revision!r} is for Hub names, but {folder} is a folder")
        if folder.is_file():
            raise ValueError(f"{folder} is a file; pass the model's folder, {folder.parent}")

    def json(self, name: str, required: bool = True) -> dict[str, Any]:
        """The object in a JSON file; empty if an optional file is absent."""
        path = self._find(name)
        if path is None:
            if required:
                raise FileNotFoundError(f"{self.source} has no {name}")
            return {}
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} holds a {type(content).__name__}, expected a JSON object")
        return content

    @property
    def names(self) -> Collection[str]:
        return self._index().keys()

    def describe(self, name: str) -> str:
        """A tensor and its file, for error messages."""
        return f"{self.source}/{self._index()[name]}: tensor {name}"

    def view(self, name: str) -> torch.Tensor:
        """A tensor mapped from its file. Only the parts that the caller touches are read."""
        shard = self._index().get(name)
        if shard is None:
            listing = INDEX if INDEX in self._paths else SINGLE_FILE
            raise ValueError(f"{self.source}/{listing}: tensor {name} is missing")
        if shard not in self._open_shards:
            self._open_shards[shard] = self._open(shard)
        try:
            return self._open_shards[shard].get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"{self.describe(name)}, which the index lists: {error}") from None

    def copy(self, part: torch.Tensor) -> torch.Tensor:
        """Reads part of a view into contiguous memory of its own."""
        spans = (size * stride for size, stride in zip(part.shape, part.stride(), strict=True))
        self._mapped_bytes += max(spans, default=1) * part.element_size()
        if self._mapped_bytes > _MAPPED_BYTES_LIMIT:
            self._open_shards.clear()
            self._mapped_bytes = 0
        return part.clone(memory_format=torch.contiguous_format)

    def _index(self) -> dict[str, str]:
        if self._shard_of is None:
            if self._find(INDEX) is not None:
                self._shard_of = self._read_index()
            elif self._exists(SINGLE_FILE):
                self._shard_of = dict.fromkeys(self._open(SINGLE_FILE).keys(), SINGLE_FILE)
            else:
                raise FileNotFoundError(
                    f"{self.source} has neither {SINGLE_FILE} nor {INDEX}. "
                    "Pickled weights (.bin, .pt) are never read: convert them to safetensors."
                )
        return self._shard_of

    def _read_index(self) -> dict[str, str]:
        shard_of = self.json(INDEX).get("weight_map")
        where = f"{self.source}/{INDEX}"
        if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
            raise ValueError(f'{where}: "weight_map" must map tensor names to file names')
        for shard in set(shard_of.values()):
            path = PurePosixPath(shard.replace("\\", "/"))
            if path.is_absolute() or ".." in path.parts:
                raise ValueError(f"{where}: entry {shard!r} leads out of the model's folder")
            if path.suffix != ".safetensors":
                raise ValueError(f"{where}: entry {shard!r} is not a .safetensors file")
        return shard_of

    def _open(self, shard: str) -> Any:
        path = self._find(shard)
        if path is None:
            raise FileNotFoundError(f"{self.source}/{shard} is missing, but {INDEX} lists it")
        if self._folder and INDEX in self._paths and not _belongs(path, self._folder):
            raise ValueError(
                f"{self.source}/{INDEX}: entry {shard!r} is a link that leads out of the model's "
                f"folder, to {path.resolve()}. Copy or hard-link the file into the folder."
            )
        try:
            return safe_open(path, framework="pt")
        except SafetensorError as error:
            raise ValueError(
                f"{path} is truncated or not a safetensors file ({path.stat().st_size} bytes; "
                f"{error}). Download it again."
            ) from None

    def _exists(self, name: str) -> bool:
        return self._find(name) is not None

    def _find(self, name: str) -> Path | None:
        if name not in self._paths:
            path = self._folder / name if self._folder else self._download(name)
            if path is None or not path.is_file():
                return None
            self._paths[name] = path
        return self._paths[name]

    def _download(self, name: str) -> Path | None:
        try:
            path = Path(huggingface_hub.hf_hub_download(self.source, name, revision=self._revision))
        except hub_errors.HFValidationError:
            raise FileNotFoundError(f"{self.source} is neither a folder nor a Hub name") from None
        except (hub_errors.EntryNotFoundError, hub_errors.HfHubHTTPError) as error:
            if self._is_absent(name, error):
                return None
            raise FileNotFoundError(
                f"{self.source} is not a folder, and the Hub did not give its {name}: {error}"
            ) from error
        # All files must come from one commit, whatever is pushed meanwhile.
        self._revision = path.parents[name.count("/")].name
        return path

    def _is_absent(self, name: str, error: Exception) -> bool:
        if isinstance(error, hub_errors.LocalEntryNotFoundError):
            # Offline, a cached model's optional files look the same as ones never fetched.
            return bool(self._paths) and name.endswith(".json")
        return isinstance(error, hub_errors.EntryNotFoundError)


class Headers(Files):
    """The same tensors on the meta device. From the Hub, only the shards' headers are fetched."""

    def view(self, name: str) -> torch.Tensor:
        return super().view(name).to("meta")

    def copy(self, part: torch.Tensor) -> torch.Tensor:
        return part.contiguous()

    def _is_at_hand(self, name: str) -> bool:
        return self._folder is not None or isinstance(
            huggingface_hub.try_to_load_from_cache(self.source, name, revision=self._revision), str
        )

    def _exists(self, name: str) -> bool:
        if self._is_at_hand(name):
            return super()._exists(name)
        return huggingface_hub.file_exists(self.source, name, revision=self._revision)

    def _open(self, shard: str) -> Any:
        if self._is_at_hand(shard):
            return super()._open(shard)
        header = huggingface_hub.parse_safetensors_file_metadata(
            self.source, shard, revision=self._revision
        )
        return _RemoteShard(header.tensors)


class _RemoteShard(dict[str, Any]):
    def get_tensor(self, name: str) -> torch.Tensor:
        if name not in self or self[name].dtype not in _DTYPES:
            raise SafetensorError("the file lacks it, or its type is not supported")
        return torch.empty(self[name].shape, dtype=_DTYPES[self[name].dtype], device="meta")


def _belongs(path: Path, folder: Path) -> bool:
    """A snapshot in the Hub's cache is made of links to that cache's blobs."""
    root = folder.resolve()
    for parent in root.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            root = parent.parent.parent
            break
    return path.resolve().is_relative_to(root)
