"""The points of `speed-up` as SVG: a panel for each workload, a line for each number of devices."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import cycle

from benchmarks.simulation.sweeps import Point
from benchmarks.svg import FAINT, RULE, picture, text

HOST_BOUND = 0.85  # the interpreter's share of a step, above which a point is drawn hollow

_MARGIN, _AXIS, _PLOT, _LABELS = 28, 28, 300, 100  # widths
_TOP, _HEIGHT = 108, 260
_PANEL = _AXIS + _PLOT + _LABELS
_COLOURS = ("#f08a4b", "#0f9d8a", "#2563eb")


def draw(points: Sequence[Point]) -> str:
    workloads = list(dict.fromkeys(point.workload for point in points))
    title = "Speed-up over one device at a time, simulated"
    note = (
        f"A hollow point is bound by the host: the interpreter is busy for over {HOST_BOUND:.0%} of the step."
    )
    parts = [text(_MARGIN, 38, title, size=19, weight=600), text(_MARGIN, 59, note, size=12.5, fill=FAINT)]
    top = math.ceil(max(point.speed_up for point in points))
    for index, workload in enumerate(workloads):
        own = sorted(point for point in points if point.workload == workload)
        parts += _panel(_MARGIN + index * _PANEL + _AXIS, own, top)
    return picture(2 * _MARGIN + max(2, len(workloads)) * _PANEL, _TOP + _HEIGHT + 60, title, parts)


def _panel(left: int, points: Sequence[Point], top: int) -> Iterator[str]:
    sizes = sorted({point.tokens for point in points})

    def x(tokens: int) -> float:
        return round(left + _PLOT * math.log(tokens / sizes[0]) / (math.log(sizes[-1] / sizes[0]) or 1), 1)

    def y(speed_up: float) -> float:
        return round(_TOP + _HEIGHT * (1 - speed_up / top), 1)

    yield text(left - _AXIS, _TOP - 16, points[0].workload, size=14, weight=600)
    for tick in range(top + 1):
        yield f'<path d="M{left} {y(tick)}h{_PLOT}" stroke="{FAINT if tick == 1 else RULE}"/>'
        yield text(left - 10, y(tick) + 4, f"{tick}x", 11, FAINT, "end")
    for size in sizes:
        yield text(x(size), y(0) + 18, f"{size:,}", 11, FAINT, "middle")
    yield text(left + _PLOT / 2, y(0) + 38, "tokens in a chunk", 12, FAINT, "middle")
    for count, colour in zip(sorted({point.devices for point in points}), cycle(_COLOURS), strict=False):
        line = [point for point in points if point.devices == count]
        corners = " ".join(f"{x(point.tokens)},{y(point.speed_up)}" for point in line)
        yield f'<polyline points="{corners}" fill="none" stroke="{colour}" stroke-width="2"/>'
        for point in line:
            style = (
                f'fill="{"#fff" if point.host > HOST_BOUND else colour}" stroke="{colour}" stroke-width="2"'
            )
            yield f'<circle cx="{x(point.tokens)}" cy="{y(point.speed_up)}" r="4" {style}/>'
        yield text(x(line[-1].tokens) + 10, y(line[-1].speed_up) + 4, f"{count} devices", fill=colour)
