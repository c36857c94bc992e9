"""Upstream's activations as views that the kernels read in place."""

from typing import Any

import torch
from torch import Tensor

from narrowmm._native.checks import check_shape
from narrowmm._native.formats import FORMATS, ceil_div, check_size
from narrowmm._tensor.arrangement import Arrangement
from narrowmm._tensor.qtensor import Operand, QTensor
from narrowmm.compat._arguments import Arguments
from narrowmm.compat._enums import SCALE_LAYOUTS
from narrowmm.compat._views import (
    CODE_BYTES,
    block_scales,
    check_dims,
    checked,
    codes,
    scale_buffer,
)

_E4M3 = torch.float8_e4m3fn
_SCALES = "hidden_states_scale"


def _hidden_states(given: Arguments, *dtypes: torch.dtype) -> Tensor:
    tokens = checked(given.function, "hidden_states", given.take("hidden_states"), dtypes)
    check_dims(given.function, "hidden_states", tokens, 2)
    check_size(given.function, "hidden_states", tokens.shape)
    return tokens


def bf16_tokens(given: Arguments) -> Tensor:
    return _hidden_states(given, torch.bfloat16)


def per_tensor_tokens(given: Arguments) -> Operand:
    """Their global scale is inside the caller's output scales."""
    data = _hidden_states(given, _E4M3, torch.bfloat16, torch.float16)
    return _view("fp8", {"data": data}) if data.dtype == _E4M3 else data


def block_scaled_tokens(given: Arguments, weights: str) -> QTensor:
    data = _hidden_states(given, _E4M3)
    if weights == "mxfp8":
        return _with_scales(given, data, "mxfp8")
    scales = block_scales(given.function, _SCALES, given.take(_SCALES), "fp8_group")
    shape = (ceil_div(data.shape[1], 128), data.shape[0])
    check_shape(given.function, _SCALES, scales.shape, shape, ": [H / 128, tokens]")
    return _view("fp8_group", {"data": data, "scales": scales.T})


def fp4_layer_tokens(given: Arguments, weights: str) -> Operand:
    data = _hidden_states(given, *CODE_BYTES, _E4M3, torch.bfloat16)
    if data.dtype in CODE_BYTES:
        return _with_scales(given, data, weights)
    if data.dtype == _E4M3 and given.peek(_SCALES) is not None:
        return _with_scales(given, data, "mxfp8")
    given.without_effect("hidden_states_scale_layout")
    if data.dtype == torch.bfloat16:
        return data
    # Scaled per tensor, but only tokens with row scales pair with MXFP4.
    ones = data.new_ones((data.shape[0], 1), dtype=torch.float32)
    return _view("fp8_row", {"data": data, "scales": ones})


def _with_scales(given: Arguments, data: Tensor, format: str) -> QTensor:
    name = "hidden_states_scale_layout"
    layout = "linear" if given.peek(name) is None else SCALE_LAYOUTS[given.choice(name, (0, 1, 2))]
    names = ("hidden_states", _SCALES)
    return scaled_tokens(given.function, names, data, given.take(_SCALES), format, layout)


def _view(format: str, parts: dict[str, Tensor]) -> QTensor:
    return QTensor._of(Arrangement(format, FORMATS[format].block_columns), parts)


def scaled_tokens(
    function: str, names: tuple[str, str], data: Any, scales: Any, format: str, scale_layout: str
) -> QTensor:
    """Codes [..., M, K], two to a byte if they have 4 bits, with their block scales."""
    data = codes(function, names[0], data, format)
    size = (data.shape[-2], FORMATS[format].per_item * data.shape[-1])
    width = FORMATS[format].block_columns
    arrangement = Arrangement(format, width, scale_layout=scale_layout)
    shape = (*data.shape[:-2], *arrangement.scales_shape(*size))
    scales = scale_buffer(function, names[1], scales, format, shape, scale_layout)
    return QTensor._of(arrangement, {"data": data, "scales": scales})
