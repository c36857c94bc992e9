"""Writes quantised checkpoints. Each function leaves the dequantised weights in the model.

compressed-tensors and ModelOpt write their own files and dequantise them themselves. The other
writers follow the published layouts; tests/models has AutoAWQ and GPTQModel themselves.
"""

import copy
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tiny_models import edit_json, edit_tensors, prompt

PROJECTION = r"(experts\.\d+|shared_experts?|self_attn)\.\w*(proj|w\d)\w*\.weight$"


def _reopened(folder, weights):
    """The 16-bit model in `folder`, in FP32, with some tensors replaced."""
    edit_tensors(folder, lambda tensors: tensors.update(weights))
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def _linears(tensors, pattern):
    """A module tree with one Linear for each matching weight, under the checkpoint's names."""
    root = torch.nn.Module()
    for name in filter(re.compile(pattern).search, tensors):
        *path, leaf, _ = name.split(".")
        parent = root
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        linear = torch.nn.Linear(*tensors[name].shape[::-1], bias=False, dtype=torch.bfloat16)
        linear.weight.data = tensors[name].clone()
        parent.add_module(leaf, linear)
    return root


def compressed_tensors(model, folder, preset, pattern=PROJECTION, **weight_changes):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct

    model.save_pretrained(folder)
    model.save_pretrained(folder / "plain")
    tree = _linears(load_file(folder / "model.safetensors"), pattern)
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weight_changes)
    ct.apply_quantization_config(tree, ct.QuantizationConfig(config_groups={"group_0": scheme}))
    linears = {n: m for n, m in tree.named_modules() if isinstance(m, torch.nn.Linear)}
    for linear in linears.values():
        _calibrate(linear, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    compressor.update_config(folder)

    def replace(tensors):
        for name in linears:
            del tensors[name + ".weight"]
        tensors.update({name: value.clone() for name, value in tree.state_dict().items()})

    edit_tensors(folder, replace)
    compressor.decompress_model(tree)
    return _reopened(folder / "plain", {n + ".weight": m.weight.data for n, m in linears.items()})


def _calibrate(linear, arguments):
    """What a min-max observer does. Gate and up get global scales of their own."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight = linear.weight.data
    global_scale = None
    if hasattr(linear, "weight_global_scale"):
        slack = 1 + 3 * torch.rand(())
        global_scale = generate_gparam(weight.min() * slack, weight.max() * slack)
        linear.weight_global_scale.data = global_scale
    rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    if arguments.strategy == "tensor":
        rows = len(weight)
    least, most = (
        sign
        * torch.nn.functional.max_pool2d(sign * weight[None], (rows, columns), ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    scale, zero_point = calculate_qparams(least, most, arguments, global_scale)
    if not arguments.symmetric:
        linear.weight_zero_point.data = zero_point
    linear.weight_scale.data = scale.reshape(linear.weight_scale.shape).to(weight.dtype)
    if hasattr(linear, "input_scale"):
        linear.input_scale.data.fill_(16 / 448)
    if hasattr(linear, "input_global_scale"):
        linear.input_global_scale.data.fill_(2688 / 16)


def modelopt(model, folder, recipe):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    copy.deepcopy(model).save_pretrained(folder / "plain")
    plain = load_file(folder / "plain/model.safetensors")
    batch = torch.cat([prompt().roll(shift, 1) * shift % 96 for shift in range(1, 24)])
    quantization.quantize(model, getattr(quantization, recipe), lambda model: model(batch))
    export_hf_checkpoint(model, export_dir=folder)
    saved = load_file(folder / "model.safetensors")
    weights = {}
    for name, codes in saved.items():
        stem = name + ("_scale" if name.endswith(".weight") else "_weight_scale")
        if stem in saved:
            flip = (lambda t: t.mT.contiguous()) if codes.ndim == 3 else (lambda t: t)
            scales = saved[stem] if saved[stem].numel() == 1 else flip(saved[stem])
            shape = flip(plain[name]).shape
            weights[name] = flip(_decoded(shape, flip(codes), scales, saved.get(stem + "_2")))
    return _reopened(folder / "plain", weights)


def _decoded(shape, codes, scales, second_scale):
    """By ModelOpt's own classes."""
    from modelopt.torch.quantization import qtensor

    if second_scale is not None:
        kind, options = (
            qtensor.NVFP4QTensor,
            {"double_scale": second_scale, "block_sizes": {-1: 16}},
        )
    elif codes.dtype == torch.uint8:
        kind, options, scales = qtensor.MXFP4QTensor, {"block_sizes": {-1: 32}}, scales.view(-1, 1)
    elif scales.dtype == torch.uint8:
        kind, options = qtensor.MXFP8QTensor, {}
    elif scales.ndim == 4:
        kind, options = qtensor.FP8QTensor, {"block_sizes": {-1: 128, -2: 128}}
        scales = scales.squeeze((1, 3))
    else:
        kind = qtensor.INT8QTensor if codes.dtype == torch.int8 else qtensor.FP8QTensor
        options, scales = {}, scales.view(-1, 1)
    return kind(shape, torch.float32, codes).dequantize(scale=scales, **options).view(shape)


def deepseek_fp8(model, folder, scale_dtype=torch.float32):
    model.save_pretrained(folder)
    model.save_pretrained(folder / "plain")
    weights = {}

    def quantize(tensors):
        for name in list(filter(re.compile(PROJECTION).search, tensors)):
            weight = tensors[name].float()
            largest = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
            scales = (largest / 448 * (1.01 + 3 * torch.rand_like(largest))).to(scale_dtype)
            each = scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)
            each = each[: weight.shape[0], : weight.shape[1]]
            tensors[name] = (weight / each).to(torch.float8_e4m3fn)
            tensors[name + "_scale_inv"] = scales
            weights[name] = tensors[name].float() * each

    edit_tensors(folder, quantize)
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    scheme["weight_block_size"] = [128, 128]
    edit_json(folder / "config.json", quantization_config=scheme)
    return _reopened(folder / "plain", weights)


