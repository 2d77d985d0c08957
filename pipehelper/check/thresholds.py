"""The settings with which a model compares a row's length. Beyond one, it does what no short row shows."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from pipehelper.check.blind_spots import configs_of
from pipehelper.slices.method import Threshold


@contextmanager
def thresholds_noted(
    model: nn.Module, length: int, windows: Container[float], found: set[Threshold]
) -> Iterator[None]:
    """The block for a plain call on rows of this `length`. Slices respect `windows`, so those do not count.

    For its time, each larger integer on the modules and their configurations notes what it is compared with.
    """

    def noting(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def method(self: Any, other: Any) -> Any:
            if type(other) is int and other == length:
                found.add(Threshold(self.name, int(self), compare, compare(int(self), length)))
            return compare(int(self), other)

        return method

    class Watched(int):
        name: str
        __lt__, __le__, __gt__, __ge__ = map(noting, (operator.lt, operator.le, operator.gt, operator.ge))

    tables = [vars(owner) for owner in (*model.modules(), *configs_of(model))]
    try:
        for table in tables:
            for name, value in table.items():
                if type(value) is int and value >= length and value not in windows:
                    table[name] = watched = Watched(value)
                    watched.name = name
        yield
    finally:
        for table in tables:
            table.update({name: int(value) for name, value in table.items() if type(value) is Watched})
