"""The cut as an optimisation problem: the smallest slowest stage that fits."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import accumulate, filterfalse, islice, pairwise, permutations

from pipehelper.placement.cost.costs import Cost
from pipehelper.placement.cost.example import CostEstimator
from pipehelper.placement.discover.parts import Part, edges_between
from pipehelper.placement.memory import OPTIMIZERS, Footprint, MemoryModel, PeakCandidate, peak_candidates
from pipehelper.placement.solve.chunks import CHUNKS_PER_DEVICE, chunks_to_fill_a_ring
from pipehelper.placement.solve.partition import Load, best_cut
from pipehelper.placement.solve.slices import Slicing, sliced_order
from pipehelper.schedules import Costs, Schedule, auto, build, forward_only, simulate
from pipehelper.schedules.schedule import stages_by_device
from pipehelper.schedules.traits import traits

Bounds = Sequence[int]  # the index of each stage's first part, and then the number of parts

_TRIALS = 8  # cuts that are simulated for each layer that is passed on


@dataclass(frozen=True)
class PartitionProblem:
    """Everything that decides where a model is cut into stages.

    Attributes:
        parts: In order of use.
        costs: One per part, as if nothing were recomputed.
        recomputed: The names of the layers that run again in the backward pass.
        layout: The worker of each stage.
        speeds: One per worker.
        limits: Bytes, one per worker.
        schedule: The schedule's name.
        chunks: The number of chunks in one step.
        optimizer: A key of `OPTIMIZERS`.
        fixed: The cut, if the user's balance or accelerate has already decided it.
        in_flight: The chunks that each worker may hold under the automatic schedule, if the user has said.
        relay: For a replica, the bytes of gradients that one device may send for the others. Otherwise 0.
        slicing: How a training step would cut the rows along the sequence, if it can.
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
    fixed: Bounds | None = None
    in_flight: Sequence[int] | None = None
    relay: int = 0
    slicing: Slicing | None = None
    # The search asks about the same stages many times.
    _shortfall_cache: dict[Hashable, float] = field(default_factory=dict, init=False)

    @cached_property
    def slices(self) -> int:
        """The number in each chunk."""
        return self.slicing.count(self.chunks) if self.slicing and self._holds_activations else 1

    @cached_property
    def effective(self) -> list[Cost]:
        """The costs under this schedule, with recomputation. In a sliced step, the memory is a slice's."""
        # The automatic schedule defers no weight gradient in a stage that recomputes, because deferring
        # would keep the activations that recomputing is meant to drop.
        everywhere = all(part.name in self.recomputed for part in self.parts if part.is_layer)
        effective = []
        for part, cost in zip(self.parts, self.costs, strict=True):
            recomputed = part.name in self.recomputed
            if self.slicing and self.slices > 1:
                cost = self.slicing.of_one_slice(cost, part.is_layer, self.slices)
            if traits(self.schedule).is_tuned:
                cost = replace(cost, deferred=0 if recomputed or everywhere else cost.deferred - cost.slight)
            effective.append(cost.effective(recomputed))
        return effective

    @cached_property
    def _memory_model(self) -> MemoryModel:
        optimizer = OPTIMIZERS[self.optimizer]
        # A chunk's keys and values have their room from its first slice on. One chunk's have gradients too.
        under_way = min(self.chunks, 1 + math.ceil((self.slices + max(self.layout) - 1) / self.slices))
        stored = (under_way + 1) * self.slices
        return MemoryModel(self.parts, self.effective, optimizer, len(self.layout), self.relay, stored)

    @cached_property
    def _work(self) -> list[float]:
        total = sum(cost.work for cost in self.effective)
        # A tiny cost for every part makes the cut spread those that cost nothing, instead of bunching them.
        epsilon = 1e-9 * total / len(self.parts) or 1.0
        return [0.0, *accumulate(cost.work + epsilon for cost in self.effective)]

    @cached_property
    def _holds_activations(self) -> bool:
        return self.optimizer != "none" and any(cost.kept or cost.working for cost in self.costs)

    @cached_property
    def _candidates(self) -> list[list[PeakCandidate]]:
        """For each worker, when its memory may peak."""
        workers = range(len(self.limits))
        if not any(cost.kept or cost.working for cost in self.costs):
            return [[] for _ in workers]
        if not self._holds_activations:  # inference keeps only outputs, but it keeps those of every chunk
            return [self._candidates_holding(worker, self.chunks) for worker in workers]
        if self.slices > 1:
            return self._candidates_of(self._sliced_order())
        if traits(self.schedule).is_tuned:
            return [self._candidates_holding(worker, self.reserved_chunks(worker)) for worker in workers]
        return self._candidates_of(build(self.schedule, tuple(self.layout), self.chunks))

    def _sliced_order(self) -> Schedule:
        # Chunks beyond these find the order in its steady state.
        return sliced_order(self.schedule, self.layout, min(self.chunks, 2 * len(self.layout)), self.slices)

    def _candidates_of(self, schedule: Schedule) -> list[list[PeakCandidate]]:
        orders = [*schedule.orders, *[()] * (len(self.limits) - len(schedule.orders))]
        return list(map(peak_candidates, orders))

    def _candidates_holding(self, worker: int, chunks: int) -> list[PeakCandidate]:
        """The worst cases for so many chunks: all await their backward, or all their weight gradients."""
        stages = [stage for stage, owner in enumerate(self.layout) if owner == worker]
        others = min(chunks, self.chunks) - 1
        waiting, deferred = ((s, others, 0) for s in stages), ((s, 0, others) for s in stages)
        return [
            PeakCandidate(stage, split, held)
            for held in (tuple(waiting), tuple(deferred))[: 1 + self._holds_activations]
            for stage in stages
            for split in (False, True)[: 1 + self._holds_activations]
        ]

    def reserved_chunks(self, worker: int) -> int:
        """The chunks that a worker needs room for under the automatic schedule: by default as under 1F1B."""
        if self.in_flight is not None and len(set(self.layout)) > 1:  # a lone worker runs one chunk at a time
            return self.in_flight[worker]
        return max(1, max(self.layout) + 1 - worker)

    def _spans(self, cut: Bounds, worker: int) -> dict[int, range]:
        return {
            stage: range(*span) for stage, span in enumerate(pairwise(cut)) if self.layout[stage] == worker
        }

    def _footprints(self, cut: Bounds, candidates: Sequence[Sequence[PeakCandidate]]) -> list[Footprint]:
        return [
            self._memory_model.footprint(self._spans(cut, worker), own)
            for worker, own in enumerate(candidates)
        ]

    def shortfalls(self, cut: Bounds) -> list[float]:
        """The bytes that each worker lacks."""
        spans = list(pairwise(cut))
        own = [*stages_by_device(self.layout), *[[]] * len(self.limits)]
        return [
            self._shortfall(worker, *((s, *spans[s]) for s in own[worker]))
            for worker in range(len(self.limits))
        ]

    @cached_property
    def cut(self) -> Bounds:
        """The fastest cut that fits; if none does, the one that comes closest."""
        fastest = self.fixed or self._best(self._time)
        assert fastest is not None  # there are no more stages than layers
        if self.fixed:
            return fastest
        if not any(self.shortfalls(fastest)):
            return self._rebalance(fastest)

        @cache
        def reach(stage: int, start: int) -> int:
            """The last stop with which the stage fits."""
            stops = range(start + 1, len(self.parts) + 1)
            return start + bisect_left(
                stops, True, key=lambda stop: self._shortfall_alone(stage, start, stop) > 0
            )

        fitting = self._best(lambda s, i, j: self._time(s, i, j) if j <= reach(s, i) else math.inf)
        return self._rebalance(fitting or self._best(self._shortfall_alone) or fastest)

    def fits(self) -> bool:
        """Whether some cut keeps every worker within its memory limit."""
        whole = self._memory_model.footprint({0: range(len(self.parts))}, [])
        return whole.peak - whole.activations <= sum(self.limits) and not any(self.shortfalls(self.cut))

    def fits_without_activations(self) -> bool:
        """Whether the weights and training state alone fit. If not, smaller chunks cannot help."""
        return replace(
            self, costs=[Cost(cost.forward, cost.input, cost.weight) for cost in self.costs]
        ).fits()

    @cached_property
    def stage_costs(self) -> Costs:
        """The time and the activations of each stage of the cut."""
        return self._costs_of(self.cut)

    def _costs_of(self, cut: Bounds) -> Costs:
        rows = []
        for worker, (start, stop) in zip(self.layout, pairwise(cut), strict=True):
            parts = [
                (cost.forward, cost.input, cost.weight, cost.kept) for cost in self.effective[start:stop]
            ]
            *work, kept = map(sum, zip(*parts, strict=True))
            rows.append((*(amount / self.speeds[worker] for amount in work), kept or 1))
        forward, input, weight, activation = zip(*rows, strict=True)
        return Costs(forward, input, weight, activation=activation)

    @cached_property
    def _edges(self) -> list[int]:
        return edges_between(self.parts)

    def _best(self, load: Load) -> Bounds | None:
        edges = self._edges
        found = best_cut(len(edges) - 1, len(self.layout), lambda s, i, j: load(s, edges[i], edges[j]))
        return found and [edges[index] for index in found]

    def _time(self, stage: int, start: int, stop: int) -> float:
        return (self._work[stop] - self._work[start]) / self.speeds[self.layout[stage]]

    def _shortfall_alone(self, stage: int, start: int, stop: int) -> float:
        return self._shortfall(self.layout[stage], (stage, start, stop))

    def _shortfall(self, worker: int, *stages: tuple[int, int, int]) -> float:
        """The bytes that a worker lacks for these stages, each with its start and stop."""
        if (key := (worker, stages)) not in self._shortfall_cache:
            spans = {stage: range(start, stop) for stage, start, stop in stages}
            need = self._memory_model.footprint(spans, self._candidates[worker])
            self._shortfall_cache[key] = max(0, need.peak - self.limits[worker])
        return self._shortfall_cache[key]

    def _rebalance(self, cut: Bounds) -> Bounds:
        """Move layers between stages while that helps, since a worker's stages may overload it together."""
        if len(set(self.layout)) == len(self.layout):
            return cut

        def overflow(cut: Bounds) -> float:
            return sum(short * short for short in self.shortfalls(cut))

        while overflow(cut):
            improved = min(self._neighbours(cut), key=overflow, default=cut)
            if overflow(improved) >= overflow(cut):
                break
            cut = improved
        while not overflow(cut):
            trials = islice(filterfalse(overflow, self._evener(cut)), _TRIALS)
            if (faster := min([cut, *trials], key=self._makespan)) is cut:
                break
            cut = faster
        return cut

    def _unevenness(self, cut: Bounds) -> tuple[float, float]:
        """The sums of the squared loads of the workers and of the stages, rounded so that ties are ties."""
        stages = [self._time(stage, *span) / self._work[-1] for stage, span in enumerate(pairwise(cut))]
        workers = [sum(stages[stage] for stage in own) for own in stages_by_device(self.layout)]
        return round(sum(load**2 for load in workers), 6), round(sum(load**2 for load in stages), 6)

    def _evener(self, cut: Bounds) -> list[Bounds]:
        """The neighbours whose workers are more evenly loaded, the best first."""
        now, _ = self._unevenness(cut)
        ranked = sorted((self._unevenness(other), other) for other in self._neighbours(cut))
        return [other for (workers, _), other in ranked if workers < now]

    def _makespan(self, cut: Bounds) -> float:
        """Simulate a step. A named order assumes equal stages, so a more even load may still be slower."""
        chunks = self.chunks if self.chunks > 1 else CHUNKS_PER_DEVICE * len(self.limits)
        name = "interleaved" if traits(self.schedule).is_tuned else self.schedule
        order = forward_only if self.optimizer == "none" else partial(build, name)
        return simulate(order(self.layout, chunks), self._costs_of(cut)).makespan

    def _neighbours(self, cut: Bounds) -> Iterator[Bounds]:
        """The cuts in which one stage has a layer fewer and another has one more."""
        indexes = [self._edges.index(edge) for edge in cut]
        counts = [stop - start for start, stop in pairwise(indexes)]
        for giver, taker in permutations(range(len(counts)), 2):
            if counts[giver] > 1:
                changed = (count - (s == giver) + (s == taker) for s, count in enumerate(counts))
                yield [self._edges[index] for index in (0, *accumulate(changed))]

    def predict(self) -> tuple[list[int], list[Footprint]]:
        """How many chunks each worker may hold, and its peak.

        Whatever order the automatic schedule learns within those counts will fit. Where the user has given
        the counts, or a worker does not fit, the peak is that of the fullest such order, which is the one
        that was checked. Otherwise it is that of the order with which the schedule starts.
        """
        checked = self._footprints(self.cut, self._candidates)
        if self.slices > 1 or self.in_flight is not None or not self._is_limited:
            return self.chunks_held, checked
        counts, most = self.chunks_held, max(self.layout) + 1
        first = auto(tuple(self.layout), self.chunks, Costs.per_device(self.layout), counts[:most])
        expected = self._footprints(self.cut, self._candidates_of(first))
        return counts, [
            worst if worst.peak > limit else usual
            for worst, usual, limit in zip(checked, expected, self.limits, strict=True)
        ]

    @cached_property
    def chunks_held(self) -> list[int]:
        """For each worker, how many chunks' activations the automatic schedule may hold."""
        if self.slices > 1:  # slices have an order of their own, so the counts are for other batches
            return replace(self, slicing=None, fixed=self.cut).chunks_held
        if self.in_flight is not None:
            return list(self.in_flight)
        most, workers = max(self.layout) + 1, range(len(self.limits))
        keeps_little = all(part.name in self.recomputed for part in self.parts if part.is_layer)
        if len(self.layout) > most and traits(self.schedule).is_tuned and (self._is_limited or keeps_little):
            most = chunks_to_fill_a_ring(most)
        return [self._most_that_fit(worker, most) if self._is_limited else most for worker in workers]

    @property
    def _is_limited(self) -> bool:
        return traits(self.schedule).is_tuned and self._holds_activations

    def _most_that_fit(self, worker: int, count: int) -> int:
        """Up to so many chunks, and down to as few as under 1F1B."""
        spans = self._spans(self.cut, worker)
        while (
            count > self.reserved_chunks(worker)
            and self._memory_model.footprint(spans, self._candidates_holding(worker, count)).peak
            > self.limits[worker]
        ):
            count -= 1
        return count


def first_that_fits(
    request: PartitionProblem, optimizers: Sequence[str], estimator: CostEstimator, may_cut_finer: bool
) -> PartitionProblem:
    """Try smaller chunks first, and then lighter optimizers. If nothing fits, return the last attempt."""
    for optimizer in optimizers:
        for chunks in [request.chunks, *(estimator.finer(request.chunks) if may_cut_finer else ())]:
            costs = estimator.costs(request.parts, chunks, training=optimizer != "none")
            problem = replace(request, costs=costs, chunks=chunks, optimizer=optimizer)
            if problem.fits():
                return problem
            if not problem.fits_without_activations():
                break
    return problem
