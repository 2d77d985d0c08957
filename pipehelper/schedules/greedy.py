"""Find an order by playing the step through: whenever a device is free, it takes its most urgent turn."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from .costs import Stages
from .schedule import B, F, I, Schedule, Turn, W, stages_by_device


def play(stages: Stages, chunks: int, windows: Sequence[int], split: bool) -> Schedule:
    placement = stages.placement
    count = len(placement)
    hosted = stages_by_device(placement)
    fe: list[list[float]] = [[] for _ in placement]
    be: list[list[float]] = [[] for _ in placement]
    free = [0.0] * len(hosted)
    orders: list[list[Turn]] = [[] for _ in hosted]

    def choose(d: int) -> tuple[float, int, int, int] | None:
        best = None
        for s in hosted[d]:
            f, b = len(fe[s]), len(be[s])
            if b < f and (s == count - 1 or b < len(be[s + 1])):
                c = (max(free[d], be[s + 1][b] if s < count - 1 else 0), 0, -s, d)
                best = c if best is None else min(best, c)
            if f < chunks and f - b < windows[s] and (s == 0 or f < len(fe[s - 1])):
                c = (max(free[d], fe[s - 1][f] if s else 0), 1, -s, d)
                best = c if best is None else min(best, c)
        return best

    heap = [c for d in range(len(hosted)) if (c := choose(d))]
    while heap:
        c = heapq.heappop(heap)
        start, forward, s, d = c
        if choose(d) != c:
            continue
        s = -s
        if forward:
            orders[d].append(Turn(s, F, len(fe[s])))
            free[d] = start + stages.forward[s]
            fe[s].append(free[d])
        else:
            orders[d] += [Turn(s, kind, len(be[s])) for kind in ((I, W) if split else (B,))]
            free[d] = start + stages.input[s] + stages.weight[s]
            be[s].append(free[d])
        for other in {d, placement[min(s + 1, count - 1) if forward else max(s - 1, 0)]}:
            if c2 := choose(other):
                heapq.heappush(heap, c2)
    return Schedule(placement, chunks, tuple(map(tuple, orders)))
