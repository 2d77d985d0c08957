"""Find a model's layers, weigh them, cut them into stages and move them to their devices. Private."""

from .devices import resolve_devices
from .dispatched import remove_dispatch_hooks
from .measure import is_measuring, measuring
from .move import place
from .plan import Plan, Stage
from .planner import make_plan

__all__ = [
    "Plan",
    "Stage",
    "is_measuring",
    "make_plan",
    "measuring",
    "place",
    "remove_dispatch_hooks",
    "resolve_devices",
]
