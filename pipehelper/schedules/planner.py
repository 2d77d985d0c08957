"""Order the work by what it really costs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real

from pipehelper.schedules.costs import ROUNDING, Amounts, Costs, StageCosts, broadcast
from pipehelper.schedules.named import NAMES, build
from pipehelper.schedules.schedule import B, I, Schedule, Turn, W, check_size
from pipehelper.schedules.search import search
from pipehelper.schedules.simulator import run
from pipehelper.schedules.timeline import peak

_EFFORT = 40_000


def auto(placement: Sequence[int], chunks: int, costs: Costs, in_flight: Amounts | None = None) -> Schedule:
    """Return the fastest order found for these costs within a memory limit.

    In simulation it is never slower than any named schedule that fits the limit on this placement; of equally
    fast orders, it is the one that holds least. The same arguments always give the same order. The chunks of
    each stage and kind go in increasing order.

    Args:
        placement: The device index of each stage.
        chunks: The number of micro-batches.
        costs: What each stage costs. Zeros are fine.
        in_flight: The most activations that a device may hold, where one chunk on all of its stages counts 1:
            one number of at least 1, or one per device. By default, as many as 1F1B's fullest device holds.

    Raises:
        ValueError: A size or limit is impossible, or the costs do not fit the stages.
    """
    placement, chunks = check_size(placement, chunks)
    stages = StageCosts.of(placement, costs)
    usual = [max(1, *_peaks(build("1f1b", placement, chunks), stages))] * (max(placement) + 1)
    limits = usual if in_flight is None else _limits(in_flight, len(usual), chunks)
    # Two named schedules need not compete: `sequential` is never faster than another, and `gpipe` fits only
    # if every device that keeps activations may hold all chunks.
    roomy = all(
        limits[device] + 2 * ROUNDING >= chunks
        for device, share in zip(placement, stages.share, strict=True)
        if share
    )
    named = [
        build(name, placement, chunks)
        for name in NAMES
        if name != "sequential" and (roomy or name != "gpipe")
    ]
    candidates = list({id(schedule): schedule for schedule in named}.values())
    # The search uses all the memory that it is allowed. Searching within 1F1B's memory as well means that a
    # higher limit is used only if it gives a faster order.
    for budget in dict.fromkeys([tuple(map(min, limits, usual)), tuple(limits)]):
        candidates.append(search(stages, chunks, budget, _EFFORT, finalists=2).schedule())
    fitting = []
    for schedule in candidates:
        peaks = _peaks(schedule, stages)
        if all(held <= limit + 2 * ROUNDING for held, limit in zip(peaks, limits, strict=True)):
            fitting.append((makespan(schedule, stages), sum(peaks), schedule))
    fastest = min(time for time, _, _ in fitting)
    tied = [entry for entry in fitting if math.isclose(entry[0], fastest, rel_tol=1e-12)]
    return min(tied, key=lambda entry: entry[1])[2]


def refit(schedule: Schedule, costs: Costs, in_flight: Sequence[float], sizes: Sequence[float]) -> Schedule:
    """Improve on what `auto` planned, for chunks of unequal `sizes`, of which the largest is 1.

    More small chunks fit the same memory, and cover the waits for large ones. The search is short, since the
    sizes may be new at every step.
    """
    stages = StageCosts.of(schedule.placement, costs)._replace(sizes=tuple(sizes))
    greedy_run = search(stages, schedule.chunks, in_flight, effort=0)
    return (
        greedy_run.schedule()
        if greedy_run.makespan < makespan(schedule, stages) * (1 - ROUNDING)
        else schedule
    )


def without_idle_splits(schedule: Schedule) -> Schedule:
    """Make a whole backward of the first stage's `I` and `W` where they are adjacent, since nobody awaits it.

    That saves a turn, and uses each gradient while it is still in the cache.
    """
    orders, device = list(schedule.orders), schedule.placement[0]
    merged: list[Turn] = []
    for turn in orders[device]:
        if turn.stage == 0 and turn.kind is W and merged[-1] == Turn(0, I, turn.chunk):
            merged[-1] = Turn(0, B, turn.chunk)
        else:
            merged.append(turn)
    orders[device] = tuple(merged)
    return Schedule(schedule.placement, schedule.chunks, tuple(orders))


def makespan(schedule: Schedule, stages: StageCosts) -> float:
    """How long a valid schedule takes."""
    return max(span.end for span in run(schedule, stages))


def _peaks(schedule: Schedule, stages: StageCosts) -> list[float]:
    return [peak(order, stages.share) for order in schedule.orders]


def _limits(in_flight: Amounts, devices: int, chunks: int) -> list[float]:
    limits = broadcast("in_flight", in_flight, devices, "device")
    if not all(isinstance(limit, Real) and not isinstance(limit, bool) and limit >= 1 for limit in limits):
        raise ValueError(f"in_flight must be at least 1, the activations of one chunk, not {in_flight!r}.")
    return [float(min(limit, chunks)) for limit in limits]
