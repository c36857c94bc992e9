"""NVFP4 linear layers, in vLLM's real classes, loaders and reloading."""

import pytest
import torch
from stored_experts import HIDDEN, SCHEMES, assert_near, inputs, memory_of
from vllm_layers import RELOADS, Loaded, needs_cuda_platform, quantization_config, world

from narrowmm._serving import linear

pytestmark = needs_cuda_platform

NVFP4 = ("modelopt_nvfp4", "compressed_nvfp4")
OURS = "NarrowmmNvFp4LinearKernel"


class Projection(Loaded):
    def __init__(self, scheme, flag=True, edit=None, rows=200):
        from vllm.model_executor.layers.linear import ColumnParallelLinear

        super().__init__(flag, edit)
        self.scheme, self.rows = scheme, rows
        settings = SCHEMES[scheme][0]
        options = {"quant_config": settings and quantization_config(settings), "prefix": "o_proj"}
        with world(self.config):
            self.layer = ColumnParallelLinear(HIDDEN, rows, params_dtype=torch.bfloat16, **options)

    @property
    def kernel(self):
        return getattr(self.layer, "scheme", self.layer.quant_method).kernel

    def load_weights(self, seed):
        torch.manual_seed(seed)
        stored, self.values = SCHEMES[self.scheme][1](self.rows, HIDDEN)
        self.added = stored["bias"] = torch.randn(self.rows).bfloat16()
        for name, tensor in stored.items():
            parameter = self.layer.get_parameter(name)
            parameter.weight_loader(parameter, tensor)

    def start(self):
        with world(self.config):
            self.load(0)
        return self

    def assert_right(self, layer=None, tokens=24):
        x, _ = inputs(tokens)
        got, _ = (self.layer if layer is None else layer)(x)
        assert_near(got, x.float() @ self.values.T + self.added, self.scheme)


@pytest.mark.parametrize("mode", RELOADS)
@pytest.mark.parametrize("scheme", NVFP4)
def test_values_from_one_copy_before_and_after_a_reload(scheme, mode):
    model = Projection(scheme, rows=256).start()
    assert type(model.kernel).__name__ == OURS
    model.assert_right()
    memory = memory_of(model)
    assert sum(each.nbytes() for each in memory.values()) < 256 * (HIDDEN * 9 // 16 + 8)
    for seed in (1, 2):
        for each in memory.values():  # as deep sleep does
            each.fill_(0xFF)
        model.reload(seed, mode)
        assert memory_of(model).keys() == memory.keys()
        model.assert_right()


def test_one_traced_graph_serves_every_token_count():
    model, graphs = Projection("modelopt_nvfp4").start(), []

    def backend(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    with torch._dynamo.config.patch(disable=False), torch.inference_mode():
        compiled = torch.compile(model.layer, backend=backend, fullgraph=True, dynamic=True)
        for tokens in (24, 3, 64):
            model.assert_right(compiled, tokens)
    [graph] = graphs
    assert "served_linear" in graph.code


@pytest.mark.parametrize("flag", [None, {"linear": False}])
def test_the_flag_leaves_them_to_vllm(flag, log):
    assert type(Projection("modelopt_nvfp4", flag).kernel).__module__.startswith("vllm.")
    assert log == []


def test_offloaded_weights_are_left_to_vllm(log):
    def offload(config):
        config.offload_config.uva.cpu_offload_gb = 1

    assert type(Projection("modelopt_nvfp4", edit=offload).kernel).__name__ != OURS
    assert "weights are offloaded" in log[0]


def test_a_layer_that_is_refused_once_loaded_goes_to_vllms_kernel(log, monkeypatch):
    model, calls = Projection("modelopt_nvfp4"), []
    model.layer.params_dtype = torch.float32
    monkeypatch.setattr(model.kernel.stock, "process_weights_after_loading", calls.append)
    monkeypatch.setattr(model.kernel.stock, "apply_weights", lambda layer, x, bias: x + 1)
    x, _ = inputs()
    assert torch.equal(model.start().layer(x)[0], x + 1)
    assert calls == [model.layer] and model.layer.weight.shape == (200, HIDDEN // 2)
    assert "not of 16 bits" in log[0]


def test_a_wrong_result_stops_the_start(monkeypatch):
    stock = linear.gemm
    monkeypatch.setattr(linear, "gemm", lambda *given, **named: stock(*given, **named).flip(1))
    with pytest.raises(RuntimeError, match="differs from plain PyTorch"):
        Projection("modelopt_nvfp4").start()
