"""Changing something for the length of a replay, while a replay on another thread may be changing it too.

Two stages can share a module or a weight. If each put back what it had found, the one that ends first would
take the change away from the other, and the other would then leave it in place for good.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple


class Override(NamedTuple):
    """`value` is wanted for `target`. `read(target)` gives what `write(target, value)` takes."""

    target: Any
    value: Any
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], None]


@dataclass(eq=False, slots=True)
class _Undo:
    override: Override
    value: Any


_lock = threading.RLock()
_pending: dict[int, list[_Undo]] = {}  # by the id of their target, oldest first


@contextmanager
def overridden(overrides: Sequence[Override]) -> Iterator[None]:
    """Such blocks may end in any order. A target is as it was once the last of them has ended."""
    undos: list[_Undo] = []
    try:
        with _lock:
            for override in overrides:
                undo = _Undo(override, override.read(override.target))
                _pending.setdefault(id(override.target), []).append(undo)
                undos.append(undo)
                override.write(override.target, override.value)
        yield
    finally:
        with _lock:
            for undo in reversed(undos):
                _end(undo)


def _end(undo: _Undo) -> None:
    target = undo.override.target
    pending = _pending[id(target)]
    position = pending.index(undo)
    del pending[position]
    if position < len(pending):
        pending[position].value = undo.value  # the later block is still running, and will put this back
        return
    if not pending:
        del _pending[id(target)]
    undo.override.write(target, undo.value)
