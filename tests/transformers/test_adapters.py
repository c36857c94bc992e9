"""A PEFT adapter is applied whole, or refused."""

import pytest
import torch

import narrowmm as nm
import narrowmm.transformers
from model_checks import assert_same_logits, moe_calls
from tiny_models import build

peft = pytest.importorskip("peft")
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def adapted(folder, **targets):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False, **targets)
    model = peft.get_peft_model(build("qwen3"), config).eval().requires_grad_(False)
    model.save_pretrained(folder)
    return model


def test_an_adapter_of_converted_experts_is_refused(tmp_path):
    model = adapted(tmp_path, target_parameters=EXPERTS)
    with pytest.raises(ValueError, match=r"targets model.layers.0.mlp.experts"):
        peft.PeftModel.from_pretrained(nm.convert(build("qwen3")), tmp_path)
    with pytest.raises(ValueError, match=r"targets model.layers.0.mlp.experts"):
        nm.convert(build("qwen3")).load_adapter(str(tmp_path))
    with pytest.raises(ValueError, match="merge the adapter first"):
        nm.convert(model)


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        ({"target_modules": ["q_proj"], "target_parameters": EXPERTS[1:]}, {}),
        ({"target_modules": ["q_proj", "gate_proj", "up_proj"]}, {}),
        ({"target_modules": "all-linear"}, {}),
        ({"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}, {}),
        ({"target_modules": "all-linear"}, {"linear": True, "skip": ["q_proj"]}),
        ({"target_modules": ["lm_head"], "target_parameters": ["o_proj.weight"]}, {"linear": True}),
    ],
)
def test_a_new_adapter_that_would_miss_a_converted_module_is_refused(targets, options):
    model = nm.convert(build("qwen3").requires_grad_(), **options)

    def contents():
        return dict(model.named_modules()), {
            n: p.requires_grad for n, p in model.named_parameters()
        }

    before = contents()
    with pytest.raises(ValueError, match=r"targets model\.layers\.0\..*runs on narrowmm"):
        peft.get_peft_model(model, peft.LoraConfig(r=4, **targets))
    assert contents() == before


@torch.no_grad()
def test_an_adapter_of_experts_that_run_in_place_is_applied(tmp_path):
    reference = adapted(tmp_path, target_parameters=EXPERTS)
    base = build("qwen3")
    base.set_experts_implementation("narrowmm")
    model = peft.PeftModel.from_pretrained(base, tmp_path)
    assert_same_logits(model, reference)
    assert moe_calls(model) == 2


@torch.no_grad()
def test_an_adapter_of_linear_layers_is_applied_or_refused(tmp_path):
    reference = adapted(tmp_path)
    model = peft.PeftModel.from_pretrained(nm.convert(build("qwen3")), tmp_path)
    assert_same_logits(model, reference)
    model = nm.convert(peft.PeftModel.from_pretrained(build("qwen3"), tmp_path), linear=True)
    assert_same_logits(model, reference)
    with pytest.raises(ValueError, match="cannot be changed in place"):
        model.merge_and_unload()
    with pytest.raises(ValueError, match="not supported"):
        peft.PeftModel.from_pretrained(nm.convert(build("qwen3"), linear=True), tmp_path)


@torch.no_grad()
def test_an_adapter_of_llama4s_router_is_applied(tmp_path):
    config = peft.LoraConfig(target_parameters=["router.weight"], init_lora_weights=False)
    reference = peft.get_peft_model(build("llama4"), config).eval()
    reference.save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(nm.convert(build("llama4")), tmp_path)
    assert_same_logits(model, reference)
