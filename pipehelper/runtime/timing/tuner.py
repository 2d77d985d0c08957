"""The `auto` schedule: ordered by estimated costs at first, and by measured ones from the third step on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from pipehelper import schedules
from pipehelper.runtime.executor.timer import TurnTiming, typical_seconds
from pipehelper.schedules import Costs, Kind, Schedule
from pipehelper.schedules.costs import Amounts
from pipehelper.schedules.planner import refit, without_idle_splits

MEASURED_STEPS = 2
_MOST_SCHEDULES = 32
# Turns vary, and in an order without slack each late one delays all others. So a chunk is planned to arrive
# this share of a forward turn late, which also covers its copy.
_SLACK = 0.1
_ALIKE = 0.8  # chunks that are all above this share of the largest are planned as equals


class Tuner:
    """Orders the work along one path. `activation` is what each position keeps, as for `Costs`."""

    def __init__(
        self, placement: tuple[int, ...], in_flight: Sequence[int], activation: Amounts = 1.0
    ) -> None:
        self.placement = placement
        self.costs = replace(Costs.per_device(placement), activation=activation)
        self._in_flight = list(in_flight[: max(placement) + 1])
        self._steps = 0
        self._timings: list[TurnTiming] = []
        self._schedules: dict[int, Schedule] = {}

    @property
    def is_measuring(self) -> bool:
        return self._steps < MEASURED_STEPS and len(set(self.placement)) > 1

    def schedule(self, sizes: Sequence[float]) -> Schedule:
        """For chunks of these sizes, relative to the largest."""
        chunks = len(sizes)
        if len(set(self.placement)) == 1:
            return schedules.build("sequential", self.placement, chunks)
        if chunks not in self._schedules:
            if len(self._schedules) >= _MOST_SCHEDULES:
                self._schedules.clear()
            self._schedules[chunks] = schedules.auto(self.placement, chunks, self.costs, self._in_flight)
        schedule = self._schedules[chunks]
        if min(sizes) <= _ALIKE:
            schedule = refit(schedule, self.costs, self._in_flight, sizes)
        return schedule if self.is_measuring else without_idle_splits(schedule)  # it measures the two apart

    def learn(self, timings: Sequence[TurnTiming]) -> None:
        self._timings += timings
        self._steps += 1
        if not self.is_measuring:
            self.costs = replace(_costs(self._timings, len(self.placement)), activation=self.costs.activation)
            self._timings = []
            self._schedules.clear()


def _costs(timings: Sequence[TurnTiming], stages: int) -> Costs:
    samples: defaultdict[tuple[int, Kind], list[TurnTiming]] = defaultdict(list)
    for timing in timings:
        samples[timing.turn.stage, timing.turn.kind].append(timing)

    def typical(stage: int, kind: Kind) -> float:
        return typical_seconds(samples[stage, kind])

    forward = [typical(stage, Kind.FORWARD) for stage in range(stages)]
    return Costs(
        forward=forward,
        transfer=_SLACK * fmean(forward),
        input=[typical(stage, Kind.INPUT) or typical(stage, Kind.BACKWARD) for stage in range(stages)],
        weight=[typical(stage, Kind.WEIGHT) for stage in range(stages)],
    )
