"""Time layers and GEMMs, and check their results.

With a GPU and no options, runs every cell of the built-in table; with no GPU, one small layer.

  narrowmm bench --kind moe --tokens 1,64 --json run.json
  narrowmm bench --set routed,hot --workload gpt-oss-120b
  narrowmm bench --moe 64,6,2048,1408 --recipe nvfp4_w4a16 --tokens 3,200
  narrowmm bench --load run.json --plot speed.png --markdown speed.md
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress

from .._bench import cells, report, runner
from .._bench.cells import RECIPES, SETS, Cell, GemmShape, MoeShape
from .._bench.peers import humming
from .._bench.plot import plot
from .._bench.results import Run

_SMALL_LAYER = MoeShape("small", 8, 8, 2, 512, 256)
_DEFAULT_RECIPES = ("bf16", "fp8_block", "nvfp4_w4a16")


def _counts(text: str) -> list[int]:
    parts = text.split(",")
    if not all(part.strip().isdecimal() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(f"got {text!r}, expected positive integers and commas")
    return [int(part) for part in parts]


def _names(known: list[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        for name in text.split(","):
            if name not in known:
                raise argparse.ArgumentTypeError(f"got {name!r}, expected {', '.join(known)}")
        return text.split(",")

    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("cells (lists take commas)").add_argument
    add("--kind", type=_names(["moe", "gemm"]), default=[], help="moe or gemm")
    for flag, known in (("--set", SETS), ("--workload", cells.shapes()), ("--recipe", RECIPES)):
        add(flag, type=_names(list(known)), default=[], help=", ".join(known))
    add("--tokens", type=_counts, default=[], help="any counts; some have recorded peers")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--moe", type=_counts, metavar="E,TOP_K,H,I", help="a layer of your own")
    add("--gemm", type=_counts, metavar="N,K", help="a dense GEMM of your own")
    add("--formats", action="store_true", help="every recipe, and unpacked and sparse weights")
    add("--load", type=Path, nargs="+", metavar="JSON", help="report on saved runs, timing nothing")

    add = parser.add_argument_group("measuring").add_argument
    add("--device", choices=["cpu", "cuda"], help="default: the GPU if there is one")
    add(
        "--peers",
        action=argparse.BooleanOptionalAction,
        help="time Humming too, if installed, or no peer at all; by default, PyTorch alone",
    )
    add("--batch-invariant", action="store_true", help="also time each cell with that option")
    add("--kernels", action="store_true", help="list each kernel's start and duration")
    add("--config", help="force this kernel config")

    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, help="save the results, with the card and commit")
    add("--markdown", type=Path, help="write the summary and every cell as tables")
    add("--plot", type=Path, help="draw the speed against the recorded peers (.png, .svg)")


def _own_shape(arguments: argparse.Namespace) -> MoeShape | GemmShape | None:
    sizes = arguments.moe or arguments.gemm
    if sizes is None:
        return None
    flag, expected = ("--moe", "E,TOP_K,H,I") if arguments.moe else ("--gemm", "N,K")
    if len(sizes) != len(expected.split(",")):
        raise ValueError(f"{flag} has {len(sizes)} numbers, expected {expected}")
    if arguments.kind or arguments.workload or arguments.set:
        raise ValueError(f"{flag} gives the shape, so --kind, --set and --workload have no effect")
    name = "x".join(map(str, sizes))
    return MoeShape(name, sizes[0], *sizes) if arguments.moe else GemmShape(name, *sizes)


def _table_cells(arguments: argparse.Namespace) -> list[Cell]:
    """The table's cells that match, and cells without peers for other recipes and token counts."""
    table = cells.format_cells() if arguments.formats else cells.table_cells()
    known = {(cell.shape, cell.recipe, cell.tokens, cell.traffic): cell for cell in table}
    table = cells.select(
        table, sets=arguments.set, kinds=arguments.kind, workloads=arguments.workload
    )
    chosen = cells.select(table, recipes=arguments.recipe)
    if not arguments.formats:
        others = [name for name in arguments.recipe if not cells.select(chosen, recipes=[name])]
        chosen += [replace(cell, recipe=RECIPES[name]) for name in others for cell in table]
    keys = dict.fromkeys(
        (cell.shape, cell.recipe, tokens, cell.traffic)
        for cell in chosen
        for tokens in arguments.tokens or [cell.tokens]
    )
    # Cells that the table lacks have even traffic and the usual sum, unless --set asks otherwise.
    usual = {key for key in keys if not key[-1] and key[1].variant != "fast_sum"}
    wanted = (key for key in keys if key in known or key in usual or arguments.set)
    return [known.get(key) or Cell(*key) for key in wanted]


