"""Write a timeline in the Chrome trace format."""

from __future__ import annotations

import json
from typing import Any

from pipehelper.schedules.notation import SECONDS, WORDS, printable
from pipehelper.schedules.spans import Drawable


def chrome_trace(timeline: Drawable) -> str:
    """Return a trace with one track per device. A time without a unit is written as milliseconds."""
    nanoseconds = SECONDS[timeline.unit or "ms"] * 1e9
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "pipeline"}}
    ]
    for device, (label, row) in enumerate(zip(timeline.labels, timeline.rows, strict=True)):
        track = {"pid": 1, "tid": device + 1}  # viewers take thread 0 for the kernel's idle task
        events.append({"ph": "M", **track, "name": "thread_name", "args": {"name": printable(label)}})
        events.append({"ph": "M", **track, "name": "thread_sort_index", "args": {"sort_index": device}})
        reached = 0
        for turn, _, *times in row:
            # Viewers drop slices that overlap without nesting, so rounding must not make any.
            start, reached = (max(reached, round((time - timeline.start) * nanoseconds)) for time in times)
            timing = {"ts": start / 1000, "dur": (reached - start) / 1000}
            about = {"stage": turn.stage, "chunk": turn.chunk}
            events.append(
                {"ph": "X", **track, **timing, "name": str(turn), "cat": WORDS[turn.kind], "args": about}
            )
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
