"""Noticing that a model keeps per-call state on its modules, which overlapping chunks would share."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable
from functools import cache
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.placement.discover.layers import qualify

_DEPTH = 3  # how far below a module's attributes we look
_MOST_ITEMS = 1000  # a larger container, such as a vocabulary, is watched for its length only
_PLAIN = (bool, int, float, str, tuple)


class Snapshot:
    """The attributes of some modules, with what lies in their lists, dicts and plain objects."""

    def __init__(self, modules: Iterable[tuple[str, nn.Module]], buffers: bool = True) -> None:
        self._owners: list[tuple[str, Any]] = []
        self._views: list[Collection[Any]] = []  # live, so that comparing needs no walk
        self._large: list[tuple[str, Collection[Any], int]] = []
        self._tensors: list[tuple[str, Tensor]] = []
        self._parameters: list[tuple[str, Tensor]] = []
        self._seen: set[int] = set()
        for name, module in modules:
            if not _torch.is_scripted(module):  # its attributes are not in Python
                self._add_module(name, module, buffers)
        self._lengths = list(map(len, self._views))
        self._values = list(chain.from_iterable(self._views))
        self._keys = [list(owner) if isinstance(owner, dict) else None for _, owner in self._owners]
        self.accept_writes()

    def accept_writes(self) -> None:
        """Take the tensors' present contents, and which of them train, as the ones to compare with."""
        self._trains = [parameter.requires_grad for _, parameter in self._parameters]
        self._versions = [_torch.version(tensor) for _, tensor in self._tensors]

    def changes(self) -> list[str]:
        """The names of the attributes that were set, or written in place, since the snapshot."""
        names = [
            name
            for (name, tensor), version in zip(self._tensors, self._versions, strict=True)
            if _torch.version(tensor) != version
        ]
        names += [name for name, items, length in self._large if len(items) != length]
        same_lengths = self._lengths == list(map(len, self._views))
        if not (same_lengths and all(map(is_, self._values, chain.from_iterable(self._views)))):
            names += self._rebound()
        names += [
            f"{name}.requires_grad"
            for (name, parameter), trains in zip(self._parameters, self._trains, strict=True)
            if parameter.requires_grad is not trains
        ]
        return names

    def _rebound(self) -> Iterable[str]:
        start = 0
        for (name, owner), keys, length in zip(self._owners, self._keys, self._lengths, strict=True):
            before, start = self._values[start : start + length], start + length
            if keys is not None:
                old, absent = dict(zip(keys, before, strict=True)), object()
                for key in {**old, **owner}:
                    if not _same(old.get(key, absent), owner.get(key, absent)):
                        yield qualify(name, key)
            elif len(owner) != length or not all(map(_same, before, owner)):
                yield name

    def _add_module(self, name: str, module: nn.Module, with_buffers: bool) -> None:
        attributes = vars(module)
        self._watch(name, attributes)
        for key, value in attributes.items():
            if key not in _built_in():
                self._add(qualify(name, key), value, _DEPTH)
        members, buffers, hooks = _torch.registries(module)
        buffers = buffers if with_buffers else {}
        for table in (*members, buffers):
            self._watch(name, table)
        self._parameters += module.named_parameters(name, recurse=False)
        for registered in hooks:
            self._watch(qualify(name, "hooks"), registered)
        self._tensors += [
            (qualify(name, key), buffer) for key, buffer in buffers.items() if buffer is not None
        ]

    def _add(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            if not isinstance(value, nn.Parameter):
                self._tensors.append((name, value))
            return
        if not depth or callable(value) or id(value) in self._seen:
            return
        items = value if isinstance(value, dict | list | set | deque) else getattr(value, "__dict__", None)
        if items is None:
            return
        self._seen.add(id(value))
        if len(items) > _MOST_ITEMS:
            self._large.append((name, items, len(items)))
            return
        self._watch(name, items)
        for key, item in list(items.items() if isinstance(items, dict) else enumerate(items)):
            self._add(qualify(name, key), item, depth - 1)

    def _watch(self, name: str, owner: Any) -> None:
        self._owners.append((name, owner))
        self._views.append(owner.values() if isinstance(owner, dict) else owner)


class Watch:
    """Collects the attributes that chunks change. It looks at every gate, to catch set-and-restore.

    A watch over overlapping chunks leaves buffers out, since a recomputation swaps them for a moment.
    """

    def __init__(self, model: nn.Module, layers: Iterable[nn.Module], overlapping: bool = False) -> None:
        self.overlapping = overlapping
        self.changed: dict[str, None] = {}  # in the order seen
        inside = {module for layer in layers for module in layer.modules()}
        self._all = Snapshot(model.named_modules(), not overlapping)
        self._outer = Snapshot(
            (item for item in model.named_modules() if item[1] not in inside), not overlapping
        )

    def look(self, everywhere: bool) -> None:
        """Layers need a look only when a turn ends: until then no other chunk can run them."""
        self.changed.update(dict.fromkeys((self._all if everywhere else self._outer).changes()))


@cache
def _built_in() -> frozenset[str]:
    return frozenset(vars(nn.Module()))


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new) or not isinstance(old, _PLAIN):
        return False
    return len(old) == len(new) and all(map(_same, old, new)) if isinstance(old, tuple) else old == new
