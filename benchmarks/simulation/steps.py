"""Simulated GPUs, and the time and memory that a step takes on them."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch

from pipehelper.slices import attention
from tests import vdev
from tests.vdev.replay import Machine, replay, steadied

GIB = 1 << 30
_DEVICES = 8
_UNLIMITED = 1 << 50

Loop = Callable[[int, Callable[[], None]], object]
"""`loop(steps, after_each)` makes that many steps, and calls `after_each()` at the end of each."""


@dataclass(frozen=True)
class Simulated:
    """One step, from idle devices until the host and all devices have finished.

    Attributes:
        seconds: How long it takes.
        busy: For each device that worked, the share of that time spent in kernels.
        links: The share for which each link is in use, by its device and "in" or "out".
        host: The share for which the interpreter is in use. Near 1, the host is the limit.
        peak: For each device that was used, the most bytes that it held, weights included.
        log: The trace, with the host's times as they were measured.
    """

    seconds: float
    busy: dict[int, float]
    links: dict[tuple[int, str], float]
    host: float
    peak: dict[int, int]
    log: list[vdev.Entry] = field(repr=False)

    def seconds_on(self, machine: Machine) -> float:
        """How long the same step takes with other rates."""
        return replay(steadied(self.log), machine).makespan

    def __str__(self) -> str:
        busy = " ".join(f"{share:.0%}" for share in self.busy.values())
        peak = " ".join(f"{nbytes / GIB:.1f}" for nbytes in self.peak.values())
        return (
            f"{self.seconds:.3f} s simulated; devices busy {busy}; host {self.host:.0%}; "
            f"busiest link {max(self.links.values(), default=0):.0%}; peak {peak} GiB"
        )


@contextmanager
def virtual_gpus(count: int, memory: float | None = None) -> Iterator[list[torch.device]]:
    """Yield up to eight devices of `memory` bytes each, or without a limit. Build and run inside the block.

    Large tensors have no values there, on the host either: see `vdev.shapes_only`.
    """
    if not 1 <= count <= _DEVICES:
        raise ValueError(f"count must be between 1 and {_DEVICES}, not {count}")
    vdev.install(_DEVICES)
    gc.collect()  # the models of an earlier block would count against the capacity
    try:
        for index in range(count):
            vdev.set_capacity(index, int(memory or _UNLIMITED))
        with (
            vdev.shapes_only(),
            # transformers refuses to look for hub kernels for these devices.
            mock.patch.dict(os.environ, USE_HUB_KERNELS="0"),
            # Slices ask CUDA whether it has flash attention. These devices stand for cards that do.
            mock.patch.object(attention, "_has_flash_kernel", lambda query, *_: not query.is_cpu),
        ):
            yield [torch.device("vdev", index) for index in range(count)]
    finally:
        for index in range(count):
            vdev.set_capacity(index, 0)


def simulate(step: Callable[[], object], machine: Machine | None = None, *, warmup: int = 2) -> Simulated:
    """Call `step` `warmup` times, and time one more call.

    A pipeline's first step probes the model, and the `auto` schedule is measured in its first two.

    Raises:
        RuntimeError: If streams raced, since the step would then be faster than a correct one.
    """
    return simulate_loop(repeating(step), machine, warmup=warmup)


def repeating(step: Callable[[], object]) -> Loop:
    def loop(steps: int, after_each: Callable[[], None]) -> None:
        for _ in range(steps):
            step()
            after_each()

    return loop


def simulate_loop(loop: Loop, machine: Machine | None = None, *, warmup: int = 2) -> Simulated:
    """As `simulate`, for code that keeps the loop to itself, such as a trainer.

    The time runs from the end of one step to the end of the next, so it has all that lies between steps.
    """
    machine = machine or Machine()
    clock, begun, log = vdev.EventClock(machine.duration), 0, list[vdev.Entry]()

    def next_trace() -> None:
        nonlocal begun, log
        tracing.close()
        if begun == warmup:
            _settle()
        if begun <= warmup:
            log = tracing.enter_context(vdev.trace(host=True, clock=clock))
        begun += 1

    with ExitStack() as tracing:
        next_trace()
        loop(warmup + 1, next_trace)
    if begun != warmup + 2:
        raise RuntimeError(f"The loop was asked for {warmup + 1} steps, and made {begun - 1}.")
    return _timed(log, machine)


def _settle() -> None:
    for index in range(_DEVICES):
        torch.accelerator.synchronize(index)
        torch.accelerator.reset_peak_memory_stats(index)
    gc.collect()  # or the step might pay for a walk over the earlier logs


def _timed(log: list[vdev.Entry], machine: Machine) -> Simulated:
    if races := vdev.take_races():
        raise RuntimeError("\n".join(["The virtual devices saw races:", *dict.fromkeys(races)]))
    replayed = replay(steadied(log), machine)
    seconds = replayed.makespan
    return Simulated(
        seconds=seconds,
        busy={index: time / seconds for index, time in replayed.busy.items()},
        links={link: time / seconds for link, time in replayed.links.items()},
        host=replayed.host / seconds,
        peak={index: torch.accelerator.max_memory_allocated(index) for index in replayed.busy},
        log=log,
    )
