"""One chunk's tensors on other devices: each is copied once, from the device that had it last.

A model hands the same mask to every layer. Fetching it from the first device each time would queue every
stage behind that device, so it travels with the activation instead. A copy stands in for its original: a
write to either one reaches the other.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper.runtime.memory.aliases import is_plain
from pipehelper.runtime.memory.links import Links, Transfer
from pipehelper.runtime.memory.parameters import ParameterStore, is_weight

_NO_SUCH_VERSION = -1


@dataclass(slots=True)
class _Copies:
    original: weakref.ref[Tensor]
    version: int | None
    made: list[tuple[Tensor, int]] = field(default_factory=list)  # each with its version, oldest first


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
        # For the storage of each copy: that copy, and the storage of its original.
        self._origins: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def find(self, tensor: Tensor, device: torch.device) -> Tensor | None:
        """The copy of `tensor` on `device`, if there is one. It is as of the last `synchronize`."""
        for copy in self._copies_of(tensor):
            if copy.device == device and _passes_gradients(copy, tensor):
                return copy
        return None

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
        return self._copies_of(tensor)[0]

    def synchronize(self) -> None:
        """Repeat each write to an original or to a copy on the others. A copy may have copies in turn."""
        while self._copies or self._outdated:
            while any(list(map(self._write_back, list(self._copies)))):
                pass
            for key, copies in list(self._copies.items()):
                if (original := copies.original()) is not None and copies.version != _torch.version(original):
                    self._drop(key)
            outdated, self._outdated = self._outdated, []
            if not any(list(map(self._refresh, outdated))):
                return

    def has_twins(self, tensors: Sequence[Tensor]) -> bool:
        """Whether two of `tensors` stand for the same memory, although they do not share any."""
        if len(tensors) < 2 or not self._origins:
            return False
        storages = {_torch.storage_id(tensor) for tensor in tensors if is_plain(tensor)}
        return len(set(map(self._first_origin, storages))) < len(storages)

    def may_be_written(self, tensor: Tensor) -> None:
        """For a tensor that counts no versions: take it to have changed by the next `synchronize`."""
        for copies in list(self._copies.values()):
            if (original := copies.original()) is not None and _torch.share_memory(original, tensor):
                self._links.fence(tensor.device)
                copies.version = _NO_SUCH_VERSION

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
            if any(copy.requires_grad for copy, _ in copies.made):
                self._copies.pop(key, None)

    def clear(self) -> None:
        self._copies.clear()
        self._outdated.clear()
        self._origins.clear()

    def _write_back(self, key: int) -> bool:
        if (copies := self._copies.get(key)) is None or (original := copies.original()) is None:
            return False
        for index, (copy, version) in enumerate(copies.made):
            if _torch.writes(copy) != version:
                del copies.made[index]
                self._drop(key)
                self._overwrite(original, copy)
                self._remember(original, copy)
                return True
        return False

    def _drop(self, key: int) -> None:
        if (copies := self._copies.pop(key, None)) is not None:
            held = [copy for copy, _ in copies.made]
            for copy in held:  # the list grows, since a copy of a copy stands for the same original
                if (further := self._copies.pop(id(copy), None)) is not None:
                    held += [each for each, _ in further.made]
            self._outdated.append(_Outdated(copies.original, copies.version, list(map(weakref.ref, held))))

    def _refresh(self, outdated: _Outdated) -> bool:
        """A layer may have returned its argument or put it in a list, so a copy can outlive the cache's."""
        original = outdated.original()
        if original is None:
            return False
        if outdated.version is not None and outdated.version == _torch.version(original):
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

    def _first_origin(self, storage: int) -> int:
        # Not `while`, because a copy may have been given the id of an original that was freed.
        for _ in range(len(self._origins)):
            if (entry := self._origins.get(storage)) is None:
                break
            storage = entry[1]
        return storage

    def _copies_of(self, tensor: Tensor) -> list[Tensor]:
        """The newest first."""
        copies = self._copies.get(id(tensor))
        return [] if copies is None else [copy for copy, _ in reversed(copies.made)]

    def _latest(self, tensor: Tensor, target: torch.device) -> Tensor:
        for copy in self._copies_of(tensor):
            if copy.device != target and _passes_gradients(copy, tensor):
                return copy
        return tensor

    def _remember(self, original: Tensor, copy: Tensor) -> None:
        key, table = id(original), self._copies
        if key not in table:
            table[key] = _Copies(
                weakref.ref(original, lambda _: table.pop(key, None)), _torch.version(original)
            )
        # Beneath a user's function mode, the device mode sees our own move, and has noted this copy already.
        table[key].made = [each for each in table[key].made if each[0] is not copy]
        table[key].made.append((copy, _torch.writes(copy)))
        if is_plain(original):
            storage, origins = _torch.storage_id(copy), self._origins
            reference = weakref.ref(copy, lambda _: origins.pop(storage, None))
            origins[storage] = reference, _torch.storage_id(original)


def _passes_gradients(copy: Tensor, original: Tensor) -> bool:
    """A copy that was made under `no_grad` cannot be reused where its original needs a gradient."""
    return copy.requires_grad or not (original.requires_grad and torch.is_grad_enabled())
