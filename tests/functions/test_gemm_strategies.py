"""The choice between our GEMM and cuBLASLt's, and the workspace that serves both."""

import pytest
import torch

import narrowmm as nm
import oracle
from checks import assert_rows_close
from narrowmm import stages
from problems import random_tokens, random_weights


def block_scaled(rows, n, k, device):
    x = random_tokens(rows, k, format="fp8_group", device=device)
    row_major = nm.QTensor("fp8_group", x.data, x.scales.contiguous())
    return x, row_major, random_weights(n, k, format="fp8_block", device=device)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [128, 384, 2048])
def test_block_scales_reach_cublaslt_in_any_layout(k):
    x, row_major, w = block_scaled(516, 2048, k, "cuda")
    transposed = nm.QTensor("fp8_block", w.data, w.scales.T.contiguous().T)
    if "cublaslt" not in stages.gemm_configs(x, w):
        pytest.skip("cuBLASLt has no block scales on this card")
    for tokens, weights in ((x, w), (row_major, w), (row_major, transposed)):
        for _ in range(2):
            got = nm.gemm(tokens, weights, backend="cublaslt")
            assert_rows_close(got, oracle.gemm(x, w), 5e-3)


def test_a_workspace_sized_without_a_device_has_room_for_cublaslt():
    x, w = (torch.empty(rows, 8192, dtype=torch.bfloat16, device="meta") for rows in (256, 128))
    assert stages.gemm_workspace_bytes(x, w) >= 32 * 2**20
    assert stages.gemm_workspace_bytes(x, w, batch_invariant=True) < 32 * 2**20


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "n", "k"), [(256, 128, 32768), (4096, 4096, 512), (132, 64, 8192)]
)
def test_a_workspace_sized_on_meta_tensors_fits_every_config(rows, n, k):
    plain = [torch.randn(size, k, device="cuda").bfloat16() for size in (rows, n)]
    for x, w in (plain, block_scaled(rows, n, k, "cuda")[1:]):
        size = stages.gemm_workspace_bytes(x.to("meta"), w.to("meta"))
        assert size >= stages.gemm_workspace_bytes(x, w)
        workspace = torch.empty(size, dtype=torch.uint8, device="cuda")
        for config in stages.gemm_configs(x, w)[:2]:
            got = nm.gemm(x, w, workspace=workspace, config=config)
            assert_rows_close(got, oracle.gemm(x, w), 5e-3)
