"""Schedules as plain data: build, check, time and draw them. Nothing here needs torch or a device."""

from .costs import Costs
from .named import NAMES, backward_only, build, forward_only, layout
from .planner import auto
from .schedule import Kind, Schedule, Turn
from .simulator import simulate, validate
from .timeline import Span, Timeline
from .traffic import Event, workload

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
