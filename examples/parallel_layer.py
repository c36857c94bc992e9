"""Runs one layer of a checkpoint on several processes, and compares it with a single process.

    torchrun --standalone --nproc-per-node 2 examples/parallel_layer.py [MODEL]

It takes one GPU for each process and NCCL. With fewer GPUs, or none, it uses Gloo.
"""

import argparse
import os

import torch
import torch.distributed as dist

import narrowmm as nm
from narrowmm.distributed import ExpertParallel, TensorParallel


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--layer", type=int, default=0)
    parser.add_argument("--quantize", metavar="FORMAT")
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()

    gpus = torch.cuda.device_count()
    device = f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu"
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    options = {"layer": arguments.layer, "device": device, "quantize": arguments.quantize}
    whole = nm.MoE.from_checkpoint(arguments.model, **options)

    # Tensor parallelism takes the same tokens on every rank; expert parallelism, each rank's own.
    for kind, seed in ((TensorParallel, 0), (ExpertParallel, dist.get_rank())):
        layer = kind.from_checkpoint(arguments.model, **options)
        torch.manual_seed(seed)
        x = torch.randn(arguments.tokens, whole.hidden_size).to(device, torch.bfloat16)
        y, expected = layer(x).float(), whole(x).float()
        error = ((y - expected).norm(dim=1) / expected.norm(dim=1)).max()
        print(
            f"rank {dist.get_rank()}, {kind.__name__}: worst row differs by {error:.1e}\n", end=""
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
