"""SGLang's schemes and activations, as narrowmm's. A ValueError says why there is none."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from narrowmm._functions.activation import Activation
from narrowmm._functions.routing import Routing
from narrowmm._serving import schemes
from narrowmm._serving.needs import require
from narrowmm._serving.schemes import Rows, Scheme
from narrowmm._tensor.qtensor import Operand, QTensor

# From the codes, scales and any zero points of 4-bit weights, to the parameters that hold them.
Write = Callable[..., tuple[Tensor, ...]]


@dataclass(frozen=True)
class Layout:
    """A scheme, and the inverse of its reading."""

    scheme: Scheme
    write: Write = lambda *parts: parts


def _fp8_blocks(layer: Any, name: str, shape: list[int]) -> Layout:
    scheme = schemes.fp8_by_block(name, tuple(shape))
    is_whole = layer.intermediate_size_per_partition % shape[0] == 0
    require(is_whole, "its gate and up share a block of scales")
    return Layout(scheme)


def _fp8(method: Any, layer: Any) -> Layout:
    require(method.quant_config.is_checkpoint_fp8_serialized, "it is quantised while it loads")
    if method.is_fp4_expert:
        require(not method.dequant_fp4_to_fp8, "it is widened to FP8 while it loads")
        return _mxfp4_with_float_scales()
    if method.use_mxfp8:
        return Layout(replace(schemes.mxfp8(), blocks=("weight_scale_inv",)))
    if not method.block_quant:
        return Layout(schemes.fp8_by_tensor())
    return _fp8_blocks(layer, "weight_scale_inv", method.weight_block_size)


def _compressed_fp8(method: Any, layer: Any) -> Layout:
    if method.block_quant:
        return _fp8_blocks(layer, "weight_scale", method.weight_block_size)
    is_by_row = method.weight_quant.strategy == "channel"
    return Layout(schemes.fp8_by_row() if is_by_row else schemes.fp8_by_tensor())


def _mxfp4_with_float_scales() -> Layout:
    """DeepSeek-V4's. The loader has widened each scale's exponent to a whole FP32."""

    def read(rows: Rows, codes: Tensor, scales: Tensor) -> Operand:
        exponents = (rows(scales).view(torch.int32) >> 23).to(torch.uint8)
        return QTensor("mxfp4", rows(codes).view(torch.uint8), exponents)

    def write(codes: Tensor, exponents: Tensor) -> tuple[Tensor, ...]:
        return codes, exponents.view(torch.uint8).int() << 23

    return Layout(Scheme(read, "weight", ("weight_scale_inv",)), write)


def _modelopt_nvfp4(method: Any, layer: Any) -> Layout:
    scheme = schemes.modelopt_nvfp4()
    return Layout(replace(scheme, unread=(*scheme.unread, "blockscale_swizzled")))


def _compressed_mxfp4(method: Any, layer: Any) -> Layout:
    return Layout(replace(schemes.mxfp4(), codes="weight_packed", unread=("input_global_scale",)))


def _write_gptq(codes: Tensor, scales: Tensor) -> tuple[Tensor, ...]:
    return (codes ^ 0x88).view(torch.int32).mT, scales.mT


def _compressed_integers(method: Any, layer: Any) -> Layout:
    """SGLang's loader turns these over, which gives GPTQ's layout."""
    require(method.num_bits == 4, f"its integers have {method.num_bits} bits, and not 4")
    require(method.sym, "it has compressed-tensors' zero points")
    require(method.actorder not in ("group", "dynamic"), "its groups are reordered")
    scheme = replace(
        schemes.symmetric_gptq(method.group_size),
        codes="weight_packed",
        blocks=("weight_scale",),
        unread=("weight_shape", "weight_g_idx", "g_idx_sort_indices"),
    )
    return Layout(scheme, _write_gptq)


def _gptq(method: Any, layer: Any) -> Layout:
    config = method.quant_config
    require(config.weight_bits == 4, f"its integers have {config.weight_bits} bits, and not 4")
    require(config.is_sym, "it has GPTQ's zero points")
    require(not config.desc_act, "its groups are reordered")
    scheme = schemes.symmetric_gptq(config.group_size)

    def read(rows: Rows, codes: Tensor, scales: Tensor) -> Operand:
        """SGLang 0.5 makes room for all ranks' scales of down, and loads this rank's first."""
        return scheme.read(
            rows, codes, scales[:, : max(1, 8 * codes.shape[1] // config.group_size)]
        )

    unread = (*scheme.unread, "g_idx", "g_idx_sort_indices")
    return Layout(replace(scheme, read=read, unread=unread), _write_gptq)


def _awq(method: Any, layer: Any) -> Layout:
    require(method.quant_config.zero_point, "it is AWQ without zero points")

    def words(numbers: Tensor) -> Tensor:
        ordered = numbers.mT.unflatten(-1, (-1, 4, 2)).mT.flatten(-3)
        return ordered[..., 0::2] | ordered[..., 1::2] << 4

    def write(codes: Tensor, scales: Tensor, zeros: Tensor) -> tuple[Tensor, ...]:
        numbers = torch.stack([codes & 15, codes >> 4], -1).flatten(-2) ^ 8
        return words(numbers), scales.mT, words((zeros + 8).to(torch.uint8))

    return Layout(schemes.awq(method.quant_config.group_size), write)


# By the exact class: a subclass may load other values under the same names.
_LAYOUTS: dict[str, Callable[[Any, Any], Layout]] = {
    "UnquantizedFusedMoEMethod": lambda method, layer: Layout(schemes.plain()),
    "Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": lambda method, layer: Layout(schemes.fp8_by_tensor()),
    "Mxfp4MoEMethod": lambda method, layer: Layout(schemes.mxfp4()),
    "ModelOptNvFp4FusedMoEMethod": _modelopt_nvfp4,
    "CompressedTensorsW8A8Fp8MoE": _compressed_fp8,
    "CompressedTensorsW4A16Nvfp4MoE": lambda method, layer: Layout(schemes.compressed_nvfp4()),
    "CompressedTensorsW4A16Mxfp4MoE": _compressed_mxfp4,
    "CompressedTensorsWNA16MoE": _compressed_integers,
    "CompressedTensorsWNA16TritonMoE": _compressed_integers,
    "GPTQMarlinMoEScheme": _gptq,
    "AWQMoEScheme": _awq,
}


def owner_of_weights(layer: Any) -> Any:
    """Some methods leave their parameters to a scheme."""
    return getattr(layer, "scheme", None) or layer.quant_method


def layout_of(layer: Any) -> Layout:
    owner = owner_of_weights(layer)
    read = _LAYOUTS.get(type(owner).__name__)
    if read is None or not type(owner).__module__.startswith("sglang."):
        raise ValueError("narrowmm does not read that scheme")
    return read(owner, layer)


_ALPHA, _BETA, _CLAMP, _LIMIT = "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit"
_PLAIN = {
    ("silu", True): "swiglu",
    ("gelu", True): "geglu",
    ("gelu_tanh", True): "geglu_tanh",
    ("gelu", False): "gelu",
    ("relu2", False): "relu2",
}


def activation_of(config: Any) -> Activation:
    """The constants that are set choose the formula, as they do in SGLang's Triton runner."""
    values = {key: getattr(config, key, None) for key in (_ALPHA, _BETA, _CLAMP, _LIMIT)}
    given = {key: value for key, value in values.items() if value is not None}
    name = (config.activation, bool(config.is_gated))
    if name == ("situ", True) and given.keys() <= {_ALPHA, _CLAMP}:
        return Activation("situ", alpha=given.get(_ALPHA, 4.0), limit=values[_CLAMP])
    if name == ("silu", True):
        if given.keys() - {_BETA} == {_ALPHA, _CLAMP} and values[_BETA] in (None, 1):
            return Activation("swiglu", alpha=given[_ALPHA], beta=1.0, limit=given[_CLAMP])
        if given.keys() == {_CLAMP}:
            return Activation("swiglu_step", limit=given[_CLAMP])
        if given.keys() == {_LIMIT}:
            return Activation("swiglu", limit=given[_LIMIT])
    if name in _PLAIN and not given:
        return Activation(_PLAIN[name])
    kind = "gated" if config.is_gated else "ungated"
    constants = "".join(f", {key}={value}" for key, value in given.items())
    raise ValueError(f"narrowmm has no {kind} activation {config.activation}{constants}")


def is_interleaved(config: Any) -> bool:
    """The setting is true by default, but SGLang follows it only for gpt-oss's formula."""
    is_gpt_oss = config.activation == "silu" and config.gemm1_alpha is not None
    return is_gpt_oss and config.gate_up_interleaved


def routing_of(config: Any) -> Routing:
    is_plain = (
        config.scoring_func == "softmax"
        and config.correction_bias is None
        and config.custom_routing_function is None
        and not (config.use_grouped_topk or config.apply_routed_scaling_factor_on_output)
    )
    require(is_plain, "its routing is more than a softmax")
    return Routing("renormalize" if config.renormalize else "softmax", top_k=config.top_k)


def dispatch_settings(is_fp8: bool) -> dict[str, str]:
    return {"dispatcher_output_dtype": "fp8" if is_fp8 else "bf16"}
