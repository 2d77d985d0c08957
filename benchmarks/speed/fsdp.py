"""FSDP2 as a contender: each rank holds a share of every weight, and runs the whole model on its own rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.speed import machine
from benchmarks.speed.check import Named
from benchmarks.speed.contenders import Contender
from benchmarks.speed.processes import Processes
from benchmarks.speed.sent import bytes_sent
from benchmarks.speed.torch_rank import join_ranks
from benchmarks.speed.workloads import WORKLOADS, moved


def contender(ranks: Processes, name: str, size: str, chunks: int) -> Contender:
    """The ranks, which are `ShardedRank`s, as one contender."""
    ranks.call("load", name, size, chunks)
    return Contender(
        partial(ranks.call, "step"),
        lambda: ranks.call("result")[0],
        lambda: "each layer sharded",
        lambda: sum(ranks.call("traffic")),
    )


class ShardedRank:
    """Lives in a process of its own. All ranks get the same calls."""

    def __init__(self, rank: int, devices: Sequence[torch.device], store: str) -> None:
        self.rank, self.count, self.device = rank, len(devices), devices[rank]
        join_ranks(rank, devices, store)

    def load(self, name: str, size: str, chunks: int) -> None:
        from torch.distributed.fsdp import fully_shard  # it is slow to import

        machine.level_allocator()
        self.workload = workload = WORKLOADS[name](size, chunks)
        mesh = torch.distributed.init_device_mesh(self.device.type, (self.count,))
        self.model: Any = workload.model()
        for module in (*_layers(self.model), self.model):
            fully_shard(module, mesh=mesh)
        if workload.ragged:  # ranks wait for each other in every call, so they take chunks of like length
            calls = sorted(workload.chunks, key=lambda c: c["input_ids"].numel())[self.rank :: self.count]
        else:
            calls = [{key: rows.chunk(self.count)[self.rank] for key, rows in workload.batch.items()}]
        # FSDP divides the sum of the gradients by the number of ranks.
        self.calls = [(moved(c, self.device), self.count * float(workload.shares(c).sum())) for c in calls]

    def step(self) -> None:
        self.model.zero_grad()
        for index, (rows, share) in enumerate(self.calls):
            if self.workload.trains:
                self.model.set_requires_gradient_sync(index == len(self.calls) - 1)
                (self.model(**rows)["loss"] * share).backward()
            else:
                with torch.no_grad():
                    self.scores = self.model(**rows)["scores"]
        machine.synchronize([self.device])

    def traffic(self) -> float:
        return bytes_sent(self.step)

    def result(self) -> Named:
        """The whole gradients or scores, on every rank."""
        if self.workload.trains:
            named = self.model.named_parameters()
            return [(name, p.grad.full_tensor().cpu()) for name, p in named if p.grad is not None]
        parts = [torch.empty_like(self.scores) for _ in range(self.count)]
        torch.distributed.all_gather(parts, self.scores)
        return [("scores", torch.cat(parts).cpu())]


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _layers(child)
