"""The log of what every thread asked of the devices."""

import contextlib
import json
import math
from typing import NamedTuple

from tests.vdev._backend import native


class Entry(NamedTuple):
    """One request. A stream is named "device/id", and id 0 is the device's default stream.

    Attributes:
        kind: "op", "copy", "record", "wait", "host_sync" or "record_stream". Views are not logged.
        stream: Where it was queued; for a host_sync, what the host waited for.
        thread: A number for the thread that asked.
        what: An op's name, such as "aten::mm". For a host_sync its cause: "event", "stream", "device",
            "blocking copy" or an op's name. Otherwise a description.
        event: The recording that was made or waited for.
        nbytes: The size of a copy, or of an op's arguments and results together.
        source: For a copy, the current stream where it starts, or "cpu".
        target: For a copy, the current stream where it ends, or "cpu".
        shapes: Those of an op's tensor arguments and then its results, or of what was copied.
    """

    kind: str
    stream: str
    thread: int = 0
    what: str = ""
    event: int | None = None
    nbytes: int = 0
    source: str | None = None
    target: str | None = None
    shapes: tuple[tuple[int, ...], ...] = ()

    @property
    def device(self):
        return device_of(self.stream)

    @property
    def flops(self):
        """An estimate for matrix products and convolutions, and 0 for the rest."""
        match self.what.removeprefix("aten::").removesuffix("_"), self.shapes:
            case "mm" | "bmm" | "_grouped_mm", [left, right, *_]:
                return 2 * math.prod(left) * right[-1]
            case "addmm" | "baddbmm" | "addbmm", [_, left, right, *_]:
                return 2 * math.prod(left) * right[-1]
            case "convolution" | "_convolution", [_, weight, *_, output]:
                return 2 * math.prod(output) * math.prod(weight[1:])
            case "convolution_backward", [output, _, weight, *_]:
                return 4 * math.prod(output) * math.prod(weight[1:])
        return 0


def device_of(stream):
    """The index of a named stream's device, or None for "cpu"."""
    return None if stream == "cpu" else int(stream.partition("/")[0])


@contextlib.contextmanager
def trace():
    """Yield a list that, once the block has ended, holds an Entry for each request, in order."""
    if native().vdev_set_tracing(True):
        raise RuntimeError("a trace is already being taken")
    entries = []
    try:
        yield entries
    finally:
        native().vdev_set_tracing(False)
        for line in native().vdev_take_trace().splitlines():
            fields = json.loads(line)
            fields["shapes"] = tuple(map(tuple, fields["shapes"]))
            entries.append(Entry(**fields))
