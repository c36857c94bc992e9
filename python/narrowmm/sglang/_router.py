"""Taking over a model's router, which saves the launches of its logits and of its choice."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.layers.moe.topk import BypassedTopKOutput, TopK
from sglang.srt.runtime_context import get_exec
from torch import Tensor
from torch.nn import Module

from narrowmm._serving.linear import is_plain
from narrowmm._serving.needs import require
from narrowmm.sglang._names import routing_of

# These blocks hand their logits and their choice straight on, and read neither. Each has the name
# of its linear layer.
_BLOCKS = {
    "gpt_oss.GptOssSparseMoeBlock": "router",
    "granitemoe.GraniteMoeMoE": "gate",
    "mixtral.MixtralMoE": "gate",
    "olmoe.OlmoeMoE": "gate",
    "qwen2_moe.Qwen2MoeSparseMoeBlock": "gate",
    "qwen3_moe.Qwen3MoeSparseMoeBlock": "gate",
}


def note_routers(model: Module) -> None:
    """Shows layers of experts what routes for them, which SGLang does not."""
    for block in model.modules():
        module = type(block).__module__.removeprefix("sglang.srt.models.")
        if name := _BLOCKS.get(f"{module}.{type(block).__name__}"):
            vars(block.experts)["narrowmm_router"] = getattr(block, name), block.topk


class Router:
    """A ValueError from the constructor says why SGLang must go on routing."""

    def __init__(self, layer: Any, exchange: str) -> None:
        require("narrowmm_router" in vars(layer), "narrowmm does not know this model's router")
        self.linear, self._choice = linear, choice = layer.narrowmm_router
        config, moe, asked = layer.moe_runner_config, get_exec().moe, choice.topk_config
        require(exchange == "none" and layer.moe_ep_size == 1, "the experts are on several ranks")
        is_placed = moe.ep_dispatch_algorithm or moe.init_expert_location != "trivial"
        require(not (is_placed or moe.enable_eplb), "the experts are balanced")
        require(
            not moe.expert_distribution_recorder_mode
            and not get_exec().features.enable_return_routed_experts,
            "its choices are recorded",
        )
        require(
            not envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get()
            and not envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get(),
            "its choices are simulated",
        )
        require(is_plain(linear, config.params_dtype), "its router is not a plain linear layer")
        require(
            linear.weight.shape == (layer.num_local_experts, layer.hidden_size)
            and config.top_k in (None, asked.top_k),
            "it has shared or redundant experts",
        )
        require(type(choice) is TopK, f"a {type(choice).__name__} chooses its experts")
        self.routing = routing_of(asked)

    def take_over(self) -> None:
        """Both modules stay in their places, for the loaders, and only pass the tokens on."""
        config = self._choice.topk_config

        def no_logits(x: Tensor) -> tuple[Tensor, None]:
            return x, None

        def no_choice(x: Tensor, logits: Tensor) -> Any:
            return BypassedTopKOutput(x, logits, config)

        self.linear.forward, self._choice.forward = no_logits, no_choice
