"""What the plug-in needs of vLLM, which promises none of it from one version to the next."""

import inspect
import pkgutil
from importlib import import_module

TESTED = ("0.32", "0.36")

_MOE = "vllm.model_executor.layers.fused_moe"
_METHOD = f"{_MOE}:FusedMoEMethodBase"
# Functions that are overridden or called, with all their parameters.
_FUNCTIONS = {
    f"{_MOE}:RoutedExperts._get_quant_method": "self prefix quant_config moe_config",
    f"{_METHOD}.apply": "self layer x topk_weights topk_ids shared_experts shared_experts_input",
    f"{_METHOD}.apply_monolithic": "self layer x router_logits input_ids",
    f"{_METHOD}.process_weights_after_loading": "self layer",
    f"{_METHOD}.maybe_roundup_sizes": (
        "self hidden_size intermediate_size_per_partition act_dtype moe_parallel_config"
    ),
}
_NAMES = (
    f"{_METHOD}.is_monolithic",
    f"{_METHOD}.supports_eplb",
    f"{_MOE}:RoutedExperts.expert_map",
    f"{_MOE}.router.fused_moe_router:FusedMoERouter.select_experts",
    "vllm.model_executor.utils:replace_parameter",
    "vllm.forward_context:is_forward_context_available",
    "vllm.envs:VLLM_BATCH_INVARIANT",
    "vllm.envs:VLLM_MOE_SKIP_PADDING",
)


def version() -> str:
    return import_module("vllm").__version__


def is_tested() -> bool:
    return ".".join(version().split(".")[:2]) in TESTED


def differs(how: str) -> RuntimeError:
    return RuntimeError(
        f"narrowmm does not fit vLLM {version()}: {how}. It was tested with vLLM "
        f'{" and ".join(TESTED)}. Install one of those or a newer narrowmm, or take "narrowmm" out '
        "of --additional-config"
    )


def check_seams() -> None:
    for name in (*_FUNCTIONS, *_NAMES):
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise differs(f"it has no {name}") from error
        if name in _FUNCTIONS:
            parameters = " ".join(inspect.signature(found).parameters)
            if parameters != _FUNCTIONS[name]:
                raise differs(f"{name} takes ({parameters}), expected ({_FUNCTIONS[name]})")
