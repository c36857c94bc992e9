"""Real processes against one. distributed_worker.py holds what each of them checks."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import narrowmm as nm
from narrowmm.distributed import TensorParallel, expert_shard, intermediate_shard
from producers import deepseek_fp8, gpt_oss_mxfp4
from tiny_models import build

HERE = Path(__file__).parent


def run_ranks(size, tmp_path, **arguments):
    """Stops every rank as soon as one fails, as the others would wait for it."""
    path = os.pathsep.join(sys.path)
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment = os.environ | loopback | {"PYTHONPATH": path}
    arguments |= {"size": size, "store": str(tmp_path / "store")}
    command = [sys.executable, HERE / "distributed_worker.py"]
    ranks = [
        subprocess.Popen([*command, json.dumps(arguments | {"rank": rank})], env=environment)
        for rank in range(size)
    ]
    deadline = time.monotonic() + 300
    try:
        while {rank.poll() for rank in ranks} in ({None}, {None, 0}):
            assert time.monotonic() < deadline, "the ranks hang"
            time.sleep(0.1)
        assert [rank.poll() for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


@pytest.mark.parametrize(
    ("size", "backend", "place"),
    [
        (2, "gloo", "cpu"),
        (3, "gloo", "cpu"),
        pytest.param(1, "nccl", "cuda", marks=pytest.mark.gpu),
        pytest.param(2, "gloo", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_ranks_agree_with_one_process(size, backend, place, tmp_path):
    # Shards of 160 cut the scale blocks. gpt-oss has biases, and DeepSeek shared experts.
    gpt_oss_mxfp4(build("gpt_oss", intermediate_size=160), tmp_path / "gpt_oss")
    build("llama4").save_pretrained(tmp_path / "llama4")
    checkpoints = [(str(tmp_path / "gpt_oss"), {}), (str(tmp_path / "llama4"), {})]
    if place == "cpu":
        deepseek_fp8(build("deepseek", moe_intermediate_size=160), tmp_path / "deepseek")
        checkpoints.append((str(tmp_path / "deepseek"), {"act_format": None}))
    run_ranks(size, tmp_path, backend=backend, device=place, checkpoints=checkpoints)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 64])
def test_shards_cover_everything_once_and_evenly(size):
    for shard, whole, unit in ((expert_shard, 129, 1), (intermediate_shard, 2888, 16)):
        shares = [shard(whole, rank, size) for rank in range(size)]
        assert [index for share in shares for index in share] == list(range(whole))
        assert all(share.start % unit == 0 for share in shares)
        assert max(map(len, shares)) <= whole / size + unit


def test_without_a_process_group():
    weights = torch.ones(2, 16, 16, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="torchrun"):
        TensorParallel(nm.MoE(weights, weights, weights))
