"""Humming (the `humming-kernels` package) on quantised weights, with its own choice of config."""

import importlib.util
import json
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad

from narrowmm import QTensor, quantize

from ..case import Operand
from ..cells import Recipe
from ..timing import Call

_WEIGHT_CONFIGS: dict[str, dict[str, Any]] = {
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "nvfp4"},
    "int4": {"dtype": "uint4"},
    "int8": {"dtype": "uint8"},
    "fp8_block": {"dtype": "float8e4m3"},
}
# Humming's integer codes are unsigned, which flips their sign bits, and all lie in 32-bit words.
_SIGN_BITS = {"int4": 0x88, "int8": 0x80, "fp8_block": 0}
_GROUP_COLUMNS = 128  # of `fp8_group` tokens and of the usual `fp8_block`


def is_installed() -> bool:
    return importlib.util.find_spec("humming") is not None


def _weight_config(weights: QTensor) -> dict[str, Any]:
    config = dict(_WEIGHT_CONFIGS[weights.format])
    if weights.format == "fp8_block":
        config["group_size"] = config["group_size_n"] = weights.group_size or _GROUP_COLUMNS
    elif weights.group_size not in (None, -1):
        config["group_size"] = weights.group_size
    if weights.zero_points is not None:
        config["has_zero_point"] = True
    return config


def _packed_zero_points(zero_points: torch.Tensor) -> torch.Tensor:
    """Unsigned, with eight rows in a word."""
    columns = (zero_points + 8).view(torch.uint8).mT
    return (columns[..., ::2] | columns[..., 1::2] << 4).contiguous().view(torch.int32).mT


class HummingGemm:
    name = "humming"

    def __init__(self, weights: QTensor, recipe: Recipe) -> None:
        from humming.layer import HummingLayer

        self._act_format = recipe.act_format
        weight_config = _weight_config(weights)
        input_config: dict[str, Any] = {"dtype": "float8e4m3"} if recipe.act_format else {}
        self._scale_copies = 1
        if recipe.act_format == "fp8_group":
            # Humming needs the tokens' groups as narrow as the weights' blocks.
            input_config["group_size"] = weight_config.get("group_size", _GROUP_COLUMNS)
            self._scale_copies = _GROUP_COLUMNS // input_config["group_size"]
        with weights.data.device:
            self._layer = HummingLayer(
                shape_n=weights.shape[-2],
                shape_k=weights.shape[-1],
                weight_config=weight_config,
                input_config=input_config,
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
                num_experts=weights.shape[0] if len(weights.shape) == 3 else None,
                torch_dtype=torch.bfloat16,
            )
        tensors = {"weight": weights.data, "weight_scale": weights.scales}
        if weights.format in _SIGN_BITS:
            codes = weights.data.view(torch.uint8) ^ _SIGN_BITS[weights.format]
            tensors["weight"] = codes.view(torch.int32)
        if weights.zero_points is not None:
            tensors["zero_point"] = _packed_zero_points(weights.zero_points)
        if weights.global_scale is not None:
            tensors["weight_scale_2"] = weights.global_scale.view_as(self._layer.weight_scale_2)
        self._layer.load_from_tensors(tensors)
        self._layer.transform()

    def bind(self, x: Operand, counts: torch.Tensor | None) -> Call:
        from humming.tune import get_heuristics_config

        kind = "dense" if counts is None else "grouped_contiguous"
        # Without one config, Humming would compile its table for every token count.
        config = get_heuristics_config(self._layer.humming_config, x.shape[0], gemm_type=kind)
        call = partial(
            self._layer,
            expert_layout=None if counts is None else pad(counts.cumsum(0), (1, 0)),
            compute_config=json.dumps({"gemm_type": kind}),
            tuning_config=json.dumps(config),
        )
        if isinstance(x, torch.Tensor):
            if self._act_format is None:
                return partial(call, x)
            x = quantize(x, self._act_format)
        assert x.scales is not None
        scales = x.scales.repeat_interleave(self._scale_copies, -1).contiguous()
        return partial(call, x.data, input_scale=scales)


def prepare(weights: Operand, recipe: Recipe) -> HummingGemm | None:
    if not isinstance(weights, QTensor) or recipe.act_format not in (None, "fp8_row", "fp8_group"):
        return None
    return HummingGemm(weights, recipe) if weights.format in _WEIGHT_CONFIGS else None
