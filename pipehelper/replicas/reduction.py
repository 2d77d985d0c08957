"""The averaging of one step's gradients, begun while the step still runs.

A worker's buckets are copied in its last turn, and sent as soon as all buckets before them have been: ranks
must issue collectives in one order, whichever of their threads is first.

Nothing stops an earlier stage from adding to a gradient that has been copied. So each copy remembers its
source's version. What has changed by the end, on any replica, is sent again, and from then on waits.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper.replicas.buckets import Bucket, Layout, Message, average_sparse
from pipehelper.replicas.channel import RELAY_BYTES, Channel

Parts = Callable[[Tensor], Sequence[Tensor]]

# A gradient's form is coded as a number: absent, its count of sparse dimensions, or dense. They are ordered
# so that the largest code over the replicas is the form of their sum.
_ABSENT, _DENSE = 0, 1 << 10


class Reduction:
    def __init__(self, channel: Channel, layout: Layout) -> None:
        self._channel, self._layout = channel, layout
        self._messages: list[Message | None] = [None] * len(layout.early)
        self._sent = 0
        self._relayed: deque[Message] = deque()
        self._copied: dict[Tensor, tuple[Tensor | None, int | None]] = {}
        self._lock = threading.Lock()

    def worker_done(self, parts: Parts, worker: int) -> None:
        """Called on the worker's thread. `parts(parameter)` add up to its gradient so far."""
        for index, bucket in enumerate(self._layout.early):
            if bucket.worker == worker:
                self._copy_and_send(index, parts)

    def send_rest(self, failed: bool) -> None:
        """Send the early buckets whose workers never reported. After a failure, only their sizes matter."""
        for index in range(len(self._messages)):
            self._copy_and_send(index, lambda p: [] if failed or p.grad is None else [p.grad])

    def report(self) -> list[int]:
        """For each parameter its gradient's form, and then for each whether it remains to be sent."""
        parameters = self._layout.parameters
        return [_form(p.grad) for p in parameters] + [not self._is_copied(p) for p in parameters]

    def abandon(self) -> None:
        """Let what was sent arrive, so that the next step may reuse its memory."""
        for message in filter(None, self._messages):
            message.wait()

    def conclude(self, report: Sequence[int]) -> None:
        """Leave the means in `.grad`, given the largest of each entry of the replicas' reports."""
        channel, parameters = self._channel, self._layout.parameters
        forms = dict(zip(parameters, report, strict=False))
        late = [p for p, unsent in zip(parameters, report[len(parameters) :], strict=True) if unsent]
        dense = {parameter for parameter, form in forms.items() if form == _DENSE}
        last = [
            Message(channel, bucket, [parameter.grad for parameter in bucket.parameters])
            for bucket in self._layout.buckets(parameter for parameter in late if parameter in dense)
        ]
        for message in last:
            self._send(message)
        for message in filter(None, self._messages):
            message.deliver(dense.difference(late))
        for message in last:
            message.deliver(dense)
        for parameter, form in forms.items():
            if _ABSENT < form < _DENSE:
                average_sparse(channel, parameter, form)
        self._layout.postpone(late)

    def _copy(self, bucket: Bucket, parts: Parts) -> Message:
        gradients: list[Tensor | None] = []
        for parameter in bucket.parameters:
            found = parts(parameter)
            if len(found) > 1 or any(part.is_sparse or part.device != parameter.device for part in found):
                gradients.append(None)  # it is not yet one dense tensor in place, so it is sent at the end
                continue
            # The version is read first, so that a write during the copy shows.
            self._copied[parameter] = (found[0], _torch.version(found[0])) if found else (None, None)
            gradients.append(found[0] if found else None)
        return Message(self._channel, bucket, gradients)

    def _copy_and_send(self, index: int, parts: Parts) -> None:
        with self._lock:
            if self._messages[index] is None:
                self._messages[index] = self._copy(self._layout.early[index], parts)
            while self._sent < len(self._messages) and (due := self._messages[self._sent]) is not None:
                self._send(due)
                self._sent += 1

    def _send(self, message: Message) -> None:
        """Where one device sends for all, the oldest buckets go home first, or it would hold them all."""
        if message.relayed_bytes:
            self._relayed.append(message)
            while len(self._relayed) > 1 and sum(each.relayed_bytes for each in self._relayed) > RELAY_BYTES:
                self._relayed.popleft().wait()
        message.send()

    def _is_copied(self, parameter: Tensor) -> bool:
        if parameter not in self._copied:
            return False
        source, version = self._copied[parameter]
        return parameter.grad is source and (source is None or _torch.version(source) == version)


def _form(gradient: Tensor | None) -> int:
    if gradient is None:
        return _ABSENT
    return gradient.sparse_dim() if gradient.layout is torch.sparse_coo else _DENSE
