"""Which of vLLM's settings keep a layer from narrowmm. Each function gives the reason, or None."""

from typing import Any

from vllm.platforms import current_platform

from narrowmm.vllm._flag import Flag

# These leave their parameters to the method. Other subclasses read them too.
_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
_EXCHANGES = ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency")
_LOADERS_OF_PROCESSED_WEIGHTS = ("ipc_cache", "model_share", "modelexpress")


def is_hopper() -> bool:
    return bool(current_platform.is_cuda() and current_platform.is_device_capability(90))


def needs_modular_kernel(moe: Any) -> bool:
    parallel = moe.moe_parallel_config
    return moe.is_lora_enabled or parallel.dp_size > 1 or parallel.use_all2all_kernels


def refusal_of_weights(config: Any) -> str | None:
    """For any layer: something else would move its weights, or read them."""
    offload = config.offload_config
    is_offloaded = offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
    is_processed = config.load_config.load_format in _LOADERS_OF_PROCESSED_WEIGHTS
    has_monokernel = getattr(config.kernel_config, "monokernel", False)
    return _first(
        {
            "weights are offloaded": is_offloaded,
            "the loader brings weights in the layouts of vLLM's kernels": is_processed,
            "the model's monokernel reads the weights itself": has_monokernel,
        }
    )


def refusal_of_experts(layer: Any, config: Any) -> str | None:
    parallel = layer.moe_config.moe_parallel_config
    is_known = current_platform.is_cuda() or current_platform.is_cpu()
    backend = parallel.all2all_backend
    exchanges = parallel.use_all2all_kernels or backend == "passthrough"
    has_shared = layer.expert_map_manager.num_fused_shared_experts > 0
    return refusal_of_weights(config) or _first(
        {
            f"the platform is {current_platform.device_name}": not is_known,
            f"it is a {type(layer).__name__}": type(layer).__name__ not in _LAYERS,
            f"its tokens are exchanged by {backend}": exchanges and backend not in _EXCHANGES,
            "expert parallelism is elastic": config.parallel_config.enable_elastic_ep,
            "shared experts are fused into it": has_shared,
        }
    )


def refusal_of_routing(flag: Flag, config: Any, moe: Any) -> str | None:
    """For choosing the experts in narrowmm's kernels."""
    are_returned = config.aux_output_config.enable_return_routed_experts
    are_adjusted = getattr(moe, "require_decomposed_backend", False)
    return _first(
        {
            "route_in_kernel is false": not flag.route_in_kernel,
            "its LoRA adapters follow the choices": moe.is_lora_enabled,
            "tokens are sent to other ranks": needs_modular_kernel(moe) or moe.pcp_size > 1,
            "expert balancing records and maps the choices": moe.moe_parallel_config.enable_eplb,
            "the chosen experts are returned": are_returned,
            "the choices are adjusted afterwards": are_adjusted,
        }
    )


def _first(reasons: dict[str, bool]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)
