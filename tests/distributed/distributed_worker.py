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
from narrowmm.distributed import ExpertParallel, TensorParallel, expert_shard, intermediate_shard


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


def check_nothing_counts_twice(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    gate, up, down = [(0.1 * tokens(4 * 128, seed, device)).view(4, 128, 128) for seed in (1, 2, 3)]
    bias, x = tokens(4, 4, device), tokens(4, 5, device)
    chosen = {"ids": torch.arange(4, device=device)[:, None], "weights": x.new_ones(4, 1)}
    want = nm.MoE(gate, up, down, down_bias=bias)(x, **chosen)
    cut, held = intermediate_shard(128, rank, size), expert_shard(4, rank, size)
    cut, held = slice(cut.start, cut.stop), slice(held.start, held.stop)
    narrow, few = (gate[:, cut], up[:, cut], down[..., cut]), (gate[held], up[held], down[held])
    placement = {"num_experts": 4, "expert_offset": held.start}
    for part in (
        nm.MoE(*narrow, down_bias=bias * (rank == size - 1)),
        nm.MoE(*few, down_bias=bias[held], **placement),
    ):
        assert_rows_close(TensorParallel(part)(x, **chosen), want, LAYER_BOUND)
    if size > 1:
        for values in (bias, 0 * bias):
            with pytest.raises(ValueError, match="both have a down_bias for expert 0"):
                TensorParallel(nm.MoE(*narrow, down_bias=values))
        shared = nm.MoE(gate[:1], up[:1], down[:1])
        for part in (nm.MoE(*few, shared=shared, **placement), nm.MoE(*narrow, shared=shared)):
            with pytest.raises(ValueError, match="both have the same shared expert"):
                TensorParallel(part)


def check_fp16_sums(device):
    """The first rank's part is 98,304, which FP16 cannot hold, and the sum is 16,384."""
    rank, size = dist.get_rank(), dist.get_world_size()
    weights = torch.zeros(3, 1, 128, 128, dtype=torch.float16, device=device)
    share = 8 if size == 1 else 48 if rank == 0 else -40 / (size - 1)
    weights[:, 0, 0, 0] = torch.tensor([32.0, 64.0, share])
    part = nm.MoE(*weights, num_experts=size, expert_offset=rank)
    x = torch.eye(128, dtype=torch.float16, device=device)[:1]
    chosen = {"ids": torch.arange(size, device=device)[None], "weights": x.new_ones(1, size)}
    same = nm.Linear(torch.eye(128, dtype=torch.float16, device=device))
    latent = nm.MoE(*weights, num_experts=size, expert_offset=rank, latent_in=same, latent_out=same)
    for layer in (
        TensorParallel(latent),
        ExpertParallel(latent, capacity=2),
        TensorParallel(part),
        TensorParallel(part, reduce_dtype=torch.float16),
        ExpertParallel(part),
        ExpertParallel(part, capacity=2),
    ):
        assert layer(x, **chosen)[0, :2].tolist() == [16384, 0]


def check_latent_experts(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    gate, up, down = [(0.1 * tokens(4 * 128, seed, device)).view(4, 128, 128) for seed in (1, 2, 3)]
    options = {
        "router": 0.1 * tokens(4, 6, device),
        "routing": nm.Routing("renormalize", top_k=2),
        "token_experts": torch.tensor([[0, 3], [2, 1]], device=device),
        "latent_in": nm.Linear(gate[0]),
        "latent_norm": torch.nn.RMSNorm(128, device=device),
        "latent_out": nm.Linear(up[0], tokens(1, 7, device)[0]),
    }
    x, token_ids = tokens(3, 8, device), torch.tensor([1, 0, 1], device=device)
    want = nm.MoE(gate, up, down, **options)(x, token_ids=token_ids)
    held = expert_shard(4, rank, size)
    few = [w[held.start : held.stop] for w in (gate, up, down)]
    part = nm.MoE(*few, num_experts=4, expert_offset=held.start, **options)
    for layer in (TensorParallel(part), ExpertParallel(part)):
        layer.warmup(3)
        assert_rows_close(layer(x, token_ids=token_ids), want, LAYER_BOUND)


def main(rank, size, backend, device, store, checkpoints):
    torch.set_num_threads(1)
    dist.init_process_group(
        backend, Path(store).as_uri(), timedelta(seconds=120), world_size=size, rank=rank
    )
    for folder, options in checkpoints:
        check_checkpoint(folder, device=device, **options)
    check_given_choices(device)
    check_nothing_counts_twice(device)
    check_fp16_sums(device)
    check_latent_experts(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
