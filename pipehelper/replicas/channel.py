"""A process group, for a process whose tensors are on several devices."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from pipehelper.placement.devices import CPU

BUCKET_BYTES = 25 << 20
RELAY_BYTES = 4 * BUCKET_BYTES
"""The most that one device holds of the other devices' buckets, unless a single bucket is larger."""


def check_group(group: Any) -> None:
    """Refuse what is no process group of this process."""
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError(
            "torch.distributed is not initialised. Start the script with torchrun, and call "
            "torch.distributed.init_process_group() first."
        )
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            "process_group must be a group that this process belongs to, such as "
            f"torch.distributed.group.WORLD or mesh.get_group(name), not {group!r}."
        )


def digest(description: object) -> int:
    """A number by which ranks can compare plain data."""
    return zlib.crc32(repr(description).encode()) >> 1


def in_buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Consecutive tensors, as many at a time as make a message of a good size."""
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.nbytes > BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket


class Channel:
    """The collectives of one process group. Every rank must make the same calls in the same order.

    Attributes:
        default_device: The device that serves tensors whose own device the group cannot use.
        is_broken: Whether a collective has failed, after which the ranks are out of step for good.
    """

    def __init__(self, group: dist.ProcessGroup, devices: Sequence[torch.device]) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.is_broken = False
        self._backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
        usable = [device for device in (group.bound_device_id, *devices, CPU) if self._serves(device)]
        if not usable:
            raise ValueError(
                f"The process group ({dist.get_backend_config(group)}) cannot send tensors that are on "
                f'{devices[0].type}. Initialise it with a backend that can, such as "gloo".'
            )
        self.default_device: torch.device = usable[0]  # type: ignore[assignment]
        # Numbers that Python must read are sent from the CPU if the backend allows it. Reading them from an
        # accelerator would wait for all the work that is queued there.
        self._control_device = CPU if self._serves(CPU) else self.default_device

    def send_device(self, device: torch.device, alike: bool) -> torch.device:
        """The device from which to send a tensor that is on `device`.

        NCCL opens a communicator for each device, when that first takes part. Those match up only if all
        ranks use their devices `alike`, and a group that is bound to a device takes no other.
        """
        if self._backends.get(device.type) == "gloo":
            return device
        return (
            device
            if alike and self._serves(device) and self.group.bound_device_id is None
            else self.default_device
        )

    def can_send_from(self, device: torch.device) -> bool:
        """Whether tensors there can go to a single rank. Gloo takes an accelerator's for collectives only."""
        return device == self.default_device and (device == CPU or self._backends[device.type] != "gloo")

    def compare(self, numbers: Sequence[float]) -> list[list[float]]:
        """Each rank's `numbers`."""
        return torch.stack(
            self.gather(torch.tensor(numbers, dtype=torch.float64, device=self._control_device))
        ).tolist()

    def most(self, numbers: Sequence[int]) -> list[int]:
        """The largest of each number over the ranks."""
        tensor = torch.tensor(numbers, dtype=torch.int32, device=self._control_device)
        with self.communicating():
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor.tolist()

    def gather(self, tensor: Tensor) -> list[Tensor]:
        tensors = [torch.empty_like(tensor) for _ in range(self.size)]
        with self.communicating():
            dist.all_gather(tensors, tensor, self.group)
        return tensors

    def start_sum(self, tensor: Tensor) -> dist.Work:
        with self.communicating():
            return dist.all_reduce(tensor, group=self.group, async_op=True)

    def wait(self, work: dist.Work) -> None:
        with self.communicating():
            work.wait()

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, which may each have another dtype."""
        total = tensor.to(self.default_device).to(torch.float64, copy=True)
        self.wait(self.start_sum(total))
        return total.to(tensor.dtype).to(tensor.device)

    @torch.no_grad()
    def broadcast(self, tensors: Iterable[Tensor], source: int) -> None:
        """Overwrite `tensors` with those of rank `source`. They travel as bytes, so any dtype will do."""
        for bucket in in_buckets(tensor for tensor in tensors if tensor.numel()):
            flat = torch.cat([as_bytes(tensor.to(self.default_device)) for tensor in bucket])
            with self.communicating():
                dist.broadcast(flat, group=self.group, group_src=source)
            if self.rank != source:
                for tensor, piece in zip(bucket, flat.split([t.nbytes for t in bucket]), strict=True):
                    # Viewing bytes as a wider dtype needs an aligned address, which a clone has.
                    tensor.copy_(piece.clone().view(tensor.dtype).view(tensor.shape))

    def check_alike(self, tensors: Sequence[tuple[str, Tensor]]) -> None:
        """Refuse, on every rank, unless all have tensors of the same names, shapes and dtypes."""
        remedy = "Build the same model on every rank."
        counts = [int(count) for (count,) in self.compare([len(tensors)])]
        if (rank := first_to_differ(counts)) is not None:
            raise ValueError(
                f"The model has {counts[0]} parameters and buffers on rank 0, but {counts[rank]} on rank "
                f"{rank}. {remedy}"
            )
        table = self.compare([digest((name, tensor.shape, tensor.dtype)) for name, tensor in tensors])
        for (name, tensor), column in zip(tensors, zip(*table, strict=True), strict=True):
            if (rank := first_to_differ(column)) is not None:
                raise ValueError(
                    f"Ranks 0 and {rank} differ in the name, shape or dtype of {name}, which here is "
                    f"{list(tensor.shape)} of {tensor.dtype}. {remedy}"
                )

    @contextmanager
    def communicating(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.is_broken = True
            error.add_note(
                f"pipehelper: raised while rank {self.rank} of {self.size} waited for the others. If one has "
                "died or makes other calls, start all of them again from the last checkpoint."
            )
            raise

    def _serves(self, device: torch.device | None) -> bool:
        return device is not None and device.type in self._backends


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def first_to_differ(values: Sequence[object]) -> int | None:
    """The first rank whose value is not that of rank 0."""
    return next((rank for rank, value in enumerate(values) if value != values[0]), None)
