"""Building a pipeline on several ranks, so that it succeeds on all of them or raises on all of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import torch
from torch import nn

from pipehelper.placement import Plan, resolve_devices
from pipehelper.placement.devices import CPU, Device
from pipehelper.replicas.channel import Channel, check_group

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Startup:
    """The checks that ranks make together before any of them commits to changing its model.

    Args:
        group: The ranks. With None there are no others, and every method does nothing.
        devices: As the user gave them. They are needed to report a failure that comes before there is a plan.

    Attributes:
        channel: Reaches the other ranks, once `connect` has been called.
    """

    def __init__(self, group: ProcessGroup | None, devices: Iterable[Device] | None) -> None:
        if group is not None:
            check_group(group)
        self._group, self._devices = group, devices
        self.channel: Channel | None = None

    def connect(self, plan: Plan) -> None:
        """Open the channel. This sends nothing, and refuses a group that cannot serve the plan's devices."""
        if self._group is not None:
            self.channel = Channel(self._group, [stage.device for stage in plan.stages])

    def check_alike(self, model: nn.Module) -> None:
        """Refuse, on every rank, models that differ. It reads no values, so meta tensors will do."""
        if self.channel is not None:
            self.channel.check_alike([*model.named_parameters(), *model.named_buffers()])

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all, so that none is left waiting for that one."""
        try:
            yield
        except Exception as error:
            with suppress(ValueError, RuntimeError):  # if the others cannot be told, this error says more
                self._exchange(error)
            raise
        failed, refused = self._exchange(None)
        if failed >= 0:
            raise (ValueError if refused == failed else RuntimeError)(
                f"The pipeline could not be built on rank {failed}, whose own error says why. The model on "
                "this rank was left as it was."
            )

    def _exchange(self, error: Exception | None) -> list[int]:
        """The last rank that failed, and the last that failed with a `ValueError`; -1 where there is none."""
        if self._group is None:
            return [-1, -1]
        channel = self.channel or Channel(self._group, self._likely_devices())
        return channel.most([channel.rank if isinstance(error, k) else -1 for k in (Exception, ValueError)])

    def _likely_devices(self) -> list[torch.device]:
        """A backend such as NCCL sends only from an accelerator, so one is needed even without a plan."""
        with suppress(ValueError):
            return list(resolve_devices(self._devices))
        return [torch.accelerator.current_accelerator(check_available=True) or CPU]
