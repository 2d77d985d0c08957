"""Say by how much a model does not fit, and what would help."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from pipehelper.placement.cost.example import CostEstimator
from pipehelper.placement.memory import OPTIMIZERS, Footprint
from pipehelper.placement.plan import Plan
from pipehelper.placement.quantised import is_quantised, nbytes
from pipehelper.placement.sizes import format_size
from pipehelper.placement.solve.offload import Offload, allows_streaming
from pipehelper.placement.solve.problem import PartitionProblem
from pipehelper.placement.solve.streaming import Ring
from pipehelper.schedules import layout
from pipehelper.schedules.traits import traits


class DoesNotFit(ValueError):
    """No cut fits the devices' memory. `plan` is the one that comes closest."""

    plan: Plan


def refusal(plan: Plan, found: PartitionProblem | Ring, search: Offload, offload: bool) -> DoesNotFit:
    """Build the error. Each remedy that names a value has been tried, and fits."""
    worst = max(range(len(plan.devices)), key=lambda worker: plan.memory[worker].peak - plan.limits[worker])
    where = f"device {worst}" if plan.devices[worst].type == "cpu" else str(plan.devices[worst])
    shortage = _shortage(where, plan.memory[worst], plan.limits[worst])
    use = "even for inference" if plan.optimizer == "none" else f"for training with {plan.optimizer!r}"
    if isinstance(found, Ring):
        is_host = found.fits(plan.limits)
        use += f", although {len(plan.streamed)} of its {sum(plan.balance)} layers would be streamed"
        if is_host:
            shortage = _shortage("the host", plan.host_memory, plan.host_limit)
        else:
            shortage += f" {_what_stays(found, worst)}"
        remedies = list(_streamed_remedies(found, search, is_host))
    else:
        if (counts := found.in_flight) is not None and plan.measured and plan.optimizer != "none":
            use += f" and in_flight={counts[0] if len(set(counts)) == 1 else list(counts)}"
        if offload:
            shortage += f" Nothing can be streamed, since {_why_not_streamed(plan, search)}."
        remedies = [*(() if offload else _offload(found, search)), *_remedies(plan, found, search.estimator)]
    error = DoesNotFit(f"The model does not fit {use}: {shortage} What would help: {'; '.join(remedies)}.")
    error.plan = plan
    return error


def _shortage(where: str, need: Footprint, limit: float) -> str:
    shares = ", ".join(f"{name} {format_size(size)}" for name, size in vars(need).items() if size)
    return (
        f"{where} needs {format_size(need.peak)} ({shares}) and has {format_size(limit)}, which is "
        f"{format_size(need.peak - limit)} short."
    )


def _offload(problem: PartitionProblem, search: Offload) -> Iterator[str]:
    if not any(search.streams):
        return
    usual = {} if allows_streaming(problem.schedule) else {"schedule": "auto"}
    line = range(min(len(problem.limits), len(problem.layout)))
    request = replace(problem, layout=line, fixed=None, in_flight=None, **usual)  # type: ignore[arg-type]
    found = search.solve(request, [problem.optimizer])
    if isinstance(found, Ring) and found.fits(problem.limits):
        host = "" if search.fits(found) else f", given {format_size(found.host.peak)} of host memory"
        order = " and the default schedule" if usual or problem.in_flight else ""
        yield f"offload=True{order}, which streams layers from the host{host}"


def _why_not_streamed(plan: Plan, search: Offload) -> str:
    if plan.dispatched:
        return "the model must stay where it was loaded"
    if not any(search.streams):
        return "the memory of CPU workers is the host's"
    return "no layer on an accelerator has weights of its own, apart from embeddings and recurrent modules"


def _what_stays(ring: Ring, worker: int) -> str:
    """Name the largest things that streaming cannot take off the worker."""
    problem, sizes = ring.problem, Counter[str]()
    for owner, span in zip(problem.layout, pairwise(problem.cut), strict=True):
        for index in range(*span) if owner == worker else ():
            staying = set(problem.parts[index].tensors) - set(ring.streamed.get(index, ()))
            sizes[problem.parts[index].name] = sum(map(nbytes, staying))
    largest = ", ".join(f"{name} ({format_size(size)})" for name, size in sizes.most_common(2) if size)
    rest = largest and f", and what cannot stream, such as {largest}"
    return f"It must hold the streamed weights of two stages{rest}."


def _streamed_remedies(ring: Ring, search: Offload, is_host: bool) -> Iterator[str]:
    problem = ring.problem
    yield "more host memory" if is_host else "devices with more memory"
    lighter = list(OPTIMIZERS)[list(OPTIMIZERS).index(problem.optimizer) + 1 : -1]
    if name := next((name for name in lighter if search.fits(search.solve(problem, [name]))), None):
        yield f"optimizer={name!r}"
    if any(cost.kept for cost in problem.costs):
        yield "fewer tokens in a step"
    yield from _smaller_weights(problem)


