"""Results as text: a table of cells and a summary, for the terminal or in Markdown."""

import statistics
from collections.abc import Callable, Iterator, Sequence

from .cells import SETS
from .results import Result, Run

# Title and width; a negative width aligns to the left.
_COLUMNS = (
    ("workload", -23),
    ("set", -7),
    ("recipe", -11),
    ("tokens", 6),
    ("µs", 7),
    ("TB/s", 5),
    ("TFLOP/s", 7),
    ("µs/floor", 8),
    ("peer/µs", 7),
    ("host µs", 7),
    ("error", 7),
    ("live peers, µs", -1),
)


def _is_four_bit(result: Result) -> bool:
    return "4" in result.recipe


_GROUPS: dict[str, Callable[[Result], bool]] = {
    "all MoE cells": lambda r: r.kind == "moe",
    "MoE, 4-bit weights": lambda r: r.kind == "moe" and _is_four_bit(r),
    "MoE, one token": lambda r: r.kind == "moe" and r.tokens == 1,
    "MoE, 4096 tokens": lambda r: r.kind == "moe" and r.tokens == 4096,
    "dense, 4-bit weights": lambda r: r.kind == "gemm" and _is_four_bit(r),
    "dense, FP8 and BF16": lambda r: r.kind == "gemm" and not _is_four_bit(r),
}


def _number(value: float | None, format: str) -> str:
    return "" if value is None else f"{value:{format}}"


def _ratio(above: float | None, below: float | None, format: str = ".2f") -> str:
    return f"{above / below:{format}}" if above and below else ""


def _name(result: Result) -> str:
    return f"{result.workload} {result.recipe}, {result.tokens} tokens {result.traffic}".strip()


def _fields(result: Result) -> list[str]:
    live = (f"{peer.name} {_number(peer.us, '.1f') or 'failed'}" for peer in result.live)
    return [
        result.workload,
        result.set,
        f"{result.recipe} {result.variant}".strip(),
        str(result.tokens),
        "FAILED" if result.failure else _number(result.us, ".1f"),
        _ratio(result.bytes / 1e6, result.us, ".3f" if result.floor_us is None else ".2f"),
        _ratio(result.flops / 1e6, result.us, ".3f" if result.floor_us is None else ".0f"),
        _ratio(result.us, result.floor_us),
        _ratio(result.peer_us, result.us),
        _number(result.host_us, ".0f"),
        _number(result.error, ".1e"),
        ", ".join(live),
    ]


def _aligned(fields: Sequence[str]) -> str:
    pairs = zip(fields, _COLUMNS, strict=True)
    return " ".join(f.rjust(w) if w > 0 else f.ljust(-w) for f, (_, w) in pairs).rstrip()


def title(run: Run, *, with_commit: bool = True) -> str:
    commit = f" ({run.commit})" if with_commit and run.commit else ""
    return f"{run.card}, narrowmm {run.narrowmm}{commit}, PyTorch {run.torch}, {run.date[:10]}"


def header() -> str:
    return _aligned([name for name, _ in _COLUMNS])


def lines(result: Result) -> Iterator[str]:
    yield _aligned(_fields(result))
    if result.failure:
        yield f"    {result.failure}"
    if result.config and (result.failure or result.kernels):
        yield f"    config {result.config}"
    for kernel in result.kernels:
        name = kernel.name.removeprefix("void ").replace("narrowmm::", "")
        yield f"    at {kernel.start_us:7.1f} for {kernel.duration_us:7.1f} µs  {name[:100]}"


def merge(runs: Sequence[Run]) -> list[Result]:
    """One result per cell: a failure if any run had one, else the median run's."""
    by_cell: dict[object, list[Result]] = {}
    for run in runs:
        for result in run.results:
            by_cell.setdefault(result.key, []).append(result)
    merged = []
    for results in by_cell.values():
        failed = [result for result in results if result.failure]
        times = [result.us or 0 for result in results]
        merged.append(failed[0] if failed else results[times.index(statistics.median_high(times))])
    return merged


