"""The Markdown page. Every addition is saved at once, so whatever kills a process leaves a whole page."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_LONGEST_LINE = 300
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Report:
    """Carries on from what the file holds. Only one process writes to it at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = path.read_text("utf-8") if path.exists() else ""

    def add(self, *blocks: str) -> None:
        self.draft(*blocks)
        self._text += _joined(blocks)

    def draft(self, *blocks: str) -> None:
        """Show `blocks` at the end, until the next draft or addition takes their place."""
        partial = self._path.with_suffix(".partial")
        partial.write_text(self._text + _joined(blocks), "utf-8")
        partial.replace(self._path)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """For our own words and figures. Other text belongs in `verbatim`."""
    lines = [f"| {' | '.join(map(str, row))} |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def verbatim(lines: Iterable[str]) -> str:
    """A block in which an error's text stays text, whatever markup or terminal codes it has."""
    plain = (_COLOURS.sub("", line) for line in lines)
    text = "\n".join("".join(c if c.isprintable() else " " for c in line[:_LONGEST_LINE]) for line in plain)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def first_line(text: str) -> str:
    return next((line.strip() for line in text.splitlines() if line.strip()), "")


def _joined(blocks: Iterable[str]) -> str:
    return "".join(f"{block}\n\n" for block in blocks)
