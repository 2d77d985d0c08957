"""The attributes of a model at one moment, to compare with later."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.batch.tree import SCALARS
from pipehelper.placement.discover.layers import qualify

_DEPTH = 3  # how far below a module's attributes we look
_MOST_ITEMS = 1000  # a larger container, such as a vocabulary, is watched for its length only
_PLAIN = (bool, int, float, str, tuple)
_ABSENT: Any = object()
_NOT_HELD: Any = object()


class Change(NamedTuple):
    name: str
    attribute: str | None = None  # its last part, if it is a module's own attribute and has a plain value


class _Container(NamedTuple):
    """A dict, list, set or deque, and what it held. Parameters and modules are known by their ids alone."""

    name: str
    live: Any
    keys: list[Any] | None
    ids: list[int]
    values: list[Any]  # holding these keeps their ids from being reused
    is_of_module: bool  # whether it is a module's `__dict__`

    @classmethod
    def read(cls, name: str, live: Any, is_of_module: bool = False) -> _Container:
        values, keys = list(_values(live)), list(live) if isinstance(live, dict) else None
        kept = [_NOT_HELD if isinstance(value, nn.Parameter | nn.Module) else value for value in values]
        return cls(name, live, keys, list(map(id, values)), kept, is_of_module)

    def changes(self) -> Iterator[Change]:
        # This works on a copy, since another thread may be writing to the container.
        now: Any = self.live.copy() if self.keys is not None else list(self.live)
        if list(map(id, _values(now))) == self.ids:
            return
        before = list(zip(self.ids, self.values, strict=True))
        if self.keys is None:
            if len(now) != len(before) or not all(map(_is_unchanged, before, now)):
                yield Change(self.name)
            return
        old = dict(zip(self.keys, before, strict=True))
        for key in {**old, **now}:
            was, value = old.get(key, (id(_ABSENT), _ABSENT)), now.get(key, _ABSENT)
            if not _is_unchanged(was, value):
                is_plain = all(x is _ABSENT or type(x) in SCALARS for x in (was[1], value))
                yield Change(qualify(self.name, key), key if is_plain and self.is_of_module else None)


class _Slot(NamedTuple):
    """Where a tensor is kept. A weak reference would make `torch.utils.swap_tensors` refuse the tensor."""

    name: str
    table: Mapping[Any, Any]
    key: Any


class Snapshot:
    """The attributes of some modules, with what lies in their lists, dicts and plain objects.

    It keeps no module or parameter alive, so weights that the user replaces are freed at once.
    """

    def __init__(self, modules: Iterable[tuple[str, nn.Module]], buffers: bool = True) -> None:
        self._containers: list[_Container] = []
        self._large: list[tuple[str, Collection[Any], int]] = []
        self._tensors: list[_Slot] = []
        self._parameters: list[_Slot] = []
        self._modules: list[weakref.ref[nn.Module]] = []
        self._freed_module: str | None = None
        self._seen: set[int] = set()
        for name, module in modules:
            if not _torch.is_scripted(module):  # its attributes are not in Python
                self._add_module(name, module, buffers)
        self._index()
        self.accept_writes()

    def accept_writes(self) -> None:
        """Take the tensors' present contents, and which of them train, as the ones to compare with."""
        self._versions, self._trains = self._read_versions(), self._read_trains()

    def accept_plain_values(self) -> None:
        """Take the present values as the ones to compare with, where only plain ones have changed."""
        self._containers = [
            _Container.read(each.name, each.live, each.is_of_module) if any(each.changes()) else each
            for each in self._containers
        ]
        self._index()

    def changes(self) -> list[str]:
        """The names of the attributes that were set, or written in place, since the snapshot."""
        names = [change.name for change in self._set_attributes()]
        for tensors, now, before, suffix in (
            (self._tensors, self._read_versions(), self._versions, ""),
            (self._parameters, self._read_trains(), self._trains, ".requires_grad"),
        ):
            if now != before:
                slots = zip(tensors, now, before, strict=False)  # a module may be freed at any time
                names += [slot.name + suffix for slot, new, old in slots if new != old and new is not _ABSENT]
        return list(dict.fromkeys(names))

    def changes_between_calls(self) -> list[Change]:
        """The attributes that were set. Writes to tensors, as by an optimizer, are accepted."""
        self.accept_writes()
        return self._set_attributes()

    def _set_attributes(self) -> list[Change]:
        found = [] if self._freed_module is None else [Change(self._freed_module)]
        if not self._holds_the_same():
            found += [change for container in self._containers for change in container.changes()]
        return found + [Change(name) for name, items, length in self._large if len(items) != length]

    def _holds_the_same(self) -> bool:
        """A quick test for the usual case, with no loop in Python."""
        live, lengths, filled, ids = self._flat
        with suppress(RuntimeError):  # another thread is adding to a dict, which is a change
            return list(map(len, live)) == lengths and list(map(id, chain.from_iterable(filled))) == ids
        return False

    def _index(self) -> None:
        live, ids = [each.live for each in self._containers], [each.ids for each in self._containers]
        filled = [_values(each.live) for each in self._containers if each.ids]
        self._flat = live, list(map(len, ids)), filled, list(chain.from_iterable(ids))

    def _read_versions(self) -> list[Any]:
        found = (table.get(key) for _, table, key in self._tensors)
        return [_torch.version(x) if isinstance(x, Tensor) else _ABSENT for x in found]

    def _read_trains(self) -> list[Any]:
        return [getattr(table.get(key), "requires_grad", _ABSENT) for _, table, key in self._parameters]

    def _add_module(self, name: str, module: nn.Module, with_buffers: bool) -> None:
        self._modules.append(weakref.ref(module, partial(_on_module_freed, weakref.ref(self), name)))
        attributes = vars(module)
        self._containers.append(_Container.read(name, attributes, is_of_module=True))
        for key in attributes:
            if key not in _built_in():
                self._add(qualify(name, key), attributes, key, _DEPTH)
        members, buffers, hooks = _torch.registries(module)
        buffers = buffers if with_buffers else {}
        self._containers += [_Container.read(name, table) for table in (*members, buffers)]
        self._containers += [_Container.read(qualify(name, "hooks"), table) for table in hooks]
        parameters = _torch.own_parameters(module)
        self._parameters += [_Slot(qualify(name, key), parameters, key) for key in parameters]
        for key in buffers:
            self._add(qualify(name, key), buffers, key, 0)

    def _add(self, name: str, table: Mapping[Any, Any], key: Any, depth: int) -> None:
        value = table[key]
        if isinstance(value, Tensor):
            if not isinstance(value, nn.Parameter):
                self._tensors.append(_Slot(name, table, key))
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
        self._containers.append(_Container.read(name, items))
        entries = items if isinstance(items, dict) else dict(enumerate(items))
        for inner in list(entries):
            self._add(qualify(name, inner), entries, inner, depth - 1)

    def _let_go(self, module: str) -> None:
        """The containers include a freed module's table of weights, which would keep those alive."""
        self._freed_module = self._freed_module or module
        self._containers, self._large, self._tensors, self._parameters = [], [], [], []
        self._index()
        self.accept_writes()


def _on_module_freed(snapshot: weakref.ref[Snapshot], name: str, _: object) -> None:
    if (alive := snapshot()) is not None:
        alive._let_go(name)


@cache
def _built_in() -> frozenset[str]:
    return frozenset(vars(nn.Module()))


def _values(container: Any) -> Collection[Any]:
    return container.values() if isinstance(container, dict) else container


def _is_unchanged(before: tuple[int, Any], now: Any) -> bool:
    return before[0] == id(now) or _are_equal(before[1], now)


def _are_equal(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new) or not isinstance(old, _PLAIN):
        return False
    return len(old) == len(new) and all(map(_are_equal, old, new)) if isinstance(old, tuple) else old == new
