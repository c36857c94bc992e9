"""The modular experts, between vLLM's real classes for dispatch and combine.

The transports need several GPUs. Here one rank sends, and they are written in PyTorch.
"""

import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from stored_experts import EXPERTS, HIDDEN, Checkpoint, assert_right, inputs
from vllm_layers import RELOADS, Model, fused_moe, needs_cuda_platform

from narrowmm import MoE

pytestmark = needs_cuda_platform

LOCAL = EXPERTS // 2
BACKENDS = ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency")
DONE = SimpleNamespace(event=None)


def in_fp8(x, group=128, **unused):
    groups = x.float().unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1) / 448
    return (groups / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn), scales


class Buffer:
    """Gives a rank what it would receive, and returns its part of the sum."""

    get_dispatch_config = get_combine_config = staticmethod(lambda ranks: None)
    capture = None

    def __init__(self, rank):
        self.first, self.sent_fp8 = rank * LOCAL, None

    def gather(self, x, weights, ids, extra_tensors, **unused):
        self.sent_fp8 = x.dtype == torch.float8_e4m3fn
        return (x, weights, ids) if extra_tensors is None else (x, weights, ids, extra_tensors)

    def get_dispatch_layout(self, **unused):
        return None, None, None, None, DONE

    def dispatch(self, x, topk_idx, topk_weights, **unused):
        self.sent_fp8, ids = isinstance(x, tuple), topk_idx - self.first
        is_here = (ids >= 0) & (ids < LOCAL)
        rows, counts = is_here.any(1), ids[is_here].bincount(minlength=LOCAL).tolist()
        x = tuple(part[rows] for part in x) if self.sent_fp8 else x[rows]
        return x, ids.where(is_here, -1)[rows], topk_weights[rows], counts, rows, DONE

    def combine(self, x, handle, **unused):
        return x.new_zeros(len(handle), HIDDEN).index_put((handle,), x), None, DONE

    def low_latency_dispatch(self, x, ids, capacity, experts, use_fp8, **unused):
        chosen = [(ids == self.first + expert).nonzero(as_tuple=True) for expert in range(LOCAL)]
        batches = x.new_full((LOCAL, 2 * capacity, x.shape[1]), torch.nan)
        for batch, (tokens, _) in zip(batches, chosen, strict=True):
            batch[: len(tokens)] = x[tokens]
        self.sent_fp8 = use_fp8
        if use_fp8:  # DeepEP's scales are column-major
            codes, scales = in_fp8(batches)
            batches = codes, scales.mT.contiguous().mT
        counts = torch.tensor([len(tokens) for tokens, _ in chosen], dtype=torch.int32)
        return batches, counts, chosen, None, lambda: None

    def low_latency_combine(self, batches, ids, weights, chosen, out, **unused):
        total = torch.zeros(out.shape)
        for batch, (tokens, slots) in zip(batches, chosen, strict=True):
            total.index_add_(0, tokens, batch[: len(tokens)] * weights[tokens, slots, None])
        return out.copy_(total), None, lambda: None


@pytest.fixture
def ranks(monkeypatch):
    deep_ep = SimpleNamespace(Buffer=Buffer, Config=object, EventOverlap=object)
    monkeypatch.setitem(sys.modules, "deep_ep", deep_ep)
    low, high = (
        import_module(f"{fused_moe.__name__}.prepare_finalize.deepep_{n}") for n in ("ll", "ht")
    )
    monkeypatch.setattr(low.DeepEPLLPrepareAndFinalize, "SUPPORTED_HIDDEN_SIZES", [HIDDEN])
    monkeypatch.setattr(fused_moe.utils, "per_token_group_quant_fp8", in_fp8)  # a CUDA kernel
    monkeypatch.setattr(fused_moe.modular_kernel, "PIN_MEMORY", False)
    for name, value in (vars(low) | vars(high)).items():
        if name.lower().startswith("deepep"):
            monkeypatch.setattr(fused_moe.all2all_utils, name, value, raising=False)

    naive = import_module(f"{fused_moe.__name__}.prepare_finalize.naive_dp_ep")
    gathering = Buffer(0)
    group = SimpleNamespace(dispatch=gathering.gather, allocate_combine_input=lambda *_, **__: None)
    group.combine_into_output = lambda part, out, **unused: out.copy_(part)
    monkeypatch.setattr(naive, "get_ep_group", lambda: group)

    def build(checkpoint, backend, by_experts=True, **options):
        models = []
        for rank in (0, 1):
            manager = SimpleNamespace(rank=rank, world_size=2, dp_world_size=2)
            manager.get_handle = lambda sizes, rank=rank: Buffer(rank)
            monkeypatch.setattr(
                fused_moe.all2all_utils, "get_ep_all2all_manager", lambda m=manager: m
            )
            share = {"dp_size": 2, "ep_size": 2, "ep_rank": rank, "use_ep": True}
            share = share if by_experts else {"dp_size": 2, "tp_size": 2, "tp_rank": rank}
            models.append(Model(checkpoint, share=share | {"all2all_backend": backend}, **options))
        return models

    build.gathering = gathering
    build.low = low.DeepEPLLPrepareAndFinalize
    return build


