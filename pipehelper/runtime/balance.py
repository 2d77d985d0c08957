"""Judge the cut by the work and the times of a real batch: tell the user of a better one, or move to it."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import nn

from pipehelper import _torch
from pipehelper.batch import leaves
from pipehelper.batch.containers import is_cache
from pipehelper.placement import Plan, Work, recut
from pipehelper.placement.apply.move import homes
from pipehelper.placement.devices import free_memory
from pipehelper.placement.memory import nbytes
from pipehelper.placement.plan import loads_of
from pipehelper.runtime.executor.timer import TurnTiming, typical_seconds
from pipehelper.runtime.probe.warn_once import UNEVEN, WarnOnce
from pipehelper.schedules.schedule import F

_LEAST_GAIN = 0.1  # of the busiest worker's load
_NEARLY_ALL = 0.85
_LEAST_WORK = 1e7  # multiplications in a chunk; with fewer, the time goes on launching them
_WORTH_TIMING = 1e10  # likewise, for the times of an accelerator to say anything about its speed
_LEAST_CHUNKS = 4  # of which the first ones warm the device up
_AS_EXPECTED = 0.8  # of the fastest device's speed; cards of one kind differ by less


class Review(NamedTuple):
    """The load of each worker now, a cut that would pay, and the layers that the batch did not reach."""

    loads: list[float]
    better: Plan | None = None
    unused: tuple[str, ...] = ()


def review(model: nn.Module, plan: Plan, work: Work | None, timings: Sequence[TurnTiming]) -> Review:
    """Where `work` is unknown or slight, or only confirms an example, the plan's own costs serve."""
    if work is None or sum(work.forward.values()) < _LEAST_WORK:
        return Review(loads_of(plan))
    if (speeds := _timed_speeds(plan, work, timings)) is None and plan.measured:
        return Review(loads_of(plan))
    loads, best = recut(model, replace(plan, speeds=speeds or plan.speeds), work)
    # Another batch may use the rest, as one with images uses a vision tower, so no cut follows from this one.
    if unused := tuple(name for stage in plan.stages for name in stage.layers if name not in work.forward):
        return Review(loads, unused=unused)
    pays = best is not None and max(loads_of(best)) < (1 - _LEAST_GAIN) * max(loads)
    return Review(loads, best if pays else None)


def _timed_speeds(plan: Plan, work: Work, timings: Sequence[TurnTiming]) -> tuple[float, ...] | None:
    """The workers' speeds, if they are not as planned: a card may be slower, or have work that no count sees.

    CPU workers share their cores with other programs, so their times say nothing that lasts.
    """
    if sum(work.forward.values()) < _WORTH_TIMING or any(device.type == "cpu" for device in plan.devices):
        return None
    forwards = [timing for timing in timings if timing.turn.kind is F]
    done, seconds = [0.0] * len(plan.devices), [0.0] * len(plan.devices)
    for stage in plan.stages:
        done[stage.worker] += sum(work.forward.get(name, 0) for name in (*stage.layers, *stage.others))
    for (worker, _), group in groupby(sorted(forwards, key=_place), _place):
        if len(turns := list(group)) >= _LEAST_CHUNKS:
            seconds[worker] += typical_seconds(turns)
    if not (all(done) and all(seconds)):
        return None
    speeds = [amount / time for amount, time in zip(done, seconds, strict=True)]
    surprises = [found / planned for found, planned in zip(speeds, plan.speeds, strict=True)]
    if min(surprises) > _AS_EXPECTED * max(surprises):
        return None
    # A device that only keeps up with its launches shows the host's speed, and not its own.
    slowest = [timing for timing in forwards if timing.worker == surprises.index(min(surprises))]
    if sum(t.host_end - t.host_start for t in slowest) > _AS_EXPECTED * sum(t.seconds() for t in slowest):
        return None
    return tuple(speed / max(speeds) for speed in speeds)


def _place(timing: TurnTiming) -> tuple[int, int]:
    return timing.worker, timing.turn.stage


def report(plan: Plan, found: Review, warnings: WarnOnce) -> None:
    if not (most := max(found.loads)):
        return
    worker = found.loads.index(most)
    fact = f"Worker {worker} ({plan.devices[worker]}) has {most / sum(found.loads):.0%} of the work"
    if found.better is not None:
        say = warnings.fallback if _is_lopsided(found.loads) else warnings.once
        where = " when you load the model" if plan.dispatched else ""
        say(
            UNEVEN,
            f"{fact}, as measured on a real batch, and the others wait for it. Pass "
            f"balance={list(found.better.balance)}{where}, which gives the busiest worker "
            f"{1 - max(loads_of(found.better)) / most:.0%} less. Its weights fit, but its activations were "
            "not counted.",
        )
    elif (
        _is_lopsided(found.loads) and "balance" not in plan._given and not warnings.has_explained_lost_overlap
    ):
        warnings.fallback(
            UNEVEN, f"{fact}, so little overlaps. That is because {_cause(plan, found, worker)}."
        )


def _is_lopsided(loads: list[float]) -> bool:
    return max(loads) >= _NEARLY_ALL * sum(loads)


def _cause(plan: Plan, found: Review, worker: int) -> str:
    if found.unused:
        return f"the call does not use {found.unused[0]}. Name the layers that it does use with layers="
    if plan.dispatched:
        return "the model was loaded that way. Load it with pipehelper.integrations.transformers.load"
    names = [
        name for stage in plan.stages if stage.worker == worker for name in (*stage.layers, *stage.others)
    ]
    return (
        f"no cut that fits in memory divides the work of {', '.join(names[:4])}. Name smaller parts of the "
        "model with layers="
    )


def may_move(model: nn.Module, plan: Plan, better: Plan, result: Any) -> bool:
    """Whether nothing would be left behind on the old devices, after a call that has returned `result`.

    A model that trains never moves. The cut decides the order in which some gradients are added up, so a
    resumed run, whose optimizer has state before its first step, could not follow an unbroken one.
    """
    if plan.measured:  # the better cut knows nothing of the activations that this one has room for
        return False
    if plan.dispatched or "balance" in plan._given or len({device.type for device in plan.devices}) > 1:
        return False
    if any(is_cache(type(leaf)) for leaf in leaves(result)):
        return False
    if any(p.grad is not None or _torch.may_have_accumulator(p) for p in model.parameters()):
        return False
    return _has_room(model, better) and not _has_optimizer(model)


def _has_room(model: nn.Module, better: Plan) -> bool:
    """The plan knows no activations, so the weights may take only half of what the call has left free."""
    incoming: Counter[torch.device] = Counter()
    for tensor, device in homes(model, better).items():
        if tensor.device != device:
            incoming[device] += nbytes(tensor)
    if not incoming or any(device.type == "cpu" for device in incoming):
        return True
    memory = torch.accelerator
    working = max(memory.max_memory_allocated(d) - memory.memory_allocated(d) for d in better.devices)
    return all(2 * size <= free_memory(device) - working for device, size in incoming.items())


def _has_optimizer(model: nn.Module) -> bool:
    """A parameter does not know its optimizer, so ask the collector. That is done once, if at all."""
    own = set(model.parameters())
    optimizers = (each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer))
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
    return any(not own.isdisjoint(group["params"]) for group in groups)
