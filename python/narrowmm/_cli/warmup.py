"""Compile a model's kernels ahead of time; needs no GPU.

Reads config.json and the tensors' names, types and shapes, but no weights. Fills the kernel cache
for an H100 with what MoE.from_checkpoint and narrowmm.distributed will run, on every rank.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import track

from narrowmm._checkpoint.headers import Headers
from narrowmm._checkpoint.reader import Reader
from narrowmm._layers.moe import MoE
from narrowmm._layers.shards import Parallel, expert_shard, intermediate_shard
from narrowmm._native.checks import check_int
from narrowmm._tensor.packing import compile_packing
from narrowmm._tensor.precision import AUTO, SIXTEEN_BIT, Precision

Item = TypeVar("Item")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hub name")
    parser.add_argument("--max-tokens", type=int, default=8192, help="in a call (default: 8192)")
    parser.add_argument("--tp", type=int, default=1, help="tensor-parallel size (default: 1)")
    parser.add_argument("--ep", type=int, default=1, help="expert-parallel size (default: 1)")
    parser.add_argument("--quantize", metavar="FORMAT", help="as in from_checkpoint")
    parser.add_argument("--group-size", type=int, help="for --quantize int4")
    parser.add_argument("--act-format", default=AUTO, metavar="FORMAT", help="or none, or auto")
    parser.add_argument("--dtype", choices=SIXTEEN_BIT, help="of the tokens (default: the model's)")
    parser.add_argument("--revision", help="a Hub branch, tag or commit")


def run(arguments: argparse.Namespace) -> int:
    for name in ("max_tokens", "tp", "ep"):
        check_int("options", "--" + name.replace("_", "-"), getattr(arguments, name), 1)
    act_format = None if arguments.act_format == "none" else arguments.act_format
    precision = Precision(arguments.quantize, act_format, arguments.group_size)
    files = Headers(arguments.model, arguments.revision)
    reader = Reader(files, precision.check("options", "--quantize"), "meta", "options")
    started = time.perf_counter()
    layers = _distinct(reader.moe_layers, lambda layer: _formats(reader, layer))
    shares = list(itertools.product(layers, _ranks(reader, arguments.ep, arguments.tp)))
    console = Console(stderr=True)
    for layer, (ep, tp) in track(shares, "Compiling", console=console, transient=True):
        _warm(reader, layer, ep, tp, arguments.max_tokens, SIXTEEN_BIT.get(arguments.dtype))
    print(
        f"{arguments.model}: kernels for up to {arguments.max_tokens} tokens at tp={arguments.tp}, "
        f"ep={arguments.ep} are in the cache ({time.perf_counter() - started:.1f} s)"
    )
    return 0


def _distinct(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[Item]:
    return list({key(item): item for item in items}.values())


def _formats(reader: Reader, layer: int) -> Hashable:
    """Layers may differ in their formula, and each module has a scheme of its own."""
    block = reader.block(layer)
    experts = block.routed(range(1)) + ([block.shared()] if block.model.shared_width else [])
    matrices = [part.stored for expert in experts for part in expert.values()]
    matrices += block.latents()
    kinds = [(each.kind, each.module.declared.quantizes_tokens) for each in matrices]
    return repr(block.model), *kinds


def _ranks(reader: Reader, ep: int, tp: int) -> Iterator[tuple[Parallel, Parallel]]:
    """One of each kind: shares differ in size, in where they cut a block, and by being first."""

    def by_experts(rank: int) -> Hashable:
        return len(expert_shard(reader.model.experts, rank, ep)), rank == 0

    def by_width(rank: int) -> Hashable:
        widths = filter(None, (reader.model.intermediate, reader.model.shared_width))
        cuts = [intermediate_shard(width, rank, tp) for width in widths]
        return *((len(cut), cut.start % 128) for cut in cuts), rank == 0

    for pair in itertools.product(_distinct(range(ep), by_experts), _distinct(range(tp), by_width)):
        yield (pair[0], ep), (pair[1], tp)


def _warm(
    reader: Reader, index: int, ep: Parallel, tp: Parallel, tokens: int, dtype: torch.dtype | None
) -> None:
    block = reader.block(index)
    options = reader.routing(block)
    if dtype is None and options["router"].dtype == torch.float16:
        dtype = torch.float16
    layer = reader.layer(index, ep, tp)
    for part in layer.modules():
        for weights in part.weights() if isinstance(part, MoE) else ():
            if weights is not None:
                compile_packing(weights)
    layer.warmup(tokens, dtype=dtype)
    if ep[1] * tp[1] > 1:
        layer.warmup(tokens, dtype=dtype, out_dtype=torch.float32)
    if tp[1] > 1:
        return
    # ExpertParallel and transformers' models run the routed experts apart from all else.
    kept = {name: options[name] for name in ("routing", "expert_scale") if name in options}
    routed = reader.routed(block, ep, **kept)
    routed.warmup(tokens * ep[1], dtype=dtype)
    if ep[1] > 1 and dtype == torch.float16:
        routed.warmup(tokens * ep[1], dtype=dtype, out_dtype=torch.float32)
    if ep[1] > 1 and block.model.shared_width:
        reader.expert_share(index, ep).warmup(tokens, dtype=dtype)
