"""Measurements that need a process in which no kernel is loaded yet. Prints one line of JSON."""

import json
import sys
import time

import torch

from helper_kernels import checked, driver
from narrowmm._native.system import kernel_counts
from problems import MAINLOOP_PAIRS, NVFP4, Layer, Pair


def after_warmup(tokens_format, weights_format):
    layer = Layer("cuda", Pair(tokens_format, weights_format))
    layer.moe.warmup(700)
    before = kernel_counts()
    x, logits = layer.tokens(700), layer.logits(700)
    ids, weights = layer.route(logits).values()
    wide_ids = ids.long()
    for count in (*range(66), *range(66, 700, 17), 700):
        layer.moe(x[:count], logits[:count])
        layer.moe(x[:count], ids=ids[:count], weights=weights[:count])
        layer.moe(x[:count], ids=wide_ids[:count], weights=weights[:count])
    torch.cuda.synchronize()
    return {"before": before, "after": kernel_counts()}


def first_calls():
    seconds = {}
    for pair, tokens in zip(reversed(MAINLOOP_PAIRS), (700, 1, 19), strict=True):
        layer = Layer("cuda", pair)
        x, logits = layer.tokens(tokens), layer.logits(tokens)
        torch.cuda.synchronize()
        start = time.perf_counter()
        layer.moe(x, logits)
        torch.cuda.synchronize()
        seconds[f"{pair}, {tokens} tokens"] = round(time.perf_counter() - start, 3)
    return seconds


def second_context():
    layer, api = Layer("cuda", NVFP4), driver()
    x, logits = layer.tokens(19), layer.logits(19)
    want, out = layer.check(x, logits), torch.zeros_like(x)
    workspace = x.new_empty(layer.moe.workspace_bytes(19), dtype=torch.uint8)
    torch.cuda.synchronize()
    context = checked(api.cuCtxCreate(None, 0, checked(api.cuDeviceGet(x.device.index))))
    layer.moe(x, logits, out=out, workspace=workspace)
    assert int(checked(api.cuCtxGetCurrent())) == int(context)
    checked(api.cuCtxSynchronize())
    checked(api.cuCtxDestroy(context))
    return {"in it": torch.equal(out, want), "after it": torch.equal(layer.run(x, logits), want)}


if __name__ == "__main__":
    measurement = {f.__name__: f for f in (after_warmup, first_calls, second_context)}[sys.argv[1]]
    print(json.dumps(measurement(*sys.argv[2:])))
