"""Builds and loads SGLang's real MoE layers, on CPU tensors, without a model round them."""

import contextlib
import copy
import inspect
import pkgutil
from types import SimpleNamespace
from unittest import mock

import pytest
import stored_experts
import torch
from stored_experts import EXPERTS, HIDDEN, SCHEMES, TOP_K

sglang = pytest.importorskip("sglang", reason="needs SGLang; run scripts/test-sglang")

from sglang.srt import plugins, runtime_context  # noqa: E402
from sglang.srt.layers import quantization  # noqa: E402
from sglang.srt.layers.moe import utils as moe_utils  # noqa: E402
from sglang.srt.layers.moe.ep_moe.layer import get_moe_impl_class  # noqa: E402
from sglang.srt.layers.moe.fused_moe_triton import layer as fused_moe  # noqa: E402
from sglang.srt.layers.moe.token_dispatcher import deepep, standard  # noqa: E402
from sglang.srt.layers.moe.topk import StandardTopKOutput  # noqa: E402
from sglang.srt.layers.quantization import modelopt_quant, mxfp4  # noqa: E402
from sglang.srt.layers.quantization.awq import awq  # noqa: E402
from sglang.srt.model_executor.model_runner_components import weight_updater  # noqa: E402
from sglang.srt.model_loader.loader import DefaultModelLoader  # noqa: E402
from sglang.srt.model_loader.utils import set_default_torch_dtype  # noqa: E402
from sglang.srt.models.gpt_oss import GptOssForCausalLM  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

from narrowmm.sglang import _router  # noqa: E402

IS_OLD = sglang.__version__.startswith("0.")
CPU = torch.device("cpu")
_CONFIGS = quantization.QUANTIZATION_METHODS | {"mxfp4": mxfp4.Mxfp4Config}  # listed only on a GPU


def _deepseek_v4(n, k):
    stored, values = stored_experts.mxfp4(n, k)
    scales = stored["weight_scale"].view(torch.float8_e8m0fnu)
    return {"weight": stored["weight"].view(torch.int8), "weight_scale_inv": scales}, values


def _renamed(write, old, new):
    def renamed(n, k):
        stored, values = write(n, k)
        return {new if name == old else name: each for name, each in stored.items()}, values

    return renamed


def _with(scheme, **settings):
    return SCHEMES[scheme][0] | settings, SCHEMES[scheme][1]


# Under SGLang's names, and those that only it has.
SGLANG_SCHEMES = SCHEMES | {
    "modelopt_fp8": _with("modelopt_fp8", quant_method="modelopt_fp8"),
    "modelopt_nvfp4": _with("modelopt_nvfp4", ignore=[]),
    "gpt_oss_mxfp4": _with("mxfp4"),
    "gptq": _with("gptq", quant_method="gptq_marlin"),
    "awq": _with("awq", quant_method="awq_marlin"),
    "mxfp8": (
        {"quant_method": "mxfp8", "activation_scheme": "dynamic"},
        _renamed(stored_experts.mxfp8, "weight_scale", "weight_scale_inv"),
    ),
    "deepseek_v4": (SCHEMES["fp8_block"][0], _deepseek_v4),
}


def checkpoint_of(scheme, seed=0, **options):
    with mock.patch.dict(SCHEMES, SGLANG_SCHEMES):
        return stored_experts.Checkpoint(scheme, seed, **options)


