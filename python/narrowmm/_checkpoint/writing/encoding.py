"""How compressed-tensors stores a weight in each of our formats, and describes it in a config."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from narrowmm._tensor.qtensor import QTensor

_FP8 = {"num_bits": 8, "type": "float"}
_FP4 = {"num_bits": 4, "type": "float"}
_EXPONENTS = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_SMALL_GROUPS = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
# For each format: the name of its storage, and its quantisation arguments.
_FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "fp8": ("float-quantized", _FP8 | {"strategy": "tensor"}),
    "fp8_row": ("float-quantized", _FP8 | {"strategy": "channel"}),
    "fp8_group": ("float-quantized", _FP8 | {"strategy": "group", "group_size": 128}),
    "fp8_block": ("float-quantized", _FP8 | {"strategy": "block", "block_structure": [128, 128]}),
    "mxfp8": ("mxfp8-quantized", _FP8 | _EXPONENTS),
    "mxfp4": ("mxfp4-pack-quantized", _FP4 | _EXPONENTS),
    "nvfp4": ("nvfp4-pack-quantized", _FP4 | _SMALL_GROUPS),
    "int8": ("pack-quantized", {"num_bits": 8, "type": "int", "strategy": "group"}),
    "int4": ("pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group"}),
}
# Flipping these turns two's complement into the codes that it stores, which count from the lowest.
_SIGN_BITS = {"int4": 0x88, "int8": 0x80}


def scheme_of(weight: QTensor, act_format: str | None, is_calibrated: bool) -> dict[str, Any]:
    """A config group, without its targets."""
    if weight.format not in _FORMATS or weight.row_phase or weight.column_phase:
        raise ValueError(f"compressed-tensors has no layout for {weight} with these scale blocks")
    storage, weights = _FORMATS[weight.format]
    weights = weights | {"symmetric": weight.zero_points is None, "dynamic": False}
    if (size := weight.group_size) is not None:
        if "block_structure" in weights:
            weights["block_structure"] = [size, size]
        else:
            weights |= {"strategy": "channel"} if size < 0 else {"group_size": size}
    tokens = None
    if act_format is not None:
        tokens = _FORMATS[act_format][1] | {"symmetric": True, "dynamic": not is_calibrated}
        if is_calibrated and act_format == "nvfp4":
            tokens["dynamic"] = "local"
        elif not is_calibrated and tokens["strategy"] in ("tensor", "channel"):
            tokens["strategy"] = "token"
    return {"format": storage, "weights": weights, "input_activations": tokens}


def tensors_of(weight: QTensor, input_scale: Tensor | None) -> dict[str, Tensor]:
    """One matrix's tensors, by their endings. Those that end in global_scale still multiply."""
    data, scales, global_scale = weight.data, weight.scales, weight.global_scale
    if scales is None:
        scales, global_scale = global_scale, None
    assert scales is not None
    tensors = {"weight_scale": scales.reshape(scales.shape or 1)}
    if weight.format in _SIGN_BITS:
        tensors["weight_packed"] = _in_words(data.view(torch.uint8) ^ _SIGN_BITS[weight.format])
        tensors["weight_shape"] = torch.tensor(weight.shape, device="cpu")
    else:
        tensors["weight" if data.is_floating_point() else "weight_packed"] = data
    if weight.zero_points is not None:
        # Here a word holds eight rows.
        zeros = functional.pad(weight.zero_points.T + 8, (0, len(weight) % 2)).to(torch.uint8)
        tensors["weight_zero_point"] = _in_words(zeros[:, 0::2] | zeros[:, 1::2] << 4).T
    if global_scale is not None:
        tensors["weight_global_scale"] = global_scale.reshape(1)
    if input_scale is not None:
        ending = "input_scale" if global_scale is None else "input_global_scale"
        tensors[ending] = input_scale.reshape(1)
    return tensors


def _in_words(codes: Tensor) -> Tensor:
    padded = functional.pad(codes, (0, -codes.shape[-1] % 4))
    return padded.flatten().view(torch.int32).view(len(codes), -1)
