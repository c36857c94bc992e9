"""Timing the valid configs of the calls in a block, and keeping the winners."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from narrowmm._native.library import extension

if TYPE_CHECKING:
    from rich.progress import Progress


class TuningResult(NamedTuple):
    problem: str
    config: str
    microseconds: float
    default_microseconds: float


class _Reporter:
    """Draws a bar while a search runs."""

    def __init__(self, visible: bool) -> None:
        self.visible = visible
        self.bar: Progress | None = None

    def step(self, problem: str, done: int, total: int) -> None:
        """Called even if nothing is drawn, since that is when Python notices Ctrl-C."""
        if not self.visible:
            return
        if self.bar is None:
            from rich.console import Console
            from rich.progress import Progress

            self.bar = Progress(console=Console(stderr=True))
            self.bar.add_task(problem, total=total)
            self.bar.start()
        self.bar.update(self.bar.task_ids[0], completed=done)
        if done == total:
            self.close()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.stop()
            self.bar = None


@contextlib.contextmanager
def autotune(
    *, file: str | os.PathLike[str] | None = None, progress: bool = True
) -> Iterator[list[TuningResult]]:
    """Tunes the GPU GEMMs and layers that this thread calls in the block.

    A call whose problem has no winner yet first times every valid config, then gives its usual
    result. Later calls use the winners, in this process and in any that reads the same file.

    `file` becomes the process's tuning file, also after the block. The list that is yielded gets
    one result for each problem met, when the block ends.
    """
    if file is not None:
        if Path(file).is_dir():
            raise ValueError(f"autotune: file is the folder {file}, expected a JSON file's path")
        extension.set_tuning_file(os.fsencode(Path(file).absolute()))
    results: list[TuningResult] = []
    reporter = _Reporter(progress)
    step = reporter.step
    scope = extension.begin_tuning(step)
    try:
        yield results
    finally:
        results += map(TuningResult._make, extension.end_tuning(scope))
        reporter.close()
