"""When each turn ran, in a simulation or in a real step, and the figures that follow from it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from pipehelper._files import write_text
from pipehelper.schedules import chart, picture, trace
from pipehelper.schedules.notation import SECONDS, duration
from pipehelper.schedules.schedule import MAX_STAGES, F, Kind, Turn, check_count
from pipehelper.schedules.spans import Span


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

    Raises:
        ValueError: The unit is unknown, or a span ends before it starts.
    """

    def __init__(
        self,
        spans: Iterable[Span],
        labels: Sequence[object] | None = None,
        unit: str = "",
        *,
        shares: Sequence[float] | None = None,
    ) -> None:
        if unit and unit not in SECONDS:
            raise ValueError(
                f"Unknown time unit {unit!r}; choose from {', '.join(SECONDS)}, or leave it out."
            )
        self.spans = tuple(sorted(spans, key=lambda span: span.start))
        self.unit = unit
        self._shares = shares
        for span in self.spans:
            if not -math.inf < span.start <= span.end < math.inf:
                raise ValueError(f"{span.turn} cannot last from {span.start} to {span.end}.")
        for device in {span.device for span in self.spans}:
            check_count("a span's device index", device, 0, MAX_STAGES - 1)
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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a picture (`.svg`) or a Chrome trace (`.json`), which Perfetto opens.

        Raises:
            ValueError: The path has another suffix.
            OSError: The file cannot be written. An earlier one is then still whole.
        """
        path = Path(path)
        render = {".svg": picture.svg, ".json": trace.chrome_trace}.get(path.suffix.lower())
        if render is None:
            raise ValueError(
                f"Cannot write {str(path)!r}: end it in .svg for a picture or .json for a trace."
            )
        write_text(path, render(self))

    def __str__(self) -> str:
        return chart.draw(self)

    def __repr__(self) -> str:
        makespan = duration(self.makespan, self.unit)
        return f"<Timeline of {len(self.spans)} turns: makespan {makespan}, idle {self.bubble:.1%}>"

    def _repr_svg_(self) -> str:
        return picture.svg(self)

    def _repr_html_(self) -> str:
        return f'<div style="overflow-x:auto">{picture.svg(self)}</div>'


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
        elif kind not in (F, Kind.UPLOAD):
            alive.add((stage, chunk))
            held += even if shares is None else shares[stage]
            most = max(most, held)
    return round(most, 10)


def _covered(row: Sequence[Span]) -> float:
    """The time inside at least one span; recorded ones can overlap by a clock's resolution."""
    total, reached = 0.0, -math.inf
    for span in row:
        if span.end > reached:
            total += span.end - max(span.start, reached)
            reached = span.end
    return total
