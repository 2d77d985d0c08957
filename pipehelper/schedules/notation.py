"""The words, colours and number formats that the views of a timeline share."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pipehelper.schedules.schedule import B, F, I, Kind, W
from pipehelper.schedules.spans import Drawable, Span

SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6}
WORDS = {F: "forward", B: "backward", I: "input gradient", W: "weight gradient", Kind.UPLOAD: "upload"}

# A strong and a pale shade of each kind. Blue, orange and green of different lightness stay apart for most
# colour-blind readers; B and I share a hue because they share a role.
COLOURS = {
    F: ("#3573c9", "#a9c8f0"),
    B: ("#cf5a24", "#f5bc9c"),
    I: ("#c97a0a", "#f7d49a"),
    W: ("#23866f", "#a3dac9"),
    Kind.UPLOAD: ("#6b7280", "#cbd0d8"),
}
INKS = ("#ffffff", "#1f2937")  # to write on the strong and on the pale shade


def visits(row: Sequence[Span]) -> dict[int, int]:
    """Tell a device's stages apart: 0 for its first, third and so on, 1 for the others."""
    return {stage: index % 2 for index, stage in enumerate(sorted({span.turn.stage for span in row}))}


def printable(label: str) -> str:
    """Blank out what a terminal would obey, or what XML cannot hold."""
    return "".join(char if char.isprintable() else " " for char in label)


def duration(time: float, unit: str) -> str:
    """Write a time, in whichever unit reads best if it has one."""
    if not unit:
        return f"{time:.6g}"
    seconds = time * SECONDS[unit]
    fitting = next((name for name, size in SECONDS.items() if seconds >= size), "us")
    return f"{seconds / SECONDS[fitting]:.4g} {fitting}" if seconds else "0"


def summary(timeline: Drawable) -> str:
    """Give the headline figures."""
    line = f"makespan {duration(timeline.makespan, timeline.unit)}, idle {timeline.bubble:.1%}"
    return f"{line}, peak activations {max(timeline.peak):.3g}" if any(timeline.peak) else line


def ticks(length: float, most: int) -> list[float]:
    """Return at most `most` + 1 round times from 0 to `length`."""
    if length < 1e-300:
        return [0.0]
    power = 10.0 ** math.floor(math.log10(length / most))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * most >= length)
    return [index * step for index in range(int(length / step + 1e-9) + 1)]
