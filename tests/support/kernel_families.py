"""Small calls that between them launch every kind of kernel, for scripts/sanitize.

    python tests/support/kernel_families.py SHARD SHARDS [WORD]     only the families that hold WORD

Each call runs on the GPU and on the CPU, which must agree. Inputs are made on the CPU and buffers
are left as allocated: guard bands and poison would hide faults from the sanitizers.
"""

import sys
from functools import partial

import torch

import narrowmm as nm
import oracle
from checks import assert_rows_close
from problems import (
    BF16,
    COMMON_PAIRS,
    FP8_BLOCK,
    INT4,
    NVFP4,
    Layer,
    Pair,
    balanced,
    random_int4,
    random_tokens,
    random_weights,
    uneven,
)

HIDDEN, INTERMEDIATE = 352, 160  # neither fills its last tile


def is_hopper(device):
    return device == "cuda" and torch.cuda.get_device_capability()[0] == 9


def layer_call(device, pair, tokens, *, given=False, masked=False, **options):
    source = Layer("cpu", pair, experts=4, hidden=HIDDEN, intermediate=INTERMEDIATE, biases=True)
    options |= {name: bias.to(device) for name, bias in source.options.items()}
    layer = nm.MoE(
        *(matrix.to(device) for matrix in source.matrices),
        act_format=pair.act_format,
        **{"routing": source.moe.routing} | options,
    )
    x = source.tokens(tokens).to(device)
    if masked:
        rows = torch.tensor([tokens // 4 + 5, -1, 2, 0], dtype=torch.int32).to(device)
        return layer(x.view(4, -1, HIDDEN), rows=rows)[0]
    if given:
        ids = torch.randint(-2, 7, (tokens, 2))
        return layer(x, ids=ids.to(device), weights=torch.rand(tokens, 2).to(device))
    return layer(x, torch.randn(tokens, layer.num_experts).to(device))


def whole_layer_call(device, pair, tokens, router_dtype):
    """With a router, padding, an addend, and a stop before the sum."""
    source = Layer("cpu", pair, experts=4, hidden=HIDDEN, intermediate=INTERMEDIATE)
    layer = nm.MoE(
        *(matrix.to(device) for matrix in source.matrices),
        act_format=pair.act_format,
        routing=source.moe.routing,
        router=(torch.randn(4, HIDDEN) / 16).to(device, router_dtype),
        output_scale=2.5,
    )
    x = source.tokens(tokens).to(device)
    opened = layer(
        x,
        padding=(torch.arange(tokens) % 3 == 1).to(device),
        chosen_ids=torch.empty(tokens, 2, dtype=torch.int32, device=device),
        up_addend=torch.randn(tokens, 2, INTERMEDIATE).to(device),
        saved_gate=x.new_empty(tokens, 2, INTERMEDIATE),
    )
    return torch.cat([opened, nm.stages.finalize(*nm.stages.experts(layer, x))])


def decoding_layer_call(device, pair, tokens, **options):
    """With its own router. On Hopper, three SMs each take the rows of several experts."""
    source = Layer("cpu", pair, experts=4, hidden=HIDDEN, intermediate=INTERMEDIATE, biases=True)
    layer = nm.MoE(
        *(matrix.to(device) for matrix in source.matrices),
        act_format=pair.act_format,
        routing=nm.Routing("deepseek_v3", top_k=3, bias=torch.rand(4).to(device)),
        router=(torch.randn(4, HIDDEN) / 16).to(device, pair.dtype),
        **{name: bias.to(device) for name, bias in source.options.items()} | options,
    )
    config = next((name for name in layer.configs(tokens) if name.startswith("decode-")), None)
    return layer(source.tokens(tokens).to(device), config=config)


def summing_layer_call(device, pair):
    """On Hopper, the second GEMM makes the sum itself."""
    source = Layer("cpu", pair, experts=4, hidden=1056, intermediate=128, fast_sum=True)
    layer = source.moe.to(device)
    config = None
    if is_hopper(device):
        config = next(name for name in layer.configs(600) if name.endswith(("k1", "k1f")))
    return layer(source.tokens(600).to(device), source.logits(600).to(device), config=config)


def discarding_layer_call(device):
    """Its experts' outputs are large enough for the sum to discard them."""
    source = Layer("cpu", BF16, experts=4, hidden=1024, intermediate=64)
    return source.moe.to(device)(source.tokens(600).to(device), source.logits(600).to(device))


def flipping_layer_call(device, intermediate, tile):
    """Hopper flips these tiles. Whole groups of the intermediate are handed over as FP8."""
    source = Layer("cpu", FP8_BLOCK, experts=4, hidden=HIDDEN, intermediate=intermediate)
    layer = source.moe.to(device)
    config = f"t{tile}w2s2c1d4b1k1f+t{tile}w2s2c1d4b1k1f" if is_hopper(device) else None
    return layer(source.tokens(600).to(device), source.logits(600).to(device), config=config)


def grouped_layer_call(device, pair, draw, tokens, config=None, **options):
    """With weights that draw() gives wide groups. Hopper takes `config` for both GEMMs."""
    sizes = [(256, 448), (256, 448), (448, 256)]
    source = Layer(
        "cpu", pair, matrices=[draw(4, *size, device="cpu") for size in sizes], **options
    )
    x, logits = source.tokens(tokens).to(device), source.logits(tokens).to(device)
    config = f"{config}+{config}" if config and is_hopper(device) else None
    return source.moe.to(device)(x, logits, config=config)


def flipping_gemm_call(device, tile, side):
    x = random_tokens(140, HIDDEN, format="fp8_group", device="cpu").to(device)
    w = random_weights(INTERMEDIATE, HIDDEN, format="fp8_block", device="cpu", group_size=side)
    return nm.gemm(x, w.to(device), config=f"{tile}b1k1f" if is_hopper(device) else None)


def odd_layer_call(device):
    """With zeroed scratch: initcheck takes a row's last, short copy for one of 16 bytes."""
    source = Layer("cpu", BF16, experts=4, hidden=HIDDEN, intermediate=77)
    x, logits = source.tokens(19).to(device), source.logits(19).to(device)
    layer = source.moe.to(device)
    scratch = torch.zeros(layer.workspace_bytes(19), dtype=torch.uint8).to(device)
    return layer(x, logits, workspace=scratch)


def backward_call(device, pair, tokens, intermediate=INTERMEDIATE, **options):
    """The gradients of the tokens and of the logits, side by side."""
    source = Layer("cpu", pair, experts=4, hidden=HIDDEN, intermediate=intermediate, **options)
    x = source.tokens(tokens).to(device).requires_grad_()
    logits = source.logits(tokens).to(device).requires_grad_()
    y = source.moe.to(device)(x, logits)
    gradient = source.tokens(tokens).to(device)
    return torch.cat(torch.autograd.grad(y, (x, logits), gradient), 1)


def gemm_backward_call(device, format):
    x = random_tokens(19, HIDDEN, format="bf16", device="cpu").to(device).requires_grad_()
    w = nm.pack(random_weights(3, 77, HIDDEN, format=format, device="cpu").to(device))
    y = nm.gemm(x, w, activation="gelu")
    return torch.autograd.grad(y, x, torch.randn(y.shape).to(y))[0]


def gemm_call(device, pair, tokens, k, prepare=nm.pack, rows=None, **options):
    x = random_tokens(tokens, k, format=pair.tokens, device="cpu").to(device)
    w = random_weights(3, 160, k, format=pair.weights, device="cpu")
    if prepare is nm.layouts.compress:
        w = prepare(nm.layouts.prune(w))
        prepare = nm.pack
    w = prepare(w.to(device))
    if rows is None:
        return nm.gemm(x, w, **options)
    counts = torch.tensor(rows, dtype=torch.int32).to(device)
    route = torch.randint(-1, tokens + 1, (tokens,), dtype=torch.int32).to(device)
    return nm.grouped_gemm(x, w, counts, route=route, **options)


def quantize_call(device, format):
    return nm.quantize(
        uneven(2, 130, HIDDEN, device="cpu").bfloat16().to(device), format
    ).dequantize()


def unpack_call(device, format):
    w = random_weights(2, 40, HIDDEN, format=format, device="cpu").to(device)
    return nm.layouts.convert(nm.pack(w))


def route_call(device, experts):
    routing = nm.Routing("deepseek_v3", top_k=4, groups=4, top_groups=2)
    return nm.route(torch.randn(37, experts).to(device), routing)[1]


def sort_call(device, tokens):
    return nm.stages.sort(torch.randint(-1, 70, (tokens, 4)).to(device), 64).slot_to_row


def _families():
    found = {}

    def add(name, call, *arguments, **options):
        found[name] = lambda device: call(device, *arguments, **options)

    for pair in COMMON_PAIRS:
        for tokens in (1, 19, 300):
            add(f"layer {pair} {tokens}", layer_call, pair, tokens)
    for pair in (Pair("fp8", "fp8"), Pair("fp8_row", "mxfp4"), Pair("nvfp4", "nvfp4")):
        add(f"layer {pair}", layer_call, pair, 19)
    add("layer fp16", layer_call, Pair("fp16", "mxfp8"), 19)
    add(
        "layer calibrated",
        layer_call,
        Pair("fp8", "fp8"),
        19,
        input_scale=0.1,
        intermediate_scale=1.0,
    )
    for tokens in (1, 19, 300):
        add(f"layer given {tokens}", layer_call, NVFP4, tokens, given=True)
    add("layer shared", layer_call, NVFP4, 19, shared_experts=1, num_experts=9, expert_offset=2)
    add("layer small share", layer_call, Pair("fp8_row", "mxfp4"), 1100, num_experts=32)
    add("layer masked", layer_call, FP8_BLOCK, 36, masked=True)
    add("layer masked fp16", layer_call, Pair("fp16", "fp16"), 36, masked=True)
    for tokens in (1, 19, 300):
        add(f"whole layer {tokens}", whole_layer_call, Pair("fp16", "fp16"), tokens, torch.float32)
    add("whole layer quantised", whole_layer_call, FP8_BLOCK, 19, torch.bfloat16)
    for pair in (NVFP4, FP8_BLOCK):
        add(f"layer atomics {pair}", summing_layer_call, pair)
        add(f"layer decode {pair} 2", decoding_layer_call, pair, 2)
        add(f"layer decode {pair} 8", decoding_layer_call, pair, 8, max_sms=3)
    add("layer chained 1", layer_call, NVFP4, 1, batch_invariant=True)
    add("layer one SM", layer_call, BF16, 19, max_sms=1)
    add("layer handover", layer_call, NVFP4, 600, max_sms=3)
    add("layer quantised beside sorting", layer_call, Pair("fp8_row", "mxfp4"), 300)
    w4a8 = (Pair("fp8_row", "int4"), partial(random_weights, format="int4", group_size=128))
    by_groups = (Pair("fp8_group", "mxfp4"), partial(random_weights, format="mxfp4"))
    int8 = (Pair("bf16", "int8"), partial(random_weights, format="int8", group_size=32))
    for tokens in (1, 19, 300):
        add(f"layer zero points {tokens}", grouped_layer_call, INT4, random_int4, tokens)
    add(
        "layer rounded",
        grouped_layer_call,
        INT4,
        lambda *size, device: balanced(random_int4(*size, device=device)),
        100,
    )
    short_groups = partial(random_int4, group_size=32)
    add("layer decode zero points 32", grouped_layer_call, INT4, short_groups, 1)
    for pair, draw in (w4a8, int8):
        add(f"layer decode {pair}", grouped_layer_call, pair, draw, 1)
    for pair, draw in (w4a8, by_groups):
        wide = (pair, draw, 560, "t144w2s2c1d3b1k1")
        add(f"layer rescaled {pair}", grouped_layer_call, *wide, fast_accum=True)
        add(f"layer promoted {pair}", grouped_layer_call, *wide)
    for intermediate, tile in ((INTERMEDIATE, 128), (256, 128), (256, 152)):
        add(f"layer flipped {intermediate} {tile}", flipping_layer_call, intermediate, tile)
    add(
        "layer paired",
        grouped_layer_call,
        BF16,
        partial(random_weights, format="bf16"),
        600,
        "t160w2s2c1d4b1k1p",
    )
    add("layer odd", odd_layer_call)
    add("layer discarding", discarding_layer_call)
    for tile, side in (("t64w1s1c4d3", 128), ("t128w2s2c1d4", 32), ("t144w2s2c1d4", 64)):
        add(f"gemm flipped {tile}", flipping_gemm_call, tile, side)

    for tokens in (1, 300):
        add(f"backward {tokens}", backward_call, NVFP4, tokens)
    add("backward share", backward_call, FP8_BLOCK, 19, num_experts=9, expert_offset=2)
    add("backward odd", backward_call, BF16, 19, 72, scale_on_input=True, method="softmax")
    for format in ("int4", "fp8_row"):
        add(f"backward gemm {format}", gemm_backward_call, format)

    add("gemm long", gemm_call, NVFP4, 3, 8192)
    add("gemm ragged", gemm_call, BF16, 19, 203, rows=[5, -1, 2**31 - 1])
    add("gemm spare rows", gemm_call, FP8_BLOCK, 19, HIDDEN, rows=[5, 0, 3])
    add("gemm unpacked", gemm_call, NVFP4, 19, HIDDEN, lambda w: w)
    for tokens in (3, 80):
        add(f"gemm unpacked int4 {tokens}", gemm_call, INT4, tokens, HIDDEN, lambda w: w)
    block_major = partial(nm.layouts.convert, layout="block_major", shuffle=32)
    add("gemm block-major", gemm_call, BF16, 19, 256, block_major)
    tiled = partial(nm.layouts.convert, shuffle=32, scale_layout="128x4")
    add("gemm 128x4 scales", gemm_call, NVFP4, 19, 320, tiled)
    add("gemm sparse", gemm_call, BF16, 19, HIDDEN, nm.layouts.compress)
    for format in ("fp8_row", "fp8_group", "mxfp8"):
        add(f"gemm to {format}", gemm_call, NVFP4, 19, HIDDEN, out_format=format)

    for format in oracle.QUANTIZED_FORMATS:
        add(f"quantize {format}", quantize_call, format)
    for format in ("mxfp4", "nvfp4", "int4"):
        add(f"unpack {format}", unpack_call, format)
    for size in (16, 1024):
        add(f"route {size}", route_call, size)
    for tokens in (3, 5000):
        add(f"sort {tokens}", sort_call, tokens)
    return found


FAMILIES = _families()


def run(name, device):
    torch.manual_seed(0)
    return oracle.values(FAMILIES[name](device).to("cpu"))


def main(shard, shards, word=""):
    torch.set_num_threads(1)
    failures = 0
    for name in [name for name in FAMILIES if word in name][int(shard) :: int(shards)]:
        print(f"family: {name}", flush=True)
        try:
            # Coarse, as two backends may round an activation apart; other tests hold the bounds.
            assert_rows_close(run(name, "cuda"), run(name, "cpu"), 0.2)
        except (AssertionError, ValueError, RuntimeError) as error:
            print(f"FAILED {name}: {error}", flush=True)
            failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
