"""Keeping the replicas' buffers equal, without sending those that never change."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.replicas.channel import Channel, digest


class Buffers:
    """The buffers of the model's `state_dict`. The others are caches, which may differ with the batch."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = [
            (module, name)
            for module in model.modules()
            for name, buffer in _torch.own_buffers(module).items()
            if buffer is not None and _torch.is_persistent(module, name)
        ]
        self._remember()

    def report(self) -> list[int]:
        """Two numbers whose largest values show whether all shapes agree, and whether each buffer changed."""
        buffers = self._buffers()
        shapes = digest([(buffer.shape, buffer.dtype) for buffer in buffers])
        changed = [
            buffer is not old or _torch.version(buffer) != version or _changes_without_version(module)
            for (module, _), buffer, (old, version) in zip(self._slots, buffers, self._seen, strict=True)
        ]
        return [shapes, -shapes, *changed]

    def conclude(self, report: Sequence[int], channel: Channel, source: int) -> None:
        """Take the changed buffers from replica `source`."""
        largest, negated_least, *changed = report
        if largest != -negated_least:
            raise RuntimeError(
                "A buffer has changed its shape or dtype on some replicas only, so they cannot share it. "
                "If it is a cache, register it with persistent=False."
            )
        channel.broadcast((b for b, flag in zip(self._buffers(), changed, strict=True) if flag), source)
        self._remember()

    def _buffers(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._slots]

    def _remember(self) -> None:
        self._seen = [(buffer, _torch.version(buffer)) for buffer in self._buffers()]


def _changes_without_version(module: nn.Module) -> bool:
    """The kernels of batch and instance norm update their statistics without counting a version."""
    return module.training and isinstance(module, _torch.NormBase)
