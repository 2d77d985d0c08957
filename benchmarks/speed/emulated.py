"""More devices than cores: CPU workers whose kernels sleep, against the simulator.

Each stage is one linear layer, so its forward, input gradient and weight gradient are one matrix product
each. Those products are made to sleep below the dispatcher, where the runtime cannot tell. A plain loop
over the same model shows how much of the loss is PyTorch's own.
"""

from __future__ import annotations

import copy
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.speed import check
from benchmarks.speed.timing import alternate
from pipehelper import Pipeline, schedules

WIDTH = 192  # large enough for the auto schedule to put off the weight gradient, as it does for real layers
CHUNKS_PER_WORKER = 4
_LONE_KERNELS = 20
_PLAIN_CHUNKS = 3


def measure(options: Namespace) -> Iterator[dict[str, Any]]:
    """One record for each number of workers and schedule."""
    for workers in options.workers:
        for schedule in options.schedule:
            yield _race(workers, schedule, 0.0002 if options.size == "quick" else 0.005, options.rounds)


@contextmanager
def slow_products(seconds: float) -> Iterator[list[None]]:
    """Make each matrix product on the CPU last `seconds`. The list gains an item for each."""
    calls: list[None] = []

    def slowly(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        calls.append(None)
        end = time.perf_counter() + seconds
        result = kernel.call_boxed(keys, *args, **kwargs)
        time.sleep(max(0.0, end - time.perf_counter()))
        return result

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that kernels are being overridden
        for name in ("mm", "mm.out", "addmm", "addmm.out", "addmm_"):
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, partial(slowly, kernel), "CPU", with_keyset=True)
    try:
        yield calls
    finally:
        del library  # which takes its kernels along


def _race(workers: int, schedule: str, nominal: float, rounds: int) -> dict[str, Any]:
    chunks, stages = CHUNKS_PER_WORKER * workers, len(schedules.layout(schedule, workers))
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(stages)))
    x = torch.randn(chunks, WIDTH, requires_grad=True)  # so that the first stage has an input gradient too
    twin, unsplit = copy.deepcopy(model), copy.deepcopy(model)
    _loss(twin, x).backward()
    row, weight = torch.randn(1, WIDTH), torch.randn(WIDTH, WIDTH)

    with (
        Pipeline(model, ["cpu"] * workers, chunks=chunks, schedule=schedule, balance=[1] * stages) as pipe,
        slow_products(nominal) as calls,
    ):

        def step() -> None:
            model.zero_grad()
            pipe.forward_backward(x, _loss)

        runs = {
            "step": step,
            "kernels": lambda: [torch.mm(row, weight) for _ in range(_LONE_KERNELS)],
            "plain": lambda: [_loss(unsplit, chunk).backward() for chunk in x.split(1)[:_PLAIN_CHUNKS]],
        }
        seconds = alternate(runs, rounds)
        calls.clear()
        step()
    if len(calls) != 3 * stages * chunks:
        raise RuntimeError(f"A step slept {len(calls)} times, but {3 * stages * chunks} are simulated.")

    placement, costs = [stage.worker for stage in pipe.plan.stages], schedules.Costs()
    if schedule == "auto":
        order = schedules.auto(placement, chunks, costs, pipe.plan.in_flight)
    else:
        order = schedules.build(schedule, placement, chunks)
    return {
        "workers": workers,
        "schedule": schedule,
        "chunks": chunks,
        "nominal": nominal,
        "kernel": [total / _LONE_KERNELS for total in seconds["kernels"]],
        "in a plain loop": [total / (3 * stages * _PLAIN_CHUNKS) for total in seconds["plain"]],
        "simulated": schedules.simulate(order, costs).makespan,  # in kernels
        "seconds": seconds["step"],
        "error": check.error(check.gradients(model), dict(check.gradients(twin))),
    }


def _loss(model: nn.Module, x: Tensor) -> Tensor:
    return model(x).mean()
