"""Fits what the decode kernels save against the GEMMs, for src/cuda/plan/layer/decode.cpp.

  python bench/fit_decode.py

It times both ways on the benchmark's layers at 1 to 8 tokens, and prints the constants.
"""

import math
from collections.abc import Iterator, Sequence

import torch

from narrowmm._bench import MoeShape, Recipe, Replay, build
from narrowmm._bench.cells import select

NAMES = ("kLaunches", "kManyTokens", "kRowUnit", "kPacked16Unit", "kPacked8Unit")
TILE_ROWS, GROUP_SLOTS = 8, 4

# A layer, its token count, and the GEMMs' time and the decode kernels', in microseconds.
Timing = tuple[MoeShape, Recipe, int, float, float]


def terms(shape: MoeShape, recipe: Recipe, tokens: int, sms: int) -> list[float]:
    """What each constant is multiplied by."""
    experts = shape.local_experts * (1 - (1 - shape.top_k / shape.experts) ** tokens)
    steps = math.ceil(shape.hidden / (128 if recipe.weights in ("bf16", "fp16") else 256))
    units = experts * 3 * shape.intermediate / TILE_ROWS * steps / sms
    kind = 0 if "_w4" not in recipe.name else 2 if recipe.act_format else 1
    return [1, -(tokens > GROUP_SLOTS), *(-units * (i == kind) for i in range(3))]


def fit(timings: Sequence[Timing], sms: int) -> dict[str, float]:
    rows = torch.tensor([terms(*timing[:3], sms) for timing in timings])
    chain, decode = torch.tensor([timing[3:] for timing in timings]).T[..., None]
    constants = torch.linalg.lstsq(rows, chain - decode).solution
    return dict(zip(NAMES, constants.flatten().tolist(), strict=True))


def measure() -> Iterator[Timing]:
    for shape, recipe in dict.fromkeys((c.shape, c.recipe) for c in select(sets=["moe", "recent"])):
        problem = build(shape, recipe, "cuda")
        for tokens in (1, 2, 4, 8):
            case = problem.case(tokens)
            best = {name.startswith("decode-"): name for name in reversed(case.configs())}
            if len(best) == 2:
                chain, decode = (Replay(case.calls(best[way])).time_us() for way in (False, True))
                yield shape, recipe, tokens, chain, decode


if __name__ == "__main__":
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    for name, value in fit(list(measure()), sms).items():
        print(f"constexpr double {name} = {value:.2g};")
