"""One line of a trace, and the arithmetic that it stands for."""

import math
from typing import NamedTuple


class Entry(NamedTuple):
    """One request. A stream is named "device/id", and id 0 is the device's default stream.

    Attributes:
        kind: "op", "copy", "record", "wait", "host_sync" or "record_stream". Views are not logged.
            A "host_op" is work on large tensors of the host that `shapes_only()` skipped. A trace that
            follows the host also has "acquire" and "release" of a lock, "put" and "get" of a queue,
            "notify" and "heed" of a condition or a thread, and one "end".
        stream: Where it was queued; for a host_sync, what the host waited for; otherwise "cpu".
        thread: A number for the thread that asked.
        what: An op's name, such as "aten::mm". For a host_sync its cause: "event", "stream", "device",
            "blocking copy" or an op's name. Otherwise a description.
        event: The recording that was made or waited for, or a number for the lock, queue or condition.
        nbytes: The size of a copy. For an op, or a copy within a device, all that it reads and writes.
        source: For a copy, the current stream where it starts, or "cpu".
        target: For a copy, the current stream where it ends, or "cpu".
        shapes: Those of an op's tensor arguments and then its results, or of what was copied.
        causal: Whether an attention kernel skips the keys that come after a query.
        pageable: Whether one end of a copy is host memory that is not pinned.
        backlog: How many items a "get" left in its queue.
        host: The thread's processor seconds since its previous entry, without the virtual devices' own.
    """

    kind: str
    stream: str = "cpu"
    thread: int = 0
    what: str = ""
    event: int | None = None
    nbytes: int = 0
    source: str | None = None
    target: str | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    causal: bool = False
    pageable: bool = False
    backlog: int = 0
    host: float = 0.0

    @property
    def device(self):
        return device_of(self.stream)

    @property
    def crosses_a_link(self):
        return self.kind == "copy" and self.source != self.target

    @property
    def flops(self):
        """An estimate for matrix products, convolutions and fused attention, and 0 for the rest."""
        name = self.what.removeprefix("aten::").removesuffix("_")
        match name, self.shapes:
            case "mm" | "bmm" | "_grouped_mm", [left, right, *_]:
                return 2 * math.prod(left) * right[-1]
            case "addmm" | "baddbmm" | "addbmm", [_, left, right, *_]:
                return 2 * math.prod(left) * right[-1]
            case "convolution" | "_convolution", [_, weight, *_, output]:
                return 2 * math.prod(output) * math.prod(weight[1:])
            case "convolution_backward", [output, _, weight, *_]:
                return 4 * math.prod(output) * math.prod(weight[1:])
        if name.startswith(("_scaled_dot_product_", "_efficient_attention_")):
            return _attention_flops(name, self.shapes, self.causal)
        return 0


def device_of(stream):
    """The index of a named stream's device, or None for "cpu"."""
    return None if stream == "cpu" else int(stream.partition("/")[0])


def _attention_flops(name, shapes, causal):
    """Each pair of a query and a key costs two products forward, and five backward, which repeats one."""
    backward = name.endswith("backward")
    query, key, value = shapes[backward : backward + 3]
    length = 1 if name.startswith("_efficient") else 2  # that op has the heads after the tokens
    queries, keys = query[length], key[length]
    # The last query sees every key, so the triangle that is skipped lies in the last keys.
    side = min(queries, keys)
    pairs = side * keys - side * (side - 1) // 2 if causal else queries * keys
    width = 3 * query[3] + 2 * value[3] if backward else query[3] + value[3]
    return 2 * query[0] * query[3 - length] * pairs * width
