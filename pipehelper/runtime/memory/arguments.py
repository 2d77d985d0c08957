"""Bringing the arguments of a call to its device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from pipehelper.batch.tree import Rebuilt, map_tensors, write_back
from pipehelper.placement.devices import CPU
from pipehelper.runtime.memory.activations import ActivationCache
from pipehelper.runtime.memory.aliases import alias_groups, common_base, views_like


class PendingArgs:
    """The copies start here, before the wait for a turn, and are received after it.

    With `spare_host`, tensors on the host stay there: a model that hands one to a layer does so on purpose.
    """

    def __init__(
        self, cache: ActivationCache, args: Any, kwargs: Any, device: torch.device, spare_host: bool = False
    ) -> None:
        cache.synchronize()
        self._cache, self._device, self._spare_host = cache, device, spare_host
        # One tuple is the quickest to walk. The callee gets `kwargs` of its own, so it cannot edit ours.
        self._given, self._names = (*args, *kwargs.values()), tuple(kwargs)
        self._rebuilt: list[Rebuilt] = []
        self._elsewhere: list[Tensor] = []  # the activations that are on other devices
        self._copies: dict[int, Tensor | None] = {}
        self._moved = map_tensors(self._on_device, self._given, rebuilt=self._rebuilt)

        # Tensors that overlap travel as their common base, and become views of its copy.
        self._aliased: list[tuple[Tensor, list[Tensor]]] = []
        absent = []
        for group in alias_groups(self._elsewhere) if self._elsewhere else ():
            if len(group) > 1 and (base := common_base(group)) is not None:
                self._aliased.append((base, group))
                absent += [base] * (cache.find(base, device) is None)
            else:
                absent += [tensor for tensor in group if self._copies[id(tensor)] is None]
        self._pending = cache.send(absent, device) if absent else []
        self.transfers = [pending.transfer for pending in self._pending]

    def receive(self) -> tuple[Any, Any]:
        """`args` and `kwargs`, on the device."""
        if self._pending or self._aliased:
            self._cache.receive(self._pending)
            self._copies.clear()
            for base, group in self._aliased:
                copy = self._cache.fetch(base, self._device)
                views = views_like(group, copy, int(base.storage_offset()))
                self._copies |= {**dict(zip(map(id, group), views, strict=True)), id(base): copy}
            self._rebuilt.clear()
            self._moved = map_tensors(self._on_device, self._given, rebuilt=self._rebuilt)
        count = len(self._moved) - len(self._names)
        return self._moved[:count], dict(zip(self._names, self._moved[count:], strict=True))

    def write_back(self) -> None:
        """Repeat on the caller's arguments what the call did to our copies of them."""
        self._cache.synchronize()
        if self._rebuilt:
            write_back(self._rebuilt)

    def _on_device(self, tensor: Tensor) -> Tensor:
        """The tensor's copy, or the tensor itself while that has yet to be made."""
        source = tensor.device
        if source == self._device:
            if tensor.is_inference():
                self._cache.may_be_written(tensor)
            return tensor
        if (self._spare_host and source == CPU) or tensor.is_meta:
            return tensor
        if isinstance(tensor, nn.Parameter):
            return self._cache.parameters.get(tensor, self._device)
        if id(tensor) not in self._copies:
            self._elsewhere.append(tensor)
            self._copies[id(tensor)] = self._cache.find(tensor, self._device)
        return tensor if (copy := self._copies[id(tensor)]) is None else copy
