"""Runs a trained model with its experts in each format: perplexity, and some generated text.

    python examples/perplexity.py                     # downloads Granite 3.1 1B (2.7 GB)

The rest of the model runs in FP32, so that all of the change is the experts'. KL is the mean
divergence, in nats, from the next-token distribution with transformers' own FP32 experts. The
default text was written by a language model for this script, so that no model has memorised it.
"""

import argparse
import copy
from pathlib import Path

import torch
from trained_layer import FORMATS, MODEL
from transformers import AutoModelForCausalLM, AutoTokenizer

import narrowmm as nm

NAMES = [*FORMATS, "int8"]
SEARCHED = ("int4", "nvfp4", "mxfp4")  # these run with the scale search, and without it


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_suffix(".txt"))
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--formats", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    words = " ".join(options.text.read_text(encoding="utf-8-sig").split())
    text = tokenizer(words, return_tensors="pt").input_ids[:, : options.tokens].to(options.device)
    prompt = tokenizer(options.prompt, return_tensors="pt").to(options.device)
    print(f"{options.model}, {text.shape[1]} tokens, on {options.device}")
    print(f"{'experts':16} {'perplexity':>10} {'KL':>7}  {options.prompt}...")
    original = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    original.to(options.device)
    reference = None
    runs = [("transformers", True)]
    for name in options.formats:
        runs += [(name, True), (name, False)] if name in SEARCHED else [(name, True)]
    for name, search in runs:
        # New modules around the same tensors, so that the original stays whole.
        model = copy.deepcopy(original, {id(tensor): tensor for tensor in original.parameters()})
        if name != "transformers":
            nm.convert(model, quantize=name, search=search)
        predicted = model(text).logits[0, :-1].float().log_softmax(-1)
        reference = predicted if reference is None else reference
        perplexity = torch.nn.functional.nll_loss(predicted, text[0, 1:]).exp()
        divergence = (reference.exp() * (reference - predicted)).sum(-1).mean()
        tokens = model.generate(**prompt, max_new_tokens=6, do_sample=False)
        answer = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :])
        label = name if search else f"{name}, no search"
        print(f"{label:16} {perplexity:10.3f} {divergence:7.4f}  {answer!r}", flush=True)


if __name__ == "__main__":
    main()
