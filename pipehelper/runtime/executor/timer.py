"""Timing turns, for the `auto` schedule, for `Pipeline.profile` and for `torch.profiler`."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch.profiler import record_function

from pipehelper import _torch
from pipehelper.schedules import Turn


@dataclass(slots=True)
class TurnTiming:
    """One turn. On an accelerator the host only queues the work, so events tell when it really ran."""

    turn: Turn
    worker: int
    host_start: float
    host_end: float = 0.0
    host_busy: float = 0.0  # processor time of the thread
    start: torch.Event | None = None
    end: torch.Event | None = None
    unlabel: Callable[[], None] | None = None

    def seconds(self) -> float:
        if self.start is None or self.end is None:
            return self.host_end - self.host_start
        self.end.synchronize()
        return self.start.elapsed_time(self.end) / 1000


class TurnTimer:
    def __init__(
        self, devices: Sequence[torch.device], call_on_caller: Callable[[Callable[[], None]], None]
    ) -> None:
        self.timings: list[TurnTiming] = []
        self._lock = threading.Lock()
        self._devices, self._call_on_caller = devices, call_on_caller

    def start(self, turn: Turn, worker: int) -> TurnTiming:
        unlabel = self._label(turn, worker) if _torch.is_profiling() else None
        return start_timing(turn, worker, self._devices[worker], unlabel)

    def stop(self, timing: TurnTiming) -> None:
        stop_timing(timing, self._devices[timing.worker])
        if timing.unlabel is not None:
            timing.unlabel()
            timing.unlabel = None
        with self._lock:
            self.timings.append(timing)

    def _label(self, turn: Turn, worker: int) -> Callable[[], None]:
        label = record_function(f"pipehelper {turn} on {self._devices[worker]}")

        def begin() -> None:
            label.__enter__()

        def end() -> None:
            label.__exit__(None, None, None)

        if _torch.profiles_this_thread():
            begin()
            return end
        # By default the profiler hears only the thread that started it, which is idle during a step.
        self._call_on_caller(begin)
        return lambda: self._call_on_caller(end)


def start_timing(
    turn: Turn, worker: int, device: torch.device, unlabel: Callable[[], None] | None = None
) -> TurnTiming:
    start = mark(device)
    return TurnTiming(turn, worker, time.perf_counter(), 0.0, -time.thread_time(), start, None, unlabel)


def stop_timing(timing: TurnTiming, device: torch.device) -> TurnTiming:
    timing.end, timing.host_end = mark(device), time.perf_counter()
    timing.host_busy += time.thread_time()
    return timing


def mark(device: torch.device) -> torch.Event | None:
    """A timed event at the end of what the device has queued."""
    if device.type == "cpu":
        return None
    event = torch.Event(device, enable_timing=True)
    event.record(torch.accelerator.current_stream(device))
    return event


def typical_seconds(timings: Iterable[TurnTiming]) -> float:
    """The lower quartile, since warming up and waiting for the interpreter only ever add time."""
    times = sorted(timing.seconds() for timing in timings)
    return times[len(times) // 4] if times else 0.0