def summed(models):
    return sum(model(*inputs()).float() for model in models)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scheme", ["bf16", "fp8_block", "fp8_tensor", "gpt_oss_mxfp4", "gptq"])
def test_two_ranks_sum_to_the_layer_before_and_after_a_reload(ranks, scheme, backend):
    checkpoint = Checkpoint(scheme)
    models = ranks(checkpoint, backend)
    assert_right(summed(models), checkpoint)
    kernel = models[0].layer.quant_method.moe_kernel
    is_batched = backend == "deepep_low_latency"
    assert type(kernel.fused_experts).__name__ == f"Narrowmm{'Batched' * is_batched}Experts"
    buffer = getattr(kernel.prepare_finalize, "buffer", ranks.gathering)
    assert buffer.sent_fp8 == (scheme == "fp8_block")
    for seed, mode in enumerate(RELOADS, 1):
        checkpoint = Checkpoint(scheme, seed)
        for model in models:
            model.reload(checkpoint, mode)
        assert_right(summed(models), checkpoint)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_weight_on_the_input_is_applied_once(ranks, backend):
    def choose(hidden_states, gating_output, topk, renormalize):
        chosen, ids = gating_output.topk(topk)
        return chosen.sigmoid(), ids

    checkpoint = Checkpoint("bf16")
    options = {"custom_routing_function": choose, "apply_router_weight_on_input": True}
    models = ranks(checkpoint, backend, top_k=1, **options)
    weights, ids = choose(*inputs(), 1, False)
    assert_right(summed(models), checkpoint, lambda logits: (ids, weights), scale_on_input=True)


def test_data_parallel_ranks_may_hold_shards_of_every_expert(ranks):
    checkpoint = Checkpoint("gpt_oss_mxfp4")
    assert_right(summed(ranks(checkpoint, BACKENDS[0], by_experts=False)), checkpoint)
    assert ranks.gathering.sent_fp8 is False


def test_a_hidden_size_is_padded_only_where_the_padding_is_zeros(ranks, monkeypatch, log):
    monkeypatch.setattr(ranks.low, "SUPPORTED_HIDDEN_SIZES", [2 * HIDDEN])
    assert not ranks(Checkpoint("bf16"), "deepep_low_latency", load=False)[0].is_served
    assert "pads its hidden size to 512" in log[-1]
    checkpoint, (x, logits) = Checkpoint("gpt_oss_mxfp4"), inputs()
    padded = torch.nn.functional.pad(x, (0, HIDDEN))
    total = sum(model(padded, logits).float() for model in ranks(checkpoint, "deepep_low_latency"))
    assert_right(total[:, :HIDDEN], checkpoint)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_calls_of_all_ranks_tokens_are_compiled(ranks, backend, monkeypatch):
    calls = []
    monkeypatch.setattr(MoE, "warmup", lambda moe, most, **how: calls.append((most, how)))
    ranks(Checkpoint("fp8_block"), backend)
    most, how = calls[-1]
    assert most == 2 * 64 and how["quantized"]
    assert how.get("masked", False) == (backend == "deepep_low_latency")
