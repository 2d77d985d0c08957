"""Find an order by playing the step through: whenever a device is free, it takes its most urgent turn.

The chunks of one stage and kind always go in order, so they form a queue, called a lane here. Stage `s`
has the lanes `3s` (forward), `3s + 1` (input gradient) and `3s + 2` (weight gradient), and a device's order
is told by the lanes that it serves. A stage with no weight gradient to put off leaves its third lane empty.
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
LEAST_ROOM = 0.5  # that a chunk takes, however small: not all of a model's memory shrinks with its input


class Policy(NamedTuple):
    """How a device chooses among its turns. Every policy gives a valid schedule within the memory limits."""

    windows: tuple[int, ...]  # per stage: the most chunks that may await their gradient
    ranks: tuple[float, ...]  # per lane: a turn's rank is `ranks[lane] + pace * chunk`, and low goes first
    pace: float
    patience: tuple[float, ...]  # per stage: the part of a turn that must fit before a more urgent one comes
    eager: bool  # whether a weight gradient takes over the rank of a forward that lacks memory


class Game:
    """One step played under one policy. Making it plays it.

    Attributes:
        makespan: What the simulator will find for `schedule()`.
    """

    def __init__(self, stages: StageCosts, chunks: int, limits: Sequence[float], policy: Policy) -> None:
        self._stages, self._chunks, self._policy = stages, chunks, policy
        self._sizes = stages.sizes or (1.0,) * chunks
        self._bulks = [max(size, LEAST_ROOM) for size in self._sizes]
        hosted = stages_by_device(stages.placement)
        self._durations = [*itertools.chain(*zip(stages.forward, stages.input, stages.weight, strict=True))]
        tie = ROUNDING * sum(self._durations)
        self._leads = [policy.patience[lane // 3] * time + tie for lane, time in enumerate(self._durations)]
        # Per lane: when the input of each turn arrives, as far as is known, and how many turns are taken.
        self._arrivals: list[list[float]] = [[0.0] * chunks, *([] for _ in self._durations[1:])]
        self._taken = [0] * len(self._durations)
        # Per device: the lanes with a turn on its way, a heap of the weight gradients that it has put off,
        # when it falls free, and what it has run.
        self._open: list[list[int]] = [[0] if 0 in own else [] for own in hosted]
        self._owed: list[list[tuple[float, int]]] = [[] for _ in hosted]
        self._clocks = [0.0] * len(hosted)
        self._orders: list[list[int]] = [[] for _ in hosted]
        # A device full of half-finished chunks would deadlock. So one share stays reserved for the oldest
        # chunk that has yet to pass its last stage (its `exit`), and younger chunks draw on what is `spare`.
        self._room = [limit + ROUNDING for limit in limits]
        self._spare = [limit - 1 + ROUNDING / 2 for limit in limits]  # rounding must not eat the reserve
        self._drawn = [[0.0] * (chunks + 1) if own else [] for own in hosted]
        self._exits = [3 * max(own, default=0) for own in hosted]
        self._play()
        self.makespan = max(self._clocks)

    def schedule(self) -> Schedule:
        """Return the orders that were played."""
        stages = self._stages
        lanes = [
            map(Turn, itertools.repeat(stage), itertools.repeat(kind), itertools.count())
            for stage, weight in enumerate(stages.weight)
            for kind in (F, I if weight else B, W)
        ]
        orders = tuple(tuple([next(lanes[lane]) for lane in order]) for order in self._orders)
        return Schedule(stages.placement, self._chunks, orders)

    def _play(self) -> None:
        choices = [self._choose(device) for device in range(len(self._orders))]
        queue = [choice for choice in choices if choice]
        while queue:
            start, device, lane = choice = heapq.heappop(queue)
            if choice is not choices[device]:  # the device has had news since
                continue
            receiver = self._take(start, device, lane)
            for affected in (device,) if receiver == device else (device, receiver):
                choices[affected] = fresh = self._choose(affected)
                if fresh:
                    heapq.heappush(queue, fresh)

    def _choose(self, device: int) -> tuple[float, int, int] | None:
        """Return the start, device and lane of the turn that the device would take next."""
        windows, ranks, pace, _, eager = self._policy
        lanes, owed, now, taken = self._open[device], self._owed[device], self._clocks[device], self._taken
        if len(lanes) > 1:
            lanes.sort(key=lambda lane: ranks[lane] + pace * taken[lane])
        best, best_start = None, math.inf
        for lane in lanes:
            chunk = taken[lane]
            start = self._arrivals[lane][chunk]
            if start < now:
                start = now
            if lane % 3 == FORWARD:
                share = self._stages.share[lane // 3] * self._bulks[chunk]
                if chunk - taken[lane + INPUT] >= windows[lane // 3]:
                    continue
                if share > self._spare[device] and chunk > taken[self._exits[device]]:
                    continue
                if share > self._room[device]:
                    if not (eager and owed and start <= now + self._durations[owed[0][1]]):
                        continue
                    lane, start = owed[0][1], now
            if start + self._leads[lane] < best_start:
                best, best_start = lane, start
        if owed and now + self._leads[owed[0][1]] < best_start:
            return now, device, owed[0][1]
        return None if best is None else (best_start, device, best)

    def _take(self, start: float, device: int, lane: int) -> int:
        """Run a turn, and return the device that gets its result."""
        stages, (stage, kind), chunk = self._stages, divmod(lane, 3), self._taken[lane]
        self._orders[device].append(lane)
        self._clocks[device] = end = start + self._durations[lane] * self._sizes[chunk]
        share = stages.share[stage] * self._bulks[chunk]
        self._taken[lane] += 1
        if kind == WEIGHT:
            heapq.heappop(self._owed[device])
            self._room[device] += share
            return device
        if chunk + 1 == len(self._arrivals[lane]):
            self._open[device].remove(lane)
        if kind == FORWARD:
            self._hold(device, lane, chunk, share)
            onward = lane + 3 if lane + 3 < len(self._taken) else lane + INPUT
            return self._send(onward, end + stages.transfer[stage])
        if stages.weight[stage]:
            rank = self._policy.ranks[lane + 1] + self._policy.pace * chunk
            heapq.heappush(self._owed[device], (rank, lane + 1))
        else:
            self._room[device] += share
        return self._send(lane - 3, end + stages.transfer[stage - 1]) if stage else device

    def _hold(self, device: int, lane: int, chunk: int, share: float) -> None:
        self._room[device] -= share
        if lane == self._exits[device]:  # the reserve passes to the next chunk
            self._spare[device] += self._drawn[device][chunk + 1]
        elif chunk > self._taken[self._exits[device]]:
            self._spare[device] -= share
            self._drawn[device][chunk] += share

    def _send(self, lane: int, arrival: float) -> int:
        device, arrivals = self._stages.placement[lane // 3], self._arrivals[lane]
        if len(arrivals) == self._taken[lane]:
            self._open[device].append(lane)
        arrivals.append(arrival)
        return device
