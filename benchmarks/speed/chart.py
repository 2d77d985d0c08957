"""The records of `compare` as an SVG picture: a panel for each workload, a bar for each contender."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator

from benchmarks.speed.tables import Record, label, speed
from benchmarks.speed.timing import Spread
from benchmarks.svg import FAINT, INK, RULE, picture, text

COLUMNS, MARGIN, GUTTER, TOP = 2, 28, 36, 92
NAMES, BARS, VALUES = 150, 232, 36  # the widths of a panel's parts
HEADING, ROW, GAP = 46, 21, 34
PANEL = NAMES + BARS + VALUES
WIDTH = 2 * MARGIN + COLUMNS * PANEL + (COLUMNS - 1) * GUTTER

OURS, NAMED, TORCH, OTHER = "#2563eb", "#93b4f5", "#f08a4b", "#c3c9d2"


def draw(section: Record) -> str:
    """Speeds as shares of the ceiling, with their quartiles as whiskers."""
    panels = [(record, bars) for record in section["records"] if (bars := _bars(record))]
    if not panels:
        raise ValueError("there is nothing to draw. Run compare with the ceiling and another contender.")
    end = max(1.0, *(share.high for _, bars in panels for share in bars.values()))
    notes = [
        "The ceiling is one thread for each device, running the whole model on its part of the chunks and "
        "never waiting for another.",
        f"Bars are medians of {section['rounds']} alternating rounds, and whiskers their quartiles. Every "
        "gradient and score was checked against the plain model's.",
        "torch pipelining has stages cut by measured time, and the schedule that won a trial. pipehelper "
        "runs with its defaults, unless its bar says otherwise.",
    ]
    parts = [
        text(MARGIN, 38, "Speed, as a share of the ceiling", size=19, weight=600),
        text(MARGIN, 59, f"{section['machine']}; {section['chunks']} chunks", size=12.5, fill=FAINT),
    ]
    y = bottom = TOP
    for index, (record, bars) in enumerate(panels):
        y = bottom if index % COLUMNS == 0 else y
        parts += _panel(MARGIN + index % COLUMNS * (PANEL + GUTTER), y, record, bars, end)
        bottom = max(bottom, y + HEADING + ROW * len(bars) + GAP)
    x, y = MARGIN + len(panels) % COLUMNS * (PANEL + GUTTER), y if len(panels) % COLUMNS else bottom
    for note in notes:  # in the spare panel, if there is one
        for line in textwrap.wrap(note, (WIDTH - MARGIN - x) // 6):
            parts.append(text(x, y := y + 16, line, size=11.5, fill=FAINT))
        y += 8
    title = "Speed of each contender on each workload, as a share of the ceiling"
    return picture(WIDTH, max(bottom, y + 12), title, parts)


def _bars(record: Record) -> dict[str, Spread]:
    shares = {name: share for name in record["contenders"] if (share := speed(record, name, "ceiling"))}
    shares.pop("ceiling", None)
    return dict(sorted(shares.items(), key=lambda pair: -pair[1].median))


def _panel(left: int, top: int, record: Record, bars: dict[str, Spread], end: float) -> Iterator[str]:
    def x(share: float) -> float:
        return round(left + NAMES + BARS * share / end, 1)

    first, last = top + HEADING - 6, top + HEADING + ROW * len(bars) - 2
    yield text(left, top + 12, record["name"], size=14, weight=600)
    yield text(left, top + 29, record["title"], size=11.5, fill=FAINT)
    step = 2.0 ** math.ceil(math.log2(end / 6))
    for tick in sorted({1.0, *(step * index for index in range(int(end / step) + 1))}):
        style = f'stroke="{INK}" stroke-dasharray="3 3"' if tick == 1 else f'stroke="{RULE}"'
        yield f'<path d="M{x(tick)} {first}V{last}" {style}/>'
        yield text(x(tick), last + 13, "ceiling" if tick == 1 else f"{tick:g}", 10, FAINT, "middle")
    for row, (name, share) in enumerate(bars.items()):
        y, weight = top + HEADING + ROW * row + 8, 600 if name == "pipehelper" else 400
        yield text(x(0) - 8, y + 4, label(name), anchor="end", weight=weight)
        length = round(x(share.median) - x(0), 1)
        yield f'<rect x="{x(0)}" y="{y - 7}" width="{length}" height="14" rx="2" fill="{_colour(name)}"/>'
        whisker = f"M{x(share.low)} {y - 3}v6m0 -3H{x(share.high)}m0 -3v6"
        yield f'<path d="{whisker}" stroke="{INK}" fill="none"/>'
        yield text(left + PANEL, y + 4, f"{share.median:.2f}", anchor="end", weight=weight)


def _colour(name: str) -> str:
    if label(name).startswith("pipehelper"):
        return OURS if name == "pipehelper" else NAMED
    return TORCH if name.startswith("torch") else OTHER
