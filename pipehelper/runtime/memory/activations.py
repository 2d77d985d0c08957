"""One chunk's tensors on other devices: each is copied once, from the device that had it last.

A model hands the same mask to every layer. Fetching it from the first device each time would queue every
stage behind that device, so it travels with the activation instead. A copy stands in for its original: a
write to either one reaches the other.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper.runtime.memory.links import Links, Transfer
from pipehelper.runtime.memory.parameters import ParameterStore, is_weight


@dataclass(slots=True)
class _Copies:
    original: weakref.ref[Tensor]
    version: int | None
    on: dict[torch.device, tuple[Tensor, int]] = field(default_factory=dict)  # oldest first


class _Outdated(NamedTuple):
    """Copies that the cache has dropped. The model may still hold some, as if they were the original."""

    original: weakref.ref[Tensor]
    version: int | None
    copies: list[weakref.ref[Tensor]]


class PendingCopies(NamedTuple):
    originals: list[Tensor]
    transfer: Transfer


class ActivationCache:
    """Weights are left to `parameters`, since all chunks of a step can share one copy of them."""

    def __init__(self, links: Links, parameters: ParameterStore) -> None:
        self._links, self.parameters = links, parameters
        self._copies: dict[int, _Copies] = {}
        self._outdated: list[_Outdated] = []

    def find(self, tensor: Tensor, device: torch.device) -> Tensor | None:
        """The copy of `tensor` on `device`, if there is one. It is as of the last `synchronize`."""
        copies = self._copies.get(id(tensor))
        if copies is None:
            return None
        copy, _ = copies.on.get(device, (None, None))
        return copy if copy is not None and _passes_gradients(copy, tensor) else None

    def send(self, tensors: Iterable[Tensor], device: torch.device) -> list[PendingCopies]:
        """Start copying tensors for which `find` had nothing: one transfer for each device they leave."""
        groups: dict[torch.device, tuple[list[Tensor], list[Tensor]]] = {}
        for tensor in {id(tensor): tensor for tensor in tensors}.values():
            nearest = self._latest(tensor, device)
            originals, sources = groups.setdefault(nearest.device, ([], []))
            originals.append(tensor)
            sources.append(nearest)
        return [PendingCopies(given, self._links.send(sources, device)) for given, sources in groups.values()]

    def receive(self, pending: Iterable[PendingCopies]) -> None:
        for originals, transfer in pending:
            for original, copy in zip(originals, transfer.receive(), strict=True):
                self._remember(original, copy)

    def fetch(self, tensor: Tensor, device: torch.device) -> Tensor:
        """`tensor` on `device`, for use at once."""
        if tensor.device == device:
            return tensor
        if is_weight(tensor):
            return self.parameters.get(tensor, device)
        self.synchronize()
        if (copy := self.find(tensor, device)) is not None:
            return copy
        self.receive(self.send([tensor], device))
        return self._copies[id(tensor)].on[device][0]

    def synchronize(self) -> None:
        """Repeat each write to an original or to a copy on the others. A copy may have copies in turn."""
        while self._copies or self._outdated:
            wrote = False
            for key in list(self._copies):
                wrote |= self._write_back(key)
            while self._outdated:
                wrote |= self._refresh(self._outdated.pop())
            if not wrote:
                return

    def before_write(self, tensor: Tensor) -> None:
        """`tensor` may be about to change, perhaps with no new version: drop the copies of its memory."""
        for key, copies in list(self._copies.items()):
            if (original := copies.original()) is not None and _torch.share_memory(original, tensor):
                self._links.fence(tensor.device)
                self._drop(key)
        if is_weight(tensor):
            self.parameters.expect_writes()

    def drop_graphs(self) -> None:
        """Drop the copies of activations. Those of masks stay, since a checkpoint may ask for them again."""
        for key, copies in list(self._copies.items()):
            if any(copy.requires_grad for copy, _ in copies.on.values()):
                self._copies.pop(key, None)

    def clear(self) -> None:
        self._copies.clear()
        self._outdated.clear()

    def _write_back(self, key: int) -> bool:
        if (copies := self._copies.get(key)) is None or (original := copies.original()) is None:
            return False
        for device, (copy, version) in copies.on.items():
            if _torch.writes(copy) != version:
                del copies.on[device]
                self._drop(key)
                self._overwrite(original, copy)
                self._remember(original, copy)
                return True
        if copies.version != _torch.version(original):
            self._drop(key)
        return False

    def _drop(self, key: int) -> None:
        if (copies := self._copies.pop(key, None)) is not None:
            held = [weakref.ref(copy) for copy, _ in copies.on.values()]
            self._outdated.append(_Outdated(copies.original, copies.version, held))

    def _refresh(self, outdated: _Outdated) -> bool:
        """A layer may have returned its argument or put it in a list, so a copy can outlive the cache's."""
        original = outdated.original()
        if original is None or (
            outdated.version is not None and outdated.version == _torch.version(original)
        ):
            return False
        held = [copy for reference in outdated.copies if (copy := reference()) is not None]
        for copy in held:
            self._overwrite(copy, original)
            self._remember(original, copy)
        return bool(held)

    def _overwrite(self, target: Tensor, source: Tensor) -> None:
        self._links.fence(target.device)  # a link may still be reading the target
        target.copy_(self._links.move(source, target.device))
        self._links.fence(source.device)  # and the next layer may write to the source again

    def _latest(self, tensor: Tensor, target: torch.device) -> Tensor:
        if (copies := self._copies.get(id(tensor))) is not None:
            for device, (copy, _) in reversed(copies.on.items()):
                if device != target and _passes_gradients(copy, tensor):
                    return copy
        return tensor

    def _remember(self, original: Tensor, copy: Tensor) -> None:
        key, table = id(original), self._copies
        if key not in table:
            table[key] = _Copies(
                weakref.ref(original, lambda _: table.pop(key, None)), _torch.version(original)
            )
        table[key].on[copy.device] = copy, _torch.writes(copy)


def _passes_gradients(copy: Tensor, original: Tensor) -> bool:
    """A copy that was made under `no_grad` cannot be reused where its original needs a gradient."""
    return copy.requires_grad or not (original.requires_grad and torch.is_grad_enabled())
