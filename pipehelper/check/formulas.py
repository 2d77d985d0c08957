"""Noticing that a loss has gained a term since it was checked, such as one that begins at some step."""

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor

_DEPTH = 3
_MOST_CHANGES = 4  # a loss that keeps changing depends on its data, and more checks would show nothing new


class Formulas:
    """The last few operators of the losses that a verdict has served. Chunks may add to it on any thread."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._checked = 1  # the first one is taken to be that of the check

    @property
    def has_changed(self) -> bool:
        return self._checked < min(len(self._seen), 1 + _MOST_CHANGES)

    def add(self, loss: Tensor) -> None:
        if loss.grad_fn is None or len(self._seen) > _MOST_CHANGES:
            return
        nodes, levels = {loss.grad_fn}, []
        for _ in range(_DEPTH):
            levels.append(frozenset(node.name() for node in nodes))
            nodes = {each for node in nodes for each, _ in node.next_functions if each is not None}
        self._seen.add(tuple(levels))

    def accept(self) -> None:
        """The loss has been checked again."""
        self._checked = max(1, len(self._seen))
