"""The threads that run chunks. They are few and long-lived: each owns malloc arenas and BLAS handles."""

from __future__ import annotations

import contextvars
import os
import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

from pipehelper import _torch
from pipehelper.runtime.executor.wakeups import receive, wake_in_rounds

T = TypeVar("T")
_Inbox = SimpleQueue[Callable[[], None] | None]


class ThreadPool:
    """Numbered threads, each started when it is first given something to do."""

    def __init__(self) -> None:
        self._cancel: Callable[[], None] | None = None
        self._threads: list[tuple[threading.Thread, _Inbox]] = []
        self._draining: list[threading.Event] = []
        self._process = os.getpid()

    def post(self, slot: int, task: Callable[[], None]) -> None:
        """Queue `task`, which must not raise, for thread number `slot`."""
        while len(self._threads) <= slot:
            inbox: _Inbox = SimpleQueue()
            # Daemons, because Python joins other threads before it runs the exit hook that stops them.
            thread = threading.Thread(target=_serve, args=(inbox,), name=f"pipehelper-{slot}", daemon=True)
            contextvars.Context().run(thread.start)  # or it may inherit this call's variables, for good
            self._threads.append((thread, inbox))
        self._threads[slot][1].put(task)

    def on_close(self, cancel: Callable[[], None] | None) -> None:
        """Say how to stop the work in hand, should the pool be closed in the middle of it."""
        self._cancel = cancel

    def drain(self, timeout: float | None) -> None:
        """Wait until every thread has finished what it was given and has let go of failed work."""
        self._draining = [threading.Event() for _ in self._threads]
        for (_, inbox), idle in zip(self._threads, self._draining, strict=True):
            inbox.put(_torch.forget_failed_backward)
            inbox.put(idle.set)
        deadline = None if timeout is None else time.monotonic() + timeout
        for idle in self._draining:
            idle.wait(None if deadline is None else max(0.0, deadline - time.monotonic()))

    def call(self, function: Callable[[], T]) -> T:
        """Between runs: call `function` on one of the threads, which so owns the objects that it makes."""
        return self._call_on([0], function)[0]

    def disown(self, objects: Sequence[object]) -> None:
        """Between runs, on free-threaded Python: let any thread free these, whichever of ours made them.

        An owner gives an object up once other threads have dropped more references to it than they took. So
        each thread takes a spare one, and another drops it.
        """
        if objects:
            for spares in self._call_on(range(len(self._threads)), lambda: list(objects)):
                spares.clear()
            self.call(list(objects).clear)

    def free_dropped(self) -> None:
        """On free-threaded Python: wait until the threads have freed what others have dropped.

        A finalizer may call this at any time. During a run it does nothing, as the end of that call will.
        """
        inboxes = dict(self._threads)
        is_idle = self._cancel is None and not self.is_stuck and threading.current_thread() not in inboxes
        if is_idle and self._process == os.getpid():
            wake_in_rounds(list(inboxes.values()))

    @property
    def is_stuck(self) -> bool:
        """Whether a thread is still inside a step that was abandoned."""
        return not all(idle.is_set() for idle in self._draining)

    def check_idle(self) -> None:
        """Make sure that the pool can take a new step."""
        if self._process != os.getpid():  # threads do not survive a fork
            self._threads, self._draining, self._process = [], [], os.getpid()
        if not all(idle.wait(1.0) for idle in self._draining):
            raise RuntimeError(
                "A layer of an abandoned step is still running, and a thread cannot be stopped from outside. "
                "Try again once it has returned, or restart the process."
            )

    def close(self) -> None:
        """Stop and join the threads. One that is stuck in an abandoned step is left behind."""
        threads, self._threads = self._threads, []
        if self._process != os.getpid():
            return
        if (cancel := self._cancel) is not None:
            cancel()
        for _, inbox in threads:
            inbox.put(None)
        for thread, _ in threads:
            if thread is not threading.current_thread():
                thread.join(0.1 if self.is_stuck else None)

    def _call_on(self, slots: Sequence[int], function: Callable[[], T]) -> list[T]:
        answers: SimpleQueue[Any] = SimpleQueue()

        def task() -> None:
            try:
                answers.put(function())
            except BaseException as error:
                answers.put(error)

        for slot in slots:
            self.post(slot, task)
        results = [answers.get() for _ in slots]
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results


def _serve(inbox: _Inbox) -> None:
    while (task := receive(inbox)) is not None:
        task()
        del task  # an idle thread must not keep the last step alive
