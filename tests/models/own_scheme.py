"""Stores 16-bit tensors as a published config says that its checkpoint does."""

import re
from fnmatch import fnmatchcase

import torch

import oracle

_NEVER = re.compile(r"vision|visual|vit_|projector|embed|\.(gate|router\S*|shared_expert_gate)$")
_MODELOPT = {"FP8": "fp8", "MXFP8": "mxfp8", "NVFP4": "nvfp4", "W4A16_NVFP4": "nvfp4"}


def _names(stem, patterns):
    """Whether a pattern matches the module or one that holds it."""
    return any(fnmatchcase(f".{stem}.", f"*.{pattern}.*") for pattern in patterns)


def _format(stem, settings, config):
    method, is_expert = settings.get("quant_method"), ".experts." in stem + "."
    for name, own in settings.get("quantized_layers", {}).items():
        if f"{stem}.".startswith(name + "."):
            return _MODELOPT[own["quant_algo"]]
    if _NEVER.search(stem) or "layers." not in stem:
        return None
    if method == "mxfp4":
        return "mxfp4" if is_expert else None
    if method == "fp8":
        if is_expert and config.get("expert_dtype") == "fp4":
            return "mxfp4"
        return None if _names(stem, settings.get("modules_to_not_convert", ())) else "fp8_block"
    if method == "compressed-tensors":
        if any(re.match(each.removeprefix("re:"), stem) for each in settings["ignore"]):
            return None
        return "mxfp4" if "mxfp4" in settings["format"] else "int4"
    excluded = [*settings.get("exclude_modules", ()), *settings.get("ignore", ())]
    return None if _names(stem, excluded) else _MODELOPT.get(settings["quant_algo"])


def _parts(weight, settings, config):
    """By what follows the module's name."""
    format, data, scales = weight.format, weight.data, weight.scales
    method = settings.get("quant_method")
    if format == "nvfp4":
        parts = {".weight": data, ".weight_scale": scales, ".weight_scale_2": weight.global_scale}
        return parts | {".input_scale": torch.tensor(16 / 2688)}
    if format == "fp8":
        parts = {".weight": data, ".weight_scale": weight.global_scale}
        return parts | {".input_scale": torch.tensor(64 / 448)}
    if format == "int4":
        shape = torch.tensor([len(data), 2 * data.shape[1]])
        words = (data ^ 0x88).view(torch.int32)
        return {".weight_packed": words, ".weight_scale": scales, ".weight_shape": shape}
    if method == "compressed-tensors":
        return {".weight_packed": data, ".weight_scale": scales}
    if method == "mxfp4":
        return {"_blocks": data.unflatten(-1, (-1, 16)), "_scales": scales}
    if config["model_type"] == "deepseek_v4":
        if format == "mxfp4":
            return {".weight": data.view(torch.int8), ".scale": scales.view(torch.float8_e8m0fnu)}
        return {".weight": data, ".scale": scales.to(torch.float8_e8m0fnu)}
    return {".weight": data, ".weight_scale_inv": scales}


def _matrices(name, tensor, settings):
    """Views of a tensor's matrices, by their modules' names. ModelOpt stores experts one by one."""
    if name.endswith(".weight"):
        return {name.removesuffix(".weight"): tensor} if tensor.ndim > 1 else {}
    block, _, own = name.rpartition(".")
    if own not in ("gate_up_proj", "down_proj"):
        return {}
    if settings.get("quant_method") == "mxfp4":
        return {name: tensor.mT}
    roles = ["down"] if own == "down_proj" else ["gate", "up"]
    return {
        f"{block}.{expert}.{role}_proj": part
        for expert, matrix in enumerate(tensor)
        for role, part in zip(roles, matrix.chunk(len(roles)), strict=True)
    }


def quantized(tensors, settings, config):
    """The tensors to store, and the values that they stand for under the names that were given."""
    stored, values = {}, {name: tensor.float() for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        matrices = _matrices(name, values[name], settings) if settings else {}
        formats = {stem: _format(stem, settings, config) for stem in matrices}
        if not any(formats.values()) or tensor.shape[-1] % 32:
            stored[name] = tensor
            values[name] = values[name] if tensor.is_floating_point() else tensor
            continue
        for stem, matrix in matrices.items():
            weight = oracle.quantize(matrix.contiguous(), formats[stem])
            if weight.format == "fp8_block" and settings.get("scale_fmt") == "ue8m0":
                weight = weight._replace(scales=weight.scales.log2().round().exp2())
            matrix.copy_(oracle.values(weight))
            stored |= {stem + end: part for end, part in _parts(weight, settings, config).items()}
    return stored, values
