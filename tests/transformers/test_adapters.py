"""A PEFT adapter is applied whole, as on the stock model, or refused."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file

import narrowmm as nm
import narrowmm.transformers
from model_checks import assert_same_logits, moe_calls
from narrowmm._layers.loading import LoadableModule
from tiny_models import build

peft = pytest.importorskip("peft")
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
BOTH = {"target_modules": ["q_proj"], "target_parameters": EXPERTS}


def adapted(model, folder=None, **options):
    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config).eval()
    if folder is not None:
        model.save_pretrained(folder)
    return model


def shapes(folder):
    return {name: t.shape for name, t in load_file(folder / "adapter_model.safetensors").items()}


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("granite", BOTH),
        ("gpt_oss", BOTH),
        ("llama4", BOTH),
        ("qwen3", {"target_modules": "all-linear"}),
        ("deepseek", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        ("mixtral", {"target_modules": ["q_proj"], "use_dora": True}),
    ],
)
def test_an_adapter_moves_between_the_stock_model_and_ours(tmp_path, family, targets):
    stock = adapted(build(family), tmp_path / "stock", **targets)
    ours = peft.PeftModel.from_pretrained(
        nm.convert(build(family), linear=True), tmp_path / "stock"
    )
    assert_same_logits(ours, stock)
    with ours.disable_adapter():
        assert_same_logits(ours, build(family))
        with pytest.raises(AssertionError):
            assert_same_logits(ours, stock)
    ours = adapted(nm.convert(build(family), linear=True), tmp_path / "ours", **targets)
    assert shapes(tmp_path / "ours") == shapes(tmp_path / "stock")
    assert_same_logits(ours, peft.PeftModel.from_pretrained(build(family), tmp_path / "ours"))


@torch.no_grad()
def test_a_loaded_model_takes_an_adapter_without_unpacking_its_weights(tmp_path, monkeypatch):
    build("gpt_oss").save_pretrained(tmp_path / "model")
    stock = adapted(build("gpt_oss"), tmp_path / "adapter", **BOTH)
    first, second = (narrowmm.transformers.load(tmp_path / "model", device="cpu") for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(LoadableModule, "_save_to_state_dict", lambda *_: pytest.fail("unpacked"))
        first.load_adapter(str(tmp_path / "adapter"))
        second = peft.PeftModel.from_pretrained(
            second, tmp_path / "adapter", low_cpu_mem_usage=True
        )
        for number, model in enumerate((first, second)):
            assert_same_logits(model, stock)
            model.save_pretrained(tmp_path / str(number))
            assert shapes(tmp_path / str(number)) == shapes(tmp_path / "adapter")
    assert any(key.endswith("layer.down") for key in second.state_dict())
    assert_same_logits(pickle.loads(pickle.dumps(second)), stock)
    assert_same_logits(copy.deepcopy(second).unload(), build("gpt_oss"))


@torch.no_grad()
def test_several_adapters(tmp_path):
    stock = adapted(build("qwen3"), **BOTH)
    stock.add_adapter("other", peft.LoraConfig(r=2, init_lora_weights=False, **BOTH))
    stock.save_pretrained(tmp_path)
    ours = peft.PeftModel.from_pretrained(nm.convert(build("qwen3"), linear=True), tmp_path)
    ours.load_adapter(tmp_path / "other", "other")
    for active in (["other"], ["default", "other"]):
        for model in (ours, stock):
            model.base_model.set_adapter(active)
        assert_same_logits(ours, stock)


@torch.no_grad()
def test_an_adapter_of_conv1d_layers(tmp_path):
    stock = adapted(build("gpt2"), tmp_path, target_modules=["c_attn"], fan_in_fan_out=True)
    ours = peft.PeftModel.from_pretrained(nm.convert(build("gpt2"), linear=True), tmp_path)
    assert_same_logits(ours, stock)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"]), "would copy model"),
        (peft.LoraConfig(target_parameters=["o_proj.weight"]), "name it in target_modules"),
        (peft.LoraConfig(target_parameters=["down_proj_bias"]), "its down_proj_bias is frozen"),
        (peft.LoraConfig(target_modules=["q_proj"], bias="all"), "its bias is frozen"),
        (peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa"), "'pissa' changes"),
        (peft.LoHaConfig(target_modules=["q_proj"]), "only LoRA, not peft.tuners.loha"),
    ],
)
def test_an_adapter_that_cannot_be_applied_changes_nothing(config, message):
    model = nm.convert(build("gpt_oss", num_hidden_layers=1).requires_grad_(), linear=True)

    def contents():
        trained = {name: each.requires_grad for name, each in model.named_parameters()}
        return dict(model.named_modules()), trained

    before = contents()
    with pytest.raises(ValueError, match=message):
        peft.get_peft_model(model, config)
    assert contents() == before


@torch.no_grad()
def test_merging_is_done_or_refused_whole(tmp_path):
    stock = adapted(build("qwen3"), tmp_path / "both", **BOTH)
    ours = peft.PeftModel.from_pretrained(nm.convert(build("qwen3")), tmp_path / "both")
    for merge in (ours.merge_and_unload, ours.merge_adapter):
        with pytest.raises(ValueError, match=r"cannot be merged into model.layers.0.mlp.experts"):
            merge()
    with pytest.raises(ValueError, match="cannot be merged into the experts' down_proj"):
        ours.get_base_model().model.layers[0].mlp.experts.merge()
    assert not ours.get_model_status().merged_adapters
    assert_same_logits(ours, stock)
    with pytest.raises(ValueError, match="convert first, then add the adapter"):
        nm.convert(stock)

    stock = adapted(build("qwen3"), tmp_path, target_modules=["q_proj"])
    ours = peft.PeftModel.from_pretrained(nm.convert(build("qwen3")), tmp_path)
    assert_same_logits(ours.merge_and_unload(), stock)
    ours = nm.convert(peft.PeftModel.from_pretrained(build("qwen3"), tmp_path), linear=True)
    assert_same_logits(ours, stock)
    with pytest.raises(ValueError, match=r"cannot be merged into model.layers.0.self_attn.q_proj"):
        ours.merge_and_unload()


@torch.no_grad()
def test_experts_that_an_old_pickle_holds_take_no_adapter():
    model = nm.convert(build("qwen3"))
    del model.model.layers[1].mlp.experts.form
    with pytest.raises(ValueError, match=r"layers.1.mlp.experts.*an earlier version converted it"):
        adapted(model, **BOTH)


@torch.no_grad()
def test_an_adapter_of_experts_that_run_in_place_is_applied(tmp_path):
    reference = adapted(build("qwen3"), tmp_path, **BOTH)
    base = build("qwen3")
    base.set_experts_implementation("narrowmm")
    model = peft.PeftModel.from_pretrained(base, tmp_path)
    assert_same_logits(model, reference)
    assert moe_calls(model) == 2


@torch.no_grad()
def test_an_adapter_of_llama4s_router_is_applied(tmp_path):
    reference = adapted(build("llama4"), tmp_path, target_parameters=["router.weight"])
    model = peft.PeftModel.from_pretrained(nm.convert(build("llama4")), tmp_path)
    assert_same_logits(model, reference)
