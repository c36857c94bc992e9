"""Random experts under each scheme's names in a checkpoint, with the values that they stand for."""

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
EXPERTS, TOP_K, HIDDEN = 8, 2, 256
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def _scales(*shape, size):
    """Far enough apart that taking one for another shows."""
    return size * (0.4 + 1.2 * torch.rand(shape))


def _spread(scales, rows, columns):
    return scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def _pairs(codes):
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)


def _words(codes, order=range(8)):
    words = sum(codes[:, column::8] << 4 * place for place, column in enumerate(order))
    return words.to(torch.int32)


def plain(n, k):
    weight = (torch.randn(n, k) / k**0.5).bfloat16()
    return {"weight": weight}, weight.float()


def fp8(block, name="weight_scale", calibrated=False):
    def write(n, k):
        rows, columns = block[0] or n, block[1] or k
        codes = (64 * torch.randn(n, k)).to(torch.float8_e4m3fn)
        scales = _scales(-(-n // rows), -(-k // columns), size=1 / 64 / k**0.5)
        stored = {"weight": codes, name: scales if any(block) else scales.reshape(())}
        stored |= {"input_scale": torch.tensor(0.02)} if calibrated else {}
        return stored, codes.float() * _spread(scales, rows, columns)[:n, :k]

    return write


def mxfp8(n, k):
    codes = (64 * torch.randn(n, k)).to(torch.float8_e4m3fn)
    exponents = torch.randint(116, 119, (n, k // 32), dtype=torch.uint8)
    values = codes.float() * _spread(torch.exp2(exponents - 127.0), 1, 32)
    return {"weight": codes, "weight_scale": exponents}, values


def mxfp4(n, k):
    codes = torch.randint(16, (n, k))
    exponents = torch.randint(120, 123, (n, k // 32), dtype=torch.uint8)
    values = E2M1[codes] * _spread(torch.exp2(exponents - 127.0), 1, 32)
    return {"weight": _pairs(codes), "weight_scale": exponents}, values


def modelopt_nvfp4(n, k):
    codes, scale = torch.randint(16, (n, k)), _scales(size=1 / 300 / k**0.5)
    scales = _scales(n, k // 16, size=100).to(torch.float8_e4m3fn)
    stored = {"weight": _pairs(codes), "weight_scale": scales, "weight_scale_2": scale}
    values = E2M1[codes] * _spread(scales, 1, 16) * scale
    return stored | {"input_scale": torch.tensor(0.003)}, values


def compressed_nvfp4(n, k):
    stored, values = modelopt_nvfp4(n, k)
    return {
        "weight_packed": stored["weight"],
        "weight_scale": stored["weight_scale"],
        "weight_global_scale": 1 / stored["weight_scale_2"].reshape(1),
        "input_global_scale": torch.tensor([300.0]),
    }, values


def int4(layout, group, symmetric=True):
    def write(n, k):
        width = group or k
        codes = torch.randint(16, (n, k))
        scales = _scales(n, k // width, size=0.2 / k**0.5).bfloat16()
        zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(5, 11, scales.shape)
        values = (codes - _spread(zeros, 1, width)) * _spread(scales, 1, width)
        if layout == "compressed":
            stored = {"weight_packed": _words(codes), "weight_scale": scales}
            stored["weight_shape"] = torch.tensor([n, k])
            stored |= {} if symmetric else {"weight_zero_point": _words(zeros.T).T}
        elif layout == "gptq":
            stored = {"qweight": _words(codes).T, "qzeros": _words(zeros.T - 1), "scales": scales.T}
        else:
            stored = {"qweight": _words(codes.T, AWQ_ORDER), "scales": scales.T}
            stored["qzeros"] = _words(zeros.T, AWQ_ORDER)
        return {name: tensor.contiguous() for name, tensor in stored.items()}, values

    return write


def _compressed(format, weights, tokens=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": tokens}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}}


def _compressed_fp8(weights, tokens, format="float-quantized"):
    numbers = {"num_bits": 8, "type": "float", "symmetric": True}
    return _compressed(format, numbers | weights, numbers | tokens)


def compressed_integers(group, symmetric=True, bits=4):
    shape = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric} | shape
    return _compressed("pack-quantized", weights)


_FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_GPTQ = {"quant_method": "gptq", "bits": 4, "sym": True, "desc_act": False}

# The quantization_config, and what writes a matrix.
SCHEMES = {
    "bf16": (None, plain),
    "fp8_block": (_FP8 | {"weight_block_size": [128, 128]}, fp8((128, 128), "weight_scale_inv")),
    "fp8_tensor": (_FP8, fp8((0, 0))),
    "fp8_static": (_FP8 | {"activation_scheme": "static"}, fp8((0, 0), calibrated=True)),
    "modelopt_fp8": (
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        fp8((0, 0), calibrated=True),
    ),
    "mxfp4": ({"quant_method": "mxfp4"}, mxfp4),
    "gpt_oss_mxfp4": ({"quant_method": "gpt_oss_mxfp4"}, mxfp4),
    "modelopt_nvfp4": (
        {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4", "group_size": 16},
        modelopt_nvfp4,
    ),
    "compressed_nvfp4": (
        _compressed("nvfp4-pack-quantized", _FP4, _FP4 | {"dynamic": "local"}),
        compressed_nvfp4,
    ),
    "compressed_fp8_tensor": (
        _compressed_fp8({"strategy": "tensor"}, {"strategy": "tensor"}),
        fp8((0, 0), calibrated=True),
    ),
    "compressed_fp8_row": (
        _compressed_fp8({"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
        fp8((1, 0)),
    ),
    "compressed_fp8_block": (
        _compressed_fp8(
            {"strategy": "block", "block_structure": [128, 128]},
            {"strategy": "group", "group_size": 128, "dynamic": True},
        ),
        fp8((128, 128)),
    ),
    "compressed_mxfp8": (_compressed_fp8(_MX, _MX | {"dynamic": True}, "mxfp8-quantized"), mxfp8),
    "compressed_int4": (compressed_integers(32), int4("compressed", 32)),
    "compressed_int4_row": (compressed_integers(0), int4("compressed", 0)),
    "compressed_int4_zeros": (compressed_integers(128, False), int4("compressed", 128, False)),
    "gptq": (_GPTQ | {"group_size": 128}, int4("gptq", 128)),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True},
        int4("awq", 64, False),
    ),
}


class Checkpoint:
    """The tensors of one layer's experts, and their values: gate, up and down."""

    def __init__(self, scheme, seed=0, width=256, gated=True, bias=False):
        torch.manual_seed(seed)
        self.scheme, self.width, self.gated = scheme, width, gated
        self.is_gpt_oss = scheme == "gpt_oss_mxfp4"
        self.bias = bias or self.is_gpt_oss
        self.tensors, self.values, self.biases = {}, {}, {}
        shapes = {"gate": (width, HIDDEN), "up": (width, HIDDEN), "down": (HIDDEN, width)}
        for expert in range(EXPERTS):
            for name in list(shapes)[not gated :]:
                stored, self.values[expert, name] = SCHEMES[scheme][1](*shapes[name])
                if self.bias:
                    stored["bias"] = torch.randn(shapes[name][0]).bfloat16()
                self.biases[expert, name] = stored.get("bias", 0)
                self.tensors |= {f"{expert}.{name}_proj.{key}": t for key, t in stored.items()}

    def output(self, x, ids, weights, activation=None, scale_on_input=False):
        activation = activation or (_gpt_oss if self.is_gpt_oss else _swiglu)
        total = torch.zeros(x.shape)
        for expert in range(EXPERTS):

            def project(name, values, expert=expert):
                return values @ self.values[expert, name].T + self.biases[expert, name]

            share = (weights * (ids == expert)).sum(1, keepdim=True)
            values = x.float() * (share if scale_on_input else 1)
            inner = [project(name, values) for name in ("gate", "up")[not self.gated :]]
            total += project("down", activation(*inner)) * (share != 0 if scale_on_input else share)
        return total


def _swiglu(gate, up):
    return gate * gate.sigmoid() * up


def _gpt_oss(gate, up):
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


def inputs(count=24):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, HIDDEN, generator=generator).bfloat16()
    return x, torch.randn(count, EXPERTS, generator=generator)


def renormalized(logits):
    chosen, ids = logits.topk(TOP_K)
    return ids, chosen.softmax(-1)


def assert_near(got, want, scheme):
    has_fp8_tokens = "fp8" in scheme and "mxfp8" not in scheme
    errors = (got.float() - want).norm(dim=1) / want.norm(dim=1)
    assert errors.max() < (0.08 if has_fp8_tokens else 0.01)


def assert_right(got, checkpoint, choose=renormalized, **options):
    x, logits = inputs()
    assert_near(got, checkpoint.output(x, *choose(logits), **options), checkpoint.scheme)


def memory_of(model):
    storages = [parameter.untyped_storage() for parameter in model.parameters()]
    return {each.data_ptr(): each for each in storages}
