"""All that apex keeps for a whole process, and which stage the present code belongs to. Private."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import distributed

from pipehelper.batch_size import BatchSize


@dataclass(frozen=True)
class Layout:
    devices: tuple[torch.device, ...]  # one for each pipeline rank
    virtual_size: int | None
    split_rank: int | None
    group: distributed.ProcessGroup | None


class Place(NamedTuple):
    """One of `stages`, which go round and round over `ranks` devices."""

    stage: int
    stages: int
    ranks: int

    @property
    def rank(self) -> int:
        return self.stage % self.ranks

    @property
    def virtual_rank(self) -> int:
        return self.stage // self.ranks

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1


layout: Layout | None = None
calculator: BatchSize | None = None
place: ContextVar[Place | None] = ContextVar("place", default=None)  # each chunk has a context of its own


def get_layout() -> Layout:
    if layout is None:
        raise RuntimeError(
            "The pipeline's size is not set. Call parallel_state.initialize_model_parallel(1, stages) first."
        )
    return layout


def data_parallel_group() -> distributed.ProcessGroup | None:
    """Each process holds a whole pipeline, so by default all of them are replicas."""
    if layout is not None and layout.group is not None:
        return layout.group
    return distributed.group.WORLD if distributed.is_available() and distributed.is_initialized() else None


@contextmanager
def as_stage(where: Place, device: torch.device) -> Iterator[None]:
    """What a stage's own process would see: its rank, and its device as the one that `.cuda()` means."""
    token = place.set(where)
    try:
        with nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index):
            yield
    finally:
        place.reset(token)
