"""GPU time of the compatible calls against the native ones. `pytest -s` shows the figures."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import narrowmm as nm
from compat_calls import call, prepared
from narrowmm import compat
from narrowmm._bench.timing import Replay
from narrowmm.compat import flashinfer
from upstream import Layer, fp4_operand, pack_choices

pytestmark = [pytest.mark.gpu, pytest.mark.timing]

BOUNDS = {"raw": 1.5, "prepared": 1.1}
RECIPES = ("bf16", "fp8", "deepseek", "nvfp4", "mxfp4_bf16", "mxint4")
EXPERTS, TOP_K = 32, 4
# Each call of a replay meets other experts or another copy of the weights, so L2 keeps few.
CALLS = 8


def as_native(operand):
    if torch.is_tensor(operand):
        return operand
    return nm.QTensor(operand.format, operand.data, operand.scales, operand.global_scale)


def layer_cases(recipe):
    """Yields a name, and the native, raw and prepared calls."""
    layer = Layer(recipe, "cuda", hidden=2048, intermediate=768, experts=EXPERTS, top_k=TOP_K)
    native = nm.MoE(
        *map(as_native, (layer.gate, layer.up, layer.down)),
        routing=nm.Routing("renormalize", top_k=TOP_K),
        act_format=layer.recipe.tokens,
        intermediate_scale=layer.intermediate_scale,
    )
    packed = prepared(layer)
    for tokens, routed in ((4, False), (4, True), (512, False)):
        changes = layer.new_tokens(tokens)
        x = as_native(layer.x)
        calls = {"native": [], "raw": [], "prepared": []}
        for logits in torch.randn(CALLS, tokens, EXPERTS, device="cuda"):
            ids, weights = nm.route(logits, native.routing)
            routing = {"ids": ids, "weights": weights} if routed else {"logits": logits}
            choices = pack_choices(ids, weights) if routed else None
            calls["native"].append(partial(native, x, **routing))
            calls["raw"].append(partial(call, layer, choices, routing_logits=logits, **changes))
            calls["prepared"].append(partial(calls["raw"][-1], **packed))
        yield f"{recipe}{' routed' if routed else ''}, {tokens} tokens", calls


def gemm_cases():
    alpha = torch.ones(1, device="cuda")
    copies = [fp4_operand("nvfp4", 1, 4096, 4096, "cuda") for _ in range(CALLS)]
    for rows in (4, 512):
        x, a, a_scales = fp4_operand("nvfp4", 1, rows, 4096, "cuda")
        calls = {"native": [], "raw": [], "prepared": []}
        for w, b, b_scales in copies:
            packed = compat.prepare(b[0], b_scales, format="nvfp4", shuffled=False)
            calls["native"].append(partial(nm.gemm, as_native(x)[0], nm.pack(as_native(w)[0])))
            calls["raw"].append(partial(flashinfer.mm_fp4, a[0], b[0].T, a_scales, b_scales, alpha))
            calls["prepared"].append(
                partial(flashinfer.mm_fp4, a[0], packed, a_scales, None, alpha)
            )
        yield f"mm_fp4, {rows} rows", calls


def test_compatible_calls_take_little_longer_than_native_ones():
    cases = dict(gemm_cases())
    for recipe in RECIPES:
        cases.update(layer_cases(recipe))
    with ThreadPoolExecutor(16) as pool:  # compiles the kernels side by side
        list(
            pool.map(
                lambda calls: calls[0](), [c for case in cases.values() for c in case.values()]
            )
        )

    slow = []
    for name, case in cases.items():
        times = {kind: Replay(calls).time_us() for kind, calls in case.items()}
        ratios = {kind: times[kind] / times["native"] for kind in BOUNDS}
        line = f"{name}: native {times['native']:.1f} us, " + ", ".join(
            f"{kind} {ratio:.2f}x" for kind, ratio in ratios.items()
        )
        print(line)
        if any(ratios[kind] > bound for kind, bound in BOUNDS.items()):
            slow.append(line)
    assert not slow, "\n".join([f"over the bounds {BOUNDS}:", *slow])
