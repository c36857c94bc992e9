"""LoRA adapters on experts, through vLLM's real wrapper and its kernels in Triton's interpreter."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from stored_experts import EXPERTS, HIDDEN, Checkpoint, assert_near, inputs, renormalized
from vllm_layers import Model, needs_cuda_platform, world

pytestmark = needs_cuda_platform

RANK, SLOTS = 8, 8  # with so many slots, these few tokens need no sorting, which is a CUDA kernel
ADAPTER_OF_TOKEN = (1, 0, 2, 1)  # 0 is none


@pytest.fixture
def lora(monkeypatch):
    kernels = import_module("vllm.lora.ops.triton_ops.fused_moe_lora_op")
    punica = import_module("vllm.lora.punica_wrapper.punica_gpu")

    def in_fp32(y, x, a, b, *rest, **named):
        """The interpreter cannot multiply BF16."""
        wide, a, b = y.float(), [each.float() for each in a], [each.float() for each in b]
        kernels._fused_moe_lora(wide, x.float(), a, b, *rest, **named)
        y.copy_(wide)

    monkeypatch.setattr(punica, "fused_moe_lora", in_fp32)
    monkeypatch.setattr(kernels, "supports_pdl", lambda device: False)
    monkeypatch.setattr(kernels, "supports_tma", lambda device: False)
    monkeypatch.setattr("vllm.utils.torch_utils.PIN_MEMORY", False)
    return SimpleNamespace(punica=punica, layers=import_module("vllm.lora.layers"))


def new_adapter():
    """A and B of gate, down and up, which is vLLM's order."""
    a = [(torch.randn(EXPERTS, RANK, 256) / 16).bfloat16() for _ in range(3)]
    return a, [(torch.randn(EXPERTS, 256, RANK) / 4).bfloat16() for _ in range(3)]


def merged(scheme, adapter):
    checkpoint = Checkpoint(scheme)
    for name, a, b in zip(("gate", "down", "up"), *adapter, strict=True):
        for expert in range(EXPERTS):
            checkpoint.values[expert, name] += b[expert].float() @ a[expert].float()
    return checkpoint


@pytest.mark.parametrize(
    ("scheme", "is_fused"),
    [("bf16", False), ("bf16", True), ("fp8_block", False), ("awq", False)]
    + [("gpt_oss_mxfp4", is_fused) for is_fused in (False, True)],
)
def test_each_token_of_a_batch_gets_its_own_adapter(lora, scheme, is_fused):
    settings = import_module("vllm.config").LoRAConfig(
        max_lora_rank=RANK, max_loras=SLOTS, lora_dtype=torch.bfloat16
    )
    checkpoint = Checkpoint(scheme)
    model = Model(checkpoint, edit=lambda config: setattr(config, "lora_config", settings))
    assert model.is_served
    adapters = [new_adapter(), new_adapter()]
    with world(model.config):
        kind = lora.layers.FusedMoE3DWithLoRA if is_fused else lora.layers.FusedMoEWithLoRA
        wrapper = kind(model.experts)
        wrapper.create_lora_weights(SLOTS, settings, SimpleNamespace(architectures=["Model"]))
        punica = lora.punica.PunicaWrapperGPU(64, 4, "cpu", lora_config=settings)
        wrapper.set_mapping(punica)
    for slot, (a, b) in enumerate(adapters):
        if is_fused:  # one A for gate and up, and B's rows in the checkpoint's order
            a[2] = a[0]
            both = torch.stack([b[0], b[2]], 2 if checkpoint.is_gpt_oss else 1).flatten(1, 2)
            a, b = a[:2], [both, b[1]]
        wrapper.set_lora(slot, a, b)
    mapping = lora.layers.LoRAMapping(ADAPTER_OF_TOKEN, ADAPTER_OF_TOKEN)
    punica.update_metadata(mapping, [1, 2] + [None] * (SLOTS - 2), SLOTS + 1, HIDDEN)

    x, logits = inputs(len(ADAPTER_OF_TOKEN))
    versions = [checkpoint] + [merged(scheme, adapter) for adapter in adapters]
    outputs = torch.stack([version.output(x, *renormalized(logits)) for version in versions])
    assert ((outputs[1] - outputs[0]).norm(dim=1) > 0.3 * outputs[0].norm(dim=1)).all()
    assert_near(model(x, logits), outputs[ADAPTER_OF_TOKEN, range(len(x))], scheme)
