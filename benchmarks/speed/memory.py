"""Peak memory against torch's ranks together, under the same schedule, each in fresh processes.

The baseline is read after the imports and, for torch, once the ranks have met. The peak is the kernel's
high-water mark of resident memory (`VmHWM`) over three steps. It starts anew once the model is placed, so
what a rank built and then dropped does not count. Both are summed over the ranks, as if each had a device's
memory of its own; shared libraries count in each, which the growth over the baseline leaves out.
On accelerators, the figures are the allocator's, summed over the devices.
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from benchmarks.speed import check, contenders, torch_contender
from benchmarks.speed.contenders import Contender, DoesNotApply
from benchmarks.speed.footprint import Footprint
from benchmarks.speed.processes import Processes
from benchmarks.speed.timing import WARMUP
from benchmarks.speed.workloads import WORKLOADS

COUNTERPARTS = {"1f1b": "1F1B", "gpipe": "GPipe", "interleaved": "Interleaved1F1B", "zb-v": "ZBVZeroBubble"}


class Solo:
    """pipehelper in a process of its own."""

    def __init__(self, name: str, schedule: str, size: str, chunks: int, devices: Sequence[torch.device]):
        torch.set_num_threads(1)
        workload = WORKLOADS[name](size, chunks)
        self.footprint, self._stack = Footprint(devices), ExitStack()
        contender = self._stack.enter_context(contenders.pipelined(workload, devices, schedule))
        self.step, self.result, self.note = contender.step, contender.result, contender.note

    def restart_peak(self) -> None:
        self.footprint.restart()

    def memory(self) -> tuple[int, int]:
        return self.footprint.baseline, self.footprint.peak()


def measure(options: Namespace) -> Iterator[dict[str, Any]]:
    """One record for each workload and schedule."""
    for name in options.workload:
        workload = WORKLOADS[name](options.size, options.chunks)
        expected = check.reference(workload, options.devices[0])
        for schedule in options.schedule:
            entries, skipped = {}, {}
            for entrant in options.contender:
                run = _pipehelper if entrant == "pipehelper" else _torch
                try:
                    rounds = [run(name, schedule, options, expected) for _ in range(options.rounds)]
                except DoesNotApply as reason:
                    skipped[entrant] = str(reason)
                    continue
                baselines, peaks, errors, notes = zip(*rounds, strict=True)
                entries[entrant] = {
                    "baseline": baselines,
                    "peak": peaks,
                    "error": max(errors),
                    "note": notes[-1],
                }
            yield {"name": name, "schedule": schedule, "contenders": entries, "skipped": skipped}


def _pipehelper(name: str, schedule: str, options: Namespace, expected: Any) -> tuple[int, int, float, str]:
    with Processes([partial(Solo, name, schedule, options.size, options.chunks, options.devices)]) as solo:
        contender = Contender(
            partial(solo.call, "step"), lambda: solo.call("result")[0], lambda: solo.call("note")[0]
        )
        return _watch(solo, contender, expected)


def _torch(name: str, schedule: str, options: Namespace, expected: Any) -> tuple[int, int, float, str]:
    with torch_contender.start_ranks(options.devices) as ranks:
        workload = WORKLOADS[name](options.size, options.chunks)
        (setup,) = torch_contender.setups(workload, options.devices, [COUNTERPARTS[schedule]])
        ranks.call("load", name, options.size, options.chunks, True, True)
        ranks.call("prepare", setup, False)
        return _watch(ranks, torch_contender.contender(ranks, setup), expected)


def _watch(processes: Processes, contender: Contender, expected: Any) -> tuple[int, int, float, str]:
    processes.call("restart_peak")
    for _ in range(WARMUP):
        contender.step()
    baseline, peak = map(sum, zip(*processes.call("memory"), strict=True))
    return baseline, peak, check.error(contender.result(), expected), contender.note()