def _speedups(results: Sequence[Result]) -> list[tuple[float, Result]]:
    plain = (r for r in results if not r.failure and not r.variant)
    return [(r.peer_us / r.us, r) for r in plain if r.peer_us and r.us]


def _floor_rows(results: Sequence[Result]) -> Iterator[tuple[str, str]]:
    for name in SETS:
        timed = (r for r in results if r.set == name and not r.failure and r.variant in ("", name))
        if values := [r.us / r.floor_us for r in timed if r.us and r.floor_us]:
            mean = statistics.geometric_mean(values)
            yield f"our time / floor: set {name} ({len(values)})", f"{mean:.2f}"


def _variant_rows(results: Sequence[Result]) -> Iterator[tuple[str, str]]:
    times = {result.key: result.us for result in results if result.us and not result.failure}
    ratios: dict[str, list[float]] = {}
    for result in results:
        plain = times.get((*result.key[:-1], ""))
        if result.variant and plain and result.key in times:
            scope = result.recipe if result.variant in ("unpacked", "sparse") else result.kind
            label = f"{result.variant} time / default time, {scope}"
            ratios.setdefault(label, []).append(times[result.key] / plain)
    for label, values in ratios.items():
        yield label, f"{statistics.geometric_mean(values):.2f}"


def _host_rows(results: Sequence[Result]) -> Iterator[tuple[str, str]]:
    for kind in ("moe", "gemm"):
        timed = (result for result in results if result.kind == kind)
        if pairs := [(r.host_us, r.add_host_us) for r in timed if r.host_us and r.add_host_us]:
            for unit, values in (
                ("in µs", [ours for ours, _ in pairs]),
                ("over torch.add's", [ours / add for ours, add in pairs]),
            ):
                figures = f"{statistics.median(values):.1f}, {max(values):.1f}"
                yield f"host time of an eager {kind} call, {unit}: median, most", figures


def summary(runs: Sequence[Run]) -> Iterator[tuple[str, str]]:
    """Rows of a label and a figure. Each cell counts with its median run; means are geometric."""
    results = merge(runs)
    for label, belongs in _GROUPS.items():
        if values := [speedup for speedup, result in _speedups(results) if belongs(result)]:
            mean = statistics.geometric_mean(values)
            yield f"peer time / ours: {label} ({len(values)})", f"{mean:.2f}"
    if layers := [pair for pair in _speedups(results) if pair[1].kind == "moe"]:
        speedup, result = min(layers, key=lambda pair: pair[0])
        yield f"the worst MoE cell: {_name(result)}", f"{speedup:.2f}"
    yield from _floor_rows(results)
    yield from _variant_rows(results)
    yield from _host_rows(results)
    if failures := sum(result.failure is not None for result in results):
        yield "FAILED cells, left out above", str(failures)


def notes(runs: Sequence[Run]) -> Iterator[str]:
    results = [result for run in runs for result in run.results]
    if any(result.floor_us for result in results) and "H100 80GB HBM3" not in runs[0].card:
        yield "Floors and recorded peers are for an H100 80GB HBM3, not for this card."
    if any(result.live and result.kind == "moe" for result in results):
        yield "For a layer, a live peer's time is that of its two GEMMs alone; ours is the whole."
    failures = {p.name: p.failure for result in results for p in result.live if p.failure}
    for name, failure in failures.items():
        yield f"{name}: {failure.splitlines()[0][:300]}"


def _markdown_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    table = [titles, ["---"] * len(titles), *rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in table)


def markdown(runs: Sequence[Run]) -> str:
    results = merge(runs)
    rows = [[*_fields(result), result.peer or ""] for result in results]
    parts = (
        title(runs[0]),
        _markdown_table(("Summary", "Figure"), list(summary(runs))),
        _markdown_table([*(name for name, _ in _COLUMNS), "recorded peer"], rows),
        *notes(runs),
    )
    return "\n\n".join(parts) + "\n"
