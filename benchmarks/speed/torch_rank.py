"""One rank of `torch.distributed.pipelining`, with all that it needs to give the plain model's gradient."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from benchmarks.speed import machine
from benchmarks.speed.check import Named, gradients
from benchmarks.speed.footprint import Footprint
from benchmarks.speed.pieces import Piece, State
from benchmarks.speed.sent import bytes_sent
from benchmarks.speed.workloads import WORKLOADS, moved, trim


class Setup(NamedTuple):
    """A schedule by torch's name, and for each stage its rank and its number of pieces."""

    schedule: str
    placement: tuple[int, ...]
    balance: tuple[int, ...]


class Stage(nn.Module):
    """A run of pieces.

    torch fixes the shapes that pass between stages. Given `lengths`, a stage computes on its chunk's own
    length all the same, and pads only what it sends.
    """

    def __init__(self, pieces: Sequence[Piece]) -> None:
        super().__init__()
        self.pieces = pieces
        self.held = nn.ModuleList(module for piece in pieces for module in piece.modules)

    def forward(self, *given: Tensor, lengths: Tensor | None = None, **inputs: Tensor) -> State | Tensor:
        state = given = tuple(tensor for tensor in given if tensor.is_floating_point())
        padded = length = inputs["input_ids"].shape[1]
        if lengths is not None:
            length = int(lengths.max())
            state, inputs = tuple(x[:, :length].contiguous() for x in given), trim(inputs, length)
        for piece in self.pieces:
            state = piece.run(inputs, *state)
        if length < padded:
            state = tuple(nn.functional.pad(x, (0, 0, 0, padded - length)) if x.dim() else x for x in state)
        # A receive buffer cannot be sent on as it is.
        state = tuple(x.clone() if any(x is old for old in given) else x.contiguous() for x in state)
        return state if state[1:] else state[0]


def join_ranks(rank: int, devices: Sequence[torch.device], store: str) -> None:
    """Make this process one of a group on loopback."""
    device = devices[rank]
    torch.set_num_threads(1)
    for library in ("GLOO", "NCCL"):
        os.environ[f"{library}_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=dist.FileStore(store), rank=rank, world_size=len(devices))


class Rank:
    """Lives in a process of its own. All ranks get the same calls."""

    def __init__(self, rank: int, devices: Sequence[torch.device], store: str) -> None:
        self.rank, self.device = rank, devices[rank]
        join_ranks(rank, devices, store)

    def load(self, name: str, size: str, chunks: int, trims: bool, watched: bool = False) -> None:
        """Build a workload. `trims` spares stages a ragged chunk's padding; `watched` measures memory."""
        self.workload = workload = WORKLOADS[name](size, chunks)
        if watched:
            self.footprint = Footprint([self.device])
        else:
            machine.level_allocator()
        self.model = workload.model()
        self.pieces = workload.take_apart(self.model)
        self.inputs = moved(workload.batch, self.device)
        if workload.ragged and trims:
            # On the host: no wait to read it.
            self.inputs["lengths"] = workload.batch["attention_mask"].sum(1)
        self.shares = workload.shares(workload.batch).to(self.device)
        self.prepared: dict[Setup, tuple[Any, list[tuple[nn.Parameter, Any]]]] = {}

    def prepare(self, setup: Setup, keep_all: bool) -> None:
        """Build a schedule. Unless `keep_all`, free the weights that it leaves to other ranks."""
        modules = [Stage(self.pieces[a:b]) for a, b in pairwise([0, *accumulate(setup.balance)])]
        holders = defaultdict(set)
        for module, rank in zip(modules, setup.placement, strict=True):
            for parameter in module.parameters():
                holders[parameter].add(rank)
        tied = []
        for parameter, ranks in holders.items():
            if len(ranks) > 1 and parameter.requires_grad:
                group = dist.new_group(sorted(ranks))  # every rank must take part in making it
                tied += [(parameter, group)] * (self.rank in ranks)
            if self.rank not in ranks and not keep_all:
                parameter.data = torch.empty(0)
        stages = [
            pipelining.PipelineStage(module.to(self.device), index, len(modules), self.device)
            for index, module in enumerate(modules)
            if setup.placement[index] == self.rank
        ]
        schedule = getattr(pipelining, f"Schedule{setup.schedule}")(
            stages if stages[1:] else stages[0],
            self.workload.count,
            loss_fn=_weighted if self.workload.trains else None,
            scale_grads=False,
        )
        self.prepared[setup] = schedule, tied

    def step(self, setup: Setup) -> None:
        schedule, tied = self.prepared[setup]
        # The first stage must be given something by position. Every stage gets the batch by name.
        first = [self.inputs["input_ids"]] * (self.rank == setup.placement[0])
        if self.workload.trains:
            self.model.zero_grad()
            schedule.step(*first, target=self.shares, return_outputs=False, **self.inputs)
            for parameter, group in tied:
                dist.all_reduce(parameter.grad, group=group)
        else:
            with torch.no_grad():
                self.output = schedule.eval(*first, **self.inputs)
        machine.synchronize([self.device])

    def traffic(self, setup: Setup) -> float:
        return bytes_sent(lambda: self.step(setup))

    def result(self) -> Named:
        if self.workload.trains:
            return gradients(self.model)
        return [] if self.output is None else [("scores", self.output.cpu())]

    def restart_peak(self) -> None:
        self.footprint.restart()

    def memory(self) -> tuple[int, int]:
        return self.footprint.baseline, self.footprint.peak()


def _weighted(mean: Tensor, shares: Tensor) -> Tensor:
    return mean * shares.sum()
