"""Changing something for the length of a replay, while a replay on another thread may be changing it too.

Two stages can share a module or a weight. If each put back what it had found, the one that ends first would
take the change away from the other, and the other would then leave it in place for good.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Undo = dict[int, tuple[Callable[[Any, Any], None], Any, Any]]
"""Under the id of each target: `(write, target, value)`, such that `write(target, value)` puts it back."""

_lock = threading.RLock()
_running: list[Undo] = []  # oldest first


@contextmanager
def overridden(change: Callable[[Undo], None]) -> Iterator[None]:
    """Call `change`, which notes how to undo each thing that it does, and undo all that after the block.

    Such blocks may end in any order. A target is as it was once the last of those that noted it has ended.
    """
    undo: Undo = {}
    try:
        with _lock:
            _running.append(undo)
            change(undo)
        yield
    finally:
        with _lock:
            _end(undo)


def is_overridden(target: object) -> bool:
    """In a `change`: whether another block that is running has noted `target`."""
    return len(_running) > 1 and any(id(target) in undo for undo in _running)


def _end(undo: Undo) -> None:
    position = next((index for index, each in enumerate(_running) if each is undo), len(_running))
    del _running[position : position + 1]
    for later in _running[position:]:
        for key in undo.keys() & later.keys():
            later[key] = undo.pop(key)  # that block is still running, and will put this back
    for write, target, value in undo.values():
        write(target, value)
