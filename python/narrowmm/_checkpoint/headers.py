"""A model's tensors without their values, which is all that compiling its kernels needs."""

from typing import Any

import huggingface_hub
import torch
from safetensors import SafetensorError

from narrowmm._checkpoint.files import INDEX, SINGLE_FILE, Files

_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}


class Headers(Files):
    """The same tensors on the meta device. From the Hub, only the shards' headers are fetched."""

    def view(self, name: str) -> torch.Tensor:
        return super().view(name).to("meta")

    def copy(self, part: torch.Tensor) -> torch.Tensor:
        return part.contiguous()

    def _is_at_hand(self, name: str) -> bool:
        return self._folder is not None or isinstance(
            huggingface_hub.try_to_load_from_cache(self.source, name, revision=self.revision), str
        )

    def _exists(self, name: str) -> bool:
        if self._is_at_hand(name):
            return super()._exists(name)
        if name == SINGLE_FILE and self._is_at_hand(INDEX):
            return False  # without asking, so that a cached model opens offline
        return huggingface_hub.file_exists(self.source, name, revision=self.revision)

    def _open(self, shard: str) -> Any:
        if self._is_at_hand(shard):
            return super()._open(shard)
        header = huggingface_hub.parse_safetensors_file_metadata(
            self.source, shard, revision=self.revision
        )
        return _RemoteShard(header.tensors)


class _RemoteShard(dict[str, Any]):
    def get_tensor(self, name: str) -> torch.Tensor:
        if name not in self or self[name].dtype not in _DTYPES:
            raise SafetensorError("the file lacks it, or its type is not supported")
        return torch.empty(self[name].shape, dtype=_DTYPES[self[name].dtype], device="meta")
