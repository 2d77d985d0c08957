"""What each entry of a log has to wait for, whatever the durations."""

from collections import defaultdict

from tests.vdev._entry import device_of

QUEUED = ("op", "copy", "record", "wait")
_STAGED_AT_ONCE = 64 << 10  # CUDA returns from a pageable upload of up to this many bytes without waiting


def issued(index):
    """The milestone at which the host is done with an entry."""
    return 2 * index


def finished(index):
    """The milestone at which its stream is."""
    return 2 * index + 1


class Order:
    """The milestones that entries wait for. Each table is keyed by the entry's index in the log.

    Attributes:
        to_issue: Those that its thread needs before it turns to the entry.
        to_start: Those that its stream needs, besides the stream's previous entry.
        to_return: Those that its thread needs before it goes on.
        exclusive: The acquires and releases between which one thread holds a lock. The other uses of a
            lock, where one thread releases it for another, are signals and appear in `to_issue`.
    """

    def __init__(self, log, queue):
        self.to_issue, self.to_start, self.to_return = defaultdict(list), defaultdict(list), defaultdict(list)
        self.exclusive = set()
        self._log, self._queue = log, queue
        self._latest = {}  # the last entry of each stream, and the record of each event
        self._launches = defaultdict(list)
        self._puts, self._notified, self._signalled = defaultdict(list), {}, {}
        self._holds = defaultdict(list)  # for each lock, the acquires that no release has matched
        self._open = defaultdict(list)  # the same for each thread
        for index, entry in enumerate(log):
            if entry.kind in QUEUED:
                self._add_launch(index, entry)
            elif entry.kind == "host_sync":
                self._add_sync(index, entry)
            else:
                self._add_threading(index, entry)

    def _add_launch(self, index, entry):
        streams = {entry.stream, entry.target} - {None, "cpu"}
        for key in [*streams, entry.event] if entry.kind == "wait" else streams:
            if (earlier := self._latest.get(key)) is not None:
                self._follow(index, earlier)
                if self._log[earlier].stream != entry.stream:
                    self.to_start[index].append(finished(earlier))
        self._latest.update(dict.fromkeys(streams, index))
        if entry.kind == "record":
            self._latest[entry.event] = index
        launches = self._launches[entry.stream]
        if len(launches) >= self._queue:
            self.to_issue[index].append(finished(launches[-self._queue]))
        launches.append(index)
        if entry.pageable and entry.nbytes > _STAGED_AT_ONCE:  # the trace has a host_sync for a download
            self.to_return[index].append(finished(index))

    def _add_sync(self, index, entry):
        if entry.what == "device":
            keys = [key for key in self._latest if isinstance(key, str) and device_of(key) == entry.device]
        else:
            keys = [entry.stream if entry.event is None else entry.event]
        for earlier in map(self._latest.get, keys):
            if earlier is not None:
                self._follow(index, earlier)
                self.to_return[index].append(finished(earlier))

    def _add_threading(self, index, entry):
        match entry.kind:
            case "put":
                self._puts[entry.event].append(index)
            case "get" if entry.backlog < len(self._puts[entry.event]):
                self._follow(index, self._puts[entry.event][-1 - entry.backlog])
            case "notify":
                self._notified[entry.event] = index
            case "heed" if entry.event in self._notified:
                self._follow(index, self._notified[entry.event])
            case "acquire":
                self._acquire(index, entry)
            case "release":
                self._release(index, entry)

    def _acquire(self, index, entry):
        holds = self._holds[entry.event]
        if (signal := self._signalled.pop(entry.event, None)) is not None:
            self._follow(index, signal)
            return
        # A lock that seems to have another holder is a new one, at the address of one that was dropped.
        while holds and self._log[holds[-1]].thread != entry.thread:
            self._close(holds.pop())
        holds.append(index)
        self._open[entry.thread].append(index)

    def _release(self, index, entry):
        holds = self._holds[entry.event]
        if holds and self._log[holds[-1]].thread == entry.thread:
            self.exclusive.update((holds[-1], index))
        else:
            self._signalled[entry.event] = index
        if holds:
            self._close(holds.pop())

    def _close(self, acquire):
        self._open[self._log[acquire].thread].remove(acquire)

    def _follow(self, index, earlier):
        """Have an entry wait until an earlier one is issued.

        If its thread has taken a lock since the earlier one, it waits before that instead. Otherwise it
        could win the lock too early, and keep out the very thread that it then waits for.
        """
        thread = self._log[index].thread
        if self._log[earlier].thread != thread:
            first = next((acquire for acquire in self._open[thread] if acquire > earlier), index)
            self.to_issue[first].append(issued(earlier))
