"""Write a solved problem down as a plan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import torch
from torch import Tensor, nn

from pipehelper.placement.discover.layers import size
from pipehelper.placement.discover.parts import Part
from pipehelper.placement.plan import Plan, Stage
from pipehelper.placement.solve.offload import Offload
from pipehelper.placement.solve.problem import PartitionProblem
from pipehelper.placement.solve.streaming import Ring


def layers_among(parts: Sequence[Part]) -> dict[str, nn.Module]:
    return {part.name: part.module for part in parts if part.is_layer and part.module is not None}


def layer_parameters(parts: Sequence[Part]) -> float:
    return fmean(map(size, layers_among(parts).values()))


def _stages(problem: PartitionProblem, devices: Sequence[torch.device]) -> Iterator[Stage]:
    homes: dict[Tensor, int] = {}
    for worker, (start, stop) in zip(problem.layout, pairwise(problem.cut), strict=True):
        parts = problem.parts[start:stop]
        owners = {part.name: {homes.setdefault(tensor, worker) for tensor in part.tensors} for part in parts}
        yield Stage(
            worker,
            devices[worker],
            layers=tuple(part.name for part in parts if part.is_layer),
            others=tuple(part.name for part in parts if part.module is not None and not part.is_layer),
            tensors=tuple(part.name for part in parts if part.module is None),
            borrowers=tuple(
                (name, min(at)) for name, at in owners.items() if len(at) == 1 and at != {worker}
            ),
        )


def to_plan(
    found: PartitionProblem | Ring,
    devices: Sequence[torch.device],
    chunks: int | None,
    measured: bool,
    dispatched: bool,
    given: frozenset[str],
) -> Plan:
    if isinstance(found, Ring):  # all chunks are under way at once, so `in_flight` limits nothing
        problem, in_flight, memory = found.problem, [len(devices)] * len(devices), found.memory
    else:
        problem, (in_flight, memory) = found, found.predict()
    return Plan(
        devices=tuple(devices),
        stages=tuple(_stages(problem, devices)),
        schedule=problem.schedule,
        chunks=chunks,
        recomputed=problem.recomputed,
        in_flight=tuple(in_flight),
        layer_parameters=layer_parameters(problem.parts),
        costs=problem.stage_costs,
        memory=tuple(memory),
        limits=tuple(problem.limits),
        optimizer=problem.optimizer,
        measured=measured,
        dispatched=dispatched,
        speeds=tuple(problem.speeds),
        _given=given,
        _expected_slices=problem.slices,
    )


def with_streaming(plan: Plan, ring: Ring, offload: Offload, tokens: float) -> Plan:
    """Add to the plan of a ring what it streams. `tokens` are those of the example, if one was measured."""
    parts, mapped = ring.problem.parts, offload.left_mapped(ring)
    layers = layers_among([parts[index] for index in ring.streamed])
    on_host = {weight for weights in ring.streamed.values() for weight in weights}
    named = (pair for name, layer in layers.items() for pair in layer.named_parameters(name))
    return replace(
        plan,
        streamed=frozenset(layers),
        host_memory=replace(ring.host, weights=ring.host.weights - mapped),
        host_limit=offload.host.limit,
        _staying=frozenset(name for name, weight in named if weight not in on_host),
        _mapped=mapped,
        _transfers=tuple(ring.transfers),
        _tokens=tokens,
    )
