"""One rank of test_distributed.py: compares each parallel layer with the whole one."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import narrowmm as nm
from checks import LAYER_BOUND, assert_rows_close, assert_same_bits
from narrowmm.distributed import ExpertParallel, TensorParallel, expert_shard


def tokens(count, seed, device):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 128, generator=generator).to(device, torch.bfloat16)


def check_checkpoint(folder, **options):
    rank, device = dist.get_rank(), options["device"]
    whole = nm.MoE.from_checkpoint(folder, layer=1, **options)
    x = tokens(20, 0, device)
    layer = TensorParallel.from_checkpoint(folder, layer=1, **options)
    layer.warmup(20)
    assert_rows_close(layer(x), whole(x), LAYER_BOUND, f"tensor parallel, {folder}")
    layer = TensorParallel(layer.layer, reduce_dtype=torch.bfloat16)
    assert_rows_close(layer(x), whole(x), LAYER_BOUND, f"16-bit sums, {folder}")
    for capacity in (None, 24):
        layer = ExpertParallel.from_checkpoint(folder, layer=1, capacity=capacity, **options)
        layer.warmup(20)
        # Ranks have different numbers of tokens; then one has none; then all have none.
        for count in (20 - 7 * rank, 5 * rank, 0):
            x = tokens(count, rank, device)
            y = layer(x)
            assert_rows_close(y, whole(x), LAYER_BOUND, f"{capacity=}, {count=}, {folder}")
            assert_same_bits(layer(x), y)
    if dist.get_backend() == "nccl":
        x = tokens(20, rank, device)
        torch.cuda.set_sync_debug_mode("error")
        layer(x)
        torch.cuda.set_sync_debug_mode("default")
    with pytest.raises(ValueError, match="25 tokens, expected at most capacity, 24"):
        layer(tokens(25, 0, device))


def check_given_choices(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    weights = [(0.1 * tokens(7 * 128, seed, device)).view(7, 128, 128) for seed in (1, 2, 3)]
    held = expert_shard(7, rank, size)
    part = [matrix[held.start : held.stop] for matrix in weights]
    layer = ExpertParallel(nm.MoE(*part, num_experts=7, expert_offset=held.start))
    # One rank gets everything; then skipped, repeated and out-of-range ids, with a batch dimension.
    for ids in ([[6, 6]] * 6, [[0, 6], [-1, 3], [2, 2], [7, -1], [2**32, 1], [4, 5]]):
        ids = torch.tensor(ids, device=device).view(2, 3, 2)
        x, gains = tokens(6, rank, device).view(2, 3, 128), torch.rand(2, 3, 2, device=device)
        expected = nm.MoE(*weights)(x, ids=ids, weights=gains)
        assert_rows_close(layer(x, ids=ids, weights=gains), expected, LAYER_BOUND)
    if size > 1:
        with pytest.raises(ValueError, match="layer holds experts"):
            ExpertParallel(nm.MoE(*weights))


def main(rank, size, backend, device, store, checkpoints):
    torch.set_num_threads(1)
    dist.init_process_group(
        backend, Path(store).as_uri(), timedelta(seconds=120), world_size=size, rank=rank
    )
    for folder, options in checkpoints:
        check_checkpoint(folder, device=device, **options)
    check_given_choices(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
