"""Deciding, once a layer's weights are loaded, whether narrowmm or SGLang's method serves it."""

from typing import Any

from sglang.srt.layers.moe.utils import is_sbo_enabled
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel, get_schedule
from sglang.srt.utils import is_cuda, is_hip

from narrowmm._serving.experts import Experts
from narrowmm._serving.needs import require
from narrowmm._serving.schemes import Scheme
from narrowmm._serving.storage import Storage, parameters_of
from narrowmm.sglang._names import activation_of, is_interleaved, owner_of_weights
from narrowmm.sglang._router import Router
from narrowmm.sglang._seams import differs

# These leave their parameters to the method. Other subclasses read them too.
_LAYERS = ("FusedMoE", "DeepEPMoE")
# The layer, its loaders and the model's router are arranged otherwise for the remaining ones.
_RUNNERS = ("triton", "marlin", "deep_gemm")
_BIASES = ("w13_weight_bias", "w2_weight_bias")


def routed_scale(layer: Any) -> float:
    """What is left of the model's routed_scaling_factor for a method to apply."""
    factor = layer.moe_runner_config.routed_scaling_factor
    return 1.0 if factor is None or layer.should_fuse_routed_scaling_factor_in_topk else factor


def experts_for(layer: Any, scheme: Scheme, exchange: str, router: Router | None) -> Experts:
    """A ValueError says why the layer cannot be served. Nothing has been changed then."""
    config = layer.moe_runner_config
    _check_settings(layer, exchange)
    parameters = {name: each.to("meta") for name, each in parameters_of(layer).items()}
    activation = activation_of(config)
    # Models leave down's bias at zero on all ranks but one.
    first, second = (name if layer.with_bias and name in parameters else None for name in _BIASES)
    storage = Storage(scheme, activation.gated, is_interleaved(config), (first, second))
    storage.check_names(parameters, _BIASES, differs)
    top_k = router.routing.top_k if router else config.top_k
    require(top_k, "the model does not tell it how many experts a token takes")
    schedule = get_schedule()
    experts = Experts(
        storage,
        activation,
        config.params_dtype,
        top_k,
        max(schedule.chunked_prefill_size or 0, schedule.max_prefill_tokens),
        scale_on_input=config.apply_router_weight_on_input,
        batch_invariant=get_exec().deterministic.enable_deterministic_inference,
        # After an exchange's combine, the model applies it.
        output_scale=routed_scale(layer) if exchange == "none" else 1.0,
        routing=router.routing if router else None,
        router=router.linear if router else None,
    )
    experts.try_out(parameters)
    return experts


def _check_settings(layer: Any, exchange: str) -> None:
    config, method, offload = layer.moe_runner_config, layer.quant_method, get_exec().offload
    runner = getattr(layer, "runner_backend", None) or getattr(method, "_moe_runner_backend", None)
    runner_name = runner.value if runner else _RUNNERS[0]
    device = next(layer.parameters()).device.type
    is_wrapped = not type(method).__module__.startswith("sglang.srt.layers.quantization.")
    sent = get_exec().moe.deepep_dispatcher_output_dtype
    reasons = {
        f"it is a {type(layer).__name__}": type(layer).__name__ not in _LAYERS,
        "its method is not one of SGLang's schemes": is_wrapped,
        "weights are offloaded": offload.cpu_offload_gb > 0 or offload.offload_group_size > 0,
        f"its device, {device}, is not one of NVIDIA's GPUs": device not in ("cuda", "cpu")
        or is_hip(),
        f"it was built for the {runner_name} runner": runner_name not in _RUNNERS,
        "it holds up before gate": any(
            getattr(each, "load_up_proj_weight_first", False)
            for each in (method, owner_of_weights(layer))
        ),
        "LoRA is enabled": get_lora().enable_lora,
        "weights are fetched from other ranks (DWDP)": get_parallel().dwdp_size > 1,
        f"tokens are exchanged by {exchange}": exchange not in ("none", "deepep"),
        "single-batch overlap is enabled": exchange != "none" and is_sbo_enabled(),
        f"--deepep-dispatcher-output-dtype is {sent}": (
            exchange != "none" and sent not in ("auto", "bf16")
        ),
        "it weighs inputs across an exchange": (
            exchange != "none" and config.apply_router_weight_on_input
        ),
        "the model wants the experts' rows before their sum": (
            config.no_combine or getattr(config, "no_combine_rows", False)
        ),
        "off a GPU, only some models leave routed_scaling_factor to it": (
            not is_cuda() and routed_scale(layer) != 1
        ),
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        raise ValueError(reason)
