"""16-bit and block-FP8 linear layers, which narrowmm takes at few rows."""

from types import SimpleNamespace

import pytest
import torch
from stored_experts import HIDDEN
from test_vllm_linear import Projection
from vllm_layers import RELOADS, needs_cuda_platform

pytestmark = needs_cuda_platform

FASTER = "FlashInferFp8DeepGemmDynamicBlockLinearKernel,DeepGemmFp8BlockLinearKernel"


def block_product(x, x_scales, weight, scales):
    scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    x = x.float() * x_scales.repeat_interleave(128, 1)
    return (x @ (weight.float() * scales).T).bfloat16()


@pytest.fixture(autouse=True)
def rows(monkeypatch):
    """Of each call that reaches narrowmm. PyTorch stands in for vLLM's CUDA kernels."""
    from narrowmm.vllm import _few_rows

    seen, stock = [], _few_rows.gemm

    def gemm(x, *rest, **named):
        seen.append(x.shape[0])
        return stock(x, *rest, **named)

    def cutlass(x, weight, scale_a, scale_b, out_dtype):
        return block_product(x, scale_a, weight.T, scale_b.T)

    monkeypatch.setattr(_few_rows, "gemm", gemm)
    monkeypatch.setattr("vllm._custom_ops.cutlass_scaled_mm", cutlass)
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", FASTER)
    return seen


def projection(scheme, flag=True, edit=None, rows=256):
    from vllm.utils.torch_utils import set_default_torch_dtype

    def prepare(config):
        config.compilation_config.custom_ops = ["none"]  # quantises in PyTorch
        config.model_config = SimpleNamespace(dtype=torch.bfloat16, is_moe=False)
        config.model_config.hf_text_config = None
        if edit:
            edit(config)

    with set_default_torch_dtype(torch.bfloat16):
        model = Projection(scheme, flag, prepare, rows)
    model.config.model_config = None  # only the constructor needs it
    return model.start()


@pytest.mark.parametrize("mode", RELOADS)
@pytest.mark.parametrize("scheme", ["bf16", "fp8_block"])
def test_one_traced_graph_chooses_by_rows_also_after_a_reload(scheme, mode, rows):
    model, graphs = projection(scheme), []
    rows.clear()
    torch._dynamo.reset()
    with torch._dynamo.config.patch(disable=False), torch.no_grad():
        compiled = torch.compile(
            model.layer, backend=lambda g, _: graphs.append(g) or g, fullgraph=True, dynamic=True
        )
        for tokens in (200, 3, 16, 70):
            model.assert_right(compiled, tokens)
    assert len(graphs) == 1
    model.reload(1, mode)
    model.assert_right(tokens=1)
    assert rows == [3, 16, 1]


def name_a_backend(config):
    config.kernel_config.linear_backend = "cutlass"


@pytest.mark.parametrize(
    ("flag", "edit"),
    [(None, None), ({"linear": False}, None), (True, name_a_backend)],
)
def test_settings_that_leave_them_to_vllm(flag, edit, rows):
    projection("bf16", flag, edit).assert_right(tokens=2)
    assert rows == []


def test_a_16_bit_layer_that_widens_stays_with_vllm(rows):
    projection("bf16", rows=2 * HIDDEN).assert_right(tokens=2)
    assert rows == []


@pytest.mark.parametrize("scheme", ["bf16", "fp8_block"])
def test_a_wrong_result_stops_the_start(scheme, monkeypatch):
    from narrowmm.vllm import _few_rows

    stock = _few_rows.gemm
    monkeypatch.setattr(_few_rows, "gemm", lambda *given, **named: stock(*given, **named).flip(1))
    with pytest.raises(RuntimeError, match="differs from plain PyTorch"):
        projection(scheme)
