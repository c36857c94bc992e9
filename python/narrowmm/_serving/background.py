"""Compiling kernels while the engine loads the other layers and compiles its model.

vLLM runs its whole model once before it captures graphs or serves, and that run waits here.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

_pending: list[Future[None]] = []


def start(work: Callable[[], None]) -> None:
    thread = ThreadPoolExecutor(1, "narrowmm-compiler")
    _pending.append(thread.submit(work))
    thread.shutdown(wait=False)


def finish() -> None:
    """Waits for all that was started, and raises what it raised."""
    while _pending:
        _pending.pop().result()
