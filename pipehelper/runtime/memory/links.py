"""Copies between devices, on streams of their own, so that neither device's compute waits for the other.

    source compute  --produce--*------------ next chunk ------------
    link                       '-> wait, copy --*
    target compute  ------- previous chunk -----'-> wait, consume --

Sending and receiving are separate calls, and separate autograd nodes, because a chunk waits for its turn
between them. The backward of each is the other.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from pipehelper import _torch, batch
from pipehelper._pickling import Stored
from pipehelper._warn import warn
from pipehelper.placement.devices import CPU
from pipehelper.runtime.memory.aliases import is_plain

_PROBE_ELEMENTS = 4096
_LARGE = 2**20  # bytes
# Apple's GPU has no `record_stream`, without which memory cannot be lent to a second stream.
_WITHOUT_STREAMS = frozenset({"mps"})


class Link:
    """One direction between two devices."""

    def __init__(self, source: torch.device, target: torch.device) -> None:
        self.source, self.target = source, target
        self.through_host = False
        has_no_streams = not _WITHOUT_STREAMS.isdisjoint((source.type, target.type))
        ends = [] if has_no_streams else [end for end in dict.fromkeys((source, target)) if end.type != "cpu"]
        streams = {end: torch.Stream(end) for end in ends}
        self._outgoing, self._incoming = streams.get(source), streams.get(target)
        self._streams = list(streams.values())

    def start(
        self, tensors: Sequence[Tensor], ready: torch.Event | None
    ) -> tuple[list[Tensor], torch.Event | None]:
        """Queue copies behind `ready`, or else behind the source's work. The event is their arrival.

        A link without streams has made its copies by the time that it returns, and gives no event.
        """
        if not self._streams:
            return self._copy_all(tensors), None
        if self._outgoing is not None:
            ready = ready or torch.accelerator.current_stream(self.source.index).record_event()
            self._outgoing.wait_event(ready)
            _keep_for(self._outgoing, tensors)
        # Not `with stream:`, which keeps the state to restore on an object that our threads share.
        index = torch.accelerator.current_device_index()
        before = [torch.accelerator.current_stream(stream.device_index) for stream in self._streams]
        try:
            for stream in self._streams:
                torch.accelerator.set_stream(stream)
            copies = self._copy_all(tensors)
        finally:
            for stream in before:
                torch.accelerator.set_stream(stream)
            torch.accelerator.set_device_index(index)
        return copies, self._streams[-1].record_event()

    def finish(self, copies: Sequence[Tensor], arrival: torch.Event | None) -> None:
        """Make what the target queues from now on wait for `copies`."""
        if arrival is None:
            return
        if self._incoming is None:
            arrival.synchronize()  # the host is the target
            return
        compute = torch.accelerator.current_stream(self.target.index)
        compute.wait_event(arrival)
        _keep_for(compute, copies)

    def fence(self) -> None:
        """Make the source wait until all that it sent has been read, so that it may overwrite it."""
        if self._outgoing is not None:
            torch.accelerator.current_stream(self.source).wait_stream(self._outgoing)

    def is_faithful(self) -> bool:
        """Whether known data arrives intact. Some cards report peer access and then deliver zeros."""
        with _torch.no_function_modes():
            pattern = torch.arange(1, _PROBE_ELEMENTS + 1, dtype=torch.int32, device="cpu")
            copies, arrival = self.start([pattern.to(self.source)], None)
            self.finish(copies, arrival)
            return torch.equal(copies[0].cpu(), pattern)

    def _copy_all(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if not torch.is_inference_mode_enabled():
            return list(map(self._copy, tensors))
        # Only ordinary tensors count their versions, which is how we see that a layer wrote to a copy.
        with torch.inference_mode(False), torch.no_grad():
            return list(map(self._copy, tensors))

    def _copy(self, tensor: Tensor) -> Tensor:
        # Pinned memory would be read after we return, when its owner may be refilling it. Waiting for that
        # upload is quicker than a copy on the host, because the link's stream never waits for compute.
        waits = not self._streams or (self._outgoing is None and tensor.is_pinned())
        if self._outgoing is not None and self.through_host:
            tensor = tensor.to("cpu", non_blocking=True)  # lands in pinned memory
            self._outgoing.synchronize()
        return tensor.to(self.target, non_blocking=not waits)


class Links(Stored):
    """The links of one pipeline, each opened and checked when it is first needed."""

    def __init__(self) -> None:
        self._links: dict[tuple[torch.device, torch.device], Link] = {}
        self._host_streams: dict[torch.device, tuple[torch.Stream, torch.Stream]] = {}
        self._lock = threading.Lock()

    def _fields(self) -> dict[str, Any]:
        return {}  # streams belong to this process

    def _load(self, fields: dict[str, Any]) -> None:
        Links.__init__(self)

    def between(self, source: torch.device, target: torch.device) -> Link:
        with self._lock:
            if (link := self._links.get((source, target))) is None:
                link = self._links[source, target] = _open(source, target)
            return link

    def host_streams(self, device: torch.device) -> tuple[torch.Stream, torch.Stream]:
        """One for uploads of streamed weights, and one for downloads. No activation queues behind those."""
        with self._lock:
            if device not in self._host_streams:
                self._host_streams[device] = torch.Stream(device), torch.Stream(device)
            return self._host_streams[device]

    def send(
        self, tensors: Sequence[Tensor], target: torch.device, ready: torch.Event | None = None
    ) -> Transfer:
        """Start copying `tensors`, which share a device."""
        return Transfer(self, self.between(tensors[0].device, target), tensors, ready)

    def move(self, tensor: Tensor, target: torch.device, ready: torch.Event | None = None) -> Tensor:
        """`tensor.to(target)`, over a link."""
        return tensor if tensor.device == target else self.send([tensor], target, ready).receive()[0]

    def move_all(self, tree: Any, target: torch.device) -> Any:
        """Move every tensor of a nesting. One that is there twice stays one tensor."""
        distinct = {id(tensor): tensor for tensor in batch.tensors(tree)}
        # A link would leave results in pinned memory, which the host allocator never gives back.
        move = Tensor.to if target.type == "cpu" else self.move
        moved = {key: move(tensor, target) for key, tensor in distinct.items()}
        return batch.map_tensors(lambda tensor: moved[id(tensor)], tree)

    def send_ahead(self, tree: Any, target: torch.device) -> tuple[Any, list[Transfer]]:
        """Start moving the large tensors of a nesting. They are usable once the transfers `arrive`."""
        plain = (x for x in batch.tensors(tree) if is_plain(x) and not x.requires_grad)
        large = {id(x): x for x in plain if x.nbytes >= _LARGE and x.device not in (target, CPU)}
        transfers = {key: self.send([x], target) for key, x in large.items()}
        copies = {key: transfer.copies()[0] for key, transfer in transfers.items()}
        return batch.map_tensors(lambda x: copies.get(id(x), x), tree) if copies else tree, [
            *transfers.values()
        ]

    def carry(self, tensor: Tensor, target: torch.device) -> Tensor:
        """Move a weight for good. It ends in the compute stream's memory, and avoids a faulty link."""
        is_peer = tensor.device != target and "cpu" not in (tensor.device.type, target.type)
        if is_peer and self.between(tensor.device, target).through_host:
            tensor = tensor.cpu()
        return tensor.to(target)

    def fence(self, source: torch.device | None = None) -> None:
        with self._lock:
            links = list(self._links.values())
        for link in links:
            if source is None or source == link.source:
                link.fence()


