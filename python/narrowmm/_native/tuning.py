"""Timing the valid configs of the calls in a block, and keeping the winners."""

import contextlib
import ctypes
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from narrowmm._native import library as _library

if TYPE_CHECKING:
    from rich.progress import Progress


class _Step(ctypes.Structure):
    _fields_ = (("problem", ctypes.c_char_p), ("done", ctypes.c_int), ("total", ctypes.c_int))


_Report = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.POINTER(_Step))
_Take = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_double, ctypes.c_double)

_native = ctypes.CDLL(str(_library.PATH))
_native.narrowmm_begin_tuning.argtypes = [_Report]
_native.narrowmm_begin_tuning.restype = ctypes.c_void_p
_native.narrowmm_end_tuning.argtypes = [ctypes.c_void_p, _Take]
_native.narrowmm_end_tuning.restype = None
_native.narrowmm_use_tuning_file.argtypes = [ctypes.c_char_p]
_native.narrowmm_use_tuning_file.restype = None
_native.narrowmm_tuning_file.restype = ctypes.c_char_p


class TuningResult(NamedTuple):
    problem: str
    config: str
    microseconds: float
    default_microseconds: float


def tuning_file() -> str:
    """Where winners are kept; empty if only in memory."""
    return os.fsdecode(_native.narrowmm_tuning_file())


class _Reporter:
    """Draws a bar while a search runs. C++ calls it, so it keeps an exception for later."""

    def __init__(self, visible: bool) -> None:
        self.visible = visible
        self.bar: Progress | None = None
        self.error: BaseException | None = None

    def steps(self) -> Generator[bool, Any, None]:
        """Takes a pointer to a _Step and yields whether to go on.

        Python raises a pending KeyboardInterrupt on entering a function, outside any `try`, where
        ctypes would drop it. A generator is resumed inside its `try`.
        """
        while True:
            try:
                while True:
                    step = (yield self.error is None).contents
                    if self.visible:
                        self._draw(step.problem.decode(), step.done, step.total)
            except (Exception, KeyboardInterrupt) as error:
                self.error = error

    def _draw(self, problem: str, done: int, total: int) -> None:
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
        _native.narrowmm_use_tuning_file(os.fsencode(Path(file).absolute()))
    results: list[TuningResult] = []

    def take(problem: bytes, config: bytes, time: float, default_time: float) -> None:
        results.append(TuningResult(problem.decode(), config.decode(), time, default_time))

    reporter = _Reporter(progress)
    steps = reporter.steps()
    next(steps)
    callback = _Report(steps.send)
    scope = _native.narrowmm_begin_tuning(callback)
    try:
        yield results
    except RuntimeError:
        if reporter.error is not None:
            raise reporter.error from None
        raise
    finally:
        _native.narrowmm_end_tuning(scope, _Take(take))
        reporter.close()
