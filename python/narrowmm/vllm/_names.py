"""vLLM's schemes, activations and routers, as narrowmm's. A ValueError says why there is none."""

from collections.abc import Callable
from typing import Any

from narrowmm._functions.activation import Activation
from narrowmm._functions.routing import Routing
from narrowmm._serving import schemes
from narrowmm._serving.needs import require
from narrowmm._serving.schemes import Scheme


def _fp8(method: Any) -> Scheme:
    if not method.block_quant:
        return schemes.fp8_by_tensor()
    # Where a shard cuts the checkpoint's blocks, vLLM repeats their scales on a finer grid.
    return schemes.fp8_by_block("weight_scale_inv", tuple(method.moe_block_shape))


def _compressed_fp8(method: Any) -> Scheme:
    if method.block_quant:
        return schemes.fp8_by_block("weight_scale", tuple(method.weight_block_size))
    is_by_row = method.weight_quant.strategy == "channel"
    return schemes.fp8_by_row() if is_by_row else schemes.fp8_by_tensor()


def _gpt_oss_mxfp4(method: Any) -> Scheme:
    is_own = method.moe.activation.value == "swigluoai"
    require(is_own, "it has gpt-oss's scheme, but another activation")
    return schemes.mxfp4()


def _modelopt_nvfp4(method: Any) -> Scheme:
    require(not getattr(method, "csf_scales", False), "its scales are compressed")
    return schemes.modelopt_nvfp4()


def _compressed_integers(method: Any) -> Scheme:
    require(method.num_bits == 4, f"its integers have {method.num_bits} bits, and not 4")
    require(method.weight_quant.actorder != "group", "its groups are reordered")
    require(not method.is_transposed, "its parameters are transposed")
    return schemes.compressed_int4(method.group_size, method.symmetric)


def _gptq(method: Any) -> Scheme:
    config = method.quant_config
    require(config.quant_type.size_bits == 4, "its integers do not have 4 bits")
    require(config.is_sym, "it has GPTQ's zero points")
    require(not config.desc_act, "its groups are reordered")
    return schemes.symmetric_gptq(config.group_size)


def _awq(method: Any) -> Scheme:
    require(method.quant_config.zero_point, "it is AWQ without zero points")
    return schemes.awq(method.quant_config.group_size)


# By the exact class: a subclass may load other values under the same names.
_SCHEMES: dict[str, Callable[[Any], Scheme]] = {
    "UnquantizedFusedMoEMethod": lambda method: schemes.plain(),
    "Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": lambda method: schemes.fp8_by_tensor(),
    "GptOssMxfp4MoEMethod": _gpt_oss_mxfp4,
    "Mxfp4MoEMethod": lambda method: schemes.mxfp4(),
    "ModelOptNvFp4FusedMoE": _modelopt_nvfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda method: schemes.compressed_nvfp4(),
    "CompressedTensorsW8A8Fp8MoEMethod": _compressed_fp8,
    "CompressedTensorsW8A8Mxfp8MoEMethod": lambda method: schemes.mxfp8(),
    "CompressedTensorsWNA16MoEMethod": _compressed_integers,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
}


def scheme_of(method: Any) -> Scheme:
    read = _SCHEMES.get(type(method).__name__)
    if read is None or not type(method).__module__.startswith("vllm."):
        raise ValueError("narrowmm does not read that scheme")
    return read(method)


_ALPHA, _BETA, _LIMIT = "swiglu_alpha", "swiglu_beta", "swiglu_limit"
_SWIGLU = {_ALPHA: "alpha", _BETA: "beta", _LIMIT: "limit"}
_SITU = {"activation_situ_beta": "alpha", "activation_situ_linear_beta": "limit"}
# The kind, its constants unless the config sets them, and those that the config may set.
_ACTIVATIONS: dict[str, tuple[str, dict[str, float], dict[str, str]]] = {
    "silu": ("swiglu", {}, {_LIMIT: "limit"}),
    "swigluoai": ("swiglu", {"alpha": 1.702, "beta": 1.0, "limit": 7.0}, {}),
    "swigluoai_uninterleave": ("swiglu", {}, _SWIGLU),
    "swiglustep": ("swiglu_step", {"limit": 7.0}, {_LIMIT: "limit"}),
    "situ": ("situ", {}, _SITU),
    "gelu": ("geglu", {}, {}),
    "gelu_tanh": ("geglu_tanh", {}, {}),
    "gelu_no_mul": ("gelu", {}, {}),
    "gelu_tanh_no_mul": ("gelu_tanh", {}, {}),
    "relu2_no_mul": ("relu2", {}, {}),
}


def activation_of(moe: Any) -> Activation:
    name = moe.activation.value
    require(name in _ACTIVATIONS, f"narrowmm has no activation {name}")
    kind, constants, keys = _ACTIVATIONS[name]
    given = {key: getattr(moe, key) for key in _SWIGLU | _SITU if getattr(moe, key) is not None}
    own = {keys[key]: value for key, value in given.items() if key in keys}
    activation = Activation(kind, **(constants | own))
    # Some of vLLM's kernels follow any other constant, and some do not.
    for key, value in given.items():
        is_followed = getattr(activation, (_SWIGLU | _SITU)[key]) == value
        require(is_followed, f"{key}={value} has no sure meaning for the activation {name}")
    return activation


def is_interleaved(moe: Any) -> bool:
    return moe.activation.value == "swigluoai"


_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter")
# By the score, and whether the chosen ones are divided by their sum.
_METHODS = {
    ("softmax", False): "softmax",
    ("softmax", True): "renormalize",
    ("sigmoid", False): "sigmoid",
    ("sigmoid", True): "sigmoid_renormalize",
    ("sqrtsoftplus", True): "sqrtsoftplus",
}


def routing_of(router: Any) -> Routing:
    """Each class of router has only the attributes that it follows."""
    name = type(router).__name__
    require(name in _ROUTERS, f"its router is a {name}")
    for key in ("custom_routing_function", "_hash_indices_table", "bias_vl"):
        require(getattr(router, key, None) is None, f"its router has a {key.strip('_')}")
    method = _METHODS.get((router.scoring_func, bool(router.renormalize)))
    if method is None:
        raise ValueError(f"narrowmm has no such routing by {router.scoring_func}")
    is_grouped = getattr(router, "use_grouped_topk", name == "GroupedTopKRouter")
    return Routing(
        method,
        top_k=router.top_k,
        bias=getattr(router, "e_score_correction_bias", None),
        groups=router.num_expert_group if is_grouped else 1,
        top_groups=router.topk_group if is_grouped else 1,
        scale=getattr(router, "routed_scaling_factor", 1.0),
    )