def _remedies(plan: Plan, problem: PartitionProblem, estimator: CostEstimator) -> Iterator[str]:
    training = problem.optimizer != "none"
    if problem.fixed and not plan.dispatched and replace(problem, fixed=None).fits():
        yield "leaving out balance"
    if estimator.measures and training:
        yield from _fewer_activations(problem, estimator)
    lighter = list(OPTIMIZERS)[list(OPTIMIZERS).index(problem.optimizer) + 1 : -1]
    if name := next((name for name in lighter if replace(problem, optimizer=name).fits()), None):
        yield f"optimizer={name!r}"
    if not plan.dispatched and (count := _enough_devices(plan, problem)):
        yield f"{count} devices of {format_size(max(problem.limits))}"
    yield from _smaller_weights(problem)


def _smaller_weights(problem: PartitionProblem) -> Iterator[str]:
    training = problem.optimizer != "none"
    weights = {tensor for part in problem.parts for tensor in part.tensors}
    half = sum(map(nbytes, weights)) / 2
    if not any(map(is_quantised, weights)):
        wide = sum(nbytes(weight) for weight in weights if weight.element_size() > 2) > half
        yield "16-bit or quantised weights" if wide else "quantised weights"
    if training and sum(nbytes(weight) for weight in weights if weight.requires_grad) > half:
        yield "training fewer weights, as with LoRA"
    if training:
        yield "optimizer='none', if you will not train"


def _fewer_activations(problem: PartitionProblem, estimator: CostEstimator) -> Iterator[str]:
    """Each option that is enough by itself; failing that, the first few that are enough together."""
    if not problem.fits_without_activations():
        return
    options: dict[str, dict[str, Any]] = {}
    if (layers := frozenset(part.name for part in problem.parts if part.is_layer)) != problem.recomputed:
        options["recompute=True"] = {"recomputed": layers}
    if problem.in_flight is not None:  # no other schedule can be suggested, because they all refuse in_flight
        default = replace(problem, in_flight=None)
        if any(
            default.reserved_chunks(worker) < problem.reserved_chunks(worker) for worker in problem.layout
        ):
            options["the default in_flight"] = {"in_flight": None}
    elif problem.schedule != "1f1b":
        line = layout("1f1b", len(problem.limits))[: len(problem.layout)]
        several = {"layout": line, "fixed": None} if len(line) < len(problem.layout) else {}
        options["schedule='1f1b'"] = {"schedule": "1f1b", **several}

    def with_more_chunks(base: PartitionProblem) -> Iterator[str]:
        for chunks in estimator.finer(problem.chunks):
            costs = estimator.costs(base.parts, chunks, training=True)
            if estimator.measures and replace(base, chunks=chunks, costs=costs).fits():
                yield f"chunks={chunks}"
                return

    enough = [name for name, change in options.items() if replace(problem, **change).fits()]
    if enough := [*enough, *with_more_chunks(problem), *_fewer_in_flight(problem)]:
        yield from enough
        return
    combined = replace(problem, **{field: to for change in options.values() for field, to in change.items()})
    if combined.fits():
        yield " with ".join(options)
    else:
        yield next((" with ".join([*options, more]) for more in with_more_chunks(combined)), "shorter rows")


def _fewer_in_flight(problem: PartitionProblem) -> Iterator[str]:
    """The largest `in_flight` that fits, if there is one."""
    if not traits(problem.schedule).is_tuned:
        return
    counts = range(1, min(problem.chunks, max(map(problem.reserved_chunks, problem.layout))))

    def is_too_many(count: int) -> bool:
        return not replace(problem, in_flight=[count] * len(problem.limits)).fits()

    if largest := bisect_left(counts, True, key=is_too_many):
        yield f"in_flight={largest}"


def _enough_devices(plan: Plan, problem: PartitionProblem) -> int | None:
    """The fewest devices like the largest one that would do, each with one stage."""
    limit, layers = max(problem.limits), sum(plan.balance)
    if limit == math.inf:
        return None

    def fits(count: int) -> bool:
        wider = replace(problem, layout=range(count), speeds=[1] * count, limits=[limit] * count, fixed=None)
        return replace(wider, in_flight=problem.in_flight and [max(problem.in_flight)] * count).fits()

    # More stages also mean more chunks in flight, so the most devices need not be the best: count upwards.
    lasting = sum(need.peak - need.activations for need in plan.memory)
    count = max(len(plan.devices) + 1, int(0.9 * lasting / limit))
    while count <= layers and not fits(count):
        count += 1 + count // 8
    return count if count <= layers else None
