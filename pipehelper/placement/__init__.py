"""Find a model's layers, weigh them, cut them into stages and move them to their devices. Private."""

from pipehelper.placement.apply.dispatched import remove_dispatch_hooks
from pipehelper.placement.apply.move import place
from pipehelper.placement.cost.measure import is_measuring, measuring
from pipehelper.placement.cost.tokens import TokenCounter
from pipehelper.placement.devices import resolve_devices
from pipehelper.placement.discover.layers import companions
from pipehelper.placement.plan import Plan, Stage
from pipehelper.placement.planner import make_plan
from pipehelper.placement.recut import Work, recut
from pipehelper.placement.solve.chunks import default_chunks, is_far_off, most_chunks
from pipehelper.placement.spread import Spread, spread_of
from pipehelper.placement.streamed import streamed_parameters

__all__ = [
    "Plan",
    "Spread",
    "Stage",
    "TokenCounter",
    "Work",
    "companions",
    "default_chunks",
    "is_far_off",
    "is_measuring",
    "make_plan",
    "measuring",
    "most_chunks",
    "place",
    "recut",
    "remove_dispatch_hooks",
    "resolve_devices",
    "spread_of",
    "streamed_parameters",
]
