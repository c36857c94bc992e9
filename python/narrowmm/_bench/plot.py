"""One panel per workload: the recorded peer's time over ours, against the token count."""

import math
from collections.abc import Sequence
from pathlib import Path

from .results import Result

_PANELS_PER_ROW = 3


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ValueError("--plot needs matplotlib: pip install 'narrowmm[plot]'") from error

    curves: dict[str, dict[str, dict[int, float]]] = {}
    for result in results:
        if result.peer_us and result.us and not result.failure and not result.variant:
            panel = curves.setdefault(f"{result.workload} ({result.kind})", {})
            panel.setdefault(result.recipe, {})[result.tokens] = result.peer_us / result.us
    if not curves:
        raise ValueError("--plot needs cells of cells.tsv that ran on a GPU; there are none")

    recipes = sorted({recipe for panel in curves.values() for recipe in panel})
    columns = min(len(curves), _PANELS_PER_ROW)
    rows = math.ceil(len(curves) / columns)
    figure = Figure(figsize=(max(7, 3.6 * columns), 2.5 * rows + 0.6), layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).flatten()
    for axes, (workload, panel) in zip(panels, curves.items(), strict=False):
        for recipe, curve in panel.items():
            color = f"C{recipes.index(recipe)}"
            axes.plot(*zip(*sorted(curve.items()), strict=True), "o-", color=color, label=recipe)
        tokens = sorted({count for curve in panel.values() for count in curve})
        axes.axhline(1, color="gray", linestyle="--", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.set_xticks(tokens, [str(count) for count in tokens])
        axes.set_title(workload, fontsize=10)
        axes.grid(alpha=0.25)
        axes.legend(fontsize=8, frameon=False)
    for axes in panels[len(curves) :]:
        axes.set_visible(False)
    figure.suptitle(title, fontsize=9)
    figure.supxlabel("tokens", fontsize=10)
    figure.supylabel("fastest other library's time / ours", fontsize=10)
    figure.savefig(path, dpi=110)