def _choose_cells(arguments: argparse.Namespace, device: str) -> list[Cell]:
    shape = _own_shape(arguments)
    from_table = arguments.workload or arguments.set or arguments.formats
    if shape is None and device == "cpu" and not from_table:
        shape = GemmShape("small", 1024, 1024) if arguments.kind == ["gemm"] else _SMALL_LAYER
    if shape is None:
        chosen = _table_cells(arguments)
    else:
        counts = arguments.tokens or ((1, 16) if device == "cpu" else (1, 8, 64, 512, 4096))
        recipes = arguments.recipe or _DEFAULT_RECIPES
        chosen = [Cell(shape, RECIPES[name], tokens) for name in recipes for tokens in counts]
    if not chosen:
        raise ValueError("no cell matches --kind, --set, --workload and --recipe together")
    if arguments.batch_invariant:
        chosen += [c.with_variant("batch_invariant") for c in chosen if not c.recipe.variant]
    return list(dict.fromkeys(chosen))


def _measure(arguments: argparse.Namespace, console: Console) -> Run:
    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but PyTorch finds no GPU; see `narrowmm info`")
    if device == "cpu" and arguments.kernels:
        raise ValueError("--kernels needs a GPU")
    chosen = _choose_cells(arguments, device)
    peers = [] if arguments.peers is False else ["torch"]
    if arguments.peers and device == "cuda":
        if humming.is_installed():
            peers.append("humming")
        else:
            console.print("Humming is not timed: pip install 'narrowmm[peers]'")
    settings = runner.Settings(device, peers, arguments.kernels, arguments.config)

    run = Run.start(device)
    console.print(report.title(run), report.header(), sep="\n")
    # The bar is drawn between cells only: a drawing thread would disturb the host times.
    with Progress(console=console, transient=True, auto_refresh=False) as progress:
        task = progress.add_task("compiling", total=len(chosen))
        for result in runner.run(chosen, settings):
            run.results.append(result)
            console.print(*report.lines(result), sep="\n")
            progress.update(task, advance=1, description="timing", refresh=True)
            if arguments.json:
                run.save(arguments.json)
    return run


def run(arguments: argparse.Namespace) -> int:
    for path in (arguments.json, arguments.markdown, arguments.plot):
        if path and not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: {path.parent} is not a folder")
    if arguments.load and arguments.json:
        raise ValueError("--json saves a new run, so it has no effect with --load")
    console = Console(markup=False, highlight=False, soft_wrap=True)
    runs = [Run.load(path) for path in arguments.load or ()] or [_measure(arguments, console)]
    if len(cards := {run.card for run in runs}) > 1:
        raise ValueError(f"--load has runs from different cards: {', '.join(sorted(cards))}")

    results = report.merge(runs)
    if arguments.load:
        table = (line for result in results for line in report.lines(result))
        console.print(report.title(runs[0]), report.header(), *table, sep="\n")
    rows = (f"{figure:>10}  {label}" for label, figure in report.summary(runs))
    console.print("", *rows, *report.notes(runs), sep="\n")
    if arguments.markdown:
        arguments.markdown.write_text(report.markdown(runs), encoding="utf-8")
    if arguments.plot:
        plot(results, report.title(runs[0], with_commit=False), arguments.plot)
    return 1 if any(result.failure for result in results) else 0
