"""Runs the threads and streams of a log against one clock.

Each is a generator. It yields a float to sleep until that time, or an int to sleep until that milestone.
"""

import heapq
import itertools
from collections import defaultdict, deque
from dataclasses import dataclass, field

from tests.vdev._entry import Entry, device_of
from tests.vdev.replay._machine import Machine
from tests.vdev.replay._order import QUEUED, Order, finished, issued


@dataclass(frozen=True)
class Replay:
    """The outcome, in the unit of the durations.

    Attributes:
        makespan: When the last of the work ends, the host's included.
        busy: For each device that worked, the time spent in kernels. Copies over a link do not count.
        links: The time that each link was in use, by its device and "in" or "out".
        host: The time for which some thread held the interpreter.
        spans: ``(entry, start, end)`` for each op and copy, in the order of the log.
    """

    makespan: float
    busy: dict[int, float]
    links: dict[tuple[int, str], float]
    host: float
    spans: list[tuple[Entry, float, float]] = field(repr=False)


def replay(log, machine=None, duration=None):
    """Time a log that ``vdev.trace()`` made. The host's own time and locks count if it had `host=True`.

    Args:
        log: The entries. Work queued before the first is taken to have finished.
        machine: The rates, by default ``Machine()``.
        duration: Gives the time of an op, a copy or a host_op, in place of the machine's roofline.
    """
    machine = machine or Machine()
    run = _Run(log, machine, duration or machine.duration)
    run.finish()
    return Replay(
        makespan=run.now,
        busy={key: run.used[key] for key in sorted(key for key in run.used if isinstance(key, int))},
        links={key: run.used[key] for key in sorted(key for key in run.used if isinstance(key, tuple))},
        host=run.used["interpreter"],
        spans=[span for span in run.spans if span is not None],
    )


class _Run:
    def __init__(self, log, machine, duration):
        self.now, self.used, self.spans = 0.0, defaultdict(float), [None] * len(log)
        self._log, self._machine, self._duration = log, machine, duration
        self._order = Order(log, machine.queue)
        self._free_at = defaultdict(float)
        self._reached, self._waiting = bytearray(2 * len(log)), defaultdict(list)
        self._holders, self._contenders = defaultdict(list), defaultdict(deque)
        self._due, self._tickets = [], itertools.count()
        threads, streams = defaultdict(list), defaultdict(list)
        for index, entry in enumerate(log):
            threads[entry.thread].append(index)
            if entry.kind in QUEUED:
                streams[entry.stream].append(index)
        for process in (*map(self._thread, threads.values()), *map(self._stream, streams.values())):
            self._wake(process, 0.0)

    def finish(self):
        while self._due or self._break_deadlock():
            self.now, _, process = heapq.heappop(self._due)
            for awaited in process:
                if isinstance(awaited, float):
                    self._wake(process, awaited)
                    break
                if not self._reached[awaited]:
                    self._waiting[awaited].append(process)
                    break

    def _thread(self, indices):
        order, machine = self._order, self._machine
        for index in indices:
            entry = self._log[index]
            yield from order.to_issue.get(index, ())
            if cost := entry.host * machine.host_scale + (entry.kind in QUEUED) * machine.launch:
                yield self._use(["interpreter"], cost)
            if entry.kind == "host_op":
                yield self._use(["host memory"], self._duration(entry))
            elif index in order.exclusive:
                yield from self._lock(index, entry) if entry.kind == "acquire" else self._unlock(entry)
            self._reach(issued(index))
            yield from order.to_return.get(index, ())

    def _stream(self, indices):
        for index in indices:
            entry = self._log[index]
            yield issued(index)
            yield from self._order.to_start.get(index, ())
            if entry.kind in ("op", "copy"):
                duration = self._duration(entry)
                end = self._use(_resources(entry), duration)
                self.spans[index] = entry, end - duration, end
                yield end
            self._reach(finished(index))

    def _use(self, resources, duration):
        """Book the first time at which all are free, and return its end."""
        end = max(self.now, *map(self._free_at.__getitem__, resources)) + duration
        for resource in resources:
            self._free_at[resource] = end
            self.used[resource] += duration
        return end

    def _lock(self, index, entry):
        """An acquire is on no stream, so its second milestone is free to stand for winning the lock."""
        holders = self._holders[entry.event]
        if holders and entry.thread not in holders:
            self._contenders[entry.event].append(index)
            return [finished(index)]
        holders.append(entry.thread)
        return []

    def _unlock(self, entry):
        self._holders[entry.event].remove(entry.thread)
        if not self._holders[entry.event] and self._contenders[entry.event]:
            self._grant(self._contenders[entry.event][0])
        return []

    def _grant(self, index):
        entry = self._log[index]
        self._contenders[entry.event].remove(index)
        self._holders[entry.event].append(entry.thread)
        self._reach(finished(index))

    def _break_deadlock(self):
        """A lock's holder may wait for what a contender did after its own, earlier turn with that lock.

        The traced program did not deadlock, so the contender that came first there shares the lock.
        """
        first = min(itertools.chain.from_iterable(self._contenders.values()), default=None)
        if first is not None:
            self._grant(first)
        return first is not None

    def _reach(self, milestone):
        self._reached[milestone] = True
        for process in self._waiting.pop(milestone, ()):
            self._wake(process, self.now)

    def _wake(self, process, time):
        heapq.heappush(self._due, (time, next(self._tickets), process))


def _resources(entry):
    if not entry.crosses_a_link:
        return [entry.device]
    ends = (device_of(entry.source), "out"), (device_of(entry.target), "in")
    return [end for end in ends if end[0] is not None]
