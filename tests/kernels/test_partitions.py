"""Calls on a part of the GPU: in finely split green contexts, and as an MPS client."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

import narrowmm as nm
from checks import assert_same_bits, poison
from helper_kernels import checked, driver
from problems import MAINLOOP_PAIRS, Layer

pytestmark = pytest.mark.gpu
SPLITS = pytest.mark.parametrize("sms", [2, 4, 8, 16])
ENTRIES = pytest.mark.parametrize("entry", ["stream", "thread"])


@contextmanager
def green_context(sms, entry):
    """Its SMs are taken with no regard to clusters. Either the stream or the thread leads to it."""
    api = driver()
    torch.cuda.synchronize()
    device = checked(api.cuDeviceGet(torch.cuda.current_device()))
    kind = api.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = checked(api.cuDeviceGetDevResource(device, kind))
    finely = 1  # IGNORE_SM_COSCHEDULING, whose enumeration has had two names
    parts = checked(api.cuDevSmResourceSplitByCount(1, whole, finely, sms))
    description = checked(api.cuDevResourceGenerateDesc(parts[:1], 1))
    flags = api.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    # Never destroyed: PyTorch's allocator remembers the streams that it has served.
    green = checked(api.cuGreenCtxCreate(description, device, int(flags)))
    if entry == "stream":
        non_blocking = int(api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        stream = torch.cuda.ExternalStream(
            int(checked(api.cuGreenCtxStreamCreate(green, non_blocking, 0)))
        )
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()
        return
    checked(api.cuCtxPushCurrent(checked(api.cuCtxFromGreenCtx(green))))
    try:
        yield
        checked(api.cuCtxSynchronize())
    finally:
        checked(api.cuCtxPopCurrent())


def exact_product(rows, n, k):
    """Small integers, whose sums are exact in any order. The output is poisoned."""
    x, w = (torch.randint(-2, 3, (count, k), device="cuda").bfloat16() for count in (rows, n))
    want = (x.double() @ w.double().T).float()
    return x, w, want, poison(torch.empty_like(want))


@SPLITS
@ENTRIES
def test_a_layer_runs_in_a_green_context(sms, entry):
    layer = Layer("cuda", MAINLOOP_PAIRS[0], experts=64, hidden=2048, intermediate=128, top_k=4)
    for tokens in (1, 19, 120, 700):
        x, logits = layer.tokens(tokens), layer.logits(tokens)
        layer.moe(x, logits)  # the whole card's plan must not be taken for the part
        out = poison(torch.empty_like(x))
        with green_context(sms, entry):
            layer.moe(x, logits, out=out)
        layer.assert_right(out, x, **layer.route(logits))


@SPLITS
@ENTRIES
def test_every_listed_split_of_k_runs_in_a_green_context(sms, entry):
    x, w, want, out = exact_product(8, 128, 16384)
    with green_context(sms, entry):
        configs = [config for config in nm.stages.gemm_configs(x, w) if config != "cublaslt"]
    by_split = {re.findall(r"\d+", config)[-1]: config for config in reversed(configs)}
    print(sms, "SMs split K by", sorted(by_split))
    assert "1" in by_split
    assert all(int(split) <= sms for split in by_split)
    for config in (None, *by_split.values()):
        poison(out)
        with green_context(sms, entry):
            nm.gemm(x, w, out=out, config=config)
        assert_same_bits(out + 0.0, want + 0.0, f"config {config}")


@SPLITS
@ENTRIES
def test_cublaslt_runs_in_a_green_context(sms, entry):
    for shape in ((16, 1000, 2048), (256, 512, 8192), (1024, 2048, 1024)):
        x, w, want, out = exact_product(*shape)
        with green_context(sms, entry):
            nm.gemm(x, w, out=out, backend="cublaslt")
        assert_same_bits(out + 0.0, want + 0.0, f"shape {shape}")


AS_MPS_CLIENT = """
import torch, narrowmm as nm
for rows, n, k in ((16, 1000, 2048), (16, 4096, 4096), (256, 512, 8192), (2048, 4096, 4096)):
    x, w = (torch.randint(-2, 3, (count, k), device="cuda").bfloat16() for count in (rows, n))
    assert torch.equal(nm.gemm(x, w, backend="cublaslt"), (x.double() @ w.double().T).bfloat16())
"""


@pytest.mark.slow
def test_cublaslt_takes_no_large_cluster_under_an_mps_share():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper has the defect")
    switches = {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "40", "NARROWMM_LOG": "1"}
    command = [sys.executable, "-c", AS_MPS_CLIENT]
    result = subprocess.run(command, env=os.environ | switches, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    clusters = re.findall(r"id=66 .* cluster=(\d+)", result.stderr)
    assert clusters, result.stderr
    assert set(clusters) <= {"2", "3", "5"}  # cuBLASLt's numbers for 1x1, 2x1 and 1x2
