"""A model's JSON and safetensors files, in a folder or on the Hugging Face Hub."""

import json
import os
from collections.abc import Collection
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

import huggingface_hub
import torch
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError, safe_open

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
# In a config that we wrote, in the place of the name of the file that transformers is to open.
NOT_FOR_TRANSFORMERS = "transformers may misread these experts; use narrowmm.transformers.load"

_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_LFS_POINTER = b"version https://git-lfs"

# Both are several times what the largest published model needs.
_JSON_BYTES_LIMIT = 256 << 20
_JSON_DEPTH_LIMIT = 32

# Pages of a mapped file count as the process's memory until it is closed.
_MAPPED_BYTES_LIMIT = 8 << 20


class Files:
    """Finds tensors by name. A shard is downloaded and opened only when it is needed.

    `hub_options` are the Hub client's token, cache_dir and local_files_only.
    """

    def __init__(
        self, source: str | os.PathLike[str], revision: str | None = None, **hub_options: Any
    ) -> None:
        self.source = os.fspath(source)
        self.unlisted: dict[
            str, str
        ] = {}  # tensors of the shards opened so far that no index names
        self.revision = revision  # becomes the commit of the first file that is fetched
        self._hub_options = {name: v for name, v in hub_options.items() if v is not None}
        self._listing = SINGLE_FILE
        self._surveyed: set[str] = set()
        self._open_shards: dict[str, Any] = {}
        self._mapped_bytes = 0
        self._shard_of: dict[str, str] | None = None
        self._paths: dict[str, Path | None] = {}
        folder = Path(self.source).expanduser()
        self._folder = folder if folder.is_dir() else None
        if self._folder is not None and revision is not None:
            raise ValueError(f"revision={revision!r} is for Hub names, but {folder} is a folder")
        if self._folder is None and self.source.lower().endswith(".gguf"):
            self._refuse_gguf(self.source)
        if folder.is_file():
            raise ValueError(f"{folder} is a file; pass the model's folder, {folder.parent}")

    def json(self, name: str, required: bool = True) -> dict[str, Any]:
        """The object in a JSON file; empty if an optional file is absent."""
        path = self.find(name)
        if path is None:
            if required:
                self._refuse_other_contents()
                raise FileNotFoundError(f"{self.source} has no {name}")
            return {}
        if path.stat().st_size > _JSON_BYTES_LIMIT:
            raise ValueError(f"{path} is larger than {_JSON_BYTES_LIMIT >> 20} MiB")
        try:
            content = json.loads(path.read_bytes())
            _check_depth(content, _JSON_DEPTH_LIMIT)
        except RecursionError:
            raise ValueError(f"{path} is nested more than {_JSON_DEPTH_LIMIT} deep") from None
        except ValueError as error:
            _refuse_pointer(path)
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} holds a {type(content).__name__}, expected a JSON object")
        return content

    @property
    def names(self) -> Collection[str]:
        return self._index().keys()

    @cached_property
    def multipliers(self) -> dict[str, Any]:
        """In a model that we wrote, the global scales that their reciprocals do not give back."""
        listed = self.json("narrowmm.json", required=False).get("multipliers")
        return listed if isinstance(listed, dict) else {}

    def code_files(self) -> list[str]:
        """The Python files of a model or tokenizer that brings its own classes."""
        if self._folder is not None:
            return [path.name for path in self._folder.glob("*.py")]
        configs = (self.json(n, required=False) for n in ("config.json", "tokenizer_config.json"))
        if not any("auto_map" in config for config in configs):
            return []
        token = self._hub_options.get("token")
        names = huggingface_hub.list_repo_files(self.source, revision=self.revision, token=token)
        return [name for name in names if name.endswith(".py") and "/" not in name]

    def adapter_names(self) -> list[str]:
        """The tensors of a PEFT adapter that lies beside the model, if there is one."""
        config = self.json(_ADAPTER_CONFIG, required=False)
        if self.find(_ADAPTER_CONFIG) is None:
            return []
        if config.get("layer_replication") or not self._exists(_ADAPTER_WEIGHTS):
            self.refuse_adapter("may change any layer")
        return list(self._open(_ADAPTER_WEIGHTS).keys())

    def refuse_adapter(self, what_it_does: str) -> NoReturn:
        raise ValueError(
            f"{self.source}/{_ADAPTER_CONFIG}: the adapter {what_it_does}, and would be left out. "
            "Move it to a folder of its own and load it with PeftModel.from_pretrained, or merge "
            "it into its model with PEFT's merge_and_unload() and save that."
        )

    def describe(self, name: str) -> str:
        """A tensor and its file, for error messages."""
        return f"{self.source}/{self._index()[name]}: tensor {name}"

    def view(self, name: str) -> torch.Tensor:
        """A tensor mapped from its file. Only the parts that the caller touches are read."""
        shard = self._index().get(name)
        if shard is None:
            raise ValueError(f"{self.source}/{self._listing}: tensor {name} is missing")
        if shard not in self._open_shards:
            self._open_shards[shard] = self._open(shard)
        if shard not in self._surveyed:
            self._surveyed.add(shard)
            held = self._open_shards[shard].keys()
            self.unlisted |= {other: shard for other in held if other not in self.names}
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
            # The order is transformers', which leaves an old index behind when it saves one file.
            chosen = self.json("config.json").get("transformers_weights")
            chosen = None if chosen == NOT_FOR_TRANSFORMERS else chosen
            if chosen is not None:
                where = f'{self.source}/config.json: "transformers_weights"'
                _check_entry(where, str(chosen).removesuffix(".index.json"))
            self._listing = chosen or (SINGLE_FILE if self._exists(SINGLE_FILE) else INDEX)
            if not self._listing.endswith(".json"):
                self._shard_of = dict.fromkeys(self._open(self._listing).keys(), self._listing)
            elif chosen or self.find(INDEX) is not None:
                self._shard_of = self._read_index()
            else:
                self._refuse_other_contents()
                raise FileNotFoundError(
                    f"{self.source} has neither {SINGLE_FILE} nor {INDEX}. "
                    "Pickled weights (.bin, .pt) are never read: convert them to safetensors."
                )
        return self._shard_of

    def _read_index(self) -> dict[str, str]:
        shard_of = self.json(self._listing).get("weight_map")
        where = f"{self.source}/{self._listing}"
        if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
            raise ValueError(f'{where}: "weight_map" must map tensor names to file names')
        for shard in set(shard_of.values()):
            _check_entry(where, shard)
        return shard_of

    def _open(self, shard: str) -> Any:
        path = self.find(shard)
        if path is None:
            lister = "config.json" if shard == self._listing else self._listing
            raise FileNotFoundError(f"{self.source}/{shard} is missing, but {lister} lists it")
        try:
            return safe_open(path, framework="pt")
        except SafetensorError as error:
            _refuse_pointer(path)
            raise ValueError(
                f"{path} is truncated or not a safetensors file ({path.stat().st_size} bytes; "
                f"{error}). Download it again."
            ) from None

    def _refuse_other_contents(self) -> None:
        """Names what the source holds in place of a model."""
        if self._folder is None and "gguf" in self.source.lower():
            self._refuse_gguf(self.source)
        for path in self._folder.glob("*.gguf") if self._folder else ():
            self._refuse_gguf(path)
        if self.find(_ADAPTER_CONFIG) is not None:
            self.refuse_adapter("lies here without its model")

    def _refuse_gguf(self, name: object) -> NoReturn:
        raise ValueError(
            f"{name} is in GGUF, llama.cpp's format, which narrowmm does not read. Use the model's "
            "safetensors release."
        )

    def _exists(self, name: str) -> bool:
        return self.find(name) is not None

    def find(self, name: str) -> Path | None:
        """Where a file is, once it is downloaded; None if the model has no such file."""
        if name not in self._paths:
            path = self._folder / name if self._folder else self._download(name)
            if path is not None and path.is_symlink() and not path.exists():
                raise FileNotFoundError(f"{path} is a link to {path.readlink()}, which is missing")
            self._paths[name] = path if path is not None and path.is_file() else None
        return self._paths[name]

    def _download(self, name: str) -> Path | None:
        try:
            path = Path(
                huggingface_hub.hf_hub_download(
                    self.source, name, revision=self.revision, **self._hub_options
                )
            )
        except hub_errors.HFValidationError:
            raise FileNotFoundError(f"{self.source} is neither a folder nor a Hub name") from None
        except (hub_errors.EntryNotFoundError, hub_errors.HfHubHTTPError) as error:
            if self._is_absent(name, error):
                return None
            raise FileNotFoundError(
                f"{self.source} is not a folder, and the Hub did not give its {name}: {error}"
            ) from error
        # All files must come from one commit, whatever is pushed meanwhile.
        self.revision = path.parents[name.count("/")].name
        return path

    def _is_absent(self, name: str, error: Exception) -> bool:
        if isinstance(error, hub_errors.LocalEntryNotFoundError):
            # Offline, a cached model's optional files look the same as ones never fetched.
            is_shard = name.endswith(".safetensors") and name != SINGLE_FILE
            return any(self._paths.values()) and not is_shard
        return isinstance(error, hub_errors.EntryNotFoundError)


def _check_entry(where: str, shard: str) -> None:
    path = PurePosixPath(shard.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{where}: entry {shard!r} leads out of the model's folder")
    if path.suffix != ".safetensors":
        raise ValueError(f"{where}: entry {shard!r} is not a .safetensors file")


def _check_depth(value: object, levels_left: int) -> None:
    if isinstance(value, dict | list):
        if levels_left == 0:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, levels_left - 1)


def _refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(
                f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in "
                f"{path.parent}."
            ) from None
