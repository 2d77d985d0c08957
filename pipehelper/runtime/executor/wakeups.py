"""On free-threaded Python, a thread that sleeps keeps memory from being freed.

There each object belongs to the thread that made it. If another thread drops the last reference, the object
is queued for its owner, which frees it when it next runs Python code. So owners have to be woken.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

FREE_THREADED = "free-threading" in sys.version  # turning its GIL on changes none of this

_NAP = 0.1  # seconds; nothing tells a worker that the user has dropped something of its making
_PATIENCE = 1.0  # seconds; a finalizer on the woken thread might be waiting for the one that woke it
_ROUNDS = 4  # what one thread frees may hold objects of a second, and those may hold objects of a third
_WAKE_UP = object()


class Sleeper:
    """A thread that can be woken while it waits for a queue, and then goes on waiting."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Any] | None = None
        self._woken = threading.Event()

    def receive(self, queue: SimpleQueue[Any]) -> Any:
        """`queue.get()`, on the thread itself."""
        self._queue, item = queue, _WAKE_UP
        while item is _WAKE_UP:
            with suppress(Empty):
                item = queue.get(timeout=_NAP)
            if item is not _WAKE_UP:
                self._queue = None
            woken, self._woken = self._woken, threading.Event()
            woken.set()
        return item

    def wake(self) -> None:
        """Return once the thread has run. One that is not waiting needs no help."""
        woken = self._woken  # read first: if the thread is still waiting after that, it will set this one
        if (queue := self._queue) is not None:
            queue.put(_WAKE_UP)
            woken.wait(_PATIENCE)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.sleeper = Sleeper()


_thread = _Thread()


def _receive_lightly(queue: SimpleQueue[Any]) -> Any:
    return _thread.sleeper.receive(queue)


receive = _receive_lightly if FREE_THREADED else SimpleQueue.get
"""How a worker waits, for a job or for a turn."""


def with_this_thread(owners: Iterable[Sleeper]) -> tuple[Sleeper, ...]:
    """The newest comes first, since its objects may hold those of the earlier ones."""
    return tuple(dict.fromkeys((_thread.sleeper, *owners)))


def wake_in_rounds(inboxes: Sequence[SimpleQueue[Any]]) -> None:
    """Let idle workers, and this thread, free all that the others have dropped."""
    answers: SimpleQueue[None] = SimpleQueue()  # Ctrl-C could leave an event's lock held
    with suppress(Empty):
        for _ in range(_ROUNDS):
            for inbox in inboxes:
                inbox.put(partial(_answer, answers))
            for _ in inboxes:
                answers.get(timeout=_PATIENCE)


def _answer(answers: SimpleQueue[None]) -> None:
    answers.put(None)
