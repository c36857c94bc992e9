"""The benchmark behind `narrowmm bench`.

It uses only narrowmm's public names, so bench/compare.py can run it on another build too.
To time one cell under each of its configs:

cell = select(workloads=["llama8b-o"], recipes=["bf16"], tokens=[16])[0]
case = build(cell.shape, cell.recipe).case(cell.tokens, cell.traffic)
for config in case.configs():
    replay = Replay(case.calls(config))
    print(config, replay.time_us(), case.check(replay.output), replay.kernels())
"""

from .cells import RECIPES, Cell, GemmShape, MoeShape, Recipe, select, shapes
from .runner import Settings, build, measure, run
from .timing import Replay

__all__ = [
    "RECIPES",
    "Cell",
    "GemmShape",
    "MoeShape",
    "Recipe",
    "Replay",
    "Settings",
    "build",
    "measure",
    "run",
    "select",
    "shapes",
]
