"""The bytes that pipehelper moves in a step. CPU workers copy nothing, so virtual devices stand in."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks.speed import contenders
from benchmarks.speed.workloads import WORKLOADS


class Rehearsal:
    """Lives in a process of its own, since the virtual devices change `torch.accelerator` for good."""

    def traffic(self, name: str, size: str, chunks: int, count: int, balance: Sequence[int] | None) -> int:
        """All that passes between the devices in a steady step.

        `balance` is that of the run that was timed, since the default may differ between kinds of device.
        """
        from benchmarks.simulation import simulate, virtual_gpus  # it needs transformers and a compiler

        with (
            virtual_gpus(count) as devices,
            contenders.pipelined(WORKLOADS[name](size, chunks), devices, balance=balance) as contender,
        ):
            log = simulate(contender.step).log
        return sum(e.nbytes for e in log if e.crosses_a_link and "cpu" not in (e.source, e.target))
