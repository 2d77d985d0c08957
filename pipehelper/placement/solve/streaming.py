"""Lay small stages round the devices, and choose the fewest layers whose weights must wait on the host."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from torch import Tensor, nn

from pipehelper.placement.discover.layers import LOOK_UPS
from pipehelper.placement.discover.parts import Part, edges_between
from pipehelper.placement.memory import OPTIMIZERS, Footprint
from pipehelper.placement.quantised import nbytes, numel
from pipehelper.placement.solve.problem import Bounds, PartitionProblem
from pipehelper.placement.streamed_memory import StreamedMemory

# A look-up reads a few rows, so an upload of its table cannot hide behind it. cuDNN rearranges the weights
# of a recurrent layer into a block of its own.
_NEVER_STREAMED = (*LOOK_UPS, nn.RNNBase)


@dataclass(frozen=True)
class Ring:
    """A cut, and what it streams.

    Attributes:
        problem: Its `layout` and `fixed` are those of the ring.
        streamed: The weights that wait on the host, by the index of their layer among the parts.
        memory: Each worker's peak.
        host: The host's.
        transfers: For each stage, the bytes of its streamed weights, their gradients and its parked inputs.
    """

    problem: PartitionProblem
    streamed: dict[int, list[Tensor]]
    memory: list[Footprint]
    host: Footprint
    transfers: list[tuple[int, int, int]]

    def fits(self, limits: Sequence[float]) -> bool:
        return all(need.peak <= limit for need, limit in zip(self.memory, limits, strict=True))


def streamable(parts: Sequence[Part], with_adapters: bool) -> dict[int, list[Tensor]]:
    """The weights that may wait on the host, by the index of each layer that has some."""
    users = Counter(tensor for part in parts for tensor in set(part.tensors))
    found = {}
    for index, part in enumerate(parts):
        if not part.is_layer or part.module is None:
            continue
        fixed = {w for m in part.module.modules() if isinstance(m, _NEVER_STREAMED) for w in m.parameters()}
        weights: list[Tensor] = [w for w in part.module.parameters() if users[w] == 1 and w not in fixed]
        frozen = [weight for weight in weights if not weight.requires_grad]
        if not with_adapters and 3 * sum(map(numel, frozen)) >= 2 * sum(map(numel, weights)):
            weights = frozen
        if any(map(nbytes, weights)):
            found[index] = weights
    return found


class StreamingProblem:
    """Finds the ring that keeps the most on the devices.

    Args:
        problem: With every layer recomputed. If its cut is fixed, the ring has that cut.
        weights: From `streamable`.
        streams: For each worker, whether it has a memory of its own to stream to.
    """

    def __init__(
        self, problem: PartitionProblem, weights: dict[int, list[Tensor]], streams: Sequence[bool]
    ) -> None:
        self._problem, self._weights, self._streams = problem, weights, streams
        optimizer, pieces = OPTIMIZERS[problem.optimizer], problem.chunks * problem.slices
        self._memory = StreamedMemory(problem.parts, problem.effective, optimizer, pieces, weights)
        # Between equals, a layer that is on the host already is streamed, so that planning again moves few.
        self._preference = {
            index: (sum(map(nbytes, own)), own[0].device.type == "cpu") for index, own in weights.items()
        }

    def solve(self) -> Ring:
        """The first ring within the limits, with all that fits kept resident; else the leanest one."""
        limits = self._problem.limits
        for cut, depth in self._attempts():
            stages = self._stages(cut)
            chosen = [self._choose(worker, own, depth) for worker, own in enumerate(stages)]
            needs = (self._memory.footprint(*pair).peak for pair in zip(stages, chosen, strict=True))
            if all(need <= limit for need, limit in zip(needs, limits, strict=True)):
                break
        kept = [self._fewest(*each) for each in zip(stages, chosen, limits, strict=True)]
        # The runtime parks inputs only for a plan that streams, and that may be all that the model needs.
        streamed = sorted(index for own in kept for index in own) or [i for own in chosen for i in own][-1:]
        spans = [range(*span) for span in pairwise(cut)]
        return Ring(
            replace(self._problem, layout=self._layout(cut), fixed=cut),
            {index: self._weights[index] for index in streamed},
            [self._memory.footprint(own, set(streamed)) for own in stages],
            self._memory.host(stages, set(streamed)),
            [self._memory.transfers(span, set(streamed)) for span in spans],
        )

    def _attempts(self) -> Iterator[tuple[Bounds, int]]:
        """Cuts, each with the number of layers to stream in a stage, from the least streaming to the most."""
        if (fixed := self._problem.fixed) is not None:
            yield from ((fixed, depth + 1) for depth in range(max(b - a for a, b in pairwise(fixed))))
        else:
            most = math.ceil(len(self._work) / len(self._streams))
            yield from ((self._deal(rounds), 1) for rounds in range(1, most + 1))

    @cached_property
    def _edges(self) -> list[int]:
        """Where each layer's run of parts begins, and the end. The head goes with the last layer."""
        layers = sum(part.is_layer for part in self._problem.parts)
        return [*edges_between(self._problem.parts)[:layers], len(self._problem.parts)]

    @cached_property
    def _work(self) -> list[float]:
        """That of each layer."""
        pairs = zip(self._problem.parts, self._problem.effective, strict=True)
        work = [cost.work for part, cost in pairs if part.is_layer]
        return work if any(work) else [1.0] * len(work)

    def _deal(self, rounds: int) -> Bounds:
        """Go round the workers so often, and give each the layers that bring it up to its share so far.

        The stages of one round run side by side, so it is they that must take equally long.
        """
        work, speeds = self._work, self._problem.speeds
        stages, share = min(rounds * len(speeds), len(work)), sum(work) / sum(speeds) / rounds
        done, starts, taken = [0.0] * len(speeds), [], 0
        for stage in range(stages):
            lap, worker = divmod(stage, len(speeds))
            starts.append(taken)
            while taken == starts[-1] or (
                taken <= len(work) - stages + stage
                and done[worker] + work[taken] / 2 < (lap + 1.001) * share * speeds[worker]
            ):
                done[worker] += work[taken]
                taken += 1
        return [self._edges[start] for start in (*starts, len(work))]

    def _layout(self, cut: Bounds) -> list[int]:
        return [stage % len(self._streams) for stage in range(len(cut) - 1)]

    def _stages(self, cut: Bounds) -> list[list[range]]:
        """The parts of each stage of each worker."""
        spans = [range(*span) for span in pairwise(cut)]
        return [spans[worker :: len(self._streams)] for worker in range(len(self._streams))]

    def _choose(self, worker: int, stages: Sequence[range], depth: int) -> list[int]:
        """The `depth` largest layers of each stage."""
        if not self._streams[worker]:
            return []
        ranked = (
            sorted(filter(self._weights.__contains__, s), key=self._preference.__getitem__) for s in stages
        )
        return sorted(index for layers in ranked for index in layers[-depth:])

    def _fewest(self, stages: Sequence[range], chosen: Sequence[int], limit: float) -> Collection[int]:
        """As few of a worker's chosen layers as it needs to stream, evenly spaced."""
        for count in range(len(chosen)):
            some = {chosen[(2 * step + 1) * len(chosen) // (2 * count)] for step in range(count)}
            if self._memory.footprint(stages, some).peak <= limit:
                return some
        return chosen
