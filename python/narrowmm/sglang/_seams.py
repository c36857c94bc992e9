"""What the plug-in needs of SGLang, which promises none of it from one version to the next."""

import inspect
from importlib import import_module

from narrowmm._serving.needs import find

TESTED = ("0.5.17", "1.0.1")

_MOE = "sglang.srt.layers.moe"
_LAYER = f"{_MOE}.fused_moe_triton.layer:FusedMoE"
_METHOD = "sglang.srt.layers.quantization.base_config:FusedMoEMethodBase"
_UPDATES = "sglang.srt.model_executor.model_runner_components.weight_updater"
_DISPATCH = f"{_MOE}.token_dispatcher"
_CHOICES = "topk_ids topk_weights"
# Each with the parameters or fields that the plug-in uses.
_NEEDED = {
    f"{_LAYER}.weight_loader": "param loaded_weight",
    f"{_LAYER}.weight_loader_fused": "param loaded_weight",
    f"{_LAYER}.run_moe_core": "dispatch_output",
    f"{_METHOD}.apply": "layer dispatch_output",
    f"{_METHOD}.process_weights_after_loading": "layer",
    f"{_MOE}:MoeRunnerConfig": (
        "activation is_gated gate_up_interleaved gemm1_alpha gemm1_clamp_limit swiglu_limit "
        "apply_router_weight_on_input no_combine routed_scaling_factor params_dtype top_k"
    ),
    f"{_MOE}.topk:TopKConfig": (
        "top_k renormalize scoring_func correction_bias custom_routing_function use_grouped_topk "
        "apply_routed_scaling_factor_on_output"
    ),
    f"{_MOE}.topk:BypassedTopKOutput": "hidden_states topk_config",
    f"{_MOE}.topk:TopK": "",
    f"{_MOE}.utils:MoeRunnerBackend.AUTO": "",
    f"{_MOE}.utils:get_moe_a2a_backend": "",
    f"{_MOE}.utils:get_moe_runner_backend": "",
    f"{_MOE}.utils:get_deepep_mode": "",
    f"{_MOE}.utils:is_sbo_enabled": "",
    f"{_DISPATCH}:StandardDispatchOutput": "hidden_states hidden_states_scale topk_output",
    f"{_DISPATCH}:StandardCombineInput": "hidden_states",
    f"{_DISPATCH}:DeepEPNormalDispatchOutput": f"hidden_states hidden_states_scale {_CHOICES}",
    f"{_DISPATCH}:DeepEPNormalCombineInput": f"hidden_states {_CHOICES}",
    f"{_DISPATCH}:DeepEPLLDispatchOutput": f"hidden_states hidden_states_scale masked_m {_CHOICES}",
    f"{_DISPATCH}:DeepEPLLCombineInput": f"hidden_states {_CHOICES}",
    f"{_UPDATES}:WeightUpdater.update_weights_from_tensor": "",
    f"{_UPDATES}:_model_load_weights_direct": "model named_tensors",
    "sglang.srt.model_loader.loader:_initialize_model": "",
    "sglang.srt.layers.deep_gemm_wrapper:DEEPGEMM_BLACKWELL": "",
    **{
        f"sglang.srt.runtime_context:get_{group}": ""
        for group in ("exec", "lora", "parallel", "schedule")
    },
}


def version() -> str:
    return import_module("sglang").__version__


def differs(how: str) -> RuntimeError:
    return RuntimeError(
        f"narrowmm does not fit SGLang {version()}: {how}. It was tested with SGLang "
        f"{' and '.join(TESTED)}. Install one of those or a newer narrowmm, or leave out "
        "--moe-runner-backend narrowmm"
    )


def check_seams() -> None:
    for name, parameters in _NEEDED.items():
        found = find(name, differs)
        for parameter in parameters.split():
            if parameter not in inspect.signature(found).parameters:
                raise differs(f"its {name} takes no {parameter}")
