"""Times the benchmark's cells on whichever narrowmm Python finds, and compares two builds.

  python bench/compare.py time new.json
  PYTHONPATH=/path/to/other/build python bench/compare.py time old.json --usual-sum
  python bench/compare.py report new.json --against old.json

Both builds run this checkout's cells, by this checkout's method, and every result is checked.
Time them on one card. `narrowmm bench --load` reads the files too.
"""

import argparse
import importlib.util
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

# The benchmark of this checkout, under a name of its own: the other build has its own copy.
_FOLDER = Path(__file__).resolve().parents[1] / "python" / "narrowmm" / "_bench"
_SPEC = importlib.util.spec_from_file_location("benchmark", _FOLDER / "__init__.py")
sys.modules["benchmark"] = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(sys.modules["benchmark"])

from benchmark import report, runner  # noqa: E402
from benchmark.cells import SETS, Cell, select  # noqa: E402
from benchmark.results import Result, Run  # noqa: E402

TIE = 1.04
Belongs = Callable[[Result], bool]


def cells_of(sets: str, *tokens: int, where: Belongs = lambda result: True) -> Belongs:
    return lambda r: r.set in sets.split() and (not tokens or r.tokens in tokens) and where(r)


NARROW = {cell.shape.name for cell in select(kinds=["moe"]) if cell.shape.intermediate <= 256}
LAYERS = "moe recent"

# A label, the cells, whose time is set against ours, how the ratios are summed up, and the goal.
MEAN = statistics.geometric_mean
GOALS = (
    ("layers, 1 token", cells_of(LAYERS, 1), "other", MEAN, 1.17),
    ("routed, 1 token", cells_of("routed", 1), "other", MEAN, 1.30),
    ("routed, 8 and 64 tokens", cells_of("routed", 8, 64), "other", MEAN, 1.03),
    ("layers and few, 2 to 8 tokens", cells_of(f"{LAYERS} few", 2, 4, 8), "other", MEAN, 1.08),
    (
        "layers of width 256 or less, 512 and 4096 tokens",
        cells_of(LAYERS, 512, 4096, where=lambda r: r.workload in NARROW),
        "other", MEAN, 1.07,
    ),
    ("fast_sum", cells_of("fast_sum"), "other", MEAN, 1.18),
    ("layers, 4096 tokens", cells_of(LAYERS, 4096), "other", MEAN, 1.10),
    ("skewed and hot, 4096 tokens", cells_of("skewed hot", 4096), "other", MEAN, 1.12),
    ("the worst of those, against even routing", cells_of("skewed hot", 4096), "even", min, 0.80),
    (
        "between, 4-bit, 24 to 64 rows",
        cells_of("between", 24, 32, 64, where=lambda r: "_w4" in r.recipe),
        "other", MEAN, 1.20,
    ),
    (
        "gemm, block FP8, against the best peer",
        cells_of("gemm", where=lambda r: r.recipe == "fp8_block"),
        "peer", MEAN, 0.97,
    ),
    (
        "gemm, 8 and 16 bits, against the best peer",
        cells_of("gemm", where=lambda r: "_w4" not in r.recipe),
        "peer", MEAN, 0.99,
    ),
    ("layers, against the best peer", cells_of(LAYERS), "peer", MEAN, 1.22),
    ("the worst of those", cells_of(LAYERS), "peer", min, 0.96),
)  # fmt: skip


def compile_cells(cells: Sequence[Cell]) -> None:
    """Fills the kernel cache on disk for an H100, from tensors that have only shapes."""
    problems = {c.shape: c.recipe for c in cells}
    problems = {shape: runner.build(shape, recipe, "meta") for shape, recipe in problems.items()}
    if cells[0].shape.kind == "moe":
        # A layer compiles for all smaller token counts too, on threads of its own.
        cells = {(c.shape, c.traffic == "routed"): c for c in sorted(cells, key=lambda c: c.tokens)}
        for cell in cells.values():
            problems[cell.shape].compile(cell.tokens, cell.traffic)
    else:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda cell: problems[cell.shape].compile(cell.tokens), cells))


def compile_ahead(cells: Sequence[Cell], processes: int) -> None:
    """Cells of one recipe have many kernels in common, so one process takes them all."""
    groups: dict[object, list[Cell]] = {}
    for cell in cells:
        groups.setdefault((cell.shape.kind, cell.recipe), []).append(cell)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        jobs = {key: pool.submit(compile_cells, group) for key, group in groups.items()}
    for key, job in jobs.items():
        if error := job.exception():  # timing meets it again, and fails only the cells concerned
            print(f"compiling {key}: {error}", file=sys.stderr)


