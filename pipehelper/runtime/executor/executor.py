"""Turn-taking: each worker serves the turns of its order one at a time, whichever threads bring them.

A turn is held from the moment it heads its worker's order until it is given up. Striking turns out of a
valid order cannot deadlock it, so a chunk that skips a stage simply gives up turns that it never held.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple

from pipehelper.runtime.executor.threads import ThreadPool
from pipehelper.runtime.executor.wakeups import receive
from pipehelper.schedules import Schedule, Turn

_SIGNAL_CHECK = 0.1  # seconds; a wait that never woke would miss a Ctrl-C that another thread received


class Cancelled(BaseException):
    """Unwinds a chunk whose step has failed elsewhere. `except Exception` in a model does not catch it."""


class Outcome(NamedTuple):
    """What a job leaves behind: the turns it gives up, and perhaps a job to start at a later turn."""

    over: Sequence[Turn]
    then: tuple[Turn, Job] | None = None


Job = Callable[[], Outcome]


class Executor:
    """Runs one schedule once.

    A job gets a thread only when its first turn is due, so threads track the chunks on the move, not the
    chunks there are. At most `slots` jobs are under way, unless all of them wait for one that is not.
    """

    def __init__(
        self,
        schedule: Schedule,
        pool: ThreadPool,
        slots: int,
        devices: Sequence[object],
    ) -> None:
        self.cancelled = False
        self._pool, self._slots, self._devices = pool, slots, devices
        self._describe_jobs: Callable[[], list[str]] = list
        self._placement = schedule.placement
        self._orders = [deque(order) for order in schedule.orders]
        self._lock = threading.Lock()
        self._over: set[Turn] = set()  # turns that were given up before they were due
        self._jobs: dict[Turn, Job] = {}
        self._due: deque[Job] = deque()
        self._waiting: dict[Turn, SimpleQueue[None]] = {}
        self._free_slots: list[int] = []
        self._under_way = 0
        self._progress = 0
        self._error: BaseException | None = None
        self._callbacks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def run(
        self,
        jobs: Mapping[Turn, Job],
        over: Iterable[Turn],
        timeout: float | None,
        describe_jobs: Callable[[], list[str]],
    ) -> None:
        """Start each job at its turn. Returns, or raises the first error, once all have stopped."""
        try:
            self._pool.on_close(self.cancel)
            with self._lock:
                self._describe_jobs = describe_jobs
                self._jobs.update(jobs)
                self._over.update(over)
                for worker in range(len(self._orders)):
                    self._advance(worker)
                self._dispatch()
            self._wait(timeout)
        except BaseException:  # Ctrl-C takes the same way out as an error
            self.cancel()
            self._pool.drain(timeout)
            raise
        finally:
            self._pool.on_close(None)
            with self._lock:  # these refer to the chunks, which refer to this executor
                self._jobs.clear()
                self._due.clear()
                self._describe_jobs, self._error = list, None

    def switch(self, over: Sequence[Turn], turn: Turn) -> None:
        """Give up the turns `over`, and block until `turn` is held."""
        with self._lock:
            if self.cancelled:
                raise Cancelled
            self._give_up(over)
            waiter = None
            if self._orders[self._placement[turn.stage]][0] != turn:
                waiter = self._waiting[turn] = SimpleQueue()
            if self._due or waiter is not None:
                self._dispatch()
        if waiter is not None:
            receive(waiter)
            if self.cancelled:
                raise Cancelled

    def call_on_caller(self, callback: Callable[[], None]) -> None:
        """Have the thread that waits in `run` do something."""
        self._callbacks.put(callback)

    def cancel(self, error: BaseException | None = None) -> None:
        with self._lock:
            self._cancel(error or RuntimeError("The pipeline was closed during a step."))

    def _wait(self, timeout: float | None) -> None:
        seen, since = 0, time.monotonic()
        while True:
            try:
                if (callback := self._callbacks.get(timeout=_SIGNAL_CHECK)) is None:
                    break
            except Empty:
                pass
            else:
                callback()
            with self._lock:
                if seen != self._progress:
                    seen, since = self._progress, time.monotonic()
                elif timeout is not None and time.monotonic() - since > timeout:
                    raise TimeoutError(f"No turn has ended for {timeout:g} s.\n{self._report()}")
        if self._error is not None:
            raise self._error

    def _work(self, slot: int, job: Job) -> None:
        try:
            over, then = job()
            with self._lock:
                self._under_way -= 1
                self._free_slots.append(slot)  # it is reused first, so a chunk tends to keep its thread
                if self.cancelled:
                    return
                self._give_up(over)
                if then is not None:
                    self._submit(*then)
                self._dispatch()
        except BaseException as error:
            self.cancel(error)

    # The rest runs under the lock.

    def _submit(self, turn: Turn, job: Job) -> None:
        if self._orders[self._placement[turn.stage]][0] == turn:
            self._due.appendleft(job)
        else:
            self._jobs[turn] = job

    def _give_up(self, turns: Sequence[Turn]) -> None:
        self._progress += 1
        self._over.update(turns)  # all of them first, or the job of a later one could be started
        for turn in turns:
            worker = self._placement[turn.stage]
            if (order := self._orders[worker]) and order[0] == turn:
                self._advance(worker)

    def _advance(self, worker: int) -> None:
        order = self._orders[worker]
        while order and order[0] in self._over:
            self._over.remove(order.popleft())
        if not order:
            return
        if (waiter := self._waiting.pop(order[0], None)) is not None:
            waiter.put(None)
        elif (job := self._jobs.pop(order[0], None)) is not None:
            self._due.append(job)

    def _dispatch(self) -> None:
        while self._due and (self._under_way < self._slots or self._under_way == len(self._waiting)):
            slot = self._free_slots.pop() if self._free_slots else self._under_way
            self._under_way += 1
            self._pool.post(slot, partial(self._work, slot, self._due.popleft()))
        if self._under_way > len(self._waiting):
            return
        if any(self._orders):
            self._cancel(RuntimeError(f"Deadlock; this is a bug in pipehelper.\n{self._report()}"))
        else:
            self._callbacks.put(None)

    def _cancel(self, error: BaseException) -> None:
        if self.cancelled:
            return
        self.cancelled, self._error = True, error
        while self._waiting:
            self._waiting.popitem()[1].put(None)
        self._callbacks.put(None)

    def _report(self) -> str:
        lines = []
        for worker, order in enumerate(self._orders):
            waiting = [str(turn) for turn in self._waiting if self._placement[turn.stage] == worker]
            state = f"is given to turn {order[0]} (chunk {order[0].chunk})" if order else "has finished"
            name = f"worker {worker} ({self._devices[worker]})"
            lines.append(f"{name} {state}; waiting for it: {', '.join(waiting) or 'nobody'}")
        return "\n".join([*lines, *(f"Under way: {job}" for job in self._describe_jobs())])
