"""Measurements that need a process in which no kernel is loaded yet. Prints one line of JSON."""

import json
import sys
import time

import torch

import narrowmm as nm
from helper_kernels import checked, driver
from narrowmm._native.call import ask
from problems import MAINLOOP_PAIRS, NVFP4, Layer, Pair


def after_warmup(tokens_format, weights_format):
    layer = Layer("cuda", Pair(tokens_format, weights_format))
    layer.moe.warmup(700)
    before = ask("kernel_counts")
    x, logits = layer.tokens(700), layer.logits(700)
    ids, weights = layer.route(logits).values()
    wide_ids = ids.long()
    for count in (*range(66), *range(66, 700, 17), 700):
        layer.moe(x[:count], logits[:count])
        layer.moe(x[:count], ids=ids[:count], weights=weights[:count])
        layer.moe(x[:count], ids=wide_ids[:count], weights=weights[:count])
    torch.cuda.synchronize()
    return {"before": before, "after": ask("kernel_counts")}


def sliced(tensor, skip):
    """The same values, `skip` columns into wider rows."""
    wider = tensor.new_empty(*tensor.shape[:-1], tensor.shape[-1] + skip)
    return wider[..., skip:].copy_(tensor)


def views_after_warmup(tokens_format, weights_format):
    router = torch.randn(128, 256, device="cuda").bfloat16()
    options = {"experts": 4, "num_experts": 128, "hidden": 256, "router": router}
    layer = Layer("cuda", Pair(tokens_format, weights_format), **options)
    layer.moe.warmup(200)
    layer.moe.warmup(9, masked=True)
    nm.stages.prepare_gemm(layer.tokens(200), router)
    before = ask("kernel_counts")
    x, logits = layer.tokens(200), layer.logits(200)
    workspace = x.new_empty(layer.moe.workspace_bytes(200), dtype=torch.uint8)
    masked_workspace = x.new_empty(layer.moe.workspace_bytes(9, masked=True), dtype=torch.uint8)
    rows = torch.tensor([9, 0, 3, 1], dtype=torch.int32, device="cuda")
    for view in (x, sliced(x, 4), sliced(x, 1), x.T.contiguous().T):
        nm.gemm(view, router, out=sliced(logits.bfloat16(), 1))
        for out in (torch.empty_like(x), sliced(x, 1)):
            blocks = [each[:36].unflatten(0, (4, 9)) for each in (view, out)]
            layer.moe(blocks[0], rows=rows, out=blocks[1], workspace=masked_workspace)
            for count in (1, 2, 19, 200):
                given = {"out": out[:count], "workspace": workspace}
                layer.moe(view[:count], **given)
                layer.moe(view[:count], **layer.route(logits[:count]), **given)
                for each in (logits, sliced(logits, 1), sliced(logits.bfloat16(), 1)):
                    layer.moe(view[:count], each[:count], **given)
    torch.cuda.synchronize()
    return {"before": before, "after": ask("kernel_counts")}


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
    measurements = (after_warmup, views_after_warmup, first_calls, second_context)
    measurement = {f.__name__: f for f in measurements}[sys.argv[1]]
    print(json.dumps(measurement(*sys.argv[2:])))
