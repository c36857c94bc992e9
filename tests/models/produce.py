"""Has AutoAWQ or GPTQModel calibrate, quantise and save small models, and run what it saved.

    python produce.py autoawq|gptqmodel FOLDER

It runs in the producer's own environment, which has no narrowmm. scripts/test-models calls it.
"""

import os
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

HIDDEN, WORDS = 128, 96
SIZES = {"hidden_size": HIDDEN, "intermediate_size": 256, "vocab_size": WORDS, "head_dim": 64}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"num_experts_per_tok": 2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 256, "norm_topk_prob": True},
}


def write_original(family, folder):
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    )
    for name, tensor in model.state_dict().items():
        if "norm" not in name:
            tensor.normal_(0, 1 if "embed" in name else 0.08)
    model.half().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{id}": id for id in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
    tokenizer.save_pretrained(folder)
    return tokenizer


def autoawq(original, tokenizer, folder, settings):
    from awq import AutoAWQForCausalLM
    from awq.modules.linear import gemm

    gemm.TRITON_AVAILABLE = False  # which it would try on the CPU too
    model = AutoAWQForCausalLM.from_pretrained(original)
    samples = torch.randint(3, WORDS, (4, 32)).tolist()
    settings = {"w_bit": 4, "zero_point": True, "version": "GEMM"} | settings
    settings["modules_to_not_convert"] = ["mlp.gate"]
    model.quantize(tokenizer, settings, calib_data=samples, max_calib_seq_len=32)
    model.save_quantized(str(folder))
    return model.model


def gptqmodel(original, tokenizer, folder, settings):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # it fails with the one that it takes on two cores
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(bits=4, device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(original, config)
    samples = torch.randint(3, WORDS, (4, 1, 256))
    model.quantize([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in samples])
    model.save(str(folder))
    return GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH).model


CASES = {
    autoawq: {
        "128": ("qwen3_moe", {"q_group_size": 128}),
        "32": ("mixtral", {"q_group_size": 32}),
    },
    gptqmodel: {
        "symmetric": ("qwen3_moe", {"group_size": 128}),
        "zero_points": ("mixtral", {"group_size": 32, "sym": False}),
        "version_2": ("qwen3_moe", {"group_size": 64, "sym": False, "format": "gptq_v2"}),
        "rows": ("qwen3_moe", {"group_size": -1, "sym": False, "act_group_aware": False}),
        "static": ("qwen3_moe", {"group_size": 32, "desc_act": True, "static_groups": True}),
        "reordered": ("qwen3_moe", {"group_size": 32, "desc_act": True}),
    },
}


def record(model, folder):
    """The producer's own results: the logits, and what enters and leaves the MoE block."""
    results = {"ids": torch.randint(3, WORDS, (2, 12))}
    decoder = model.model.layers[0]

    def keep(block, inputs, output):
        results.update(x=inputs[0], y=output[0] if isinstance(output, tuple) else output)

    (getattr(decoder, "mlp", None) or decoder.block_sparse_moe).register_forward_hook(keep)
    with torch.no_grad():
        results["logits"] = model.eval()(results["ids"]).logits
    save_file({name: t.clone() for name, t in results.items()}, folder.with_suffix(".safetensors"))


if __name__ == "__main__":
    producer, root = {each.__name__: each for each in CASES}[sys.argv[1]], Path(sys.argv[2])
    for name, (family, settings) in CASES[producer].items():
        folder = root / f"{producer.__name__}-{name}"
        if not folder.with_suffix(".safetensors").exists():
            torch.manual_seed(0)
            original = str(root / f"original-{producer.__name__}-{family}")
            tokenizer = write_original(family, original)
            record(producer(original, tokenizer, folder, settings), folder)
