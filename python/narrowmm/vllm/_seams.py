"""What the plug-in needs of vLLM, which promises none of it from one version to the next."""

import inspect
from importlib import import_module

from narrowmm._serving.needs import find

TESTED = ("0.32", "0.36")

_SCHEMES = "vllm.model_executor.layers.quantization"
LINEAR_CHOOSERS = (
    f"{_SCHEMES}.modelopt",
    f"{_SCHEMES}.compressed_tensors.schemes.compressed_tensors_w4a4_nvfp4",
)

_MOE = "vllm.model_executor.layers.fused_moe"
_METHOD = f"{_MOE}:FusedMoEMethodBase"
_MODULAR = f"{_MOE}.modular_kernel:FusedMoEExpertsModular"
_LINEAR = "vllm.model_executor.kernels.linear:NvFp4LinearKernel"
_PLAIN = "vllm.model_executor.layers.linear:UnquantizedLinearMethod"
# Functions that are overridden or called, with all their parameters.
_FUNCTIONS = {
    f"{_MOE}:RoutedExperts._get_quant_method": "self prefix quant_config moe_config",
    f"{_METHOD}.apply": "self layer x topk_weights topk_ids shared_experts shared_experts_input",
    f"{_METHOD}.apply_monolithic": "self layer x router_logits input_ids",
    f"{_METHOD}.process_weights_after_loading": "self layer",
    f"{_METHOD}.maybe_roundup_sizes": (
        "self hidden_size intermediate_size_per_partition act_dtype moe_parallel_config"
    ),
    f"{_MODULAR}.apply": (
        "self output hidden_states w1 w2 topk_weights topk_ids activation global_num_experts "
        "expert_map a1q_scale a2_scale workspace13 workspace2 expert_tokens_meta "
        "apply_router_weight_on_input"
    ),
    f"{_MODULAR}.workspace_shapes": (
        "self M N K topk global_num_experts local_num_experts expert_tokens_meta activation"
    ),
    f"{_MODULAR}.moe_problem_size": "self a1 w1 w2 topk_ids",
    f"{_PLAIN}.apply": "self layer x bias",
    f"{_PLAIN}.process_weights_after_loading": "self layer",
    f"{_LINEAR}.apply_weights": "self layer x bias",
    f"{_LINEAR}.process_weights_after_loading": "self layer",
}
_NAMES = (
    f"{_METHOD}.is_monolithic",
    f"{_METHOD}.supports_eplb",
    f"{_MOE}:RoutedExperts.expert_map",
    f"{_MOE}.router.fused_moe_router:FusedMoERouter.select_experts",
    f"{_MOE}.all2all_utils:maybe_make_prepare_finalize",
    f"{_MOE}.config:FusedMoEQuantConfig.make",
    f"{_MOE}.modular_kernel:FusedMoEKernel",
    f"{_MOE}.topk_weight_and_reduce:TopKWeightAndReduceDelegate",
    f"{_MOE}.topk_weight_and_reduce:TopKWeightAndReduceNoOP",
    f"{_MOE}.experts.lora_experts_mixin:LoRAExpertsMixin.apply_w13_lora",
    f"{_MOE}.experts.lora_experts_mixin:LoRAExpertsMixin.apply_w2_lora",
    *(f"{module}:init_nvfp4_linear_kernel" for module in LINEAR_CHOOSERS),
    "vllm.model_executor.models.gpt_oss:MLPBlock",
    "vllm.config:get_current_vllm_config_or_none",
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
        found = find(name, differs)
        if name in _FUNCTIONS:
            parameters = " ".join(inspect.signature(found).parameters)
            if parameters != _FUNCTIONS[name]:
                raise differs(f"{name} takes ({parameters}), expected ({_FUNCTIONS[name]})")
