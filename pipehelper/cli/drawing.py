"""A timeline, as a given terminal can show it."""

from __future__ import annotations

from rich.console import Console
from rich.style import Style
from rich.text import Text

from pipehelper.schedules import Timeline, chart


def draw(timeline: Timeline, console: Console, width: int | None) -> Text:
    """In colour and in Unicode where the console has them."""
    coloured = console.color_system is not None and not console.no_color
    drawing = chart.draw(timeline, width, _paint if coloured else None)
    return Text.from_ansi(drawing.translate(chart.ASCII) if console.options.ascii_only else drawing)


def _paint(text: str, ink: str, background: str) -> str:
    return Style(color=ink, bgcolor=background).render(text)
