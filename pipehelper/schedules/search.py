"""Search for the policy under which greedy scheduling gives the shortest step.

The effort is counted in turns simulated, never in seconds, so the same arguments always give the same order.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from statistics import fmean

from pipehelper.schedules.costs import ROUNDING, StageCosts
from pipehelper.schedules.greedy import LEAST_ROOM, GreedyRun, Policy
from pipehelper.schedules.schedule import stages_by_device

# Where the search starts: (windows, ranking, patience, eager). Each was picked for adding the most to those
# before it, over equal and unequal stages in line, looped and V layouts.
_STARTING_POLICIES = (
    ("fair", "forward", 0, True),
    ("narrow", "paced 1", 0, True),
    ("open", "paced 1", 0.5, True),
    ("fitted", "paced 1", 0, True),
    ("narrow", "paced 1", 1, True),
    ("fair", "forward, then fresh", 0.5, True),
    ("wide", "paced 2", 0, False),
    ("fair", "backward", 0, False),
    ("fair", "paced 2", 0.5, True),
    ("open", "paced 1", 1, True),
    ("narrow", "paced 2", 0, True),
    ("wide", "forward, then fresh", 0.5, True),
    ("open", "forward, then fresh", 1, False),
)
_FEWEST_RUNS, _MOST_RUNS = 3, 100


def search(
    stages: StageCosts, chunks: int, limits: Sequence[float], effort: int, finalists: int = 1
) -> GreedyRun:
    """Return the shortest run found within `limits`, after simulating about `effort` turns.

    Policies are tried on a shortened step, and only the best few `finalists` on the whole.
    """
    # A step has a start, a steady part and an end. A few rounds show all three, however long it is.
    sample = chunks if stages.sizes else min(chunks, max(24, 4 * len(set(stages.placement))))
    runs = min(max(effort // (3 * len(stages.placement) * sample), _FEWEST_RUNS), _MOST_RUNS)
    tried: dict[Policy, GreedyRun] = {}
    unbeatable = 0.0 if stages.sizes else lower_bound(stages, sample) * (1 + ROUNDING)
    for policy in itertools.islice(_policies(stages, limits, tried), runs):
        if policy not in tried:
            tried[policy] = GreedyRun(stages, sample, limits, policy)
            if tried[policy].makespan <= unbeatable:
                break
    ranked = sorted(tried, key=lambda policy: tried[policy].makespan)[:finalists]
    finals = (
        tried[policy] if sample == chunks else GreedyRun(stages, chunks, limits, policy) for policy in ranked
    )
    return min(finals, key=lambda greedy_run: greedy_run.makespan)


def lower_bound(stages: StageCosts, chunks: int) -> float:
    """Return a time that no order can beat, even with unlimited memory.

    A device cannot start before the first chunk reaches it. Then it has all of its work to do, and only its
    weight gradients can overlap the last gradient's way back. Nor is a step shorter than one chunk's trip.
    """
    reach, way_back = [0.0], [0.0]
    for forward, input, weight, transfer in zip(
        stages.forward, stages.input, stages.weight, stages.transfer, strict=True
    ):
        reach.append(reach[-1] + forward + transfer)
        way_back.append(transfer + input + max(weight, way_back[-1]))
    bound = reach[-1] + way_back[-1]
    for own in filter(None, stages_by_device(stages.placement)):
        urgent = chunks * sum(stages.forward[stage] + stages.input[stage] for stage in own)
        deferrable = chunks * sum(stages.weight[stage] for stage in own)
        bound = max(bound, reach[own[0]] + urgent + max(deferrable, way_back[own[0]]))
    return bound


def _policies(
    stages: StageCosts, limits: Sequence[float], tried: dict[Policy, GreedyRun]
) -> Iterator[Policy]:
    """Yield the starting policies, then small changes to the best one in `tried`, which the caller fills."""
    count = len(stages.placement)
    mean_size = fmean(max(size, LEAST_ROOM) for size in stages.sizes or [1.0])
    rankings, windows = _rankings(stages), _windows(stages, [limit / mean_size for limit in limits])
    for width, ranking, patience, eager in _STARTING_POLICIES:
        yield Policy(windows[width], *rankings[ranking], (patience,) * count, eager)
    rng = random.Random(0)
    while True:
        best = min(reversed(tried), key=lambda policy: tried[policy].makespan)  # a tie goes to the newest
        stage, draw = rng.randrange(count), rng.random()
        if draw < 0.4:
            window = min(max(1, best.windows[stage] + rng.choice((-1, 1))), windows["open"][stage])
            yield best._replace(windows=(*best.windows[:stage], window, *best.windows[stage + 1 :]))
        elif draw < 0.8:
            patience = (best.patience[stage] + rng.choice((0.25, 0.5, 0.75, 1))) % 1.25
            yield best._replace(patience=(*best.patience[:stage], patience, *best.patience[stage + 1 :]))
        elif draw < 0.9:
            ranks, pace = rng.choice(list(rankings.values()))
            yield best._replace(ranks=ranks, pace=pace)
        else:
            yield best._replace(eager=not best.eager)


def _rankings(stages: StageCosts) -> dict[str, tuple[tuple[float, ...], float]]:
    """Return the ranks and pace of each ranking. Weight gradients compete only among themselves."""
    count = len(stages.placement)

    def queues(forward: range, gradient: range, weight: range) -> tuple[float, ...]:
        triples = zip(forward, gradient, weight, strict=True)
        return tuple(rank for f, i, w in triples for rank in (f, i + 0.1, w))  # a forward wins a tie

    up, down = range(count), range(count - 1, -1, -1)
    then_up, then_down = range(count, 2 * count), range(2 * count - 1, count - 1, -1)
    depth = count / len(set(stages.placement))
    return {
        "forward": (queues(down, then_up, up), 0),
        "forward, then fresh": (queues(down, then_down, up), 0),
        "backward": (queues(then_down, up, up), 0),
        # As in a steady pipeline, where each chunk follows the one before by a fixed number of stages.
        **{f"paced {gap}": (queues(up, then_down, down), gap * depth) for gap in (1, 2, 3)},
    }


def _windows(stages: StageCosts, limits: Sequence[float]) -> dict[str, tuple[int, ...]]:
    """Share out memory by how long each stage waits for its gradient, rounding in several ways."""
    trips = [f + i + 2 * t for f, i, t in zip(stages.forward, stages.input, stages.transfer, strict=True)]
    waits, shares = list(itertools.accumulate(reversed(trips)))[::-1], stages.share
    hosts = list(zip(stages_by_device(stages.placement), limits, strict=True))
    period = max(sum(waits[stage] * shares[stage] for stage in own) / limit for own, limit in hosts)
    # A stage that keeps no activations must not run ahead for ever either: its outputs take memory.
    widest = max(len(waits), *(limit * len(own) for own, limit in hosts))

    def rounded(extra: float) -> tuple[int, ...]:
        sizes = (min(wait / period + extra, widest) if period else widest for wait in waits)
        return tuple(max(1, math.ceil(size - ROUNDING)) for size in sizes)

    fitted = list(rounded(0))
    for own, limit in hosts:  # shrink each device's first window by what rounding added to its others
        if own and shares[own[0]] > ROUNDING:
            left = limit - sum(fitted[stage] * shares[stage] for stage in own[1:])
            fitted[own[0]] = max(1, min(fitted[own[0]], int(left / shares[own[0]] + ROUNDING)))
    extras = {"narrow": -0.5, "fair": 0, "wide": 1, "open": math.inf}
    return {"fitted": tuple(fitted)} | {name: rounded(extra) for name, extra in extras.items()}
