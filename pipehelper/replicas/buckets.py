"""Which gradients travel together, in what order, and how they are averaged."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from pipehelper.placement import Plan
from pipehelper.placement.devices import CPU
from pipehelper.replicas.channel import Channel, first_to_differ, in_buckets

if TYPE_CHECKING:
    from torch.distributed import Work


@dataclass
class Bucket:
    """Parameters of one dtype that share a worker and a device on every replica."""

    parameters: list[Tensor]
    worker: int
    send_device: torch.device
    _kept: Tensor | None = None

    def buffer(self) -> Tensor:
        """Memory for all its gradients. A CPU buffer is reused, because touching fresh pages is slow."""
        first, size = self.parameters[0], sum(parameter.numel() for parameter in self.parameters)
        if self._kept is not None:
            return self._kept
        flat = torch.empty(size, dtype=first.grad_dtype, device=first.device)
        self._kept = flat if flat.device == CPU else None
        return flat


class Layout:
    """The same buckets, in the same order, on every replica, however each has placed the model.

    Attributes:
        early: The buckets that leave when their worker is done. Other parameters wait for the step's end.
    """

    def __init__(self, channel: Channel, model: nn.Module, plan: Plan, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        users = _users(model, plan)
        workers = [users[p][0] if len(users[p]) == 1 else -1 for p in parameters]
        devices = list(dict.fromkeys(parameter.device for parameter in parameters))
        sparse = {
            m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse
        }
        every_worker = zip(*channel.compare(workers), strict=True)
        every_device = channel.compare([devices.index(parameter.device) for parameter in parameters])
        alike = first_to_differ(every_device) is None

        self._homes = {
            parameter: (on_workers, on_devices, parameter.grad_dtype)
            for parameter, on_workers, on_devices in zip(
                parameters, every_worker, zip(*every_device, strict=True), strict=True
            )
        }
        self._workers = dict(zip(parameters, workers, strict=True))
        self._send_devices = {device: channel.send_device(device, alike) for device in devices}
        self._early = [p for p in parameters if min(self._homes[p][0]) >= 0 and p not in sparse]
        self.early = list(self.buckets(self._early))

    def is_for(self, parameters: Sequence[Tensor]) -> bool:
        laid_out = [(id(parameter), dtype) for parameter, (*_, dtype) in self._homes.items()]
        return laid_out == [(id(parameter), parameter.grad_dtype) for parameter in parameters]

    def postpone(self, parameters: Iterable[Tensor]) -> None:
        """From now on, keep these until the end of the step."""
        late = set(parameters)
        if late.intersection(self._early):
            self._early = [parameter for parameter in self._early if parameter not in late]
            self.early = list(self.buckets(self._early))

    def buckets(self, parameters: Iterable[Tensor]) -> Iterator[Bucket]:
        """The last worker's come first, since backward passes end there first."""
        groups = defaultdict(list)
        for parameter in parameters:
            groups[self._homes[parameter]].append(parameter)
        for home in sorted(groups, key=lambda home: home[0], reverse=True):
            for members in in_buckets(groups[home]):
                yield Bucket(members, self._workers[members[0]], self._send_devices[members[0].device])


def _users(model: nn.Module, plan: Plan) -> Mapping[Tensor, list[int]]:
    """The workers whose modules own each parameter. One that belongs to no module may be used anywhere."""
    users: dict[Tensor, list[int]] = defaultdict(list)
    for stage in plan.stages:
        for name in (*stage.layers, *stage.others):
            for parameter in model.get_submodule(name).parameters():
                if stage.worker not in users[parameter]:
                    users[parameter].append(stage.worker)
    return users


class Message:
    """A copy of a bucket's gradients, on its way to becoming their mean. A missing one counts as zero."""

    @torch.no_grad()
    def __init__(self, channel: Channel, bucket: Bucket, gradients: Sequence[Tensor | None]) -> None:
        self._channel, self.bucket = channel, bucket
        flat = bucket.buffer()
        for piece, gradient in zip(self._pieces(flat), gradients, strict=True):
            if gradient is None:
                piece.zero_()
            else:  # divide before summing, because a sum in half precision could overflow
                torch.div(gradient.to_dense(), channel.size, out=piece)
        self._flat = flat
        self._sending: tuple[Tensor, Work] | None = None

    @property
    def relayed_bytes(self) -> int:
        """What it takes up on another device than its own, from `send` until `wait`."""
        return 0 if self._flat.device == self.bucket.send_device else self._flat.nbytes

    def send(self) -> None:
        sent = self._flat.to(self.bucket.send_device)
        self._sending = sent, self._channel.start_sum(sent)

    def wait(self) -> None:
        """Have the mean on the bucket's own device."""
        if self._sending is not None:
            (sent, work), self._sending = self._sending, None
            self._channel.wait(work)
            if sent is not self._flat:
                self._flat.copy_(sent)
                # Free-threaded Python would keep its memory until the thread that made it runs.
                sent.set_()  # type: ignore[call-overload]

    @torch.no_grad()
    def deliver(self, wanted: set[Tensor]) -> None:
        """Write the means into the `.grad` of the `wanted` parameters."""
        self.wait()
        for parameter, mean in zip(self.bucket.parameters, self._pieces(self._flat), strict=True):
            if parameter in wanted:
                if parameter.grad is None or parameter.grad.layout is not torch.strided:
                    parameter.grad = torch.empty_like(parameter, dtype=parameter.grad_dtype)
                parameter.grad.copy_(mean)

    def _pieces(self, flat: Tensor) -> list[Tensor]:
        parameters = self.bucket.parameters
        pieces = flat.split([parameter.numel() for parameter in parameters])
        return [piece.view(parameter.shape) for piece, parameter in zip(pieces, parameters, strict=True)]


@torch.no_grad()
def average_sparse(channel: Channel, parameter: Tensor, sparse_dims: int) -> None:
    """Average a gradient that is nowhere dense. NCCL cannot sum sparse tensors, so gather the entries."""
    own = None if parameter.grad is None else parameter.grad.coalesce()
    counts = [int(count) for (count,) in channel.compare([0 if own is None else len(own.values())])]
    capacity = max(1, *counts)
    indices = torch.zeros(capacity, sparse_dims, dtype=torch.int64, device=channel.default_device)
    values = torch.zeros(
        capacity, *parameter.shape[sparse_dims:], dtype=parameter.dtype, device=channel.default_device
    )
    if own is not None:
        indices[: counts[channel.rank]] = own.indices().t()
        values[: counts[channel.rank]] = own.values() / channel.size
    indices, values = (
        torch.cat([entries[:count] for entries, count in zip(channel.gather(padded), counts, strict=True)])
        for padded in (indices, values)
    )
    with torch.sparse.check_sparse_tensor_invariants(False):  # torch 2.11 warns despite the argument
        mean = torch.sparse_coo_tensor(indices.t(), values, parameter.shape)
    parameter.grad = mean.coalesce().to(parameter.device)
