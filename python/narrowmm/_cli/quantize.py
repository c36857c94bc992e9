"""Quantise a model's experts, and save it in the compressed-tensors layout.

Reads one expert at a time and holds one shard in memory, so the model may be of any size. All
other tensors, the config and the tokenizer are copied. If it fails or is interrupted, OUT is left
as it was.
"""

import argparse
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from narrowmm._checkpoint.block import Block
from narrowmm._checkpoint.reader import Reader
from narrowmm._checkpoint.writing.experts import read_quantized
from narrowmm._checkpoint.writing.folder import staged
from narrowmm._checkpoint.writing.writer import TOKENIZER_FILES, Writer, size_in_bytes
from narrowmm._native.formats import QUANTIZED
from narrowmm._tensor.precision import Precision


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hub name, in 16 bits")
    parser.add_argument("out", metavar="OUT", help="the folder to write")
    parser.add_argument("--format", required=True, choices=QUANTIZED, help="of the experts")
    parser.add_argument("--group-size", type=int, help="for formats that take one")
    parser.add_argument(
        "--skip",
        type=int,
        nargs="+",
        default=[],
        metavar="LAYER",
        help="layers to leave in 16 bits",
    )
    parser.add_argument(
        "--no-search",
        dest="search",
        action="store_false",
        help="round to nearest, without seeking each block's best scale",
    )
    parser.add_argument("--max-shard-size", default="1GB", metavar="SIZE", help="(default: 1GB)")
    parser.add_argument("--device", help="that quantises (default: the GPU, if there is one)")
    parser.add_argument("--revision", help="a Hub branch, tag or commit")


def run(arguments: argparse.Namespace) -> int:
    precision = Precision(
        arguments.format, group_size=arguments.group_size, search=arguments.search
    )
    precision.check("options", "--format")
    shard_bytes = size_in_bytes("--max-shard-size", arguments.max_shard_size)
    source, out = Path(arguments.model).expanduser(), Path(arguments.out).expanduser()
    if source.exists() and out.exists() and out.samefile(source):
        raise ValueError(
            f"OUT is {out}, the model's own folder, whose 16-bit weights would be lost"
        )
    options = {"device": arguments.device, "revision": arguments.revision}
    reader = Reader.open(arguments.model, function="MODEL", **options)
    reader.precision = precision
    files, blocks = reader.files, _blocks(reader, arguments.skip)
    experts = {name for block in blocks for name in block.expert_tensors}
    others = [name for name in files.names if name not in experts]
    steps = len(others) + sum(block.model.experts for block in blocks)
    with staged(out) as folder, Progress(console=Console(stderr=True)) as progress:
        task, writer = progress.add_task("Quantising", total=steps), Writer(folder, shard_bytes)
        # These go first, so that a failure to fetch one costs no work.
        writer.copy_files(files, [*TOKENIZER_FILES, "generation_config.json", "LICENSE"])
        writer.copy_files(files, files.code_files())
        for block in blocks:
            down = block.routed(range(1))[0]["down"].stored.module.stem
            quantized = read_quantized(block, precision, reader.device, "--format")
            for index, parts in enumerate(quantized):
                writer.add_expert(down, index, parts, precision.activations(precision.weights))
                progress.advance(task)
        for name in others:
            writer.add(name, files.copy(files.view(name)))
            progress.advance(task)
        for name, shard in files.unlisted.items():
            raise ValueError(f"{files.source}/{shard}: tensor {name} is not in the index")
        writer.finish(reader.settings.whole)
    print(f"Saved {out}, with the experts of {len(blocks)} layers in {precision.weights}.")
    return 0


def _blocks(reader: Reader, skip: list[int]) -> list[Block]:
    """The blocks to quantise, checked before anything is written."""
    files, layers = reader.files, reader.moe_layers
    if "quantization_config" in reader.settings.values or files.find("hf_quant_config.json"):
        raise ValueError(f"{files.source} is already quantised, expected a model in 16 bits")
    if files.find("adapter_config.json"):
        files.refuse_adapter("belongs to this model")
    if not set(skip) < set(layers):
        raise ValueError(f"--skip is {skip}, expected some but not all of the MoE layers {layers}")
    blocks = [reader.block(layer) for layer in layers if layer not in skip]
    # A layer of one expert shows whether narrowmm can run these sizes in this format.
    reader.routed(blocks[0], ep=(0, blocks[0].model.experts))
    return blocks
