"""The schedules that have names, on the layouts that they were made for and on any other."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from pipehelper.schedules import patterns
from pipehelper.schedules.costs import Costs, StageCosts
from pipehelper.schedules.schedule import (
    MAX_STAGES,
    B,
    F,
    Kind,
    Schedule,
    check_count,
    check_size,
    stages_by_device,
)
from pipehelper.schedules.search import search

NAMES = ("sequential", "gpipe", "1f1b", "interleaved", "zb-h1", "zb-v", "v-half")
"""The names that `build` knows."""

_V_SHAPED = ("zb-v", "v-half")
_EFFORT = 10_000


def layout(name: str, devices: int, stages_per_device: int | None = None) -> tuple[int, ...]:
    """Return the placement that a schedule is made for: the device index of each stage.

    Args:
        name: One of `NAMES`, or `"auto"`.
        devices: How many devices there are.
        stages_per_device: By default 2 for `interleaved`, `zb-v` and `v-half`, else 1. With more than one,
            the path goes back and forth for `zb-v` and `v-half`, and round and round for the others.

    Raises:
        ValueError: The name is unknown, or a count is impossible.
    """
    check_name(name, ("auto", *NAMES))
    line = tuple(range(check_count("devices", devices, high=MAX_STAGES)))
    if stages_per_device is None:
        stages_per_device = 2 if name in ("interleaved", *_V_SHAPED) else 1
    loops = check_count("stages per device", stages_per_device, high=MAX_STAGES)
    check_count("devices times stages per device", len(line) * loops, high=MAX_STAGES)
    legs = (line[::-1] if loop % 2 and name in _V_SHAPED else line for loop in range(loops))
    return tuple(itertools.chain(*legs))


def build(name: str, placement: Sequence[int], chunks: int) -> Schedule:
    """Return a named schedule for one training step.

    On `layout(name, ...)` this is the schedule of that name. On any other placement it is an order found by
    simulation that splits backwards as the name does and keeps to the same memory. Either way, the chunks of
    each stage and kind go in increasing order. Results are cached.

    Args:
        name: One of `NAMES`.
        placement: The device index of each stage.
        chunks: Any number of micro-batches.

    Raises:
        ValueError: The name is unknown, or a size is impossible.
    """
    check_name(name)
    return _build(name, *check_size(placement, chunks))


def forward_only(placement: Sequence[int], chunks: int) -> Schedule:
    """Return the order for a step with no backward. At most one chunk per stage is under way at once."""
    return _one_way(F, *check_size(placement, chunks))


def backward_only(placement: Sequence[int], chunks: int) -> Schedule:
    """Return the order for the backward of chunks whose forwards have all run."""
    return _one_way(B, *check_size(placement, chunks))


def check_name(name: str, known: Sequence[str] = NAMES) -> None:
    """Refuse a schedule name that is not among the known ones."""
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"Unknown schedule {name!r}; choose from {', '.join(known)}.")


@functools.lru_cache(maxsize=64)
def _one_way(kind: Kind, placement: tuple[int, ...], chunks: int) -> Schedule:
    return patterns.distribute(placement, chunks, patterns.wave(placement, chunks, kind))


@functools.lru_cache(maxsize=64)
def _build(name: str, placement: tuple[int, ...], chunks: int) -> Schedule:
    stages, devices = len(placement), len(set(placement))
    loops = stages // devices
    if name == "sequential":
        turns = patterns.sequential(stages, chunks)
    elif name == "gpipe":
        turns = itertools.chain(*(patterns.wave(placement, chunks, kind) for kind in (F, B)))
    elif stages == devices and name in ("1f1b", "zb-h1"):
        turns = patterns.one_f_one_b(stages, chunks, split=name == "zb-h1")
    elif name == "interleaved" and loops > 1 and placement == placement[:devices] * loops:
        turns = patterns.interleaved(devices, loops, chunks)
    elif name == "interleaved":  # on a placement that is no ring, it is the same as 1F1B
        return _build("1f1b", placement, chunks)
    elif name == ("zb-v" if stages == devices else "zb-h1"):
        return _build("zb-h1" if stages == devices else "zb-v", placement, chunks)
    else:
        return _searched(name, placement, chunks)
    return patterns.distribute(placement, chunks, turns)


def _searched(name: str, placement: tuple[int, ...], chunks: int) -> Schedule:
    """Order the work as if all devices were equally loaded."""
    devices, hosted = len(set(placement)), stages_by_device(placement)
    stages = StageCosts.of(placement, Costs.per_device(placement, 1, 2, 0) if name == "1f1b" else None)
    limits: list[float] = [min(chunks, devices // 2 + 1 if name == "v-half" else devices)] * len(hosted)
    # On a V layout, a device's second stage gets its gradient back soon. So a step of few chunks need not
    # hold all of them on both stages, and a lower limit is tried too.
    lean = list(limits)
    for depth, device in enumerate(placement[:devices]):
        if hosted[device] == [depth, 2 * devices - 1 - depth]:
            lean[device] = min(lean[device], (chunks + 1 + depth) / 2)
    budgets = [lean] if name == "v-half" or lean == limits else [lean, limits]
    runs = (search(stages, chunks, budget, _EFFORT) for budget in budgets)
    return min(runs, key=lambda greedy_run: greedy_run.makespan).schedule()
