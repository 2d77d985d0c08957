"""Predict the memory that a worker needs for the stages that it holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from ..schedules import Kind, Schedule
from .costs import Cost
from .parts import Part


class Optimizer(NamedTuple):
    """What training adds to the trainable weights, in copies of them."""

    gradients: int
    state: int
    scratch: int  # during its step, when the activations are gone


# From the most demanding to the least.
OPTIMIZERS = {
    "adam": Optimizer(1, 2, 1),
    "fused-adam": Optimizer(1, 2, 0),
    "momentum": Optimizer(1, 1, 0),
    "sgd": Optimizer(1, 0, 0),
    "none": Optimizer(0, 0, 0),
}


@dataclass(frozen=True)
class Footprint:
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


def nbytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


class Ledger:
    """Sums over the parts, from which any stage's footprint follows quickly."""

    def __init__(self, parts: Sequence[Part], costs: Sequence[Cost], optimizer: Optimizer) -> None:
        self._costs, self._optimizer = costs, optimizer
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
        self._kept = [0, *accumulate(cost.kept for cost in costs)]
        self._working = [cost.working for cost in costs]

    def footprint(self, spans: Mapping[int, range], moments: Sequence[Mapping[int, float]]) -> Footprint:
        """Predict a worker's peak.

        Args:
            spans: The parts of each of its stages.
            moments: How many chunks each stage holds, at the moments when the peak may come.
        """
        weights = sum(self._weights[span.stop] - self._weights[span.start] for span in spans.values())
        trainable = sum(self._trainable[span.stop] - self._trainable[span.start] for span in spans.values())
        copies = copied_gradients = 0
        for (users, learns), size in self._tied.items():
            here = [any(user in span for span in spans.values()) for user in users]
            if any(here) and not here[0]:
                copies += size
                copied_gradients += size * learns
        gradients, state, scratch = self._optimizer
        held = max(
            sum(moment.get(stage, 0) * self._kept_by(span) for stage, span in spans.items())
            for moment in moments
        )
        working = max(
            (max(self._working[span.start : span.stop], default=0) for span in spans.values()), default=0
        )
        return Footprint(
            weights + copies,
            gradients * (trainable + copied_gradients),
            state * trainable,
            max(int(held) + working, scratch * trainable),
        )

    def _kept_by(self, span: range) -> int:
        return self._kept[span.stop] - self._kept[span.start]


def fullest_moments(schedule: Schedule) -> list[list[dict[int, float]]]:
    """For each worker, the chunks held by each of its stages whenever a forward has just added one."""
    moments = []
    for order in schedule.orders:
        held: Counter[int] = Counter()
        seen = set()
        for stage, kind, _ in order:
            if kind is Kind.FORWARD:
                held[stage] += 1
                seen.add(tuple(sorted(held.items())))
            elif kind is not Kind.INPUT:
                held[stage] -= 1
        moments.append([{stage: float(count) for stage, count in moment} for moment in seen] or [{}])
    return moments
