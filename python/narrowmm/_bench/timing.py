"""Timers. Each takes a cell's calls, one per set of logits or copy of the weights."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch

Call = Callable[[], torch.Tensor]
REPLAYS = 7
MOST_REST_SECONDS = 0.25
HOST_ROUNDS, HOST_CALLS = 15, 20


@dataclass(frozen=True)
class KernelTime:
    name: str
    start_us: float  # after the start of the call's first kernel
    duration_us: float


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Replay:
    """All the calls in one CUDA graph; on the CPU, a loop. `output` is the last call's."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls
        self._graph: torch.cuda.CUDAGraph | None = None
        self.output = calls[-1]()
        if not self.output.is_cuda:
            return
        stream = _capture_stream(self.output.device.index)
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph() would also empty the allocator's cache, which is slow.
        with torch.cuda.stream(stream):
            self._graph.capture_begin()
            try:
                self._run_calls()
            finally:
                self._graph.capture_end()

    def _run_calls(self) -> None:
        for call in self._calls[:-1]:
            call()
        self.output = self._calls[-1]()

    def _wall_ms(self) -> float:
        start = time.perf_counter()
        self._run_calls()
        return (time.perf_counter() - start) * 1e3

    @staticmethod
    def _device_ms(graph: torch.cuda.CUDAGraph) -> list[float]:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
        for mark in marks:  # the first replay uploads the graph, and is not timed
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        return [marks[index].elapsed_time(marks[index + 1]) for index in range(REPLAYS)]

    def time_us(self) -> float:
        """The median replay, over the number of calls."""
        if self._graph is None:
            times_ms = [self._wall_ms() for _ in range(REPLAYS)]
        else:
            times_ms = self._device_ms(self._graph)
            # A card at its power limit slows down, and the next timing must not pay for this one.
            time.sleep(min(3e-3 * sum(times_ms), MOST_REST_SECONDS))
        return statistics.median(times_ms) * 1e3 / len(self._calls)

    def kernels(self) -> list[KernelTime]:
        """The kernels of one call, as medians over a profiled replay."""
        if self._graph is None:
            return []
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._graph.replay()
            torch.cuda.synchronize()
        on_device = (e for e in profile.events() if e.device_type == torch.profiler.DeviceType.CUDA)
        events = sorted(on_device, key=lambda event: event.time_range.start)
        count = len(events) // len(self._calls)
        if count == 0 or len(events) % len(self._calls):
            raise RuntimeError(f"profiled {len(events)} kernels in {len(self._calls)} calls")
        return [
            KernelTime(
                events[index].name,
                statistics.median(
                    event.time_range.start - first.time_range.start
                    for event, first in zip(events[index::count], events[::count], strict=True)
                ),
                statistics.median(event.time_range.elapsed_us() for event in events[index::count]),
            )
            for index in range(count)
        ]


def _median_host_us(call: Call) -> float:
    """The median host time of an eager GPU call. So few cannot fill the driver's launch queue."""
    torch.cuda.synchronize()
    times = []
    for _ in range(HOST_CALLS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return statistics.median(times) * 1e6


def host_us(*calls: Call) -> list[float]:
    """The host times of torch.add and of each call. They take turns, as a host's speed drifts."""
    one = torch.zeros(8, device="cuda")
    timed: list[Call] = [partial(torch.add, one, one), *calls]
    rounds = [[_median_host_us(call) for call in timed] for _ in range(HOST_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
