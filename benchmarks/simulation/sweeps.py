"""Training steps against the size of a chunk. Each function yields its points as it measures them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate import dispatch_model
from torch import nn

from benchmarks.simulation.models import Tuning, build, tokens
from benchmarks.simulation.scripts import Batch, mapped_step, pipelined_step
from benchmarks.simulation.steps import simulate, virtual_gpus
from pipehelper import Pipeline
from pipehelper.placement import most_chunks

WORKLOADS: dict[str, tuple[str, Tuning]] = {
    "8b-full": ("llama-8b", "full"),
    "8b-lora": ("llama-8b", "lora"),
    "70b-qlora": ("llama-70b", "qlora"),
}


class Point(NamedTuple):
    """A step's simulated seconds, and those of one device at a time. `host` is the interpreter's share."""

    workload: str
    devices: int
    chunks: int
    tokens: int  # in a chunk
    seconds: float
    baseline: float
    host: float

    @property
    def speed_up(self) -> float:
        return self.baseline / self.seconds

    def __str__(self) -> str:
        return (
            f"{self.workload} on {self.devices} devices, {self.chunks:2} chunks of {self.tokens:5} tokens: "
            f"{self.seconds:7.3f} s against {self.baseline:7.3f} s, {self.speed_up:.2f}x; "
            f"host {self.host:.0%} (simulated)"
        )


def growing_batch(workload: str, count: int, lengths: Sequence[int], **changes: Any) -> Iterator[Point]:
    """The default number of chunks for a large batch, each a row of one of these lengths."""
    with virtual_gpus(count) as devices:
        chunks, make = most_chunks(devices), partial(build, *WORKLOADS[workload], **changes)
        with Pipeline(make(), devices, chunks=chunks, slices=1) as pipe:
            mapped = dispatch_model(make(), pipe.plan.device_map)
            # Two rows are enough to probe the model and time its stages. The longest rows go first, since
            # the time to order a full set of chunks matters least there.
            simulate(partial(pipelined_step, pipe, tokens(2, max(lengths))), warmup=1)
            for length in sorted(lengths, reverse=True):
                batch = tokens(chunks, length)
                ours = simulate(partial(pipelined_step, pipe, batch), warmup=0)
                baseline = _baseline(mapped, batch, devices[0])
                yield Point(workload, count, chunks, length, ours.seconds, baseline, ours.host)


def fixed_batch(workload: str, count: int, rows: int, length: int, **changes: Any) -> Iterator[Point]:
    """One batch in 2, 4, 8 and more chunks, up to the default for a large batch."""
    with virtual_gpus(count) as devices:
        batch, make = tokens(rows, length), partial(build, *WORKLOADS[workload], **changes)
        chunks, baseline = 2, None
        while chunks <= min(rows, most_chunks(devices)):
            with Pipeline(make(), devices, chunks=chunks, slices=1) as pipe:
                baseline = baseline or _baseline(
                    dispatch_model(make(), pipe.plan.device_map), batch, devices[0]
                )
                simulate(partial(pipelined_step, pipe, tokens(2, rows * length // chunks)), warmup=1)
                ours = simulate(partial(pipelined_step, pipe, batch), warmup=0)
            yield Point(workload, count, chunks, rows * length // chunks, ours.seconds, baseline, ours.host)
            chunks *= 2


def _baseline(mapped: nn.Module, batch: Batch, first: torch.device) -> float:
    return simulate(partial(mapped_step, mapped, batch, first), warmup=0).seconds
