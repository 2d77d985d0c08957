"""Noticing that a loss has gained a term since it was checked, such as one that begins at some step."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from itertools import count

from torch import Tensor

_DEPTH = 3
_MOST_CHANGES = 4  # a loss that keeps changing depends on its data, and more checks would show nothing new


class NewFormula(Exception):
    """A step was given up before it added any gradient. Whoever began it must prepare it again."""


class Formulas:
    """The last few operators of the losses that a verdict has served.

    Attributes:
        has_changed: Whether there is a new one since the last check.
        was_too_late: Whether a step has gone on with it.
    """

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self.has_changed = self.was_too_late = False

    def watch(self, may_stop: bool) -> Callable[[Tensor], None]:
        """What to show the losses of one step's chunks to. No backward pass begins before the first."""
        losses = count()

        def see(loss: Tensor) -> None:
            is_first = next(losses) == 0
            if self._is_new(loss):
                self.has_changed = True
                if is_first and may_stop:
                    raise NewFormula
                self.was_too_late = True

        return see

    def accept(self) -> None:
        """The loss has been checked again."""
        self.has_changed = self.was_too_late = False

    def _is_new(self, loss: Tensor) -> bool:
        if loss.grad_fn is None or (known := len(self._seen)) > _MOST_CHANGES:
            return False
        nodes, levels = {loss.grad_fn}, []
        for _ in range(_DEPTH):
            levels.append(frozenset(node.name() for node in nodes))
            nodes = {each for node in nodes for each, _ in node.next_functions if each is not None}
        self._seen.add(tuple(levels))
        return len(self._seen) > known > 0  # the first is that of the batch which was checked
