"""What a call of a layer found outside the layer, and its replay would not: modes and context variables."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

from pipehelper import _torch

T = TypeVar("T")

_DEPTH, _MOST_ITEMS = 3, 1000  # of the containers in a context variable that are copied


class Surroundings:
    """Those of this thread, as they are now."""

    def __init__(self) -> None:
        self._modes = _torch.active_modes_outside_checkpoints()
        self._variables = [(variable, _copy(value)) for variable, value in contextvars.copy_context().items()]

    def forget(self) -> None:
        self._modes, self._variables = ([], []), []

    def run(self, function: Callable[[], T]) -> T:
        """Call `function` in them, on any thread."""
        return contextvars.Context().run(self._run, function)

    def _run(self, function: Callable[[], T]) -> T:
        for variable, value in self._variables:
            variable.set(_copy(value))
        with _torch.modes_replaced(*self._modes):
            return function()


def _copy(value: Any, depth: int = _DEPTH) -> Any:
    """A variable often holds a collection of outputs, as in transformers. A replay must not add to that."""
    if not depth or type(value) not in (dict, list, set) or len(value) > _MOST_ITEMS:
        return value
    if type(value) is dict:
        return {key: _copy(item, depth - 1) for key, item in value.copy().items()}
    return type(value)(_copy(item, depth - 1) for item in value.copy())
