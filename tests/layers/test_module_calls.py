"""A layer skips Module.__call__ when it can, but never when something watches the call."""

import pytest
import torch
from torch.nn.modules import module as torch_module

import narrowmm as nm
from checks import assert_same_bits


@pytest.fixture
def linear():
    return nm.Linear(torch.randn(16, 32).bfloat16())


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
@pytest.mark.parametrize("everywhere", [False, True])
def test_hooks_run_until_removed(linear, kind, everywhere):
    x, seen = torch.randn(2, 32).bfloat16(), []
    before = linear(x)
    owner, prefix = (torch_module, "register_module_") if everywhere else (linear, "register_")
    with getattr(owner, prefix + kind)(lambda module, *_: seen.append(module)):
        assert_same_bits(linear(x), before)
    linear(x)
    assert seen == [linear]


def test_compiling_in_place_takes_effect(linear):
    x, graphs = torch.randn(2, 32).bfloat16(), []
    before = linear(x)
    linear.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert_same_bits(linear(x), before)
    assert [node.target for node in graphs[0].graph.nodes].count(
        torch.ops.narrowmm._run.default
    ) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_holds_the_op_that_takes_a_list(linear, strict):
    program = torch.export.export(linear, (torch.randn(2, 32).bfloat16(),), strict=strict)
    assert torch.ops.narrowmm._run.default in [node.target for node in program.graph.nodes]


def test_fx_can_keep_a_layer_as_a_leaf(linear):
    class Tracer(torch.fx.Tracer):
        def is_leaf_module(self, module, name):
            return module is linear

    graph = Tracer().trace(torch.nn.Sequential(linear))
    assert [node.op for node in graph.nodes] == ["placeholder", "call_module", "output"]