def time_cells(arguments: argparse.Namespace) -> int:
    cells = select(
        sets=arguments.set,
        workloads=arguments.workload,
        recipes=arguments.recipe,
        tokens=arguments.tokens,
    )
    if not cells:
        raise SystemExit("no cell matches --set, --workload, --recipe and --tokens together")
    if arguments.usual_sum:
        cells = [replace(cell, recipe=replace(cell.recipe, variant="")) for cell in cells]
    start = time.monotonic()
    if arguments.processes:
        compile_ahead(cells, arguments.processes)
        print(f"compiled in {time.monotonic() - start:.0f} s", flush=True)
    if arguments.json is None:
        return 0
    run = Run.start("cuda")
    for result in runner.run(cells, runner.Settings(host_times=False)):
        run.results.append(result)
        run.save(arguments.json)
        if result.failure:
            print(*report.lines(result), sep="\n", flush=True)
    print(f"{report.title(run)}: {len(cells)} cells in {time.monotonic() - start:.0f} s")
    return int(any(result.failure for result in run.results))


def comparison(new: Sequence[Result], old: Sequence[Result]) -> Iterator[str]:
    """Every ratio is another time over ours, so above 1 we are faster."""
    ours, other = ({r.key: r for r in results if not r.failure} for results in (new, old))
    for *cell, variant in ours:
        if variant and (*cell, "") in other:
            other.setdefault((*cell, variant), other[*cell, ""])

    def ratios(belongs: Belongs, against: str = "other") -> list[float]:
        found = []
        for key, result in ours.items():
            rival = ours.get((*key[:3], "", "")) if against == "even" else other.get(key)
            theirs = result.peer_us if against == "peer" else rival and rival.us
            if belongs(result) and theirs:
                found.append(theirs / result.us)
        return found

    yield " ratio  goal"
    for label, belongs, against, sum_up, goal in GOALS:
        if values := ratios(belongs, against):
            verdict = "met" if sum_up(values) >= goal else "SHORT"
            yield f"{sum_up(values):6.3f}  {goal:.2f}  {verdict:5}  {label} ({len(values)})"
    yield "\nThe other build's time over ours, by set and token count:"
    for name in SETS:
        if values := ratios(cells_of(name)):
            counts = sorted({r.tokens for key, r in ours.items() if r.set == name and key in other})
            means = (f"{count}: {MEAN(ratios(cells_of(name, count))):.3f}" for count in counts)
            yield f"{MEAN(values):6.3f}  {name:8} {'  '.join(means)}"
    yield "\nCells that are slower by more than a tie:"
    for key, result in ours.items():
        if key in other and result.us > TIE * other[key].us:
            before = other[key]
            yield (
                f"{before.us / result.us:6.3f}  {result.set} {result.workload} {result.recipe} "
                f"{result.tokens}: {before.us:.1f} -> {result.us:.1f} us, "
                f"{before.config} -> {result.config}"
            )
    for build, results in (("this", new), ("the other", old)):
        for result in results:
            if result.failure:
                yield f"FAILED in {build} build, and left out: {result.key}: {result.failure[:200]}"


def print_report(arguments: argparse.Namespace) -> int:
    new, old = ([Run.load(path) for path in paths] for paths in (arguments.json, arguments.against))
    if len(cards := {run.card for run in new + old}) > 1:
        raise SystemExit(f"the runs are from different cards: {', '.join(sorted(cards))}")
    print(*comparison(report.merge(new), report.merge(old)), *report.notes(new), sep="\n")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("time", help="compile, time and check cells")
    command.set_defaults(run=time_cells)
    add = command.add_argument
    add("json", type=Path, nargs="?", help="for the results; without it, only compile (no GPU)")
    add("--set", nargs="+", choices=SETS, default=())
    add("--workload", nargs="+", default=())
    add("--recipe", nargs="+", default=())
    add("--tokens", nargs="+", type=int, default=())
    add("--usual-sum", action="store_true", help="for a build without the option fast_sum")
    add("--processes", type=int, default=16, help="that compile ahead; 0 if the cache is full")
    command = commands.add_parser("report", help="compare each cell's median runs")
    command.set_defaults(run=print_report)
    command.add_argument("json", type=Path, nargs="+", help="runs of this build")
    command.add_argument("--against", type=Path, nargs="+", required=True, help="of the other")
    arguments = parser.parse_args()
    return arguments.run(arguments)


if __name__ == "__main__":
    sys.exit(main())
