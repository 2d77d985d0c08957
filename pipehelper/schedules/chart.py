"""Draw a timeline in text."""

from __future__ import annotations

import itertools
import math
import shutil
import statistics
from collections.abc import Callable, Sequence

from pipehelper.schedules.notation import COLOURS, INKS, WORDS, duration, printable, summary, ticks, visits
from pipehelper.schedules.spans import Drawable, Span

Paint = Callable[[str, str, str], str]
"""Gives text an ink and a background colour."""

_SHADES = "·░▒▓█"
ASCII = str.maketrans(f"{_SHADES}─╵", ".:+*#-|")
"""Translates a drawing for a terminal without Unicode."""


def draw(timeline: Drawable, width: int | None = None, paint: Paint | None = None) -> str:
    """Return one line of turns per device, an axis, a key and the figures.

    Args:
        timeline: What to draw.
        width: The columns to fit into; by default the terminal's.
        paint: Turns colour on.
    """
    if not timeline.spans:
        return "no turns"
    labels = [printable(label)[:24] for label in timeline.labels]
    margin = max(map(len, labels))
    room = max(10, (width or shutil.get_terminal_size((100, 24)).columns) - margin - 2)
    columns, legible = _columns(timeline, room)
    step = timeline.makespan / columns
    if legible and step:
        lines = [_turns(row, timeline.start, step, columns, paint) for row in timeline.rows]
        key = _key(timeline, paint)
    else:
        lines = [_density(row, timeline.start, step, columns) for row in timeline.rows]
        key = f"turns too short to name: {_SHADES[-1]} busy, {_SHADES[1:-1]} partly, {_SHADES[0]} idle"
    figures = zip(labels, timeline.busy, timeline.idle, timeline.peak, strict=True)
    return "\n".join(
        [
            *(f"{label:{margin}}  {line}" for label, line in zip(labels, lines, strict=True)),
            f"{'':{margin}}  {_axis(timeline, columns)}",
            f"{'':{margin}}  {key}",
            "",
            f"{'':{margin}}    busy    idle   peak",
            *(f"{label:{margin}} {busy:7.1%} {idle:7.1%} {peak:6.3g}" for label, busy, idle, peak in figures),
            summary(timeline),
        ]
    )


def _columns(timeline: Drawable, room: int) -> tuple[int, bool]:
    """Choose the chart's width, and tell whether a typical turn gets a column of its own in it."""
    lengths = [span.end - span.start for span in timeline.spans if span.end > span.start]
    if not lengths:
        return 1, False
    shortest = min(lengths)
    beats = timeline.makespan / shortest
    if beats <= room and all(math.isclose(length / shortest, round(length / shortest)) for length in lengths):
        return round(beats * min(4, room // beats)), True  # whole columns keep equal turns equally wide
    typical = timeline.makespan / statistics.median(lengths)
    return round(min(room, 6 * typical)), typical <= room


def _turns(row: Sequence[Span], origin: float, step: float, columns: int, paint: Paint | None) -> str:
    parts, reached, visit = [], 0, visits(row)
    for (stage, kind, chunk), _, start, end in row:
        left, right = max(reached, round((start - origin) / step)), round((end - origin) / step)
        if right <= left:
            continue
        letter = kind.lower() if visit[stage] else str(kind)
        name = f"{letter}{chunk}" if len(f"{letter}{chunk}") <= right - left else letter
        if paint:
            text = paint(name.ljust(right - left), INKS[visit[stage]], COLOURS[kind][visit[stage]])
        else:
            text = name.ljust(right - left, "─")
        parts += [_SHADES[0] * (left - reached), text]
        reached = right
    return "".join(parts) + _SHADES[0] * (columns - reached)


def _density(row: Sequence[Span], origin: float, step: float, columns: int) -> str:
    busy = [0.0] * columns
    for span in row if step else ():
        left, right = (span.start - origin) / step, (span.end - origin) / step
        for column in range(int(left), min(int(right) + 1, columns)):
            busy[column] += min(right, column + 1) - max(left, column)
    return "".join(_SHADES[round(min(share, 1) * (len(_SHADES) - 1))] for share in busy)


def _axis(timeline: Drawable, columns: int) -> str:
    axis = ""
    for time in ticks(timeline.makespan, max(1, columns // 10)):
        column = round(time / timeline.makespan * columns) if time else 0
        label = f"╵{duration(time, timeline.unit)}"
        if len(axis) <= column <= max(0, columns - len(label)):
            axis = axis.ljust(column) + label
    return axis


def _key(timeline: Drawable, paint: Paint | None) -> str:
    used = {span.turn.kind for span in timeline.spans}
    entries = [
        f"{paint(kind, INKS[0], COLOURS[kind][0]) if paint else kind} {word}"
        for kind, word in WORDS.items()
        if kind in used
    ]
    several = any(itertools.chain.from_iterable(visits(row).values() for row in timeline.rows))
    return ", ".join(entries) + ("; lower case: next stage" if several else "")
