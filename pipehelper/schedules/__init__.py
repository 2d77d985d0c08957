"""Schedules as plain data: build, check, time and draw them. Nothing here needs torch or a device."""

from pipehelper.schedules.costs import Costs
from pipehelper.schedules.named import NAMES, backward_only, build, forward_only, layout
from pipehelper.schedules.planner import auto
from pipehelper.schedules.schedule import Kind, Schedule, Turn
from pipehelper.schedules.simulator import simulate, validate
from pipehelper.schedules.spans import Span
from pipehelper.schedules.timeline import Timeline
from pipehelper.schedules.traffic import Event, workload

__all__ = [
    "NAMES",
    "Costs",
    "Event",
    "Kind",
    "Schedule",
    "Span",
    "Timeline",
    "Turn",
    "auto",
    "backward_only",
    "build",
    "forward_only",
    "layout",
    "simulate",
    "validate",
    "workload",
]
