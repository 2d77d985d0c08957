"""Predict the memory that a worker needs for the stages that it holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from pipehelper._pickling import Stored
from pipehelper.placement.cost.costs import Cost
from pipehelper.placement.discover.parts import Part
from pipehelper.placement.quantised import nbytes
from pipehelper.schedules import Kind, Turn


class Optimizer(NamedTuple):
    """What training adds to the trainable weights, in copies of them."""

    gradients: int
    state: int
    scratch: int  # needed only during the optimizer's step, when the activations are gone


# From the most demanding to the least.
OPTIMIZERS = {
    "adam": Optimizer(1, 2, 1),
    "fused-adam": Optimizer(1, 2, 0),
    "momentum": Optimizer(1, 1, 0),
    "sgd": Optimizer(1, 0, 0),
    "none": Optimizer(0, 0, 0),
}


@dataclass(frozen=True)
class Footprint(Stored):
    """One worker's predicted peak, in bytes.

    Attributes:
        weights: Parameters and buffers, with copies of those tied to another device's.
        gradients: Of the trainable ones, and of those copies.
        optimizer: Its state.
        activations: The chunks in flight and the work at hand, or the optimizer's scratch space if larger.
    """

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0

    @property
    def peak(self) -> int:
        """All of it together."""
        return self.weights + self.gradients + self.optimizer + self.activations


class PeakCandidate(NamedTuple):
    """A point in a worker's schedule at which its memory may peak: the middle of one turn.

    Attributes:
        stage: The stage at work on a chunk.
        split: Whether it computes an input gradient, and puts off the weights'.
        others: For each of the worker's stages: its index, the other chunks that wait for their backward
            pass, and those that wait only for their weight gradients.
    """

    stage: int
    split: bool = False
    others: tuple[tuple[int, int, int], ...] = ()


class MemoryModel:
    """Sums over the parts, from which any stage's footprint follows quickly.

    `stored` is the number of slices whose keys and values, or their gradients, a stage has at once.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        costs: Sequence[Cost],
        optimizer: Optimizer,
        stages: int,
        relay: int = 0,
        stored: int = 0,
    ) -> None:
        self._costs, self._optimizer, self._stages = costs, optimizer, stages
        users: dict[Tensor, list[int]] = {}
        for index, part in enumerate(parts):
            for tensor in part.tensors:
                users.setdefault(tensor, []).append(index)
        weights, trainable = [0] * len(parts), [0] * len(parts)
        self._tied: Counter[tuple[tuple[int, ...], bool]] = Counter()
        for tensor, indexes in users.items():
            weights[indexes[0]] += nbytes(tensor)
            trainable[indexes[0]] += nbytes(tensor) * tensor.requires_grad
            if len(indexes) > 1:
                self._tied[tuple(indexes), tensor.requires_grad] += nbytes(tensor)
        self._weights = [0, *accumulate(weights)]
        self._trainable = [0, *accumulate(trainable)]
        largest = max((nbytes(tensor) for tensor in users if tensor.requires_grad), default=0)
        self._relay = max(relay, largest) if relay and optimizer.gradients else 0
        self._throughout = [0, *accumulate(cost.casts + stored * cost.stored for cost in costs)]
        self._cached = [0, *accumulate(cost.cached for cost in costs)]
        self._kept = [0, *accumulate(cost.kept for cost in costs)]
        self._deferred = [0, *accumulate(cost.deferred for cost in costs)]
        # While a part works, the chunk holds what the parts up to it keep, and nothing of those after it.
        self._tops = [kept + cost.working for kept, cost in zip(self._kept[1:], costs, strict=True)]
        # In a split backward pass, it also holds what later parts keep for their weight gradients.
        self._split_tops = [top - later for top, later in zip(self._tops, self._deferred[1:], strict=True)]

    def footprint(self, spans: Mapping[int, range], candidates: Iterable[PeakCandidate]) -> Footprint:
        """Predict a worker's peak, given the parts of its stages and the points where it may occur."""

        def total(sums: Sequence[int]) -> int:
            return sum(_sum(sums, span) for span in spans.values())

        copies = copied_gradients = 0
        for (users, learns), size in self._tied.items():
            here = [any(user in span for span in spans.values()) for user in users]
            if any(here) and not here[0]:
                copies += size
                copied_gradients += size * learns
        gradients, state, scratch = self._optimizer
        trainable = total(self._trainable)
        held = max(
            (self._held(spans, candidate) for candidate in candidates if candidate.stage in spans), default=0
        )
        if self._relay:
            # A replica copies a worker's gradients once its activations are gone. The first stage's device
            # may also send the other devices' copies, while it still works.
            held = max(held, trainable) + (0 in spans) * min(self._relay, self._trainable[-1] - trainable)
        return Footprint(
            total(self._weights) + copies,
            gradients * (trainable + copied_gradients),
            state * trainable,
            max(held + total(self._throughout), scratch * trainable),
        )

    def _held(self, spans: Mapping[int, range], candidate: PeakCandidate) -> int:
        held = 0
        for stage, waiting, deferred in candidate.others:
            if (span := spans.get(stage)) is None:
                continue
            first, last = self._costs[span.start], self._costs[span.stop - 1]
            held += waiting * (_sum(self._kept, span) + first.shared + last.retained)
            held += deferred * _sum(self._deferred, span)
            # A key-value cache lives until its chunk's forward pass ends. About half of the chunks in later
            # stages are still in their forward pass, and so keep this stage's part of their cache.
            held += min(2 * waiting + 2, self._stages - stage) * _sum(self._cached, span) // 2
            # An output and the gradient of an input may each wait here until their next device takes them.
            held += sum(
                self._costs[edge].received for edge in (span.start, span.stop) if edge < len(self._costs)
            )
        start, stop = spans[candidate.stage].start, spans[candidate.stage].stop
        if candidate.split:
            top = max(self._split_tops[start:stop]) + self._deferred[stop]
        else:
            top = max(self._tops[start:stop])
        return held + top - self._kept[start] + self._costs[start].shared + self._costs[stop - 1].retained


def _sum(running: Sequence[int], span: range) -> int:
    return running[span.stop] - running[span.start]


def peak_candidates(order: Iterable[Turn]) -> list[PeakCandidate]:
    """The points in one worker's turns at which its memory may peak, whatever the stages' sizes."""
    waiting: Counter[int] = Counter()
    deferred: Counter[int] = Counter()
    candidates = set()
    for stage, kind, _ in order:
        waiting[stage] -= kind in (Kind.BACKWARD, Kind.INPUT)
        deferred[stage] -= kind is Kind.WEIGHT
        if kind is not Kind.WEIGHT:
            others = tuple((other, waiting[other], deferred[other]) for other in sorted(waiting))
            candidates.add(PeakCandidate(stage, kind is Kind.INPUT, others))
        waiting[stage] += kind is Kind.FORWARD
        deferred[stage] += kind is Kind.INPUT
    fullest: list[PeakCandidate] = []
    for candidate in sorted(candidates, key=lambda candidate: candidate.others, reverse=True):
        if not any(_covers(known, candidate) for known in fullest):
            fullest.append(candidate)
    return fullest


def _covers(one: PeakCandidate, other: PeakCandidate) -> bool:
    pairs = zip(one.others, other.others, strict=False)
    alike = one[:2] == other[:2] and len(one.others) == len(other.others)
    return alike and all(a[0] == b[0] and a[1] >= b[1] and a[2] >= b[2] for a, b in pairs)
