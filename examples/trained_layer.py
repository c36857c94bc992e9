"""Quantises one trained MoE layer to each format, and prints its error on a real text.

    python examples/trained_layer.py                  # downloads Granite 3.1 1B (2.7 GB)
    python examples/trained_layer.py --save layer.safetensors --experts 12
    python examples/trained_layer.py --load layer.safetensors    # needs no network

"vs model" is against the model's own BF16 layer, so it shows what the format loses. "vs exact" is
against float64 on the dequantised weights, so it shows what narrowmm adds. Both are relative L2.
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import narrowmm as nm

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Weights, and the activations that they meet; None is 16 bits.
FORMATS = {
    "bf16": None,
    "fp16": None,
    "fp8": "fp8",
    "fp8_row": "fp8_row",
    "fp8_block": "fp8_group",
    "mxfp8": None,
    "int4": None,
    "nvfp4": None,
    "mxfp4": None,
}
ROW_BOUND = 1e-2  # for 16-bit activations


def record(layer: int, text: Path, tokens: int, experts: int | None) -> dict[str, Tensor]:
    """The first `experts` experts of a layer, their inputs for `text`, and the model's output."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).model
    module = model.layers[layer].block_sparse_moe.experts
    del model.layers[layer + 1 :]
    calls = []
    hook = module.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
    words = " ".join(text.read_text(encoding="utf-8-sig").split())
    model(AutoTokenizer.from_pretrained(MODEL)(words, return_tensors="pt").input_ids[:, :tokens])
    hook.remove()
    x, ids, weights = calls[0]
    gate, up = module.gate_up_proj[:experts].chunk(2, dim=1)
    output = module(x, ids, weights * (ids < len(up)))
    sample = {"gate": gate, "up": up, "down": module.down_proj[:experts]}
    sample |= {"x": x, "ids": ids, "weights": weights, "output": output}
    return {name: tensor.contiguous() for name, tensor in sample.items()}


def exact_output(matrices: list, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    gate, up, down = (m.dequantize() if isinstance(m, nm.QTensor) else m for m in matrices)
    y = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(up)):
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        rows = x[tokens].double()
        hidden = torch.nn.functional.silu(rows @ gate[expert].double().T)
        hidden *= rows @ up[expert].double().T
        y[tokens] += weights[tokens, choices, None] * (hidden @ down[expert].double().T)
    return y


def report(sample: dict[str, Tensor], formats: list[str]) -> bool:
    """Prints a line for each format. False if narrowmm's own error is over its bound."""
    ids, weights, theirs = sample["ids"], sample["weights"], sample["output"].double()
    print(f"{'weights':10} {'tokens':10} {'MiB':>6} {'vs model':>9} {'vs exact':>9} worst row")
    passed = True
    for name in formats:
        matrices = [sample[role] for role in ("gate", "up", "down")]
        x = sample["x"]
        if name == "fp16":
            matrices, x = [matrix.half() for matrix in matrices], x.half()
        elif name != "bf16":
            matrices = [nm.quantize(matrix, name) for matrix in matrices]
        y = nm.MoE(*matrices, act_format=FORMATS[name])(x, ids=ids, weights=weights).double()
        exact = exact_output(matrices, x, ids, weights)
        worst_row = ((y - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-30)).max().item()
        wrong = FORMATS[name] is None and not worst_row <= ROW_BOUND
        passed &= not wrong
        size = sum(matrix.nbytes for matrix in matrices)
        print(
            f"{name:10} {FORMATS[name] or '16-bit':10} {size / 2**20:6.1f}"
            f" {(y - theirs).norm() / theirs.norm():9.4f} {(y - exact).norm() / exact.norm():9.4f}"
            f" {worst_row:9.4f}{' WRONG' if wrong else ''}"
        )
    return passed


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layer", type=int, default=12, choices=range(24), metavar="0..23")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--experts", type=int, help="keep only the first so many of the 32")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--save", metavar="FILE", help="write the layer and its inputs, and stop")
    files.add_argument("--load", metavar="FILE", help="run what --save wrote")
    options = parser.parse_args()

    if options.load:
        sample = load_file(options.load)
    else:
        sample = record(options.layer, options.text, options.tokens, options.experts)
    if options.save:
        save_file(sample, options.save, {"model": MODEL, "layer": str(options.layer)})
        return
    print(f"{len(sample['up'])} experts, {len(sample['x'])} tokens, on {options.device}")
    if not report({name: t.to(options.device) for name, t in sample.items()}, options.formats):
        raise SystemExit(f"a row's error against the exact result is over {ROW_BOUND}")


if __name__ == "__main__":
    main()