@contextlib.contextmanager
def an_h100():
    """Answers SGLang's questions about the device, so that it chooses as it would on that card."""
    answers = [
        (torch.cuda, "get_device_capability", lambda *device: (9, 0)),
        (torch.cuda, "current_device", lambda: 0),
        (torch.cpu, "current_device", lambda: "cpu"),
        (torch.Tensor, "cuda", lambda tensor: tensor),
        (modelopt_quant, "is_cuda", lambda: True),
        (modelopt_quant, "get_device_capability", lambda *device: (9, 0)),
        (awq, "verify_marlin_supported", lambda *given, **named: None),
        (awq, "check_moe_marlin_supports_layer", lambda *given, **named: True),
        (standard, "get_device", lambda: "cpu"),
        (deepep, "use_deepep", True),  # its buffers are made only when tokens are first sent
        (fused_moe, "_get_deepep_comm_group", lambda backend: None),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, answer in answers:
            stack.enter_context(mock.patch.object(owner, name, answer))
        yield


def start(**arguments):
    """Does what SGLang's scheduler does before it builds a model."""
    defaults = {"moe_runner_backend": "narrowmm", "max_prefill_tokens": 64}
    server_args = ServerArgs(model_path="dummy", **(defaults | arguments))
    plugins.load_plugins()
    runtime_context.reset_context()
    runtime_context.publish(server_args, role="scheduler")
    moe_utils.initialize_moe_config(*[server_args][:IS_OLD])


class Model(torch.nn.Module):
    """One layer, taken through SGLang's loader. `share` makes it one of several ranks."""

    def __init__(self, checkpoint, share=None, arguments=None, settings=None, **options):
        super().__init__()
        start(**(arguments or {}))
        self.ranks = {"moe_tp_size": 1, "moe_tp_rank": 0, "moe_ep_size": 1, "moe_ep_rank": 0}
        self.ranks |= share or {}
        settings = copy.deepcopy(settings or SGLANG_SCHEMES[checkpoint.scheme][0])
        config = None
        if settings:
            with an_h100():
                config = _CONFIGS[settings["quant_method"]].from_config(settings)
            config.is_fp4_experts = checkpoint.scheme == "deepseek_v4"
        if checkpoint.is_gpt_oss:
            options |= {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}
        self.config = SimpleNamespace(intermediate_size=checkpoint.width, num_local_experts=EXPERTS)
        with self.world():
            self.experts = self.build(checkpoint, config, **options)
            DefaultModelLoader.load_weights_and_postprocess(self, named(checkpoint), CPU)

    def build(self, checkpoint, config, top_k=TOP_K, params_dtype=torch.bfloat16, **options):
        return get_moe_impl_class(config)(
            num_experts=EXPERTS,
            hidden_size=HIDDEN,
            intermediate_size=checkpoint.width,
            layer_id=0,
            top_k=top_k,
            params_dtype=params_dtype,
            quant_config=config,
            prefix="layers.0.experts",
            with_bias=checkpoint.bias,
            is_gated=checkpoint.gated,
            **options,
        )

    @contextlib.contextmanager
    def world(self):
        ranks = self.ranks
        size = ranks["moe_tp_size"] * ranks["moe_ep_size"]
        rank = ranks["moe_tp_rank"] + ranks["moe_ep_rank"]
        widths = {"tp_size": size, "tp_rank": rank, "attn_tp_size": size, "attn_tp_rank": rank}
        group = SimpleNamespace(world_size=size, rank_in_group=rank)
        with contextlib.ExitStack() as stack:
            stack.enter_context(an_h100())
            if IS_OLD:
                stack.enter_context(mock.patch.object(fused_moe, "get_tp_group", lambda: group))
            parallel = runtime_context.get_parallel()
            stack.enter_context(parallel.override(tp_group=group, pp_rank=0, **widths, **ranks))
            yield

    @property
    def is_served(self):
        return hasattr(self.experts, "narrowmm")

    def _is_on_this_pp_rank(self, name):
        return True

    def load_weights(self, weights):
        weights, layer = list(weights), self.experts
        if any("gate_up_proj" in name for name, _ in weights) or hasattr(self, "is_gpt_oss"):
            self.is_gpt_oss = True
            GptOssForCausalLM._load_mxfp4_experts_weights(self, weights)
            return
        shards = {"gate_proj": ("w13", "w1"), "up_proj": ("w13", "w3"), "down_proj": ("w2", "w2")}
        for name, tensor in weights:
            _, expert, projection, key = name.split(".")
            stem, shard = shards[projection]
            parameter = layer.get_parameter(f"{stem}_{key}")
            parameter.weight_loader(parameter, tensor, f"{stem}_{key}", shard, int(expert))

    def updater(self):
        unused = dict.fromkeys(
            weight_updater.WeightUpdater.__dataclass_fields__.keys() - {"weight_scope"}
        )
        runner = SimpleNamespace(server_args=runtime_context.get_server_args())
        given = {"device": "cpu", "tp_rank": 0, "custom_weight_loaders": {}}
        given |= {"get_model": lambda: self, "get_model_runner": lambda: runner}
        return weight_updater.WeightUpdater(**(unused | given))

    def update(self, tensors, load_format=None):
        with self.world():
            assert self.updater().update_weights_from_tensor(tensors, load_format)[0]

    @torch.inference_mode()
    def forward(self, x, ids, weights):
        """This rank's part of the output."""
        with self.world():
            return self.experts(x, StandardTopKOutput(weights, ids.int(), None))


class Block(Model):
    """A model's own block, with its router. `name` is such as "mixtral.MixtralMoE"."""

    def build(self, checkpoint, config, name, renormalize=True, **unused):
        sizes = {"hidden_size": HIDDEN, "intermediate_size": checkpoint.width}
        sizes |= {"num_experts": EXPERTS, "top_k": TOP_K}
        model = SimpleNamespace(**sizes, moe_intermediate_size=checkpoint.width, hidden_act="silu")
        vars(model).update(num_local_experts=EXPERTS, num_experts_per_tok=TOP_K, swiglu_limit=7.0)
        vars(model).update(norm_topk_prob=renormalize, shared_expert_intermediate_size=0)
        vars(model).update(dtype=torch.bfloat16, model_type=name.split(".")[0])
        given = sizes | {"config": model, "quant_config": config, "layer_id": 0, "prefix": "mlp"}
        kind = pkgutil.resolve_name(f"sglang.srt.models.{name}")
        wanted = given.keys() & inspect.signature(kind).parameters
        with set_default_torch_dtype(torch.bfloat16):
            vars(self)["block"] = kind(**{key: given[key] for key in wanted})
        vars(self)["router"] = getattr(self.block, "router", None) or self.block.gate
        self.draw_router()
        _router.note_routers(self.block)
        return self.block.experts

    def draw_router(self):
        for parameter in self.router.parameters():
            parameter.data.normal_(0, HIDDEN**-0.5 if parameter.ndim == 2 else 1)

    def choices(self, x):
        """As the model defines them."""
        bias = self.router.bias
        logits = x.float() @ self.router.weight.float().T + (0 if bias is None else bias)
        weights, ids = logits.to(x.dtype).float().softmax(-1).topk(TOP_K)
        total = weights.sum(-1, keepdim=True) if self.block.topk.topk_config.renormalize else 1
        return ids, weights / total

    @torch.inference_mode()
    def forward(self, x):
        with self.world():
            return self.block(x)


def named(checkpoint):
    """The checkpoint's tensors. gpt-oss stacks its experts, with gate and up taking turns."""
    tensors = checkpoint.tensors
    if not checkpoint.is_gpt_oss:
        return [(f"experts.{name}", tensor) for name, tensor in tensors.items()]
    result = []
    for key, ending in (("weight", "blocks"), ("weight_scale", "scales"), ("bias", "bias")):
        gate, up, down = (
            torch.stack([tensors[f"{expert}.{name}_proj.{key}"] for expert in range(EXPERTS)])
            for name in ("gate", "up", "down")
        )
        result.append((f"experts.gate_up_proj_{ending}", torch.stack([gate, up], 2).flatten(1, 2)))
        result.append((f"experts.down_proj_{ending}", down))
    return result
