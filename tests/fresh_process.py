"""Measurements that need a process in which no kernel is loaded yet. Prints one line of JSON."""

import json
import sys
import time

import torch

from narrowmm._system import kernel_counts
from problems import MAINLOOP_PAIRS, Layer, Pair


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


if __name__ == "__main__":
    measurement = {"after_warmup": after_warmup, "first_calls": first_calls}[sys.argv[1]]
    print(json.dumps(measurement(*sys.argv[2:])))
