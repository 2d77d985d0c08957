"""One chunk's tensors on other devices: each is copied once, from the device that had it last.

A model hands the same mask to every layer. Fetching it from the first device each time would queue every
stage behind that device, so it travels with the activation instead. A copy stands in for its original: a
write to either one reaches the other.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper.runtime.links import Links, Parcel


@dataclass(slots=True)
class _Copies:
    original: weakref.ref[Tensor]
    version: int | None
    on: dict[torch.device, tuple[Tensor, int]] = field(default_factory=dict)  # oldest first


@dataclass(slots=True)
class Shipment:
    originals: list[Tensor]
    parcel: Parcel


class Relay:
    def __init__(self, links: Links) -> None:
        self._links = links
        self._copies: dict[int, _Copies] = {}

    def find(self, tensor: Tensor, device: torch.device) -> Tensor | None:
        """The copy of `tensor` on `device`, if there is one that is still good."""
        copies = self._copies.get(id(tensor))
        if copies is None:
            return None
        if copies.version != _torch.version(tensor):
            del self._copies[id(tensor)]
            return None
        copy, _ = copies.on.get(device, (None, None))
        return copy if copy is not None and _serves(copy, tensor) else None

    def send(self, tensors: Iterable[Tensor], device: torch.device) -> list[Shipment]:
        """Start copying tensors for which `find` had nothing: one shipment for each device they leave."""
        groups: dict[torch.device, tuple[list[Tensor], list[Tensor]]] = {}
        for tensor in {id(tensor): tensor for tensor in tensors}.values():
            nearest = self._latest(tensor, device)
            originals, sources = groups.setdefault(nearest.device, ([], []))
            originals.append(tensor)
            sources.append(nearest)
        return [
            Shipment(originals, self._links.send(sources, device)) for originals, sources in groups.values()
        ]

    def receive(self, shipments: Iterable[Shipment]) -> None:
        for shipment in shipments:
            for original, copy in zip(shipment.originals, shipment.parcel.receive(), strict=True):
                self._remember(original, copy)

    def fetch(self, tensor: Tensor, device: torch.device) -> Tensor:
        """`tensor` on `device`, now."""
        if (copy := self.find(tensor, device)) is not None:
            return copy
        self.receive(self.send([tensor], device))
        return self._copies[id(tensor)].on[device][0]

    def write_back(self) -> None:
        """Bring originals up to date with copies that were written in place."""
        for copies in list(self._copies.values()):
            for device, (copy, version) in copies.on.items():
                if _torch.writes(copy) != version and (original := copies.original()) is not None:
                    self._links.fence(original.device)
                    original.copy_(self._links.move(copy, original.device))
                    self._links.fence(device)  # the next layer may write to the copy again
                    copies.version = _torch.version(original)
                    copies.on = {device: (copy, _torch.writes(copy))}
                    break

    def before_write(self, tensor: Tensor) -> None:
        """`tensor` may be about to change: drop the copies of whatever shares its memory."""
        for key, copies in list(self._copies.items()):
            if (original := copies.original()) is not None and _torch.share_memory(original, tensor):
                self._links.fence(tensor.device)
                del self._copies[key]

    def drop_graphs(self) -> None:
        """Keep only what a checkpoint may ask for again and no gradient needs: masks, not activations."""
        for key, copies in list(self._copies.items()):
            if any(copy.requires_grad for copy, _ in copies.on.values()):
                self._copies.pop(key, None)

    def clear(self) -> None:
        self._copies.clear()

    def _latest(self, tensor: Tensor, target: torch.device) -> Tensor:
        if (copies := self._copies.get(id(tensor))) is not None:
            for device, (copy, _) in reversed(copies.on.items()):
                if device != target and _serves(copy, tensor):
                    return copy
        return tensor

    def _remember(self, original: Tensor, copy: Tensor) -> None:
        key, table = id(original), self._copies
        if key not in table:
            table[key] = _Copies(
                weakref.ref(original, lambda _: table.pop(key, None)), _torch.version(original)
            )
        table[key].on[copy.device] = copy, _torch.writes(copy)


def _serves(copy: Tensor, original: Tensor) -> bool:
    """A copy made under `no_grad` is no way back for a gradient."""
    return copy.requires_grad or not (original.requires_grad and torch.is_grad_enabled())