class Transfer:
    """Tensors on their way. Gradients flow back through what `receive` returns."""

    def __init__(
        self, links: Links, link: Link, tensors: Sequence[Tensor], ready: torch.Event | None
    ) -> None:
        if _torch.in_transform() or _torch.in_forward_mode():
            _refuse_transformed(link, tensors)
        self._state = _TransferState(links, link, tensors, ready)
        self._token = _send(self._state, *tensors) if any(self._state.differentiable) else None

    def arrive(self) -> None:
        """Make the target wait for the copies now, ahead of `receive`."""
        self._state.arrive()

    def copies(self) -> Sequence[Tensor]:
        """The tensors on the target, which nothing may read before `arrive`."""
        return self._state.copies

    def receive(self) -> Sequence[Tensor]:
        self._state.arrive()
        token, self._token = self._token, None
        return self._state.unpack() if token is None else _receive(self._state, token)

    def await_gradients(self) -> None:
        """In the backward pass: make the source wait for the gradients now, as it would a moment later."""
        self._state.await_gradients()


class _TransferState:
    """What the two autograd nodes of a transfer share. It holds neither node, so there is no cycle."""

    def __init__(
        self, links: Links, link: Link, tensors: Sequence[Tensor], ready: torch.Event | None
    ) -> None:
        self._links, self._link = links, link
        self.differentiable = [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors]
        self._gradients: Transfer | None = None
        self._has_gradient = [False] * len(tensors)
        self._being_read: list[Tensor] = []
        # Detached, because the two autograd nodes stand for the copy.
        self.copies, self._arrival = link.start(
            [t.detach() if t.requires_grad else t for t in tensors], ready
        )

    def arrive(self) -> None:
        if self._arrival is not None:
            self._link.finish(self.copies, self._arrival)
            self._arrival = None

    def unpack(self) -> list[Tensor]:
        copies, self.copies = self.copies, []
        return copies

    def send_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        self._has_gradient = [gradient is not None for gradient in gradients]
        if present := [gradient for gradient in gradients if gradient is not None]:
            # Autograd adds in place to a gradient that nobody else holds, and the link may still be reading.
            self._being_read = [gradient.detach() for gradient in present]
            self._gradients = self._links.send(present, self._link.source)

    def await_gradients(self) -> None:
        if self._gradients is not None:
            self._gradients.arrive()

    def receive_gradients(self) -> list[Tensor | None]:
        transfer, self._gradients = self._gradients, None
        if transfer is None:
            return [None] * len(self._has_gradient)
        # What autograd has dropped, it cannot write to. Kept, these would add up over all of a ring's stages.
        self._being_read = [x for x in self._being_read if not (is_plain(x) and _torch.owns_its_memory(x))]
        arrived = iter(transfer.receive())
        return [next(arrived) if present else None for present in self._has_gradient]


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _TransferState, *tensors: Tensor) -> Tensor:
        ctx.state = state
        ctx.set_materialize_grads(False)
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        return None, *ctx.state.receive_gradients()


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _TransferState, token: Tensor) -> tuple[Tensor, ...]:
        ctx.state = state
        ctx.set_materialize_grads(False)
        copies = state.unpack()
        ctx.mark_non_differentiable(*(c for c, d in zip(copies, state.differentiable, strict=True) if not d))
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None]:
        ctx.state.send_gradients(gradients)
        return None, None


