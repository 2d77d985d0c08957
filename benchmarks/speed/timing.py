"""Alternating runs, paired ratios and their spread: how every benchmark here turns times into a figure."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

WARMUP = 3  # the auto schedule measures during two steps, and plans before the third
_MOST_TRIAL_ROUNDS = 4


class Spread(NamedTuple):
    """A median with its quartiles. A format applies to all three: `f"{spread:.2f}"` is `0.95 (0.93-0.96)`."""

    median: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.low:{spec}}-{self.high:{spec}})"


def spread(values: Iterable[float]) -> Spread:
    """The median and quartiles of one or more values."""
    values = list(values)
    low, median, high = statistics.quantiles(values, method="inclusive") if values[1:] else values * 3
    return Spread(median, low, high)


def ratio(above: Sequence[float], below: Sequence[float]) -> Spread:
    """The spread of the ratios within each round, which a machine that drifts leaves alone."""
    return spread(a / b for a, b in zip(above, below, strict=True))


def alternate(
    runs: Mapping[str, Callable[[], object]],
    rounds: int,
    *,
    warmup: int = WARMUP,
    repeat: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, list[float]]:
    """Time each run once a round, and return its seconds round by round.

    Each round has an order of its own, so that no run always inherits the caches of the same other.

    Args:
        runs: What to time, by name. A run must not return before its work is done.
        rounds: How often to time each.
        warmup: Calls of each before the first round.
        repeat: Calls in one timing, which is then their mean. For work too short to time alone.
        clock: `time.process_time` suits work on one thread of a busy machine.
    """
    for run in runs.values():
        for _ in range(warmup):
            run()
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(runs), len(runs)):
            start = clock()
            for _ in range(repeat):
                runs[name]()
            seconds[name].append((clock() - start) / repeat)
    return seconds


def hold_trial(
    runs: Mapping[str, Callable[[], object]], rounds: int, warmup: int
) -> tuple[str, dict[str, list[float]]]:
    """The fastest run's name, and all times. Noise only adds time, so each is judged by its best of a few.

    `rounds` are those of the contest that follows. A short contest gets a short trial.
    """
    trial = alternate(runs, min(_MOST_TRIAL_ROUNDS, -(-rounds // 2)), warmup=warmup)
    return min(trial, key=lambda name: min(trial[name])), trial
