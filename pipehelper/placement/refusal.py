"""Say by how much a model does not fit, and what would help."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from pipehelper.placement.example import Appraiser
from pipehelper.placement.memory import OPTIMIZERS
from pipehelper.placement.plan import Plan
from pipehelper.placement.problem import Problem
from pipehelper.placement.sizes import format_size
from pipehelper.schedules import layout


class DoesNotFit(ValueError):
    """No cut fits the devices' memory. `plan` is the one that comes closest."""

    plan: Plan


def refusal(plan: Plan, problem: Problem, appraiser: Appraiser) -> DoesNotFit:
    """Build the error. Each remedy that names a value has been tried, and fits."""
    worst = max(range(len(plan.devices)), key=lambda worker: plan.memory[worker].peak - plan.limits[worker])
    need, limit = plan.memory[worst], plan.limits[worst]
    shares = ", ".join(f"{name} {format_size(size)}" for name, size in vars(need).items() if size)
    use = "even for inference" if plan.optimizer == "none" else f"for training with {plan.optimizer!r}"
    where = f"device {worst}" if plan.devices[worst].type == "cpu" else plan.devices[worst]
    error = DoesNotFit(
        f"the model does not fit {use}: {where} needs {format_size(need.peak)} ({shares}) and has "
        f"{format_size(limit)}, which is {format_size(need.peak - limit)} short. "
        f"What would help: {'; '.join(_remedies(plan, problem, appraiser))}"
    )
    error.plan = plan
    return error


def _remedies(plan: Plan, problem: Problem, appraiser: Appraiser) -> Iterator[str]:
    training = problem.optimizer != "none"
    if problem.fixed and not plan.dispatched and replace(problem, fixed=None).fits():
        yield "leaving out balance"
    if appraiser.measures and training:
        yield from _fewer_activations(problem, appraiser)
    lighter = list(OPTIMIZERS)[list(OPTIMIZERS).index(problem.optimizer) + 1 : -1]
    if name := next((name for name in lighter if replace(problem, optimizer=name).fits()), None):
        yield f"optimizer={name!r}"
    if not plan.dispatched and (count := _enough_devices(plan, problem)):
        yield f"{count} devices of {format_size(max(problem.limits))}"
    tensors = (tensor for part in problem.parts for tensor in part.tensors)
    wide = any(
        tensor.is_floating_point() and tensor.element_size() > 2 and tensor.dim() > 1 for tensor in tensors
    )
    yield "16-bit or quantised weights" if wide else "quantised weights"
    if training:
        yield "training fewer weights, as with LoRA"
        yield "optimizer='none', if you will not train"


def _fewer_activations(problem: Problem, appraiser: Appraiser) -> Iterator[str]:
    def with_chunks(base: Problem, chunks: int) -> Problem:
        return replace(base, chunks=chunks, costs=appraiser.costs(base.parts, chunks, training=True))

    if not problem.fits_without_activations():
        return
    recomputing = replace(problem, recomputed=frozenset(part.name for part in problem.parts if part.is_layer))
    if problem.schedule not in ("auto", "1f1b"):
        line = layout("auto", len(problem.limits))[: len(problem.layout)]
        if replace(problem, schedule="auto", layout=line, fixed=None).fits():
            yield "schedule='auto'"
    if helps := recomputing.fits():
        yield "recompute=True"
    counts = appraiser.finer(problem.chunks)
    for base, remedy in ((problem, "chunks={}"), (recomputing, "chunks={} with recompute=True"))[: 2 - helps]:
        fitting = (count for count in counts if with_chunks(base, count).fits() and appraiser.measures)
        if count := next(fitting, None):
            yield remedy.format(count)
            return
    yield "shorter rows"


def _enough_devices(plan: Plan, problem: Problem) -> int | None:
    """The fewest devices like the largest one that would do, each with one stage."""
    limit, layers = max(problem.limits), sum(plan.balance)
    if limit == math.inf:
        return None

    def fits(count: int) -> bool:
        wider = replace(problem, layout=range(count), speeds=[1] * count, limits=[limit] * count, fixed=None)
        return wider.fits()

    # More stages also mean more chunks in flight, so the most devices need not be the best: count upwards.
    lasting = sum(need.peak - need.activations for need in plan.memory)
    count = max(len(plan.devices) + 1, int(0.9 * lasting / limit))
    while count <= layers and not fits(count):
        count += 1 + count // 8
    return count if count <= layers else None
