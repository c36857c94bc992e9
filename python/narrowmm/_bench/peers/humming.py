"""Humming (the `humming-kernels` package) on 4-bit weights, with its own choice of config."""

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
}


def is_installed() -> bool:
    return importlib.util.find_spec("humming") is not None


class HummingGemm:
    name = "humming"

    def __init__(self, weights: QTensor, recipe: Recipe) -> None:
        from humming.layer import HummingLayer

        self._act_format = recipe.act_format
        groups = {"group_size": weights.group_size} if weights.group_size else {}
        with weights.data.device:
            self._layer = HummingLayer(
                shape_n=weights.shape[-2],
                shape_k=weights.shape[-1],
                weight_config=_WEIGHT_CONFIGS[weights.format] | groups,
                input_config={"dtype": "float8e4m3"} if recipe.act_format else None,
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
                num_experts=weights.shape[0] if len(weights.shape) == 3 else None,
                torch_dtype=torch.bfloat16,
            )
        tensors = {"weight": weights.data, "weight_scale": weights.scales}
        if weights.format == "int4":  # stored as value + 8
            tensors["weight"] = (weights.data ^ 0x88).view(torch.int32)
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
        if isinstance(x, torch.Tensor) and self._act_format is not None:
            x = quantize(x, self._act_format)
        if isinstance(x, QTensor):
            return partial(call, x.data, input_scale=x.scales)
        return partial(call, x)


def prepare(weights: Operand, recipe: Recipe) -> HummingGemm | None:
    if not isinstance(weights, QTensor) or recipe.act_format not in (None, "fp8_row"):
        return None
    is_known = weights.format in _WEIGHT_CONFIGS and not recipe.zero_points
    return HummingGemm(weights, recipe) if is_known else None