def _words(values, order=range(8)):
    """Packs each eight along the last dimension, with `order[0]` in the lowest bits."""
    eights = values.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << torch.arange(0, 32, 4)).sum(-1).int()


def integers(model, folder, method, **settings):
    """AWQ or GPTQ, with random codes and FP16 scales that BF16 cannot hold."""
    model.save_pretrained(folder)
    model.save_pretrained(folder / "plain")
    settings = {"quant_method": method, "bits": 4, "group_size": 32} | settings
    weights = {}

    def quantize(tensors):
        for name in list(filter(re.compile(PROJECTION).search, tensors)):
            rows, columns = tensors.pop(name).shape
            group = torch.arange(columns) // 32
            codes, zeros = (
                torch.randint(16, (columns, rows)),
                torch.randint(16, (columns // 32, rows)),
            )
            if settings.get("sym"):
                zeros.fill_(8)
            scales = (0.004 + 0.004 * torch.rand(zeros.shape)).half()
            weights[name] = ((codes - zeros[group]) * scales[group].float()).T
            parts = {"scales": scales, "qzeros": _words(zeros)}
            if method == "awq":
                order = (0, 2, 4, 6, 1, 3, 5, 7)
                parts |= {"qweight": _words(codes, order), "qzeros": _words(zeros, order)}
            else:
                parts |= {"qweight": _words(codes.T).T, "g_idx": group.int()}
                if "meta" in settings:
                    parts["qzeros"] -= 0x11111111
                elif settings.get("checkpoint_format") != "gptq_v2":
                    parts["qzeros"] = _words((zeros - 1) % 16)
            tensors |= {name.removesuffix("weight") + end: part for end, part in parts.items()}

    edit_tensors(folder, quantize)
    edit_json(folder / "config.json", quantization_config=settings)
    return _reopened(folder / "plain", weights)


def gpt_oss_mxfp4(model, folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model.save_pretrained(folder)
    model.save_pretrained(folder / "plain")
    weights = {}

    def quantize(tensors):
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            experts, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {name + "_blocks": blocks, name + "_scales": scales}
            weights[name] = convert_moe_packed_tensors(blocks, scales).cpu()

    edit_tensors(folder, quantize)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return _reopened(folder / "plain", weights)
