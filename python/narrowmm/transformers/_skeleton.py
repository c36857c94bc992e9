"""The transformers model that a checkpoint describes, and its names for the stored tensors."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from narrowmm._checkpoint.reader import Reader
from narrowmm._checkpoint.schemes import SPARE

_MODEL_TYPES = {"kimi_k2": transformers.DeepseekV3Config.model_type}
_OTHER_MEDIA = re.compile("vision|visual|audio|projector")
_DEPTH = re.compile(r"(^|_)(layers|depth|blocks)$")
_TEXT_PREFIXES = {"language_model.": "", "model.language_model.": "model."}
# Calibration for a quantised KV cache, which transformers does not have.
_CACHE_SCALES = re.compile(
    r"\.((q|k|v|kv|prob)_(scale|zero_point)|[kv]_bias|[qkv]_proj\.output_scale)$"
)
_CALIBRATION = tuple("." + ending for ending in SPARE)


class Skeleton:
    """The model on the meta device. It is only the text model if nothing else is stored."""

    def __init__(self, reader: Reader) -> None:
        self._settings, names = reader.settings, reader.files.names
        _check_depths(self._settings.where, self._settings.whole, len(names))
        self.config = _config(reader)
        text = self.config.get_text_config()
        has_own_class = type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        self._is_text = text is self.config or (
            has_own_class and not any(map(_OTHER_MEDIA.search, names))
        )
        if self._is_text and text is not self.config:
            text.dtype = text.dtype or self.config.dtype
            self.config = text
        self.model_class = _model_class(self._settings.where, self.config)
        with torch.device("meta"):
            self.model = self.model_class(copy.deepcopy(self.config)).eval()
        self.tensors = self.model.state_dict()
        changes = get_model_conversion_mapping(self.model)
        self._renamings = [each for each in changes if isinstance(each, WeightRenaming)]
        self._converters = [each for each in changes if isinstance(each, WeightConverter)]

    def given_name(self, stored: str) -> str:
        """The name under which transformers is handed a stored tensor."""
        for old, new in _TEXT_PREFIXES.items():
            if self._is_text and stored.startswith(old):
                return new + stored.removeprefix(old)
        return stored

    def key(self, stored: str) -> str | None:
        """The model's name for a stored tensor; None unless it takes the tensor as it is."""
        name, prefix = self.given_name(stored), self.model.base_model_prefix
        key, converted = rename_source_key(
            name, self._renamings, self._converters, prefix, self.tensors
        )
        if key not in self.tensors:
            return name if name in self.tensors else None
        return None if converted else key

    def is_spare(self, stored: str) -> bool:
        """True for what transformers never runs: layers for speculative decoding, among others."""
        layers = self._settings.get("num_hidden_layers", int, 0)
        drafts = range(layers, layers + self._settings.get("num_nextn_predict_layers", int, 0))
        match = re.search(r"(?:^|model\.|backbone\.)layers\.(\d{1,9})\.", stored)
        is_draft = re.search(r"(^|\.)mtp[._]", stored) or (match and int(match[1]) in drafts)
        is_calibration = _CACHE_SCALES.search(stored) or stored.endswith(_CALIBRATION)
        return bool(is_draft or is_calibration) and self.key(stored) is None


def _check_depths(where: str, values: Mapping[str, Any], tensors: int) -> None:
    """Even on the meta device each layer takes memory."""
    for key, value in values.items():
        if isinstance(value, dict):
            _check_depths(where, value, tensors)
        elif type(value) is int and _DEPTH.search(key) and value > max(tensors, 4096):
            raise ValueError(f'{where}: "{key}" is {value}, but only {tensors} tensors are stored')


def _config(reader: Reader) -> Any:
    def as_transformers_has_it(values: Mapping[str, Any]) -> dict[str, Any]:
        dropped = ("quantization_config", "compression_config", "auto_map", "transformers_weights")
        kept = {key: copy.deepcopy(value) for key, value in values.items() if key not in dropped}
        if isinstance(kept.get("text_config"), dict):
            kept["text_config"] = as_transformers_has_it(kept["text_config"])
        if kept.get("model_type") in _MODEL_TYPES:
            kept["model_type"] = _MODEL_TYPES[kept["model_type"]]
        return kept

    where, values = reader.settings.where, as_transformers_has_it(reader.settings.whole)
    model_type = values.pop("model_type", None)
    if model_type is None:
        raise ValueError(f'{where} has no "model_type": load needs transformers\' layout')
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f'{where}: "model_type" is {model_type!r}, for which transformers '
            f"{transformers.__version__} has no class. MoE.from_checkpoint needs none."
        )
    kind = transformers.CONFIG_MAPPING[model_type]
    # A multimodal config whose text model's keys stand at the top would get the default text model.
    if "text_config" in kind.sub_configs and "text_config" not in values:
        values = {**values, "text_config": values}
    try:
        return kind(**kind._decode_special_floats(values))
    except Exception as error:  # its checks raise many kinds
        raise ValueError(f"{where} is refused by transformers: {error}") from error


def _model_class(where: str, config: Any) -> Any:
    for name in config.architectures or ():
        named = getattr(transformers, name, None) if name.isidentifier() else None
        if getattr(named, "config_class", None) is type(config):
            return named
    for mapping in (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    ):
        if type(config) in mapping:
            return mapping[type(config)]
    raise ValueError(f"{where}: transformers has no language model for {type(config).__name__}")
