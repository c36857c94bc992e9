"""Deciding, as each layer is built, whether narrowmm serves it or vLLM's own method does."""

import copy
import logging
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts

from narrowmm._serving.experts import Experts
from narrowmm._serving.schemes import Scheme
from narrowmm._serving.storage import Storage, parameters_of
from narrowmm.vllm._flag import read_flag
from narrowmm.vllm._log import log
from narrowmm.vllm._method import padded_sizes, take_over
from narrowmm.vllm._names import activation_of, is_interleaved, scheme_of
from narrowmm.vllm._seams import TESTED, differs, is_tested, version
from narrowmm.vllm._settings import needs_modular_kernel, refusal_of_experts, refusal_of_routing

_BIASES = ("w13_bias", "w2_bias")


@cache
def wrap_choice() -> None:
    """Wraps the base class, so that every subclass is seen and no name is taken from a plug-in."""
    stock = RoutedExperts._get_quant_method

    @wraps(stock)
    def choose(self: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        method = stock(self, prefix, quant_config, moe_config)
        config = get_current_vllm_config()
        flag = read_flag(config)
        if flag is None:
            return method
        if not is_tested():
            tested = " and ".join(TESTED)
            log.once(logging.WARNING, prefix, f"vLLM is {version()}; only {tested} were tested")
        try:
            experts = _experts_for(self, method, config)
            refusal = refusal_of_routing(flag, config, moe_config)
        except ValueError as error:
            log.once(logging.WARNING, prefix, f"left to vLLM's {type(method).__name__}, as {error}")
            return method
        except AttributeError as error:
            raise differs(str(error)) from error
        runners = config.compilation_config.static_forward_context
        return take_over(method, experts, runners, refusal, flag.gate)

    RoutedExperts._get_quant_method = choose


def _experts_for(layer: Any, method: Any, config: Any) -> Experts:
    """A ValueError says why the layer cannot be served. Nothing has been changed then."""
    moe = layer.moe_config
    if refusal := refusal_of_experts(layer, config):
        raise ValueError(refusal)
    scheme = scheme_of(method)
    parameters = _parameters_to_come(layer, method, scheme)
    first, second = (name if name in parameters else None for name in _BIASES)
    activation = activation_of(moe)
    # The ranks' outputs are summed, so only one of them may add down's bias.
    biases = (first, second if moe.tp_rank == 0 else None)
    storage = Storage(scheme, activation.gated, is_interleaved(moe), biases)
    storage.check_names(parameters, _BIASES, differs)
    experts = Experts(
        storage,
        activation,
        moe.in_dtype,
        moe.experts_per_token,
        moe.max_num_tokens * moe.dp_size * moe.pcp_size,
        # A modular kernel's dispatch does that itself.
        scale_on_input=layer.apply_router_weight_on_input and not needs_modular_kernel(moe),
        batch_invariant=envs.VLLM_BATCH_INVARIANT,
    )
    experts.try_out(parameters)
    return experts


def _parameters_to_come(layer: Any, method: Any, scheme: Scheme) -> dict[str, Tensor]:
    """On the meta device. The choice cannot wait for the real ones, since it sets their padding."""
    moe, scratch = layer.moe_config, copy.copy(layer)
    scratch._parameters, scratch._buffers = {}, {}
    sizes = (moe.hidden_dim, moe.intermediate_size_per_partition)
    hidden, width = padded_sizes(method, scheme, *sizes, moe.in_dtype, moe.moe_parallel_config)
    if hidden != moe.hidden_dim and "Mxfp4" not in type(method).__name__:  # the others leave junk
        raise ValueError(f"the exchange of tokens pads its hidden size to {hidden}")
    with torch.device("meta"):
        copy.copy(method).create_weights(
            layer=scratch,
            num_experts=moe.num_local_experts,
            hidden_size=hidden,
            unpadded_hidden_size=moe.hidden_dim_unpadded,
            intermediate_size_per_partition=width,
            params_dtype=layer.params_dtype,
            weight_loader=layer.weight_loader,
            global_num_experts=moe.num_experts,
        )
    return parameters_of(scratch)
