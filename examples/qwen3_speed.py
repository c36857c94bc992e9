"""Times a model with Qwen3-30B-A3B's config, fewer layers and random weights, in one run.

Prefill is one forward pass. Decode is one step of a batch of 1 after it. Both are medians of the
wall time of the whole eager model. With no GPU, a much smaller model runs on the CPU.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import narrowmm as nm
import narrowmm.transformers

QWEN3_30B_A3B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
SMALL = {"vocab_size": 512, "hidden_size": 128, "num_experts": 16, "moe_intermediate_size": 128}
ON_GPU = torch.cuda.is_available()


def median_ms(call: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(2 + repeats):
        started = time.perf_counter()
        call()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times[2:])


def build(layers: int) -> torch.nn.Module:
    torch.manual_seed(0)
    config = Qwen3MoeConfig(**QWEN3_30B_A3B | ({} if ON_GPU else SMALL), num_hidden_layers=layers)
    with torch.device("cuda" if ON_GPU else "cpu"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def first_moe_output(model: torch.nn.Module, prompt: torch.Tensor) -> torch.Tensor:
    """Every variant routes alike in the first layer; later, rounding changes some choices."""
    outputs = []
    hook = model.model.layers[0].mlp.register_forward_hook(lambda _, __, y: outputs.append(y))
    model(prompt, logits_to_keep=1)
    hook.remove()
    return outputs[0].float().cpu()


def measure(label: str, model: torch.nn.Module, prompt: torch.Tensor, reference: torch.Tensor):
    error = (first_moe_output(model, prompt) - reference).norm() / reference.norm()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    prefill = median_ms(lambda: model(prompt, logits_to_keep=1), 5)
    peak = f"{torch.cuda.max_memory_allocated() / 2**30:.2f}" if ON_GPU else "-"
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 2**30
    decode = decode_ms(model, prompt, model.config._experts_implementation)
    print(f"{label:26} {prefill:10.2f} {decode:9.2f} {weights:11.2f} {peak:>8} {error:9.4f}")


def decode_ms(model: torch.nn.Module, prompt: torch.Tensor, implementation: str) -> float:
    cache = model(prompt, logits_to_keep=1).past_key_values
    model.set_experts_implementation(implementation)
    tokens = iter(prompt[:, :, None].unbind(1))
    return median_ms(lambda: model(next(tokens), past_key_values=cache), 25)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=4096 if ON_GPU else 32, help="at least 32")
    parser.add_argument("--formats", nargs="*", default=["bf16", "nvfp4"])
    options = parser.parse_args()

    # cuDNN's attention plans anew for each length, which would swamp a step's time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = build(options.layers)
    prompt = torch.randint(model.config.vocab_size, (1, options.tokens), device=model.device)
    device = torch.cuda.get_device_name() if ON_GPU else "the CPU, with a smaller model"
    print(f"{options.layers} layers, {options.tokens} tokens of prefill, on {device}")
    print(f"{'experts':26} prefill ms decode ms weights GiB peak GiB MoE error")
    model.set_experts_implementation("grouped_mm")
    reference = first_moe_output(model, prompt)
    measure("transformers grouped_mm", model, prompt, reference)
    # generate() switches to this for decoding.
    print(f"{'transformers batched_mm':26} {'-':>10} {decode_ms(model, prompt, 'batched_mm'):9.2f}")
    model.set_experts_implementation("narrowmm")
    measure("narrowmm, in place", model, prompt, reference)
    for name in options.formats:
        del model
        model = nm.convert(build(options.layers), quantize=name)
        measure(f"narrowmm, convert {name}", model, prompt, reference)


if __name__ == "__main__":
    main()
