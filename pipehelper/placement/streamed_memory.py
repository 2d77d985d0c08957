"""Predict the memory of a step that streams weights, in which all chunks pass a stage before the next."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from heapq import nlargest
from itertools import pairwise

from torch import Tensor

from pipehelper.placement.cost.costs import Cost
from pipehelper.placement.discover.parts import Part
from pipehelper.placement.memory import Footprint, MemoryModel, Optimizer
from pipehelper.placement.quantised import nbytes

STAGING_BYTES = 32 * 2**20
"""The pinned buffer through which each device's gradients come to the host."""


class StreamedMemory:
    """A stage is a range of the parts, and a streamed layer is its index among them.

    Args:
        parts: In order of use.
        costs: One for each, with every layer recomputed.
        optimizer: What training adds to a weight.
        chunks: The number in a step, or that of the slices if the costs are a slice's.
        weights: Those of each layer that wait on the host if it is streamed.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        costs: Sequence[Cost],
        optimizer: Optimizer,
        chunks: int,
        weights: Mapping[int, Sequence[Tensor]],
    ) -> None:
        self._costs, self._optimizer, self._chunks = costs, optimizer, chunks
        self._unstreamed = MemoryModel(parts, [Cost()] * len(parts), optimizer, 1)
        self._sizes = {index: sum(map(nbytes, own)) for index, own in weights.items()}
        self._trained = {
            index: optimizer.gradients * sum(nbytes(weight) for weight in own if weight.requires_grad)
            for index, own in weights.items()
        }
        self._parked = [
            cost.kept if part.is_layer and cost.input + cost.weight else 0
            for part, cost in zip(parts, costs, strict=True)
        ]

    def transfers(self, stage: range, streamed: Collection[int]) -> tuple[int, int, int]:
        """The bytes of a stage's streamed weights, of their gradients, and of its inputs for recompute."""
        own = [index for index in stage if index in streamed]
        return (
            sum(self._sizes[index] for index in own),
            sum(self._trained[index] for index in own),
            self._chunks * sum(self._parked[index] for index in stage),
        )

    def footprint(self, stages: Sequence[range], streamed: Collection[int]) -> Footprint:
        """The peak of the worker that has these stages."""
        if not stages:
            return Footprint()
        whole = self._unstreamed.footprint(dict(enumerate(stages)), [])
        weights, gradients, inputs = zip(*(self.transfers(stage, streamed) for stage in stages), strict=True)
        _, state, scratch = self._optimizer
        return Footprint(
            whole.weights - sum(weights) + sum(nlargest(2, weights)),
            whole.gradients - sum(gradients) + sum(nlargest(2, gradients)),
            whole.optimizer - state * sum(gradients),
            max(self._activations(stages, inputs), whole.activations - scratch * sum(gradients)),
        )

    def _activations(self, stages: Sequence[range], inputs: Sequence[int]) -> int:
        indexes = [index for stage in stages for index in stage]
        costs = [self._costs[index] for index in indexes]
        # Parts outside the layers, such as the head, keep their activations. A key-value cache that the model
        # fills in training lasts until its chunk has passed the head, so few chunks have both.
        kept = sum(self._costs[index].kept - self._parked[index] for index in indexes)
        smaller, larger = sorted((kept, sum(cost.cached for cost in costs)))
        # Every chunk has its masks, and a hidden state or its gradient at the edge of the stage. While the
        # stage works, each chunk's next one arrives from the device before.
        edges = max(cost.shared for cost in costs) + 2 * max(cost.received for cost in costs)
        # Slices keep their keys and values. Those of one stage have gradients too.
        stored = [sum(self._costs[index].stored for index in stage) for stage in stages]
        return (
            self._chunks * (larger + edges + sum(stored) + max(stored))
            + smaller
            + max(map(sum, pairwise((0, *inputs))))
            + max(cost.working for cost in costs)
            + max(sum(self._costs[index].casts for index in stage) for stage in stages)
        )

    def host(self, workers: Sequence[Sequence[range]], streamed: Collection[int]) -> Footprint:
        """The host's peak, given the stages of each worker. The staging buffers count as gradients."""
        weights = gradients = inputs = staging = 0
        for stages in workers:
            own = [self.transfers(stage, streamed) for stage in stages]
            weights += sum(size for size, _, _ in own)
            gradients += sum(size for _, size, _ in own)
            inputs += sum(size for _, _, size in own)
            # A stage's gradient arrives whole before it is added to that of an earlier call.
            largest = max((size for _, size, _ in own), default=0)
            staging += largest and largest + STAGING_BYTES
        return Footprint(weights, gradients + staging, self._optimizer.state * gradients, inputs)
