"""What the benchmarks of serving engines time, and the table and plot of their results.

Each run is a file MODEL.BACKEND.json, with the milliseconds of each of CELLS, and "engine",
"device", "start_s" and "logprobs".
"""

import json
import statistics
import sys
from collections.abc import Collection
from pathlib import Path

DEFAULT, OURS = "default", "narrowmm"
BATCHES = (1, 8, 64)
CELLS = (*(f"decode {batch}" for batch in BATCHES), "prefill")


def report(folder: Path, picture: Path | None = None, models: Collection[str] = ()) -> None:
    """Of all models in the folder, unless some are named."""
    runs = {
        tuple(file.stem.split(".", 1)): json.loads(file.read_text())
        for file in sorted(folder.glob("*.*.json"))
    }
    gains: dict[str, list[float]] = {}
    print(f"| model | backend | {' | '.join(CELLS)} | start, s | log-probabilities differ by |")
    print("|---" * (len(CELLS) + 4) + "|")
    for (model, backend), run in runs.items():
        base = runs.get((model, DEFAULT))
        if backend == DEFAULT or base is None or (models and model not in models):
            continue
        if (base["device"], base["engine"]) != (run["device"], run["engine"]):
            sys.exit(f"{model} ran on different devices or versions; time it again")
        cells = [f"{base[c]:.2f} → {run[c]:.2f} ms, {base[c] / run[c]:.2f}" for c in CELLS]
        cells.append(f"{base['start_s']:.0f} → {run['start_s']:.0f}")
        pairs = zip(base["logprobs"], run["logprobs"], strict=True)
        cells.append(f"{statistics.mean(abs(first - second) for first, second in pairs):.4f}")
        print(f"| {model} | {backend} | {' | '.join(cells)} |")
        if backend == OURS:
            gains[model] = [base[cell] / run[cell] for cell in CELLS]
            title = f"{run['engine']} on {run['device']}"
    if not gains:
        sys.exit(f"{folder} has no model with both its runs")
    for cell, column in zip(CELLS, zip(*gains.values(), strict=True), strict=True):
        mean = statistics.geometric_mean(column)
        print(f"{title}, {cell}: geometric mean {mean:.2f}, least {min(column):.2f}")
    if picture:
        plot(gains, title, picture)


def plot(gains: dict[str, list[float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(9, 3.5), layout="constrained").subplots()
    width = 0.8 / len(gains)
    for place, (model, row) in enumerate(gains.items()):
        lefts = [cell - 0.4 + place * width for cell in range(len(CELLS))]
        axes.bar_label(axes.bar(lefts, row, width, align="edge", label=model), fmt="%.2f", size=7)
    axes.axhline(1, color="gray", linestyle="--", linewidth=1)
    axes.set_xticks(range(len(CELLS)), CELLS)
    axes.set(title=title, ylabel="the default's time over narrowmm's")
    axes.figure.legend(loc="outside right center")
    axes.figure.savefig(path, dpi=130)
