"""The threads that run chunks. They are few and long-lived: each owns malloc arenas and BLAS handles."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from pipehelper import _torch

_Inbox = SimpleQueue[Callable[[], None] | None]


class Crew:
    """Numbered threads, each started when it is first given something to do."""

    def __init__(self) -> None:
        self.interrupt: Callable[[], None] | None = None  # stops the work in hand, should we have to close
        self._members: list[tuple[threading.Thread, _Inbox]] = []
        self._stragglers: list[threading.Event] = []
        self._process = os.getpid()

    def post(self, seat: int, task: Callable[[], None]) -> None:
        """Queue `task`, which must not raise, for thread number `seat`."""
        while len(self._members) <= seat:
            inbox: _Inbox = SimpleQueue()
            # Daemons, because Python joins other threads before it runs the exit hook that stops them.
            thread = threading.Thread(target=_serve, args=(inbox,), name=f"pipehelper-{seat}", daemon=True)
            thread.start()
            self._members.append((thread, inbox))
        self._members[seat][1].put(task)

    def drain(self, timeout: float | None) -> None:
        """Wait until every thread has finished what it was given and has let go of failed work."""
        self._stragglers = [threading.Event() for _ in self._members]
        for (_, inbox), idle in zip(self._members, self._stragglers, strict=True):
            inbox.put(_torch.forget_failed_backward)
            inbox.put(idle.set)
        deadline = None if timeout is None else time.monotonic() + timeout
        for idle in self._stragglers:
            idle.wait(None if deadline is None else max(0.0, deadline - time.monotonic()))

    @property
    def is_stuck(self) -> bool:
        """Whether a thread is still inside a step that was abandoned."""
        return not all(idle.is_set() for idle in self._stragglers)

    def muster(self) -> None:
        """Make sure that the crew can take a new step."""
        if self._process != os.getpid():  # threads do not survive a fork
            self._members, self._stragglers, self._process = [], [], os.getpid()
        if not all(idle.wait(1.0) for idle in self._stragglers):
            raise RuntimeError(
                "A layer of an abandoned step is still running, and a thread cannot be stopped from outside. "
                "Try again once it has returned, or restart the process."
            )

    def close(self) -> None:
        """Stop and join the threads. One that is stuck in an abandoned step is left behind."""
        members, self._members = self._members, []
        if self._process != os.getpid():
            return
        if self.interrupt is not None:
            self.interrupt()
        for _, inbox in members:
            inbox.put(None)
        for thread, _ in members:
            if thread is not threading.current_thread():
                thread.join(0.1 if self.is_stuck else None)


def _serve(inbox: _Inbox) -> None:
    while (task := inbox.get()) is not None:
        task()
        del task  # an idle thread must not keep the last step alive
