"""What happened inside each checkpoint, in order, so that its replay can go through the same again."""

from __future__ import annotations

from functools import cached_property
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from pipehelper import _torch
from pipehelper._torch import Checkpoints

T = TypeVar("T")


class ReplayLog(Generic[T]):
    """One chunk's entries. Those of a checkpoint go when the backward pass has freed that."""

    # Most chunks never meet a checkpoint, so the tables are made on first use.

    @cached_property
    def _entries(self) -> WeakKeyDictionary[object, list[T]]:
        return WeakKeyDictionary()

    @cached_property
    def _positions(self) -> WeakKeyDictionary[object, tuple[int, int]]:
        return WeakKeyDictionary()

    def record(self, checkpoints: Checkpoints, entry: T) -> None:
        for checkpoint in checkpoints.open:
            self._entries.setdefault(checkpoint, []).append(entry)

    def next(self, checkpoints: Checkpoints) -> T | None:
        """The next entry of the checkpoint that is being replayed. Each backward pass starts at the first."""
        if checkpoints.replayed is None:
            return None
        backward, position = self._positions.get(checkpoints.replayed, (None, 0))
        position = position if backward == _torch.backward_id() else 0
        self._positions[checkpoints.replayed] = _torch.backward_id(), position + 1
        entries = self._entries.get(checkpoints.replayed, [])
        return entries[position] if position < len(entries) else None
