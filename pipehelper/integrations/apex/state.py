"""All that apex keeps for a whole process, and which stage the present code belongs to. Private."""

from __future__ import annotations

import threading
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

    @property
    def decoder_start(self) -> int | None:
        """The split rank, where there is a split: a lone device runs both the encoder and the decoder."""
        return self.split_rank if len(self.devices) > 1 else None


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
calculator_is_left_over = False  # from before destroy_model_parallel, so that a new set-up may replace it
chosen_rank: int | None = None  # for code outside the stages, where None stands for all ranks
chosen_virtual_rank: int | None = None
place: ContextVar[Place | None] = ContextVar("place", default=None)  # each chunk has a context of its own

_own_groups: dict[distributed.ProcessGroup, distributed.ProcessGroup] = {}  # by the world that it is part of
_own_group_lock = threading.Lock()  # stages ask for the group from several threads


def get_layout() -> Layout:
    if layout is None:
        raise RuntimeError(
            "The pipeline's size is not set. Call parallel_state.initialize_model_parallel(1, stages) first."
        )
    return layout


def present_rank() -> int | None:
    return chosen_rank if (where := place.get()) is None else where.rank


def present_virtual_rank() -> int | None:
    return chosen_virtual_rank if (where := place.get()) is None else where.virtual_rank


def data_parallel_group() -> distributed.ProcessGroup | None:
    """Each process holds a whole pipeline, so by default all of them are replicas."""
    if layout is not None and layout.group is not None:
        return layout.group
    return distributed.group.WORLD if distributed.is_available() and distributed.is_initialized() else None


def own_group() -> distributed.ProcessGroup | None:
    """Made at its first use, without the other processes, because most scripts never ask for it."""
    if not distributed.is_available() or (world := distributed.group.WORLD) is None:
        return None
    with _own_group_lock:
        if world not in _own_groups:
            _own_groups.clear()
            _own_groups[world] = distributed.new_group([world.rank()], use_local_synchronization=True)
        return _own_groups[world]


@contextmanager
def as_stage(where: Place, device: torch.device) -> Iterator[None]:
    """What a stage's own process would see: its rank, and its device as the one that `.cuda()` means."""
    token = place.set(where)
    try:
        with nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index):
            yield
    finally:
        place.reset(token)
