"""The benchmark behind `narrowmm bench`. To time one cell under each of its configs:

cell = select(workloads=["llama8b-o"], recipes=["bf16"], tokens=[16])[0]
case = build(cell.shape, cell.recipe).case(cell.tokens)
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
