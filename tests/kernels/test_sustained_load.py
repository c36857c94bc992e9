"""Sustained, concurrent and very large calls. Run alone: pytest -m timing."""

import faulthandler
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

import pytest
import torch

import narrowmm as nm
from checks import capture, poison
from helper_kernels import hold_sms
from narrowmm._bench import RECIPES, MoeShape, Replay, build
from problems import MAINLOOP_PAIRS, Layer, random_tokens

pytestmark = [pytest.mark.gpu, pytest.mark.timing, pytest.mark.slow]
THREADS, ROUNDS, EAGER_CALLS, REPLAYED_CALLS = 4, 500, 35, 15


def mixed_calls():
    """Calls that take `out=`, all on layers that the threads share."""
    calls = []
    for pair, (hidden, width) in zip(
        MAINLOOP_PAIRS, ((384, 256), (2048, 192), (512, 640)), strict=True
    ):
        layer = Layer("cuda", pair, hidden=hidden, intermediate=width)
        calls += [partial(layer.moe, layer.tokens(n), layer.logits(n)) for n in (1, 19, 700)]
        x = random_tokens(19, hidden, format=pair.tokens, device="cuda")
        up = layer.moe.weights()[1]
        rows = torch.tensor([3, 0, 1, 9, 0, 2, 2, 1], dtype=torch.int32, device="cuda")
        calls += [partial(nm.gemm, x, up[0]), partial(nm.grouped_gemm, x, up, rows)]
    return calls


class Worker:
    """Repeats its own random round of calls on its own stream, and compares every output."""

    def __init__(self, calls, wants, seed):
        picks = Random(seed).choices(range(len(calls)), k=EAGER_CALLS + REPLAYED_CALLS)
        self.expected = torch.cat([wants[pick].flatten() for pick in picks]).view(torch.int16)
        self.outputs = torch.empty_like(self.expected)
        parts = self.outputs.view(torch.bfloat16).split([wants[pick].numel() for pick in picks])
        self.calls = [
            partial(calls[pick], out=part.view_as(wants[pick]))
            for pick, part in zip(picks, parts, strict=True)
        ]
        self.graph, _ = capture(lambda: [call() for call in self.calls[EAGER_CALLS:]])
        self.stream = torch.cuda.Stream()
        self.wrong = torch.zeros_like(self.expected, dtype=torch.bool)

    def run(self, rounds):
        with torch.cuda.stream(self.stream):
            for _ in range(rounds):
                poison(self.outputs)
                for call in self.calls[:EAGER_CALLS]:
                    call()
                self.graph.replay()
                self.wrong |= self.outputs != self.expected
            self.stream.synchronize()


def hold_sms_until(done, stream):
    with torch.cuda.stream(stream):
        while not done.is_set():
            for _ in range(4):
                hold_sms(24, cycles=4_000_000)
            stream.synchronize()


def memory_in_use():
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return {
        "tensors": torch.cuda.memory_allocated(),
        "device": total_bytes - free_bytes,
        "host": resident_pages * 4096,
    }


def test_100_000_calls_from_four_threads():
    calls = mixed_calls()
    wants = [call() for call in calls]
    workers = [Worker(calls, wants, seed) for seed in range(THREADS)]
    hold_sms(1, cycles=1)
    torch.cuda.synchronize()
    assert THREADS * ROUNDS * (EAGER_CALLS + REPLAYED_CALLS) == 100_000

    done = threading.Event()
    faulthandler.dump_traceback_later(60, exit=True, file=sys.__stderr__)  # a hang ends the run
    with ThreadPoolExecutor(THREADS + 1) as pool:
        holding = pool.submit(hold_sms_until, done, torch.cuda.Stream())
        try:
            list(pool.map(lambda worker: worker.run(20), workers))
            before = memory_in_use()
            list(pool.map(lambda worker: worker.run(ROUNDS), workers))
            after = memory_in_use()
        finally:
            done.set()
            faulthandler.cancel_dump_traceback_later()
        holding.result()

    for worker in workers:
        masks = worker.wrong.split([call.keywords["out"].numel() for call in worker.calls])
        wrong = [
            (index, call.func, call.args[0].shape)
            for index, (call, mask) in enumerate(zip(worker.calls, masks, strict=True))
            if mask.any()
        ]
        assert not wrong, f"wrong bits from these calls (from {EAGER_CALLS} on, replayed): {wrong}"
    # A leak of 100 bytes per call would exceed the slack, which covers the allocators' own pools.
    assert after["tensors"] == before["tensors"]
    assert after["device"] - before["device"] <= 8 * 2**20, (before, after)
    assert after["host"] - before["host"] <= 8 * 2**20, (before, after)


@pytest.mark.parametrize("recipe", ["fp8_block", "nvfp4_w4a16"])
def test_ten_times_the_tokens_take_at_most_eleven_times_as_much(recipe):
    problem = build(MoeShape("qwen3-30b-a3b", 128, 128, 8, 2048, 768), RECIPES[recipe])
    times_us = []
    for tokens in (4096, 40_960):
        case = problem.case(tokens)
        replay = Replay(case.calls())
        times_us.append(replay.time_us())
        assert case.check(replay.output).passed
    print(f"{recipe}: {times_us[0]:.0f} µs at 4096 tokens, {times_us[1]:.0f} µs at 40,960")
    assert times_us[1] <= 11 * times_us[0]
    assert problem.layer.workspace_bytes(40_960) <= 11 * problem.layer.workspace_bytes(4096)
