"""Plan again, once a real batch has shown how much work each part has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from torch import nn

from pipehelper.placement.cost.estimate import estimate
from pipehelper.placement.discover.parts import find_parts
from pipehelper.placement.plan import Plan, loads_of
from pipehelper.placement.solve.problem import PartitionProblem
from pipehelper.placement.solve.solution import to_plan


class Work(NamedTuple):
    """The multiplications of one chunk's forward pass, by the name of the part, and whether it trains."""

    forward: Mapping[str, float]
    training: bool


def recut(model: nn.Module, plan: Plan, work: Work) -> tuple[list[float], Plan | None]:
    """The load of each worker under `plan`, and the best plan that fits the same limits, if any."""
    if plan.streamed:  # its cut follows from memory, and a move could overfill a device
        return loads_of(plan), None
    stage_of = {
        name: index
        for index, stage in enumerate(plan.stages)
        for name in (*stage.layers, *stage.others, *stage.tensors)
    }
    layers = {name for stage in plan.stages for name in stage.layers}
    is_intact = layers <= dict(model.named_modules(remove_duplicate=False)).keys()
    parts = find_parts(model, layers) if is_intact else []
    if {part.name for part in parts} != stage_of.keys():  # the model has been edited since it was placed
        return loads_of(plan), None
    parts.sort(key=lambda part: stage_of[part.name])
    problem = PartitionProblem(
        parts,
        estimate(parts, work.training, work.forward),
        plan.recomputed,
        [stage.worker for stage in plan.stages],
        plan.speeds,
        plan.limits,
        plan.schedule,
        plan.chunks or 1,
        plan.optimizer,
    )
    sizes = (len(stage.layers) + len(stage.others) + len(stage.tensors) for stage in plan.stages)
    loads = loads_of(replace(plan, costs=replace(problem, fixed=[0, *accumulate(sizes)]).stage_costs))
    # accelerate may have made stages that no balance describes, such as one for the embedding alone.
    is_irregular = plan.dispatched and len(plan.stages) > min(len(plan.devices), len(layers))
    if is_irregular or not problem.fits():
        return loads, None
    best = to_plan(problem, plan.devices, plan.chunks, plan.measured, plan.dispatched, plan._given)
    return loads, replace(best, in_flight=plan.in_flight, _is_recut=True)
