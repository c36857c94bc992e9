"""Block-FP8 linear layers, which narrowmm takes at few rows."""

from types import SimpleNamespace

import pytest
import torch
from test_vllm_linear import Projection
from vllm_layers import RELOADS, needs_cuda_platform

pytestmark = needs_cuda_platform


KERNELS = ("FlashInferFp8DeepGemmDynamicBlock", "DeepGemmFp8Block", "CutlassFp8Block")


def block_product(x, x_scales, weight, scales):
    scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    x = x.float() if x_scales is None else x.float() * x_scales.repeat_interleave(128, 1)
    return (x @ (weight.float() * scales).T).bfloat16()


@pytest.fixture(autouse=True)
def rows(monkeypatch):
    """Of each call that reaches narrowmm. PyTorch stands in for vLLM's CUDA kernels."""
    from narrowmm.vllm import _few_rows

    seen, stock, fp8 = [], _few_rows.gemm, "vllm.model_executor.kernels.linear.fp8"

    def gemm(x, *rest, **named):
        seen.append(x.shape[0])
        return stock(x, *rest, **named)

    def cutlass(x, weight, out_dtype, scale_a, scale_b):
        return block_product(x, scale_a, weight.T, scale_b.T)

    def deep_gemm(x, weight, out, **named):
        out.copy_(block_product(*x, *weight))

    def dynamic(x, weight, scales, *settings):
        return block_product(x, None, weight, scales)

    monkeypatch.setattr(_few_rows, "gemm", gemm)
    monkeypatch.setattr("vllm._custom_ops.cutlass_scaled_mm", cutlass)
    monkeypatch.setattr(f"{fp8}.deep_gemm.fp8_gemm_nt", deep_gemm)
    monkeypatch.setattr(
        f"{fp8}.flashinfer._dynamic_flashinfer_deepgemm_blockscale_gemm_op", dynamic
    )
    monkeypatch.setattr(
        f"{fp8}.deep_gemm.deepgemm_post_process_fp8_weight_block", lambda wq, ws, **_: (wq, ws)
    )
    return seen


def projection(flag=True, edit=None):
    from vllm.utils.torch_utils import set_default_torch_dtype

    def prepare(config):
        config.compilation_config.custom_ops = ["none"]  # quantises in PyTorch
        config.model_config = SimpleNamespace(dtype=torch.bfloat16, is_moe=False)
        config.model_config.hf_text_config = None
        if edit:
            edit(config)

    with set_default_torch_dtype(torch.bfloat16):
        model = Projection("fp8_block", flag, prepare, rows=256)
    model.config.model_config = None  # only the constructor needs it
    return model.start()


@pytest.mark.parametrize("mode", RELOADS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_one_traced_graph_chooses_by_rows_also_after_a_reload(kernel, mode, rows, monkeypatch):
    others = [f"{name}LinearKernel" for name in KERNELS if name != kernel]
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", ",".join(others))
    model, graphs = projection(), []
    assert type(model.layer.quant_method.fp8_linear).__name__.startswith(kernel)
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
    projection(flag, edit).assert_right(tokens=2)
    assert rows == []


def test_a_wrong_result_stops_the_start(monkeypatch):
    from narrowmm.vllm import _few_rows

    stock = _few_rows.gemm
    monkeypatch.setattr(_few_rows, "gemm", lambda *given, **named: stock(*given, **named).flip(1))
    with pytest.raises(RuntimeError, match="differs from plain PyTorch"):
        projection()
