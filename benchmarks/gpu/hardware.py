"""The devices that a step works with."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from benchmarks.speed.machine import synchronize
from benchmarks.speed.timing import alternate, spread
from tests.self_link import self_links

_MOST_CARDS, _WORKERS_ON_ONE_CARD = 8, 4


class Hardware(NamedTuple):
    """`is_toy` says that the devices are virtual, and that all work must be tiny."""

    visible: tuple[torch.device, ...]
    is_toy: bool

    @property
    def cards(self) -> tuple[torch.device, ...]:
        return self.visible[:_MOST_CARDS]

    @property
    def workers(self) -> tuple[torch.device, ...]:
        """A lone card takes several stages, or no chunks would overlap."""
        return self.cards if len(self.cards) > 1 else self.cards * _WORKERS_ON_ONE_CARD

    def linked(self) -> AbstractContextManager[None]:
        """Inside the block, the stages of a lone card copy to each other as those of several cards do."""
        return nullcontext() if len(self.cards) > 1 else self_links()

    def free_memory(self) -> None:
        gc.collect()
        torch.accelerator.empty_cache()

    def seconds(self, step: Callable[[], object], warmup: int = 1) -> float:
        """The median time of three calls, for work that cannot share the cards' memory with its rival."""

        def finished() -> None:
            step()
            synchronize(self.cards)

        rounds, warmup = (1, 0) if self.is_toy else (3, warmup)
        return spread(alternate({"": finished}, rounds, warmup=warmup)[""]).median
