"""Upstream's activations as views that the kernels read in place."""

from typing import Any

import torch
from torch import Tensor

from narrowmm._native.checks import check_shape, refuse_unused
from narrowmm._native.formats import FORMATS, ceil_div
from narrowmm._tensor.arrangement import Arrangement
from narrowmm._tensor.qtensor import Operand, QTensor
from narrowmm.compat._views import (
    CODE_BYTES,
    block_scales,
    check_dims,
    checked,
    codes,
    scale_buffer,
)

_E4M3 = torch.float8_e4m3fn


def _hidden_states(function: str, value: Any, *dtypes: torch.dtype) -> Tensor:
    tokens = checked(function, "hidden_states", value, dtypes)
    check_dims(function, "hidden_states", tokens, 2)
    return tokens


def bf16_tokens(function: str, hidden_states: Any) -> Tensor:
    return _hidden_states(function, hidden_states, torch.bfloat16)


def per_tensor_tokens(function: str, hidden_states: Any) -> Operand:
    """Their global scale is inside the caller's output scales."""
    data = _hidden_states(function, hidden_states, _E4M3, torch.bfloat16, torch.float16)
    return _view("fp8", {"data": data}) if data.dtype == _E4M3 else data


def block_scaled_tokens(function: str, hidden_states: Any, scales: Any, weights: str) -> QTensor:
    data = _hidden_states(function, hidden_states, _E4M3)
    if weights == "mxfp8":
        return _with_linear_scales(function, data, scales, "mxfp8")
    scales = block_scales(function, "hidden_states_scale", scales, "fp8_group")
    shape = (ceil_div(data.shape[1], 128), data.shape[0])
    check_shape(function, "hidden_states_scale", scales.shape, shape, ": [H / 128, tokens]")
    return _view("fp8_group", {"data": data, "scales": scales.T})


def fp4_layer_tokens(function: str, hidden_states: Any, scales: Any, weights: str) -> Operand:
    data = _hidden_states(function, hidden_states, *CODE_BYTES, _E4M3, torch.bfloat16)
    if data.dtype == torch.bfloat16:
        refuse_unused(function, "with BF16 hidden_states", hidden_states_scale=scales)
        return data
    if data.dtype != _E4M3:
        return _with_linear_scales(function, data, scales, weights)
    if scales is None:  # scaled per tensor, but only tokens with row scales pair with MXFP4
        ones = data.new_ones((data.shape[0], 1), dtype=torch.float32)
        return _view("fp8_row", {"data": data, "scales": ones})
    return _with_linear_scales(function, data, scales, "mxfp8")


def _with_linear_scales(function: str, data: Tensor, scales: Any, format: str) -> QTensor:
    info = FORMATS[format]
    shape = (data.shape[0], ceil_div(data.shape[1] * info.per_item, info.block_columns))
    scales = scale_buffer(function, "hidden_states_scale", scales, format, shape, "linear")
    return _view(format, {"data": data, "scales": scales})


def _view(format: str, parts: dict[str, Tensor]) -> QTensor:
    return QTensor._of(Arrangement(format, FORMATS[format].block_columns), parts)


def tiled_fp4_tokens(
    function: str, names: tuple[str, str], data: Any, scales: Any, format: str, scale_layout: str
) -> QTensor:
    """The left operand of a dense FP4 GEMM, [..., M, K / 2] with tiled scales."""
    data = codes(function, names[0], data, format)
    size = (data.shape[-2], 2 * data.shape[-1])
    width = FORMATS[format].block_columns
    arrangement = Arrangement(format, width, scale_layout=scale_layout)
    shape = (*data.shape[:-2], *arrangement.scales_shape(*size))
    scales = scale_buffer(function, names[1], scales, format, shape, scale_layout)
    return QTensor._of(arrangement, {"data": data, "scales": scales})
