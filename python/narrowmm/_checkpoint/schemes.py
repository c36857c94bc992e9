"""Which tool quantised a checkpoint. The format itself is decided for each tensor."""

from dataclasses import dataclass
from typing import Any

from narrowmm._checkpoint.families import Settings

_COMPRESSED_FORMATS = (
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
)


@dataclass(frozen=True)
class Scheme:
    where: str
    is_declared: bool = True
    quantizes_activations: bool = True
    int4_group_size: int | None = None


def read_scheme(settings: Settings, modelopt_file: dict[str, Any]) -> Scheme:
    """`modelopt_file` is the content of hf_quant_config.json, if there is one."""
    config = settings.get("quantization_config", dict, {})
    where = f"{settings.where}: quantization_config"
    if not config and modelopt_file:
        config = {**modelopt_file.get("quantization", modelopt_file), "quant_method": "modelopt"}
        where = settings.where.removesuffix("config.json") + "hf_quant_config.json: quantization"
    if not config:
        return Scheme(where, is_declared=False)
    method = config.get("quant_method", "modelopt" if "quant_algo" in config else None)
    _require(where, "quant_method", method, ("fp8", "mxfp4", "modelopt", "compressed-tensors"))
    if method == "compressed-tensors":
        return _compressed_tensors(where, config)
    if method == "modelopt":
        _require(where, "quant_algo", config.get("quant_algo"), ("NVFP4", "FP8"))
    if method == "fp8":
        _require(where, "fmt", config.get("fmt", "e4m3"), ("e4m3",))
        _require(where, "weight_block_size", config.get("weight_block_size"), ([128, 128], None))
    return Scheme(where)


def _compressed_tensors(where: str, config: dict[str, Any]) -> Scheme:
    _require(where, "format", config.get("format"), _COMPRESSED_FORMATS)
    if config.get("transform_config"):
        raise ValueError(f"{where}.transform_config rotates the weights, which is not supported")
    sparsity = config.get("sparsity_config") or {}
    _require(where, "sparsity_config.format", sparsity.get("format", "dense"), ("dense",))
    groups = config.get("config_groups") or {}
    group_sizes = set()
    for name, group in groups.items():
        weights = group.get("weights") or {}
        place = f"{where}.config_groups.{name}.weights"
        _require(place, "symmetric", weights.get("symmetric", True), (True,))
        _require(place, "actorder", weights.get("actorder") or None, (None, "weight", "static"))
        _require(place, "block_structure", weights.get("block_structure"), ([128, 128], None))
        if weights and weights.get("type", "int") == "int":
            _require(place, "num_bits", weights.get("num_bits"), (4,))
            _require(place, "group_size", weights.get("group_size"), (32, 64, 128))
            group_sizes.add(weights["group_size"])
        elif weights:
            _require(place, "type", weights["type"], ("int", "float"))
            _require(place, "num_bits", weights.get("num_bits"), (4, 8))
    return Scheme(
        where,
        quantizes_activations=any(group.get("input_activations") for group in groups.values()),
        int4_group_size=group_sizes.pop() if len(group_sizes) == 1 else None,
    )


def _require(where: str, key: str, value: Any, supported: tuple[Any, ...]) -> None:
    if value not in supported:
        choices = ", ".join(repr(choice) for choice in supported)
        raise ValueError(f"{where}.{key} is {value!r}, an unsupported scheme; expected {choices}")
