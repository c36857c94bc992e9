"""Time every valid config on this GPU, and keep the winners.

Later calls with the same formats and shapes, and a token count in the same bucket, use them.

  narrowmm tune --model Qwen/Qwen3-30B-A3B-FP8 --layer 0 --tokens 1,8,64
  narrowmm tune --moe 128,8,2048,768 --recipe nvfp4_w4a16
  narrowmm tune --gemm 4096,4096 --recipe bf16,fp8_block --tokens 16 --file h100.json
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from narrowmm._layers.moe import MoE
from narrowmm._native.library import extension
from narrowmm._native.tuning import TuningResult, autotune

from .._bench import runner
from .._bench.cells import RECIPES, GemmShape, MoeShape
from .bench import _counts, _names, _own_shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--model", help="a checkpoint's folder or Hub name")
    add("--moe", type=_counts, metavar="E,TOP_K,H,I", help="a SwiGLU layer of random weights")
    add("--gemm", type=_counts, metavar="N,K", help="a dense GEMM of random weights")
    add = parser.add_argument
    add("--layer", type=int, help="for --model: the index of one of its MoE layers")
    add("--recipe", type=_names(list(RECIPES)), help=f"for the others: {', '.join(RECIPES)}")
    add("--tokens", type=_counts, default=[1, 8, 64, 512, 4096], help="default: 1,8,64,512,4096")
    add("--file", type=Path, help="default: NARROWMM_TUNING_FILE, or the cache's tuning.json")
    parser.set_defaults(kind=None, set=None, workload=None)


def _model_calls(arguments: argparse.Namespace) -> Iterator[Callable[[], object]]:
    layer = MoE.from_checkpoint(arguments.model, layer=arguments.layer, device="cuda")
    for tokens in arguments.tokens:
        x = torch.randn(tokens, layer.hidden_size, device="cuda", dtype=layer._token_dtype(None))
        yield partial(layer, x)


def _shape_calls(
    shape: MoeShape | GemmShape, arguments: argparse.Namespace
) -> Iterator[Callable[[], object]]:
    for name in arguments.recipe:
        problem = runner.build(shape, RECIPES[name])
        for tokens in arguments.tokens:
            yield problem.case(tokens).calls()[0]


def _describe(result: TuningResult) -> str:
    return (
        f"{result.problem}\n  {result.config}: {result.microseconds:.1f} us; "
        f"the default took {result.default_microseconds:.1f} us"
    )


def run(arguments: argparse.Namespace) -> int:
    shape = _own_shape(arguments)
    if (arguments.layer is None) != (arguments.model is None):
        raise ValueError("--model and --layer go together")
    if (arguments.recipe is None) != (shape is None):
        raise ValueError("--moe and --gemm need a --recipe, and --model takes none")
    if not torch.cuda.is_available():
        raise ValueError("tuning needs a GPU, and PyTorch finds none; see `narrowmm info`")
    for call in _model_calls(arguments) if shape is None else _shape_calls(shape, arguments):
        with autotune(file=arguments.file) as results:
            call()
        print(*map(_describe, results), sep="\n", flush=True)
    print(f"The tuning file is {extension.get_tuning_file() or 'not set, so nothing was saved'}.")
    return 0
