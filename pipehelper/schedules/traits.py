"""What the planner and the runtime need to know about a schedule, so that they need not compare names."""

from __future__ import annotations

from typing import NamedTuple

from pipehelper.schedules.named import check_name


class Traits(NamedTuple):
    """The properties of a schedule that matter outside this package.

    Attributes:
        splits_backward: Its fixed order computes weight gradients in turns of their own. This is false for a
            tuned schedule, which splits a backward only where that pays.
        is_tuned: It has no fixed order. One is searched for from measured costs, within `in_flight`.
        is_serial: Each chunk ends before the next one starts, so nothing overlaps.
        takes_more_stages: A longer `balance` gives each device more stages, instead of being refused.
    """

    splits_backward: bool = False
    is_tuned: bool = False
    is_serial: bool = False
    takes_more_stages: bool = False


_TRAITS = {
    "auto": Traits(is_tuned=True, takes_more_stages=True),
    "sequential": Traits(is_serial=True),
    "gpipe": Traits(),
    "1f1b": Traits(),
    "interleaved": Traits(takes_more_stages=True),
    "zb-h1": Traits(splits_backward=True),
    "zb-v": Traits(splits_backward=True),
    "v-half": Traits(splits_backward=True),
}


def traits(name: str) -> Traits:
    """Return the traits of `"auto"` or of one of `NAMES`."""
    check_name(name, tuple(_TRAITS))
    return _TRAITS[name]
