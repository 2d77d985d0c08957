"""Find an order by simulating the step: whenever a device is free, it takes its most urgent turn.

The chunks of one stage and kind always go in order, so they form a queue. Stage `s`
has the queues `3s` (forward), `3s + 1` (input gradient) and `3s + 2` (weight gradient), and a device's order
is told by the queues that it serves. A stage with no weight gradient to put off leaves its third queue empty.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pipehelper.schedules.costs import ROUNDING, StageCosts
from pipehelper.schedules.schedule import B, F, I, Schedule, Turn, W, stages_by_device

FORWARD, INPUT, WEIGHT = range(3)
# A chunk counts for at least this share of the largest one's memory, as not all of it shrinks with the input.
LEAST_ROOM = 0.5


class Policy(NamedTuple):
    """How a device chooses among its turns. Every policy gives a valid schedule within the memory limits."""

    windows: tuple[int, ...]  # per stage: the most chunks that may await their gradient
    ranks: tuple[float, ...]  # per queue: a turn's rank is `ranks[queue] + pace * chunk`, and low goes first
    pace: float
    patience: tuple[float, ...]  # per stage: the part of a turn that must fit before a more urgent one comes
    eager: bool  # whether a weight gradient takes over the rank of a forward that lacks memory


class GreedyRun:
    """One step, simulated under one policy. The constructor runs the simulation.

    Attributes:
        makespan: What the simulator will find for `schedule()`.
    """

    def __init__(self, stages: StageCosts, chunks: int, limits: Sequence[float], policy: Policy) -> None:
        self._stages, self._chunks, self._policy = stages, chunks, policy
        self._sizes = stages.sizes or (1.0,) * chunks
        self._memory_sizes = [max(size, LEAST_ROOM) for size in self._sizes]
        hosted = stages_by_device(stages.placement)
        self._durations = [*itertools.chain(*zip(stages.forward, stages.input, stages.weight, strict=True))]
        tie = ROUNDING * sum(self._durations)
        self._leads = [policy.patience[queue // 3] * time + tie for queue, time in enumerate(self._durations)]
        # Per queue: when the input of each turn arrives, as far as is known, and how many turns are taken.
        self._arrivals: list[list[float]] = [[0.0] * chunks, *([] for _ in self._durations[1:])]
        self._taken = [0] * len(self._durations)
        # Per device: the queues with a turn on its way, a heap of the weight gradients that it has put off,
        # when it falls free, and what it has run.
        self._open: list[list[int]] = [[0] if 0 in own else [] for own in hosted]
        self._deferred: list[list[tuple[float, int]]] = [[] for _ in hosted]
        self._clocks = [0.0] * len(hosted)
        self._orders: list[list[int]] = [[] for _ in hosted]
        # A device full of half-finished chunks would deadlock. So one share stays reserved for the oldest
        # chunk that has yet to pass its last stage (its `exit`), and younger chunks draw on what is `spare`.
        self._room = [limit + ROUNDING for limit in limits]
        self._spare = [limit - 1 + ROUNDING / 2 for limit in limits]  # rounding must not eat the reserve
        self._drawn = [[0.0] * (chunks + 1) if own else [] for own in hosted]
        self._exits = [3 * max(own, default=0) for own in hosted]
        self._simulate()
        self.makespan = max(self._clocks)

    def schedule(self) -> Schedule:
        """Return the orders that were chosen."""
        stages = self._stages
        queues = [
            map(Turn, itertools.repeat(stage), itertools.repeat(kind), itertools.count())
            for stage, weight in enumerate(stages.weight)
            for kind in (F, I if weight else B, W)
        ]
        orders = tuple(tuple([next(queues[queue]) for queue in order]) for order in self._orders)
        return Schedule(stages.placement, self._chunks, orders)

    def _simulate(self) -> None:
        choices = [self._choose(device) for device in range(len(self._orders))]
        pending = [choice for choice in choices if choice]
        while pending:
            start, device, queue = choice = heapq.heappop(pending)
            if choice is not choices[device]:  # a newer choice has replaced this one
                continue
            receiver = self._take(start, device, queue)
            for affected in (device,) if receiver == device else (device, receiver):
                choices[affected] = fresh = self._choose(affected)
                if fresh:
                    heapq.heappush(pending, fresh)

    def _choose(self, device: int) -> tuple[float, int, int] | None:
        """Return the start, device and queue of the turn that the device would take next."""
        windows, ranks, pace, _, eager = self._policy
        queues, deferred, now, taken = (
            self._open[device],
            self._deferred[device],
            self._clocks[device],
            self._taken,
        )
        if len(queues) > 1:
            queues.sort(key=lambda queue: ranks[queue] + pace * taken[queue])
        best, best_start = None, math.inf
        for queue in queues:
            chunk = taken[queue]
            start = self._arrivals[queue][chunk]
            if start < now:
                start = now
            if queue % 3 == FORWARD:
                share = self._stages.share[queue // 3] * self._memory_sizes[chunk]
                if chunk - taken[queue + INPUT] >= windows[queue // 3]:
                    continue
                if share > self._spare[device] and chunk > taken[self._exits[device]]:
                    continue
                if share > self._room[device]:
                    if not (eager and deferred and start <= now + self._durations[deferred[0][1]]):
                        continue
                    queue, start = deferred[0][1], now
            if start + self._leads[queue] < best_start:
                best, best_start = queue, start
        if deferred and now + self._leads[deferred[0][1]] < best_start:
            return now, device, deferred[0][1]
        return None if best is None else (best_start, device, best)

    def _take(self, start: float, device: int, queue: int) -> int:
        """Run a turn, and return the device that gets its result."""
        stages, (stage, kind), chunk = self._stages, divmod(queue, 3), self._taken[queue]
        self._orders[device].append(queue)
        self._clocks[device] = end = start + self._durations[queue] * self._sizes[chunk]
        share = stages.share[stage] * self._memory_sizes[chunk]
        self._taken[queue] += 1
        if kind == WEIGHT:
            heapq.heappop(self._deferred[device])
            self._room[device] += share
            return device
        if chunk + 1 == len(self._arrivals[queue]):
            self._open[device].remove(queue)
        if kind == FORWARD:
            self._hold(device, queue, chunk, share)
            onward = queue + 3 if queue + 3 < len(self._taken) else queue + INPUT
            return self._send(onward, end + stages.transfer[stage])
        if stages.weight[stage]:
            rank = self._policy.ranks[queue + 1] + self._policy.pace * chunk
            heapq.heappush(self._deferred[device], (rank, queue + 1))
        else:
            self._room[device] += share
        return self._send(queue - 3, end + stages.transfer[stage - 1]) if stage else device

    def _hold(self, device: int, queue: int, chunk: int, share: float) -> None:
        self._room[device] -= share
        if queue == self._exits[device]:  # the reserve passes to the next chunk
            self._spare[device] += self._drawn[device][chunk + 1]
        elif chunk > self._taken[self._exits[device]]:
            self._spare[device] -= share
            self._drawn[device][chunk] += share

    def _send(self, queue: int, arrival: float) -> int:
        device, arrivals = self._stages.placement[queue // 3], self._arrivals[queue]
        if len(arrivals) == self._taken[queue]:
            self._open[device].append(queue)
        arrivals.append(arrival)
        return device
