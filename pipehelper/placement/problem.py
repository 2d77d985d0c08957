"""The cut as an optimisation problem: the smallest slowest stage that fits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, permutations

from ..schedules import build
from .costs import Cost
from .memory import OPTIMIZERS, Footprint, Ledger, fullest_moments
from .partition import Load, best_cut
from .parts import Part, edges_between

Cut = Sequence[int]  # the index of each stage's first part, and then the number of parts


@dataclass(frozen=True)
class Problem:
    """All that decides a cut.

    Attributes:
        parts: In order of use.
        costs: One per part, as if nothing were recomputed.
        recomputed: The names of the layers that are.
        layout: The worker of each stage.
        speeds: One per worker.
        limits: Bytes, one per worker.
        schedule: Its name.
        chunks: In one step.
        optimizer: A key of `OPTIMIZERS`.
    """

    parts: Sequence[Part]
    costs: Sequence[Cost]
    recomputed: frozenset[str]
    layout: Sequence[int]
    speeds: Sequence[float]
    limits: Sequence[float]
    schedule: str
    chunks: int
    optimizer: str

    @cached_property
    def paid(self) -> list[Cost]:
        """The costs with recomputation."""
        pairs = zip(self.parts, self.costs, strict=True)
        return [cost.recomputed() if part.name in self.recomputed else cost for part, cost in pairs]

    @cached_property
    def _ledger(self) -> Ledger:
        return Ledger(self.parts, self.paid, OPTIMIZERS[self.optimizer])

    @cached_property
    def _work(self) -> list[float]:
        total = sum(cost.work for cost in self.paid)
        trace = 1e-9 * total / len(self.parts) or 1.0  # spreads the parts that cost nothing
        return [0.0, *accumulate(cost.work + trace for cost in self.paid)]

    @cached_property
    def _moments(self) -> list[list[dict[int, float]]]:
        """For each worker, the fewest chunks that the schedule can make its stages hold."""
        if not any(cost.kept for cost in self.costs):
            return [[{}] for _ in self.limits]
        if self.optimizer == "none":  # what stays is the output, and that of every chunk
            return [[dict.fromkeys(range(len(self.layout)), self.chunks)] for _ in self.limits]
        name = "1f1b" if self.schedule == "auto" else self.schedule
        moments = fullest_moments(build(name, self.layout, self.chunks))
        return moments + [[{}]] * (len(self.limits) - len(moments))

    def footprint(self, cut: Cut, worker: int, in_flight: int | None = None) -> Footprint:
        """A worker's peak, with the schedule's own number of chunks in flight unless one is given."""
        spans = {s: range(*span) for s, span in enumerate(pairwise(cut)) if self.layout[s] == worker}
        if in_flight is None:
            return self._ledger.footprint(spans, self._moments[worker])
        return self._ledger.footprint(spans, [dict.fromkeys(spans, min(in_flight, self.chunks))])

    def shortfalls(self, cut: Cut) -> list[float]:
        """The bytes that each worker lacks."""
        return [max(0, self.footprint(cut, worker).peak - limit) for worker, limit in enumerate(self.limits)]

    def solve(self) -> Cut:
        """The fastest cut that fits; if none does, the one that comes closest."""
        fastest = self._best(self._time)
        assert fastest is not None  # there are no more stages than layers
        if not any(self.shortfalls(fastest)):
            return fastest
        fitting = self._best(lambda *stage: math.inf if self._lack(*stage) else self._time(*stage))
        return self._repair(fitting or self._best(self._lack) or fastest)

    @cached_property
    def _edges(self) -> list[int]:
        return edges_between(self.parts)

    def _best(self, load: Load) -> Cut | None:
        edges = self._edges
        found = best_cut(len(edges) - 1, len(self.layout), lambda s, i, j: load(s, edges[i], edges[j]))
        return found and [edges[index] for index in found]

    def _time(self, stage: int, start: int, stop: int) -> float:
        return (self._work[stop] - self._work[start]) / self.speeds[self.layout[stage]]

    def _lack(self, stage: int, start: int, stop: int) -> float:
        worker = self.layout[stage]
        need = self._ledger.footprint({stage: range(start, stop)}, self._moments[worker])
        return max(0, need.peak - self.limits[worker])

    def _repair(self, cut: Cut) -> Cut:
        """Stages that fit one by one may not fit a worker together: pass layers on while that helps."""
        if len(set(self.layout)) == len(self.layout):
            return cut

        def badness(cut: Cut) -> tuple[float, float]:
            times = (self._time(stage, *span) for stage, span in enumerate(pairwise(cut)))
            return sum(lack * lack for lack in self.shortfalls(cut)), max(times)

        while badness(better := min(self._neighbours(cut), key=badness, default=cut)) < badness(cut):
            cut = better
        return cut

    def _neighbours(self, cut: Cut) -> Iterator[Cut]:
        """The cuts in which one stage has a layer fewer and another has one more."""
        indexes = [self._edges.index(edge) for edge in cut]
        counts = [stop - start for start, stop in pairwise(indexes)]
        for giver, taker in permutations(range(len(counts)), 2):
            if counts[giver] > 1:
                changed = (count - (s == giver) + (s == taker) for s, count in enumerate(counts))
                yield [self._edges[index] for index in (0, *accumulate(changed))]

    def in_flight(self, cut: Cut) -> list[int]:
        """For each worker, the most chunks that fit, from ZB-H1's count down to 1F1B's."""
        workers = max(self.layout) + 1
        counts = []
        for worker, limit in enumerate(self.limits):
            fewest = max(1, workers - worker)
            fitting = (n for n in range(workers, fewest, -1) if self.footprint(cut, worker, n).peak <= limit)
            counts.append(next(fitting, fewest))
        return counts
