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
from pipehelper.placement import default_chunks, make_plan, most_chunks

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
    is_default: bool = False

    @property
    def speed_up(self) -> float:
        return self.baseline / self.seconds

    def __str__(self) -> str:
        return (
            f"{self.workload} on {self.devices} devices, {self.chunks:2} chunks of {self.tokens:5} tokens: "
            f"{self.seconds:7.3f} s against {self.baseline:7.3f} s, {self.speed_up:.2f}x; "
            f"host {self.host:.0%} (simulated){', the default' * self.is_default}"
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
    """One batch in the default number of chunks, and in 2, 4, 8 and more, up to that for a large batch."""
    with virtual_gpus(count) as devices:
        batch, make = tokens(rows, length), partial(build, *WORKLOADS[workload], **changes)
        plan, most = make_plan(make(), devices), min(rows, most_chunks(devices))
        default = min(rows, default_chunks(rows * length * plan.layer_parameters, devices))
        baseline = _baseline(dispatch_model(make(), plan.device_map), batch, devices[0])
        for chunks in sorted({default, *(2**power for power in range(1, most.bit_length()))}):
            size = rows * length // chunks
            with Pipeline(make(), devices, chunks=chunks, slices=1) as pipe:
                simulate(partial(pipelined_step, pipe, tokens(2, size)), warmup=1)
                # Unequal chunks are another kind of call, which is probed and measured afresh.
                ours = simulate(partial(pipelined_step, pipe, batch), warmup=2 if rows % chunks else 0)
            yield Point(workload, count, chunks, size, ours.seconds, baseline, ours.host, chunks == default)


def _baseline(mapped: nn.Module, batch: Batch, first: torch.device) -> float:
    return simulate(partial(mapped_step, mapped, batch, first), warmup=0).seconds
