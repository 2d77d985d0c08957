"""What `offload=True` tries for each optimizer: the whole model on the devices, and then streaming."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from pipehelper.placement.cost.example import CostEstimator
from pipehelper.placement.plan import HEADROOM
from pipehelper.placement.quantised import nbytes
from pipehelper.placement.solve.problem import PartitionProblem, first_that_fits
from pipehelper.placement.solve.streaming import Ring, StreamingProblem, streamable
from pipehelper.schedules.traits import traits

# A ring takes all the room that it is given, so it must leave some for fragmentation and for workspaces.
_MARGIN = 0.05


def allows_streaming(schedule: str) -> bool:
    """Whether the schedule leaves the order open. Any other would upload a stage again for each chunk."""
    return traits(schedule).is_tuned or traits(schedule).is_serial


class Host(NamedTuple):
    """The bytes that the host can give the model, and the weights that are memory-mapped from files."""

    limit: float
    mapped: set[Tensor]


@dataclass(frozen=True)
class Offload:
    """The search for one model.

    Attributes:
        estimator: Of its costs.
        may_cut_finer: Whether the number of chunks is open.
        streams: For each worker, whether it has a memory of its own to stream to.
        read_host: Finds out what the host offers. Most plans need not know.
    """

    estimator: CostEstimator
    may_cut_finer: bool
    streams: Sequence[bool]
    read_host: Callable[[], Host]

    @cached_property
    def host(self) -> Host:
        return self.read_host()

    def solve(self, request: PartitionProblem, optimizers: Sequence[str]) -> PartitionProblem | Ring:
        """Stream for a demanding optimizer rather than assume a lighter one. Else give the last attempt."""
        found: PartitionProblem | Ring = request
        for optimizer in optimizers:
            found = self._solve(replace(request, optimizer=optimizer))
            if self.fits(found):
                break
        return found

    def fits(self, found: PartitionProblem | Ring) -> bool:
        if isinstance(found, PartitionProblem):
            return found.fits()
        on_host = found.host.peak - self.left_mapped(found)
        return found.fits(found.problem.limits) and on_host <= self.host.limit

    def left_mapped(self, ring: Ring) -> int:
        """The bytes of the weights that stay in their files, since the host has no room to pin them."""
        if ring.host.peak <= self.host.limit:
            return 0
        trains = ring.problem.optimizer != "none"
        mapped = (weight for own in ring.streamed.values() for weight in own if weight in self.host.mapped)
        return sum(nbytes(weight) for weight in mapped if not (trains and weight.requires_grad))

    def _solve(self, request: PartitionProblem) -> PartitionProblem | Ring:
        limits, is_measured = request.limits, self.estimator.measures
        aimed = request if is_measured else self._leaving(HEADROOM, request)
        # Streaming recomputes every layer, so it is worth seeing whether that is enough by itself.
        lean = replace(aimed, recomputed=frozenset(part.name for part in request.parts if part.is_layer))
        for each in (aimed, lean) if is_measured else (aimed,):
            if (whole := self._whole(each)).fits():
                return replace(whole, limits=limits, fixed=whole.cut)
        for ring in self._rings(self._leaving(_MARGIN, lean) if is_measured else lean):
            if ring.fits(ring.problem.limits):
                break
        # Where the headroom is out of reach, whatever needs the least memory must do.
        ring, whole = replace(ring, problem=replace(ring.problem, limits=limits)), self._whole(request)
        if not ring.streamed or (whole.fits() and not self._is_leaner(ring, whole)):
            return whole
        return ring

    def _leaving(self, share: float, problem: PartitionProblem) -> PartitionProblem:
        pairs = zip(problem.limits, self.streams, strict=True)
        return replace(problem, limits=[limit * (1 - share * streams) for limit, streams in pairs])

    def _is_leaner(self, ring: Ring, whole: PartitionProblem) -> bool:
        _, needs = whole.predict()
        return self.fits(ring) and max(need.peak for need in ring.memory) < max(need.peak for need in needs)

    def _whole(self, request: PartitionProblem) -> PartitionProblem:
        return first_that_fits(request, [request.optimizer], self.estimator, self.may_cut_finer)

    def _rings(self, request: PartitionProblem) -> Iterator[Ring]:
        """With ever smaller chunks, and in the end with the adapters streamed too."""
        finer = self.estimator.finer(request.chunks) if self.may_cut_finer else ()
        for with_adapters in (False, True):
            weights = streamable(request.parts, with_adapters)
            for chunks in (request.chunks, *finer):
                costs = self.estimator.costs(request.parts, chunks, training=request.optimizer != "none")
                problem = replace(request, costs=costs, chunks=chunks)
                yield StreamingProblem(problem, weights, self.streams).solve()
