"""`torch.distributed.pipelining` at its best: cut by measured time, under the winner of a trial."""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import combinations, pairwise
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.speed import machine
from benchmarks.speed.contenders import Contender, DoesNotApply
from benchmarks.speed.pieces import State
from benchmarks.speed.processes import Processes
from benchmarks.speed.timing import hold_trial
from benchmarks.speed.torch_rank import Rank, Setup
from benchmarks.speed.workloads import Workload, moved
from pipehelper import schedules

SCHEDULES = {
    "1F1B": "1f1b",
    "GPipe": "gpipe",
    "Interleaved1F1B": "interleaved",
    "InterleavedZeroBubble": "interleaved",
    "ZBVZeroBubble": "zb-v",
}
"""torch's schedules, each with the one of ours that has its layout and stands for it in simulation."""

_FORWARD_ONLY = ("GPipe", "Interleaved1F1B")  # one for each layout; ZBVZeroBubble's `eval` raises


@contextmanager
def start_ranks(devices: Sequence[torch.device], kind: type = Rank) -> Iterator[Processes]:
    """A process for each device, on loopback: gloo for CPUs, NCCL for CUDA."""
    kinds = {device.type for device in devices}
    if len(devices) < 2 or len(kinds) > 1 or not kinds <= set(dist.Backend.default_device_backend_map):
        raise DoesNotApply("it needs two or more devices of one kind that has a distributed backend")
    if 0 < len(machine.accelerators(devices)) < len(devices):
        raise DoesNotApply("its ranks cannot share an accelerator")
    with (
        tempfile.TemporaryDirectory() as folder,
        Processes([partial(kind, rank, devices, f"{folder}/store") for rank in range(len(devices))]) as ranks,
    ):
        yield ranks


def setups(workload: Workload, devices: Sequence[torch.device], names: Sequence[str] | None) -> list[Setup]:
    """Those of the schedules that torch accepts for these sizes, each with its best cut."""
    forward, backward = _piece_seconds(workload, devices[0])
    count, found = workload.count, []
    for name in names or (SCHEDULES if workload.trains else _FORWARD_ONLY):
        if not workload.trains and "ZeroBubble" in name:
            continue
        placement = schedules.layout(SCHEDULES[name], len(devices))
        uneven = name.startswith("Interleaved") and count % max(1, count // len(devices))
        if len(placement) > len(forward) or uneven or (name == "1F1B" and count < len(devices)):
            continue
        build = partial(schedules.build, SCHEDULES[name]) if workload.trains else schedules.forward_only
        found.append(Setup(name, placement, best_balance(build(placement, count), forward, backward)))
    if not found:
        raise DoesNotApply("no schedule suits these numbers of devices, layers and chunks")
    return found


def best_balance(
    order: schedules.Schedule, forward: Sequence[float], backward: Sequence[float]
) -> tuple[int, ...]:
    """The number of pieces in each stage, in the cut that is fastest in simulation."""

    def totals(seconds: Sequence[float], starts: Sequence[int]) -> list[float]:
        return [sum(seconds[a:b]) for a, b in pairwise([*starts, len(seconds)])]

    def busiest(starts: Sequence[int]) -> float:
        loads = [0.0] * len(order.orders)
        for rank, seconds in zip(order.placement, totals(both, starts), strict=True):
            loads[rank] += seconds
        return max(loads) * order.chunks

    both = [f + b for f, b in zip(forward, backward, strict=True)]
    cuts = [(0, *rest) for rest in combinations(range(1, len(both)), len(order.placement) - 1)]
    best, least = cuts[0], math.inf
    for starts in sorted(cuts, key=busiest):
        if busiest(starts) >= least:  # no cut from here on can win
            break
        halves = [seconds / 2 for seconds in totals(backward, starts)]
        makespan = schedules.simulate(
            order, schedules.Costs(totals(forward, starts), halves, halves)
        ).makespan
        if makespan < least:
            best, least = starts, makespan
    return tuple(b - a for a, b in pairwise([*best, len(both)]))


def fastest(
    ranks: Processes, candidates: Sequence[Setup], rounds: int
) -> tuple[Contender, dict[str, list[float]]]:
    """The winner among schedules for the workload that the ranks have loaded, and the times of the trial."""
    named = {setup.schedule: setup for setup in candidates}
    for setup in candidates:
        ranks.call("prepare", setup, True)
    winner, trial = hold_trial(
        {name: partial(ranks.call, "step", s) for name, s in named.items()}, rounds, warmup=1
    )
    return contender(ranks, named[winner]), trial


def contender(ranks: Processes, setup: Setup) -> Contender:
    """The ranks as one contender, under a schedule that they have prepared."""
    return Contender(
        partial(ranks.call, "step", setup),
        lambda: [pair for part in ranks.call("result") for pair in part],
        lambda: f"{setup.schedule}, pieces {'+'.join(map(str, setup.balance))}",
        lambda: sum(ranks.call("traffic", setup)),
    )


def _piece_seconds(workload: Workload, device: torch.device) -> tuple[list[float], list[float]]:
    """Each piece's forward and backward on one chunk: the least of three passes, which accumulate."""
    pieces = workload.take_apart(workload.model().to(device))
    chunk = moved(sorted(workload.chunks, key=lambda c: c["input_ids"].numel())[workload.count // 2], device)
    clock = time.thread_time if device.type == "cpu" else time.perf_counter
    forward, backward = [math.inf] * len(pieces), [math.inf if workload.trains else 0.0] * len(pieces)

    def timed(least: list[float], index: int, work: Any, *args: Any) -> Any:
        machine.synchronize([device])
        start, output = clock(), work(*args)
        machine.synchronize([device])
        least[index] = min(least[index], clock() - start)
        return output

    with torch.set_grad_enabled(workload.trains):
        for counts in (False, True, True, True):  # the first pass creates the gradients
            inputs = dict(chunk)
            state: State = ()
            for index, piece in enumerate(pieces):
                leaves = [x.detach().requires_grad_(x.requires_grad) for x in state]
                state = timed(forward if counts else forward[:], index, piece.run, inputs, *leaves)
                if workload.trains:
                    seeds = [torch.ones_like(x) for x in state]
                    timed(backward if counts else backward[:], index, torch.autograd.backward, state, seeds)
    return forward, backward
