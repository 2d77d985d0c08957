"""Times a trace as GPUs would run it: modelled durations, CUDA's rules of order.

- A stream runs its entries in order. A wait holds it until the event's stream has reached the record.
- A copy between devices starts when the current streams of both are idle, and holds both until it ends.
- A device runs one kernel at a time, and a link one copy in each direction; the first ready goes first.
- A thread issues its entries in order, and stands still during a host_sync. Threads take turns to issue,
  as under one GIL.

Locks between threads leave no entry. Their effect is kept where it shows: nothing is issued before the
previous entry of its stream, or before the record that it waits for.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field

from tests.vdev._trace import Entry, device_of


@dataclass(frozen=True)
class Replay:
    """The outcome, in the unit of the durations.

    Attributes:
        makespan: When the last of the work ends.
        busy: For each device that worked, the time spent in kernels. Copies over a link do not count.
        spans: ``(entry, start, end)`` for each op and copy, in the order of the log.
    """

    makespan: float
    busy: dict[int, float]
    spans: list[tuple[Entry, float, float]] = field(repr=False)


def roofline(flops=1e14, memory=1e12, link=2e10):
    """Return a duration for ``replay``, from flops per second and bytes per second of memory and of a link.

    The defaults are round figures for a data-centre GPU on PCIe. A tiny model moves far more bytes for each
    flop than a real one, so scale them to the balance that the test is about.
    """

    def duration(entry):
        if _link(entry):
            return entry.nbytes / link
        return max(entry.flops / flops, entry.nbytes / memory)

    return duration


def replay(log, duration=None, *, launch=0.0):
    """Time a log that ``vdev.trace()`` made.

    Args:
        log: The entries. Work queued before the first is taken to have finished.
        duration: Gives the time that an op's or a copy's entry takes. By default, ``roofline()``.
        launch: The host's time to issue one op or copy.
    """
    graph = _Graph(duration or roofline(), launch)
    for entry in log:
        graph.add(entry)
    _run(graph.tasks)
    busy = defaultdict(float)
    for entry, task in graph.work:
        if not _link(entry):
            busy[entry.device] += task.duration
    return Replay(
        makespan=max((task.end for task in graph.tasks), default=0.0),
        busy=dict(sorted(busy.items())),
        spans=[(entry, task.start, task.end) for entry, task in graph.work],
    )


def _link(entry):
    """The two ends of a copy that leaves its device, else None."""
    if entry.kind == "copy" and entry.source != entry.target:
        return device_of(entry.source), device_of(entry.target)
    return None


@dataclass(eq=False)
class _Task:
    number: int
    duration: float
    resource: object  # runs one task at a time; None for a task that only waits
    unmet: int
    followers: list = field(default_factory=list)
    start: float = 0.0

    @property
    def end(self):
        return self.start + self.duration


class _Graph:
    """Makes two tasks of each entry: the host issues it, and then it takes effect."""

    def __init__(self, duration, launch):
        self.duration, self.launch = duration, launch
        self.tasks, self.work = [], []
        self.threads = {}  # the latest task of each thread
        self.issued = {}  # the latest issue on each stream, and of each event
        self.queued = {}  # the latest task on each stream, and each event's record

    def add(self, entry):
        match entry.kind:
            case "op" | "copy":
                streams = {entry.stream, entry.target} - {None, "cpu"}
                issue = self._issue(entry.thread, streams, streams, self.launch)
                resource = _link(entry) or entry.device
                task = self._task([issue, *map(self.queued.get, streams)], self.duration(entry), resource)
                self.queued.update(dict.fromkeys(streams, task))
                self.work.append((entry, task))
            case "record":
                self._mark(entry.thread, after=[entry.stream], before=[entry.stream, entry.event])
            case "wait":
                self._mark(entry.thread, after=[entry.stream, entry.event], before=[entry.stream])
            case "host_sync":
                awaited = map(self.queued.get, self._awaited(entry))
                self.threads[entry.thread] = self._task([self.threads.get(entry.thread), *awaited])

    def _awaited(self, entry):
        if entry.what == "device":
            return [key for key in self.queued if isinstance(key, str) and device_of(key) == entry.device]
        return [entry.stream if entry.event is None else entry.event]

    def _mark(self, thread, after, before):
        issue = self._issue(thread, after, before, 0.0)
        self.queued.update(dict.fromkeys(before, self._task([issue, *map(self.queued.get, after)])))

    def _issue(self, thread, after, before, cost):
        task = self._task(
            [self.threads.get(thread), *map(self.issued.get, after)], cost, "host" if cost else None
        )
        self.threads[thread] = task
        self.issued.update(dict.fromkeys(before, task))
        return task

    def _task(self, after, duration=0.0, resource=None):
        after = set(after) - {None}
        task = _Task(len(self.tasks), duration, resource, unmet=len(after))
        for earlier in after:
            earlier.followers.append(task)
        self.tasks.append(task)
        return task


def _run(tasks):
    """Set each task's start."""
    ready = [(0.0, task.number) for task in tasks if not task.unmet]
    free_at = defaultdict(float)
    while ready:
        task = tasks[heapq.heappop(ready)[1]]
        if task.resource is not None:
            task.start = max(task.start, free_at[task.resource])
            free_at[task.resource] = task.end
        for follower in task.followers:
            follower.start = max(follower.start, task.end)
            follower.unmet -= 1
            if not follower.unmet:
                heapq.heappush(ready, (follower.start, follower.number))
