"""What the runtime itself costs: host time for each turn, and a pipeline of one device and one chunk."""

from __future__ import annotations

import copy
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.speed import check, contenders, machine
from benchmarks.speed.timing import alternate
from benchmarks.speed.workloads import WORKLOADS
from pipehelper import Pipeline, schedules

STAGES = 8
WIDTH = 4


def measure(options: Namespace) -> Iterator[dict[str, Any]]:
    """One record for each number of chunks, then one for each workload on a lone device."""
    clock = time.process_time if options.cpu_time else time.perf_counter
    for schedule in options.schedule:
        yield from _turns(schedule, options, clock)
    for name in options.workload:
        yield _lone_device(name, options, clock)


def _turns(schedule: str, options: Namespace, clock: Callable[[], float]) -> Iterator[dict[str, Any]]:
    """Layers with next to no work, so that the whole step is the host's. All counts share their rounds."""
    placement = schedules.layout(schedule, STAGES)
    devices = list(islice(cycle(options.devices), STAGES))
    counts = (8, 16) if options.size == "quick" else (32, 320)
    runs: dict[str, Callable[[], object]] = {}
    pairs = {}

    def pipelined(pipe: Pipeline, x: Tensor) -> None:
        pipe.model.zero_grad()
        pipe.forward_backward(x, _loss)
        machine.synchronize(devices)

    def looped(model: nn.Module, x: Tensor) -> None:
        model.zero_grad()
        seed = x.new_full((), 1 / len(x))
        for chunk in x.split(1):
            _loss(model, chunk).backward(seed)
        machine.synchronize(devices)

    with ExitStack() as stack:
        for count in counts:
            torch.manual_seed(0)
            model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in placement))
            twin, x = copy.deepcopy(model).to(devices[0]), torch.randn(count, WIDTH).to(devices[0])
            pipe = Pipeline(model, devices, chunks=count, schedule=schedule, balance=[1] * len(placement))
            runs[f"pipeline {count}"] = partial(pipelined, stack.enter_context(pipe), x)
            runs[f"plain {count}"] = partial(looped, twin, x)
            pairs[count] = model, twin
        seconds = alternate(runs, options.rounds, clock=clock)
    for count, (model, twin) in pairs.items():
        yield {
            "schedule": schedule,
            "stages": len(placement),
            "chunks": count,
            "turns": sum(map(len, schedules.build(schedule, placement, count).orders)),
            "seconds": seconds[f"pipeline {count}"],
            "plain": seconds[f"plain {count}"],
            "error": check.error(check.gradients(model), dict(check.gradients(twin))),
        }


def _lone_device(name: str, options: Namespace, clock: Callable[[], float]) -> dict[str, Any]:
    """The batch is one of the workload's chunks: the shorter the step, the more a fixed cost shows."""
    workload, device = WORKLOADS[name](options.size, 1), options.devices[0]
    with contenders.pipelined(workload, [device]) as ours, contenders.plain(workload, device, None) as plain:
        seconds = alternate({"ours": ours.step, "plain": plain.step}, options.rounds, clock=clock)
        error = check.error(ours.result(), dict(plain.result()))
    return {
        "name": name,
        "title": workload.title,
        "seconds": seconds["ours"],
        "plain": seconds["plain"],
        "error": error,
    }


def _loss(model: nn.Module, x: Tensor) -> Tensor:
    return model(x).mean()
