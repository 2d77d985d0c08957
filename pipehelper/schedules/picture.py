"""Draw a timeline as SVG. It holds no script and no style sheet, so it is safe to put inside a page."""

from __future__ import annotations

import html
from collections.abc import Iterator

from pipehelper.schedules.notation import COLOURS, INKS, WORDS, duration, printable, summary, ticks, visits
from pipehelper.schedules.spans import Drawable

_WIDTH, _EDGE, _TOP, _ROW, _BAR, _FIGURES = 1000, 20, 54, 32, 26, 100
_LETTER = 6.6  # about how wide a character of the 12-pixel font is
_MUTED, _LANE, _GRID = "#6b7280", "#f3f4f6", "#d9dde3"


def svg(timeline: Drawable) -> str:
    """Return the picture: a bar for each turn, with each device's figures beside its row."""
    labels = [_shorten(printable(label)) for label in timeline.labels]
    left = _EDGE + 12 + _LETTER * max(map(len, labels), default=0)
    width = _WIDTH - _EDGE - _FIGURES - left
    bottom = _TOP + _ROW * len(labels)
    height = bottom + 32
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" style="max-width:100%;height:auto" role="img" font-size="12" '
        'font-family="Inter, Helvetica, Arial, sans-serif">',
        _box(0, 0, _WIDTH, height, "#ffffff", 8),
        _text(_EDGE, 30, summary(timeline), extra='font-size="13" font-weight="600"'),
        *_key(timeline, left + width),
        _text(_WIDTH - _EDGE - 42, _TOP - 6, "busy", _MUTED, "end"),
        _text(_WIDTH - _EDGE, _TOP - 6, "peak", _MUTED, "end"),
    ]
    for time in ticks(timeline.makespan, 10):
        x = left + (time and time / timeline.makespan * width)
        parts.append(f'<path d="M{x:.1f} {_TOP - 4}V{bottom + 2}" stroke="{_GRID}"/>')
        parts.append(_text(x, bottom + 16, duration(time, timeline.unit), _MUTED, "middle", 'font-size="11"'))
    for device, label in enumerate(labels):
        top = _TOP + _ROW * device
        parts += [
            _text(_EDGE, top + 17, label),
            _box(left, top, width, _BAR, _LANE, 3),
            *_bars(timeline, device, left, top, width),
            _text(_WIDTH - _EDGE - 42, top + 17, f"{timeline.busy[device]:.1%}", anchor="end"),
            _text(_WIDTH - _EDGE, top + 17, f"{timeline.peak[device]:.3g}", anchor="end"),
        ]
    return "\n".join([*parts, "</svg>\n"])


def _bars(timeline: Drawable, device: int, left: float, top: float, width: float) -> Iterator[str]:
    visit = visits(timeline.rows[device])
    for (stage, kind, chunk), _, start, end in timeline.rows[device]:
        if end == start:
            continue
        x = left + (start - timeline.start) / timeline.makespan * width
        size = (end - start) / timeline.makespan * width
        gap = min(1.0, size / 8)
        hint = f"stage {stage}, {WORDS[kind]} of chunk {chunk}: {duration(end - start, timeline.unit)}"
        bar = _box(x + gap / 2, top, size - gap, _BAR, COLOURS[kind][visit[stage]], min(3, size / 6))
        if size >= _LETTER * len(str(chunk)) + 2:
            bar += _text(x + size / 2, top + 17, str(chunk), INKS[visit[stage]], "middle", 'font-size="11"')
        yield f"<g><title>{hint}</title>{bar}</g>"


def _key(timeline: Drawable, right: float) -> Iterator[str]:
    used = {span.turn.kind for span in timeline.spans}
    entries = [(COLOURS[kind][0], word) for kind, word in WORDS.items() if kind in used]
    if any(len(visits(row)) > 1 for row in timeline.rows):
        entries.append((COLOURS[timeline.spans[0].turn.kind][1], "pale: next stage"))
    for colour, word in reversed(entries):
        right -= 16 + 0.92 * _LETTER * len(word)
        yield _box(right, 20, 11, 11, colour, 2) + _text(right + 16, 30, word, _MUTED)
        right -= 14


def _shorten(label: str) -> str:
    return label if len(label) <= 32 else f"{label[:31]}…"


def _box(x: float, y: float, width: float, height: float, fill: str, radius: float) -> str:
    return (
        f'<rect x="{x:.2f}" y="{y}" width="{width:.2f}" height="{height}" rx="{radius:.1f}" fill="{fill}"/>'
    )


def _text(x: float, y: float, text: str, fill: str = INKS[1], anchor: str = "start", extra: str = "") -> str:
    return (
        f'<text x="{x:.1f}" y="{y}" fill="{fill}" text-anchor="{anchor}" {extra}>{html.escape(text)}</text>'
    )
