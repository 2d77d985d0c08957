"""The cut as an optimisation problem: the smallest slowest stage that fits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, permutations

from pipehelper.placement.costs import Cost
from pipehelper.placement.memory import OPTIMIZERS, Footprint, Ledger, Moment, fullest_moments
from pipehelper.placement.partition import Load, best_cut
from pipehelper.placement.parts import Part, edges_between
from pipehelper.schedules import Costs, Schedule, auto, build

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
        fixed: The cut, if it is not ours to choose.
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
    fixed: Cut | None = None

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

    def _moments_of(self, schedule: Callable[[], Schedule]) -> list[list[Moment]]:
        """For each worker, when its memory may peak. The schedule is built only if it matters."""
        stages, workers = range(len(self.layout)), range(len(self.limits))
        if not any(cost.kept or cost.working for cost in self.costs):
            return [[] for _ in workers]
        if self.optimizer == "none":  # what stays is the output, and that of every chunk
            done = tuple((stage, self.chunks - 1, 0) for stage in stages)
            return [
                [Moment(stage, others=done) for stage in stages if self.layout[stage] == w] for w in workers
            ]
        orders = schedule().orders
        return [fullest_moments(orders[worker]) if worker < len(orders) else [] for worker in workers]

    @cached_property
    def _moments(self) -> list[list[Moment]]:
        """Those of the named schedule; the automatic one can be as frugal as 1F1B."""
        name = "1f1b" if self.schedule == "auto" else self.schedule
        return self._moments_of(lambda: build(name, tuple(self.layout), self.chunks))

    def _spans(self, cut: Cut, worker: int) -> dict[int, range]:
        return {
            stage: range(*span) for stage, span in enumerate(pairwise(cut)) if self.layout[stage] == worker
        }

    def _footprints(self, cut: Cut, moments: Sequence[Sequence[Moment]]) -> list[Footprint]:
        return [self._ledger.footprint(self._spans(cut, worker), own) for worker, own in enumerate(moments)]

    def shortfalls(self, cut: Cut) -> list[float]:
        """The bytes that each worker lacks."""
        needs = self._footprints(cut, self._moments)
        return [max(0, need.peak - limit) for need, limit in zip(needs, self.limits, strict=True)]

    @cached_property
    def cut(self) -> Cut:
        """The fastest cut that fits; if none does, the one that comes closest."""
        fastest = self.fixed or self._best(self._time)
        assert fastest is not None  # there are no more stages than layers
        if self.fixed or not any(self.shortfalls(fastest)):
            return fastest
        fitting = self._best(lambda *stage: math.inf if self._lack(*stage) else self._time(*stage))
        return self._repair(fitting or self._best(self._lack) or fastest)

    def fits(self) -> bool:
        """Whether any cut does."""
        whole = self._ledger.footprint({0: range(len(self.parts))}, [])
        return whole.peak - whole.activations <= sum(self.limits) and not any(self.shortfalls(self.cut))

    @cached_property
    def stage_costs(self) -> Costs:
        """The time and the activations of each stage of the cut."""
        rows = []
        for worker, (start, stop) in zip(self.layout, pairwise(self.cut), strict=True):
            columns = zip(
                *((c.forward, c.input, c.weight, c.kept) for c in self.paid[start:stop]), strict=True
            )
            *work, kept = map(sum, columns)
            rows.append((*(amount / self.speeds[worker] for amount in work), kept or 1))
        forward, input, weight, activation = zip(*rows, strict=True)
        return Costs(forward, input, weight, activation=activation)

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

    def predict(self) -> tuple[list[int], list[Footprint]]:
        """How many chunks each worker may hold, and its peak.

        The automatic schedule starts from ZB-H1's count, and goes down to 1F1B's where memory is short.
        """
        workers = max(self.layout) + 1
        fewest = [max(1, workers - worker) for worker in range(len(self.limits))]
        counts = [workers] * len(self.limits)
        if self.schedule != "auto":
            return counts, self._footprints(self.cut, self._moments)

        def schedule() -> Schedule:
            return auto(tuple(self.layout), self.chunks, self.stage_costs, counts[:workers])

        while True:
            needs = self._footprints(self.cut, self._moments_of(schedule))
            over = [worker for worker, need in enumerate(needs) if need.peak > self.limits[worker]]
            if not over:
                return counts, needs
            if all(counts[worker] == fewest[worker] for worker in over):
                return fewest, self._footprints(self.cut, self._moments)
            for worker in over:
                counts[worker] = max(fewest[worker], counts[worker] - 1)
