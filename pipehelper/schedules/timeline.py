"""When each turn ran, in a simulation or in a real step, and the figures that follow from it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from .schedule import F, Turn


class Span(NamedTuple):
    """One turn on one device (an index), from `start` to `end`."""

    turn: Turn
    device: int
    start: float
    end: float


class Timeline:
    """The spans of a simulated or recorded run. It prints as a chart, and shows as a picture in a notebook.

    Args:
        spans: In any order. They may cover several steps, skip turns, or hold forwards only.
        labels: A name for each device index; by default `device 0` and so on.
        unit: The unit of time: `"s"`, `"ms"`, `"us"`, or `""` for the plain numbers of a simulation.
        shares: For each stage, its part of one chunk's activations on its device; by default even parts.

    Attributes:
        spans: Sorted by start.
        labels: One per device.
        unit: As given.
    """

    def __init__(
        self,
        spans: Iterable[Span],
        labels: Sequence[object] | None = None,
        unit: str = "",
        *,
        shares: Sequence[float] | None = None,
    ) -> None:
        self.spans = tuple(sorted(spans, key=lambda span: span.start))
        self.unit = unit
        self._shares = shares
        devices = 1 + max((span.device for span in self.spans), default=-1)
        self.labels = tuple(map(str, labels or ()))
        self.labels += tuple(f"device {index}" for index in range(len(self.labels), devices))

    @cached_property
    def rows(self) -> tuple[tuple[Span, ...], ...]:
        """The spans of each device."""
        rows: list[list[Span]] = [[] for _ in self.labels]
        for span in self.spans:
            rows[span.device].append(span)
        return tuple(map(tuple, rows))

    @property
    def start(self) -> float:
        """When the first turn starts."""
        return self.spans[0].start if self.spans else 0.0

    @cached_property
    def makespan(self) -> float:
        """The time from the first start on any device to the last end on any."""
        return max((span.end for span in self.spans), default=0.0) - self.start

    @cached_property
    def busy(self) -> tuple[float, ...]:
        """For each device, the share of the makespan in which it runs a turn."""
        return tuple(min(1.0, _covered(row) / self.makespan) if self.makespan else 0.0 for row in self.rows)

    @property
    def idle(self) -> tuple[float, ...]:
        """For each device, the share of the makespan in which it waits."""
        return tuple(1 - busy for busy in self.busy)

    @property
    def bubble(self) -> float:
        """The idle share of all devices together."""
        return sum(self.idle) / len(self.idle) if self.idle else 0.0

    @cached_property
    def peak(self) -> tuple[float, ...]:
        """For each device, the most activations alive at once; one chunk on all of its stages counts 1.

        An activation lives from its forward until the last part of its backward ends. A forward with no
        backward keeps none.
        """
        return tuple(peak([span.turn for span in row], self._shares) for row in self.rows)


def peak(turns: Sequence[Turn], shares: Sequence[float] | None = None) -> float:
    """Return the most activations that a device holds while it runs `turns`."""
    even = 1 / max(1, len({turn.stage for turn in turns})) if shares is None else 0.0
    # Walked from the end, an activation appears at its last use and goes at its forward.
    alive: set[tuple[int, int]] = set()
    held = most = 0.0
    for stage, kind, chunk in reversed(turns):
        if (stage, chunk) in alive:
            if kind == F:
                alive.remove((stage, chunk))
                held -= even if shares is None else shares[stage]
        elif kind != F:
            alive.add((stage, chunk))
            held += even if shares is None else shares[stage]
            most = max(most, held)
    return round(most, 10)


def _covered(row: Sequence[Span]) -> float:
    """The time inside at least one span; recorded ones can overlap by a clock's resolution."""
    total, reached = 0.0, -float("inf")
    for span in row:
        if span.end > reached:
            total += span.end - max(span.start, reached)
            reached = span.end
    return total
