"""Trains a LoRA adapter on a model's NVFP4 experts and on its attention, with PEFT and Trainer.

    python examples/finetune.py --save adapter        # downloads Granite 3.1 1B (2.7 GB)
    python examples/finetune.py --compare

--compare then repeats the run in plain transformers, on the same experts dequantised to BF16, from
the same adapter and with the same batches. The default text is so short that it is soon memorised.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from trained_layer import FORMATS, MODEL
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed
from transformers.trainer_callback import PrinterCallback

import narrowmm.transformers


def train(model: torch.nn.Module, rows: torch.Tensor, options: argparse.Namespace) -> Trainer:
    set_seed(0)
    config = LoraConfig(
        r=options.rank,
        lora_alpha=2 * options.rank,
        target_modules=["q_proj", "v_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        task_type="CAUSAL_LM",
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            learning_rate=options.rate,
            gradient_checkpointing=options.checkpointing,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=options.device == "cpu",
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = Trainer(get_peft_model(model, config), arguments, train_dataset=data)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return trainer


@torch.no_grad()
def dequantized(model: torch.nn.Module, name: str) -> torch.nn.Module:
    """The stock model, with the values that the experts of `model` hold."""
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    for key, module in model.named_modules():
        if isinstance(module, narrowmm.transformers.Experts):
            experts = stock.get_submodule(key)
            gate, up, down = (
                w.dequantize(torch.bfloat16) if isinstance(w, narrowmm.QTensor) else w
                for w in module.layer.weights()
            )
            both = torch.stack((gate, up), 1 if experts.is_concatenated else 2).flatten(1, 2)
            experts.gate_up_proj.copy_(both.mT if experts.is_transposed else both)
            experts.down_proj.copy_(down.mT if experts.is_transposed else down)
    return stock


def losses(trainer: Trainer) -> list[float]:
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--format", choices=FORMATS, default="nvfp4")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("perplexity.txt"))
    parser.add_argument("--tokens", type=int, default=48, help="in each sequence")
    parser.add_argument("--sequences", type=int, default=8, help="take so many from the text")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--rate", type=float, default=5e-4)
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations")
    parser.add_argument("--compare", action="store_true")
    parser.add_argument("--save", type=Path, help="the folder for the adapter")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    words = " ".join(options.text.read_text(encoding="utf-8-sig").split())
    tokens = AutoTokenizer.from_pretrained(options.model)(words, return_tensors="pt").input_ids[0]
    if not 2 <= options.tokens <= len(tokens):
        parser.error(f"--tokens is {options.tokens}, expected 2 to the text's {len(tokens)}")
    rows = tokens.unfold(0, options.tokens, options.tokens)[: options.sequences]
    print(f"{options.model}, {len(rows)} sequences of {options.tokens} tokens, on {options.device}")

    model = narrowmm.transformers.load(
        options.model, quantize=options.format, dtype=torch.bfloat16, device=options.device
    )
    trainer = train(model, rows, options)
    if options.save is not None:
        trainer.model.save_pretrained(options.save)
    columns = {options.format: losses(trainer)}
    if options.compare:
        stock = dequantized(trainer.model.unload(), options.model)
        columns["transformers"] = losses(train(stock, rows, options))
    print("step", *(f"{name:>12}" for name in columns))
    for step, row in enumerate(zip(*columns.values(), strict=True), 1):
        print(f"{step:4}", *(f"{loss:12.3f}" for loss in row))


if __name__ == "__main__":
    main()
