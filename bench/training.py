"""Times a layer's forward and backward, and measures a model's peak memory, against transformers.

Both sides have frozen experts, and find the gradients of the tokens and of the routing weights.
transformers runs its grouped_mm on the same weights, dequantised to BF16.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import GptOssConfig, Qwen3MoeConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import narrowmm as nm

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Workload:
    format: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    clamps_and_biases: bool = False
    device: str = "cuda"


WORKLOADS = {
    "gpt-oss-120b": Workload("mxfp4", 128, 4, 2880, 2880, clamps_and_biases=True),
    "qwen3-30b-a3b": Workload("nvfp4", 128, 8, 2048, 768),
}


def normal(load: Workload, *shape: int, std: float = 1) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=load.device).normal_(std=std)


def random_tensors(load: Workload, seed: int) -> tuple[list[nm.QTensor], list[Tensor]]:
    """Gate, up and down, and their biases."""
    torch.manual_seed(seed)
    sizes = [(load.intermediate, load.hidden)] * 2 + [(load.hidden, load.intermediate)]
    weights = [
        nm.quantize(normal(load, load.experts, n, k, std=k**-0.5), load.format) for n, k in sizes
    ]
    return weights, [normal(load, load.experts, n, std=0.125) for n, _ in sizes]


def ours(load: Workload, seed: int) -> Experts:
    weights, biases = random_tensors(load, seed)
    options = {}
    if load.clamps_and_biases:
        options = dict(zip(("gate_bias", "up_bias", "down_bias"), biases, strict=True))
        options["activation"] = nm.Activation(alpha=1.702, beta=1.0, limit=7.0)
    layer = nm.MoE(*weights, **options)
    return lambda x, ids, weights: layer(x, ids=ids, weights=weights)


def theirs(load: Workload, seed: int) -> Experts:
    weights, biases = random_tensors(load, seed)
    gate, up, down = (w.dequantize(torch.bfloat16) for w in weights)
    common = {"hidden_size": load.hidden, "experts_implementation": "grouped_mm"}
    if load.clamps_and_biases:
        sizes = {"num_local_experts": load.experts, "intermediate_size": load.intermediate}
        kind, config = GptOssExperts, GptOssConfig(**sizes, **common)
        state = {
            "gate_up_proj": torch.stack((gate.mT, up.mT), -1).flatten(-2),
            "gate_up_proj_bias": torch.stack(biases[:2], -1).flatten(-2),
            "down_proj": down.mT.contiguous(),
            "down_proj_bias": biases[2],
        }
    else:
        sizes = {"num_experts": load.experts, "moe_intermediate_size": load.intermediate}
        kind, config = Qwen3MoeExperts, Qwen3MoeConfig(**sizes, **common)
        state = {"gate_up_proj": torch.cat((gate, up), 1), "down_proj": down}
    with torch.device("meta"):
        module = kind(config)
    module.load_state_dict(state, assign=True)
    return module.requires_grad_(False)


def step_of(layers: Sequence[Experts], load: Workload, tokens: int) -> Callable[[], Tensor]:
    """A forward and a backward through the layers, which returns the gradient of the tokens."""
    torch.manual_seed(0)
    x, gradient = (normal(load, tokens, load.hidden) for _ in range(2))
    best = [torch.randn(tokens, load.experts, device=load.device).topk(load.top_k) for _ in layers]
    weights = [each.values.softmax(-1).bfloat16().requires_grad_() for each in best]
    x.requires_grad_()

    def step() -> Tensor:
        y = x
        for layer, chosen, own in zip(layers, best, weights, strict=True):
            y = layer(y, chosen.indices, own)
        return torch.autograd.grad(y, [x, *weights], gradient)[0]

    return step


def milliseconds(step: Callable[[], Tensor], repeats: int = 10) -> float:
    """By the host's clock, so that launching counts."""
    synchronize = torch.get_device_module(step().device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    synchronize()
    return (time.perf_counter() - start) / repeats * 1e3


def compare_times(load: Workload, tokens: int) -> str:
    steps = [step_of([build(load, 0)], load, tokens) for build in (ours, theirs)]
    got, want = (step().float() for step in steps)
    distance = ((got - want).norm(dim=1) / want.norm(dim=1)).max()
    rounds = [[milliseconds(step) for step in steps] for _ in range(5)]
    own, other = (statistics.median(times) for times in zip(*rounds, strict=True))
    return (
        f"{own:.2f} ms against {other:.2f}, {other / own:.2f} times as fast; the tokens' gradients "
        f"differ by at most {distance:.1e} a row"
    )


def peak_gigabytes(
    build: Callable[[Workload, int], Experts], load: Workload, tokens: int, count: int
) -> float:
    """All that PyTorch holds at once during a step: weights, saved values and scratch."""
    gc.collect()
    step = step_of([build(load, seed) for seed in range(count)], load, tokens)
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=4, help="of the model whose peak is measured")
    parser.add_argument("--tiny", action="store_true", help="try the script out on the CPU")
    options = parser.parse_args()
    for name, load in WORKLOADS.items():
        if options.tiny:
            tiny = replace(load, experts=8, hidden=128, intermediate=64, device="cpu")
            print(name, compare_times(tiny, 16))
            continue
        print(f"{name} in {load.format}: {compare_times(load, options.tokens)}", flush=True)
        own, other = (
            peak_gigabytes(build, load, options.tokens, options.layers) for build in (ours, theirs)
        )
        print(
            f"{name}, {options.layers} layers: a peak of {own:.2f} GB against {other:.2f}, "
            f"{own / other:.2f} of it"
        )


if __name__ == "__main__":
    main()
