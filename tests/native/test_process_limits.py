"""Limits come before memory, and calls follow PyTorch's conventions for threads and interrupts."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import narrowmm as nm
from narrowmm import stages
from narrowmm._native import call as _call

H = 4096


def expanded(*shape, dtype=torch.bfloat16):
    return torch.zeros((), dtype=dtype).expand(shape)


def layer(tokens, top_k):
    w = torch.zeros(8, 16, H, dtype=torch.bfloat16)
    routing = nm.Routing("softmax", top_k=top_k)
    return nm.fused_moe(expanded(tokens, H), w, w, w.mT, expanded(tokens, 8), routing=routing)


# Each would take terabytes, so memory that was asked for first would be a RuntimeError.
TOO_LARGE = {
    "rows of a gemm": lambda: nm.gemm(expanded(2**31, H), expanded(H, H)),
    "rows in batches": lambda: nm.gemm(expanded(2**20, H), expanded(2**12, H, H)),
    "columns of a gemm": lambda: nm.gemm(expanded(2**20, 2**25), expanded(2**20, 2**25)),
    "rows of a quantised output": lambda: nm.gemm(
        expanded(2**31, H), expanded(H, H), out_format="fp8_row"
    ),
    "tokens": lambda: layer(2**31, 1),
    "choices": lambda: layer(2**30, 8),
    "routed tokens": lambda: nm.route(expanded(2**40, 8), nm.Routing("softmax", top_k=2)),
    "experts of a sort": lambda: stages.sort(expanded(4, 2, dtype=torch.int32), 10**9),
    "slots of a sort": lambda: stages.sort(expanded(2**40, 2, dtype=torch.int32), 8),
    "tile of a sort": lambda: stages.sort(expanded(4, 2, dtype=torch.int32), 8, tile_rows=10**9),
    "rows of a sum": lambda: stages.finalize(expanded(4, H), expanded(2**31, 1, dtype=torch.int32)),
}


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("case", TOO_LARGE)
def test_a_size_past_a_limit_is_refused_before_memory_is_taken(case, direct, monkeypatch):
    if not direct:
        monkeypatch.setattr(_call, "_run_directly", None)
    with pytest.raises(ValueError, match="expected"):
        TOO_LARGE[case]()


def test_another_thread_keeps_to_set_num_threads():
    x, threads = torch.randn(512, 512).bfloat16(), []

    def count_threads_of_a_call():
        before = set(os.listdir("/proc/self/task"))  # a joined thread may still be among them
        nm.gemm(x, x)
        threads.append(len(set(os.listdir("/proc/self/task")) - before))

    usual = torch.get_num_threads()
    try:
        for wanted in (1, 3):
            torch.set_num_threads(wanted)
            thread = threading.Thread(target=count_threads_of_a_call)
            thread.start()
            thread.join()
    finally:
        torch.set_num_threads(usual)
    assert threads == [0, 2]


WARMUP = """
import torch, narrowmm as nm
w = torch.empty(64, 1024, 1024, dtype=torch.bfloat16, device="meta")
layer = nm.MoE(w, w, w, routing=nm.Routing("softmax", top_k=4))
try:
    layer.warmup(8192)
except KeyboardInterrupt:
    print("interrupted after", nm._native.call.ask("kernel_counts")["compiled"])
"""


@pytest.mark.slow
def test_ctrl_c_ends_a_warmup(tmp_path):
    environment = os.environ | {"NARROWMM_CACHE_DIR": str(tmp_path), "NARROWMM_LOG": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    def two_cores():
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it

    command = [sys.executable, "-c", WARMUP]
    with subprocess.Popen(command, env=environment, preexec_fn=two_cores, **pipes) as process:
        next(line for line in process.stderr if "compiled" in line)
        start = time.monotonic()
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=120)
    assert output.startswith("interrupted after")
    assert int(output.split()[-1]) < 16, f"after {time.monotonic() - start:.0f} s"


@pytest.mark.gpu
@pytest.mark.parametrize("direct", [True, False])
def test_running_out_of_gpu_memory_is_pytorchs_error(direct, monkeypatch):
    if not direct:
        monkeypatch.setattr(_call, "_run_directly", None)
    x = torch.zeros(2**22, 8, dtype=torch.bfloat16, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):  # the output
        nm.gemm(x, x)
    w = x[: 2**20].view(8, -1, 8)
    with pytest.raises(torch.OutOfMemoryError):  # the scratch
        nm.fused_moe(x, w, w, w.mT, x, routing=nm.Routing("softmax", top_k=1), out=x.clone())
    assert nm.gemm(x[:4], x[:4]).count_nonzero() == 0
