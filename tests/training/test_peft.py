"""Training an adapter on a converted model, against the stock model with the same values."""

import pytest
import torch
from transformers import Trainer, TrainingArguments

import narrowmm as nm
import narrowmm.transformers
from checks import assert_rows_close, assert_same_bits
from model_checks import assert_same_logits
from tiny_models import build, prompt

peft = pytest.importorskip("peft")
TARGETS = {
    "target_modules": ["q_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}


def adapted(model, **options):
    torch.manual_seed(4)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **TARGETS | options)).train()


def quantized(family, dtype=torch.bfloat16, **changes):
    """A model with NVFP4 experts and linear layers, and the stock one with their values."""
    ours, stock = (build(family, **changes).to(dtype) for _ in range(2))
    # A clamp's slope jumps, so one value that rounds across it would change a whole gradient.
    for module in (*ours.modules(), *stock.modules()):
        if hasattr(module, "limit"):
            module.limit = 1e3
    nm.convert(ours, quantize="nvfp4", linear=True, search=False)
    for name, module in ours.named_modules():
        if isinstance(module, nm.transformers.ModelLinear):
            stock.get_submodule(name).weight.copy_(module.weight)
        elif isinstance(module, nm.transformers.Experts):
            experts = stock.get_submodule(name)
            gate, up, down = (w.dequantize(dtype) for w in module.layer.weights())
            both = torch.stack((gate, up), 2 if family == "gpt_oss" else 1).flatten(1, 2)
            for key, w in (("gate_up_proj", both), ("down_proj", down)):
                getattr(experts, key).copy_(w.mT if family in ("gpt_oss", "llama4") else w)
    return ours, stock


def gradients(model):
    model.zero_grad()
    tokens = prompt(model.device)
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: p.grad.view(1, -1) for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("family", ["granite", "gpt_oss", "llama4"])
def test_the_adapter_and_the_router_get_the_stock_models_gradients(family, device):
    options = {"init_lora_weights": False, "modules_to_save": ["router"]}
    ours, stock = (
        adapted(model, **options) for model in quantized(family, torch.float32, num_hidden_layers=1)
    )
    ours.load_state_dict({k: v for k, v in stock.state_dict().items() if "lora_" in k}, False)
    got, wanted = gradients(ours.to(device)), gradients(stock)
    assert got.keys() == wanted.keys()
    for name, want in wanted.items():
        assert_rows_close(got[name], want, 2e-2, name)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(reentrant):
    model = adapted(quantized("qwen3")[0], init_lora_weights=False)
    wanted = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for name, got in gradients(model).items():
        assert_same_bits(got, wanted[name], name)


def test_trainer_trains_saves_and_resumes(tmp_path):
    def train(model, folder, start=None):
        arguments = TrainingArguments(
            tmp_path / folder,
            max_steps=4,
            learning_rate=5e-3,
            logging_steps=1,
            save_steps=2,
            gradient_checkpointing=True,
            bf16=True,
            use_cpu=True,
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in prompt()]
        trainer = Trainer(adapted(model, task_type="CAUSAL_LM"), arguments, train_dataset=data)
        trainer.train(start)
        return trainer.model.eval(), [entry["loss"] for entry in trainer.state.log_history[:-1]]

    ours, stock = quantized("granite")
    (ours, got), (stock, wanted) = train(ours, "ours"), train(stock, "stock")
    assert wanted[-1] < wanted[0] - 0.3
    assert got == pytest.approx(wanted, abs=0.03)
    fresh, stock = quantized("granite")
    assert train(fresh, "again", str(tmp_path / "ours/checkpoint-2"))[1] == got
    with torch.no_grad():
        stock = peft.PeftModel.from_pretrained(stock, tmp_path / "ours/checkpoint-4")
        assert_same_logits(ours, stock.merge_and_unload())
