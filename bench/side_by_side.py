"""Starts engines side by side, and times them one at a time while the others are idle.

Each runs in a fork of the caller, which has done the slow imports and has not started CUDA.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path

# Starts an engine, and returns what times it and stores the result.
Start = Callable[[], Callable[[], object]]


def side_by_side(jobs: Mapping[str, Start], folder: Path, limit_s: float = 1800) -> list[str]:
    """Returns the names of the jobs that failed. Each writes its log into `folder`.

    Starting them all may take `limit_s`, and so may each timing.
    """
    context, processes, pipes = multiprocessing.get_context("fork"), [], {}
    try:
        for name, start in jobs.items():
            pipes[name], theirs = context.Pipe()
            log = folder / f"{name}.log"
            processes.append(context.Process(target=_work, args=(start, theirs, log, limit_s)))
            processes[-1].start()
            theirs.close()
        deadline = time.monotonic() + limit_s
        ready = [name for name in jobs if _answers(pipes[name], deadline - time.monotonic())]
        done = []
        for name, process in zip(jobs, processes, strict=True):
            if name not in ready:
                process.kill()
        for name in ready:
            pipes[name].send("time")
            done += [name] if _answers(pipes[name], limit_s) else []
        return [name for name in jobs if name not in done]
    finally:  # not sooner, so that none frees its memory while another is timed
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def _answers(pipe: Connection, seconds: float) -> bool:
    with contextlib.suppress(EOFError):
        return pipe.poll(max(seconds, 0)) and pipe.recv()
    return False


def _work(start: Start, pipe: Connection, log: Path, limit_s: float) -> None:
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.98 * limit_s)  # shows where a late one is
    timing = start()
    faulthandler.cancel_dump_traceback_later()
    pipe.send(True)
    pipe.recv()
    timing()
    pipe.send(True)
    signal.pause()
