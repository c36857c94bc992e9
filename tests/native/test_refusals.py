"""A call that cannot run is refused before any launch, and the library stays usable."""

import time
from functools import partial

import pytest
import torch

import narrowmm as nm
from checks import is_poison, poison
from problems import NVFP4, Layer


def assert_refused(call, *words):
    __tracebackhide__ = True
    with pytest.raises((ValueError, TypeError)) as caught:
        call()
    missing = [word for word in words if word not in str(caught.value)]
    assert not missing, f"{missing} not in: {caught.value}"


def test_a_refused_call_writes_nothing(device):
    layer = Layer(device, NVFP4)
    x, logits = layer.tokens(5), layer.logits(5)
    out = poison(torch.empty_like(x))
    scratch = poison(x.new_empty(layer.moe.workspace_bytes(5), dtype=torch.uint8))
    good = {"x": x, "logits": logits, "out": out, "workspace": scratch}
    for name, value, *words in [
        ("x", x[:, :380], "380", "384"),
        ("logits", logits[:, :7], "7", "8"),
        ("workspace", scratch[:1024], "1024", "at least"),
        ("config", "fastest", "fastest"),
    ]:
        assert_refused(partial(layer.moe, **good | {name: value}), name, *words)
        assert is_poison(out) and is_poison(scratch)


def test_sizes_beyond_the_limits_are_refused_at_once(device):
    layer = Layer(device, NVFP4)
    start = time.process_time()
    assert_refused(lambda: layer.moe.workspace_bytes(2**31 - 1), "at most")
    logits = torch.zeros(1, 2**17, device=device)
    assert_refused(lambda: nm.route(logits, nm.Routing("topk", top_k=2)), "131072", "4096")
    assert_refused(lambda: nm.route(logits[:, :1024], nm.Routing("topk", top_k=33)), "top_k", "32")
    assert time.process_time() - start < 1


@pytest.mark.gpu
def test_running_out_of_memory_leaves_the_library_usable():
    layer = Layer("cuda", NVFP4)
    x, logits = layer.tokens(100_000), layer.logits(100_000)
    out = torch.empty_like(x)
    torch.cuda.empty_cache()
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**22) / total_bytes)
    try:
        for options in ({}, {"out": out}):  # no room for the output, then none for the scratch
            with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
                layer.moe(x, logits, **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    layer.check_tokens(19)
