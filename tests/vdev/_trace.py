"""The log of what every thread asked of the devices."""

import contextlib
import ctypes
import functools
import json
from collections import defaultdict

from tests.vdev import _threads
from tests.vdev._backend import native
from tests.vdev._entry import Entry

_Timer = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64, ctypes.c_int64)


@contextlib.contextmanager
def trace(*, host=False, clock=None):
    """Yield a list that, once the block has ended, holds an Entry for each request, in order.

    Args:
        host: Also measure each thread's processor time, and log how threads wait for each other. A wait
            is missed if it began before the first such trace of the process, so warm up inside one.
        clock: An `EventClock`, by which events then tell the time.
    """
    if native().vdev_set_tracing(True):
        raise RuntimeError("a trace is already being taken")
    entries = []

    def collect():
        taken = [_parse(line) for line in native().vdev_take_trace().splitlines()]
        entries.extend(taken)
        if clock is not None:
            clock.advance(taken)

    @_Timer
    def between(start, end):
        collect()
        return clock.between(start, end)

    try:
        native().vdev_set_event_timer(None if clock is None else between)
        with _threads.followed() if host else contextlib.nullcontext():
            yield entries
    finally:
        native().vdev_set_event_timer(None)
        native().vdev_set_tracing(False)
        collect()


class EventClock:
    """Makes the time between two events of a stream the sum of the durations of the work between them.

    Code that times a device, as the `auto` schedule does, would otherwise see how long the pretence took.
    """

    def __init__(self, duration):
        self._duration = duration
        self._streams, self._events = defaultdict(float), {}

    def advance(self, entries):
        for entry in entries:
            if entry.kind in ("op", "copy"):
                self._streams[entry.stream] += self._duration(entry)
            elif entry.kind == "record":
                self._events[entry.event] = self._streams[entry.stream]

    def between(self, start, end):
        """An event from before this clock's first trace counts as recorded at its start."""
        return self._events.get(end, 0.0) - self._events.get(start, 0.0)


def _parse(line):
    nanoseconds, _, fields = line.partition(b" ")
    return Entry(*_fields(fields), int(nanoseconds) / 1e9)


@functools.lru_cache(maxsize=1 << 14)  # a step repeats a few thousand lines, perhaps a million times in all
def _fields(text):
    fields = json.loads(text)
    fields["shapes"] = tuple(map(tuple, fields["shapes"]))
    return Entry(**fields)[:-1]
