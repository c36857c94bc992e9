"""Runs cells: builds and compiles in parallel, then times one at a time."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

import torch

from .case import Case
from .cells import BYTES_PER_SECOND, Cell, GemmShape, MoeShape, Recipe
from .gemm import GemmProblem
from .moe import MoeProblem
from .peers import PEERS, PeerGemm, PeerTime, time_peer
from .results import Result
from .timing import Replay, host_us

Problem = MoeProblem | GemmProblem
_Key = tuple[MoeShape | GemmShape, Recipe]
_MOST_RESTARTS = 3
_HOST_TIMED_BELOW_US = 300  # in longer calls the host's share does not matter


@dataclass(frozen=True)
class Settings:
    device: str = "cuda"
    peers: Sequence[str] = ()
    kernels: bool = False
    config: str | None = None
    compile_ahead: bool = True
    host_times: bool = True


def build(shape: MoeShape | GemmShape, recipe: Recipe, device: str = "cuda") -> Problem:
    if isinstance(shape, MoeShape):
        return MoeProblem(shape, recipe, torch.device(device))
    return GemmProblem(shape, recipe, torch.device(device))


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:1000]


def measure(cell: Cell, case: Case, settings: Settings) -> Result:
    calls = case.calls(settings.config)
    replay = Replay(calls)
    result = Result.of(cell)
    result.us = replay.time_us()
    result.bytes, result.flops = case.bytes, case.flops
    check = case.check(replay.output)
    result.error, result.bound = check.error, check.bound
    if not check.passed:
        result.failure = f"wrong result: error {check.error:.3g}, bound {check.bound:.3g}"
    if settings.device == "cpu":
        result.floor_us = result.peer_us = result.peer = None
        return result
    floor_seconds = max(case.bytes / BYTES_PER_SECOND, case.flops / cell.recipe.flops_per_second)
    result.floor_us = cell.floor_us or floor_seconds * 1e6
    result.config = settings.config or next(iter(case.configs()), None)
    if settings.host_times and result.us < _HOST_TIMED_BELOW_US:
        result.add_host_us, result.host_us = host_us(calls[-1])
    if settings.kernels:
        result.kernels = replay.kernels()
    return result


def _time_peers(
    problem: Problem, case: Case, names: Sequence[str], prepared: dict[str, list[PeerGemm]]
) -> Iterator[PeerTime]:
    for name in names:
        try:
            if name not in prepared:
                gemms = (PEERS[name](weights, problem.recipe) for weights in problem.weights)
                prepared[name] = [gemm for gemm in gemms if gemm is not None]
            if prepared[name]:
                yield time_peer(case, prepared[name])
        except Exception as error:  # another library's limits must not cost our figure
            yield PeerTime(name, failure=_describe(error))


def _batches(cells: Sequence[Cell], settings: Settings) -> Iterator[dict[_Key, list[Cell]]]:
    """Cells by problem, in runs whose weights fit in memory together."""
    problems: dict[_Key, list[Cell]] = {}
    for cell in cells:
        problems.setdefault((cell.shape, cell.recipe), []).append(cell)
    budget_bytes = torch.cuda.mem_get_info()[0] * 0.9 if settings.compile_ahead else 0
    batch: dict[_Key, list[Cell]] = {}
    for key, group in problems.items():
        # Per weight: the BF16 original, its quantised form and the packed copy.
        if batch and 3 * sum(shape.weight_count for shape, _ in (*batch, key)) > budget_bytes:
            yield batch
            batch = {}
        batch[key] = group
    yield batch


def _build_and_compile(
    batch: dict[_Key, list[Cell]], settings: Settings
) -> dict[_Key, Future[Problem]]:
    def first_call(problem: Future[Problem], cell: Cell) -> None:
        problem.result().case(cell.tokens, cell.traffic).calls(settings.config)[0]()

    # Errors stay in the futures: measuring meets them again, one cell at a time.
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        problems = {key: pool.submit(build, *key, settings.device) for key in batch}
        for key, cells in batch.items():
            for cell in cells if settings.compile_ahead else ():
                pool.submit(first_call, problems[key], cell)
    return problems


def _context_is_broken(settings: Settings) -> bool:
    try:
        if settings.device != "cpu":
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def _make_room() -> None:
    """Frees cached memory, but only if it is short: a timing just afterwards comes out slow."""
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    if free_bytes < total_bytes / 5:
        torch.cuda.empty_cache()
        time.sleep(0.3)


def _measure_all(cells: Sequence[Cell], settings: Settings) -> Iterator[tuple[Cell, Result]]:
    """Stops early if a fault has broken this process's CUDA context."""
    for batch in _batches(cells, settings):
        problems = _build_and_compile(batch, settings)
        if settings.compile_ahead and _context_is_broken(settings):
            return
        for key, group in batch.items():
            future = problems.pop(key)
            peers: dict[str, list[PeerGemm]] = {}
            if settings.device != "cpu":
                with contextlib.suppress(RuntimeError):
                    _make_room()
            for cell in group:
                try:
                    case = future.result().case(cell.tokens, cell.traffic)
                    result = measure(cell, case, settings)
                    if not cell.recipe.variant:
                        result.live = [*_time_peers(future.result(), case, settings.peers, peers)]
                except Exception as error:
                    result = replace(Result.of(cell), failure=_describe(error))
                yield cell, result
                if _context_is_broken(settings):
                    return


def _send_results(cells: Sequence[Cell], settings: Settings, connection: Connection) -> None:
    for pair in _measure_all(cells, settings):
        connection.send(pair)


def _measure_in_child(cells: Sequence[Cell], settings: Settings) -> Iterator[tuple[Cell, Result]]:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_results, args=(cells, settings, sender), daemon=True)
    child.start()
    sender.close()
    with contextlib.suppress(EOFError):
        while True:
            yield receiver.recv()
    child.join()


def run(cells: Sequence[Cell], settings: Settings) -> Iterator[Result]:
    """One result per cell. After a GPU fault, a fresh process goes on with the remaining cells."""
    remaining = list(cells)
    if settings.device == "cpu":
        settings = replace(settings, compile_ahead=False)
    for attempt in range(1 + _MOST_RESTARTS):
        if not remaining:
            return
        source = _measure_in_child if attempt else _measure_all
        for cell, result in source(tuple(remaining), settings):
            remaining.remove(cell)
            yield result
        settings = replace(settings, compile_ahead=False)
    for cell in remaining:
        yield replace(Result.of(cell), failure="not run: too many GPU faults before it")