_send, _receive = _torch.bare_apply(_Send), _torch.bare_apply(_Receive)


def at_home(devices: Iterable[torch.device]) -> AbstractContextManager[object]:
    """Make one of `devices` current, or recording an event would open a context on an unused GPU."""
    index = next((device.index for device in devices if device.type != "cpu"), None)
    return nullcontext() if index is None else torch.accelerator.device_index(index)


def _open(source: torch.device, target: torch.device) -> Link:
    link = Link(source, target)
    if "cpu" not in (source.type, target.type) and not link.is_faithful():
        link.through_host = True
        if not link.is_faithful():
            raise RuntimeError(
                f"Data copied from {source} to {target} arrives corrupted, even through the host."
            )
        warn(
            f"Direct copies from {source} to {target} arrive corrupted, so pipehelper routes its own through "
            "host memory. Other code, such as clip_grad_norm_, still copies directly: disable peer-to-peer "
            "access (often the IOMMU or ACS setting is the cause) and check with `pipehelper doctor`."
        )
    return link


def _refuse_transformed(link: Link, tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        in_graph = _torch.in_transform() and tensor.requires_grad and torch.is_grad_enabled()
        if in_graph or _torch.is_transformed(tensor) or unpack_dual(tensor).tangent is not None:
            raise RuntimeError(
                "Neither a torch.func transform nor forward-mode differentiation can follow a tensor from "
                f"{link.source} to {link.target}. Apply it within one layer, or use torch.autograd.grad."
            )


def _keep_for(stream: torch.Stream, tensors: Sequence[Tensor]) -> None:
    """Keep the allocator from reusing the tensors' memory while `stream` may be using it."""
    for tensor in tensors:
        if tensor.layout is torch.strided:
            tensor.record_stream(stream)
