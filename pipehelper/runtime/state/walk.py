"""Where a model can keep things: its modules' attributes, and the containers and objects below those."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import suppress
from functools import cache, partial
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pipehelper import _torch
from pipehelper.batch.tree import SCALARS
from pipehelper.placement.discover.layers import qualify

MOST_ITEMS = 1000  # a larger container, such as a vocabulary, is not entered
_MOST_OBJECTS = 4  # on the way down from a module: a registry, its hook, that one's manager, and its state
_MOST_LEVELS = 9  # of objects and containers together
_PLAIN = (bool, int, float, str, tuple)
_CONTAINERS = (dict, list, set, deque)
_CLOSED_TYPES = (type, ModuleType, FunctionType, BuiltinFunctionType, nn.Module)
_CLOSED_TYPES += (torch.optim.Optimizer, DataLoader)  # type: ignore[assignment]
# Their objects are made for several threads to use, or are our own.
_CLOSED_PACKAGES = {"threading", "_thread", "queue", "_queue", "logging", "multiprocessing", "concurrent"}
_CLOSED_PACKAGES |= {"asyncio", "_io", "weakref", "_weakrefset", "enum", "pathlib", "unittest", "pipehelper"}

ABSENT: Any = object()


class Slots(MutableMapping[str, Any]):
    """The slots of an object, or the contents of a closure's cell, as if they were a `__dict__`."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._members = owner, _slots_of(type(owner))

    def __getitem__(self, key: str) -> Any:
        try:
            return self._members[key].__get__(self._owner)
        except (AttributeError, ValueError):  # an empty slot, or an empty cell
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: Any) -> None:
        self._members[key].__set__(self._owner, value)

    def __delitem__(self, key: str) -> None:
        self._members[key].__delete__(self._owner)

    def __iter__(self) -> Iterator[str]:
        return iter([key for key in self._members if key in self])

    def __len__(self) -> int:
        return sum(key in self for key in self._members)


class Table(NamedTuple):
    """Something that holds values and can be changed.

    Attributes:
        name: The way to it from the model.
        live: A dict, list, set, deque or `Slots`.
        owner: The object whose attributes it holds, or None if it holds items.
    """

    name: str
    live: Any
    owner: Any = None


class Place(NamedTuple):
    """Where a tensor or a generator is kept."""

    name: str
    table: Any
    key: Any


class Walk:
    """Goes breadth first, so that each thing has its shortest name.

    Attributes:
        tables: All that was found of those.
        places: Those of the tensors, parameters included, and of the generators.
    """

    def __init__(self) -> None:
        self.tables: list[Table] = []
        self.places: list[Place] = []
        self._seen: dict[int, Any] = {}
        self._queue: deque[tuple[Place, int, int]] = deque()

    def add_modules(self, modules: Iterable[tuple[str, nn.Module]]) -> Walk:
        for name, module in modules:
            if _torch.is_scripted(module):  # its attributes are not in Python
                continue
            attributes = vars(module)
            (parameters, children), buffers, hooks = _torch.registries(module)
            self.tables += [Table(name, each, module) for each in (attributes, parameters, children, buffers)]
            self.tables += [Table(qualify(name, "hooks"), table) for table in hooks]
            self._enqueue(name, attributes, _MOST_OBJECTS, _MOST_LEVELS, skipped=built_in())
            for table in (parameters, buffers):
                self._enqueue(name, table, _MOST_OBJECTS, _MOST_LEVELS)
            functions = [hook for table in hooks for hook in table.values()]
            self._enqueue(qualify(name, "hooks"), functions, _MOST_OBJECTS, _MOST_LEVELS)
        return self._finish()

    def add_shallowly(self, values: Iterable[Any]) -> Walk:
        """The values' own attributes and their plain containers, but no object that those refer to."""
        for value in values:
            if isinstance(value, nn.Module):
                self._add_table(Table("", vars(value), value), 0, _MOST_LEVELS)
            else:
                self._visit(Place("", {0: value}, 0), int(not isinstance(value, (*_CONTAINERS, tuple))))
        return self._finish()

    def _finish(self) -> Walk:
        while self._queue:
            self._visit(*self._queue.popleft())
        return self

    def _enqueue(self, name: str, live: Any, objects: int, levels: int, skipped: Any = ()) -> None:
        is_keyed = isinstance(live, dict | Slots)
        entries = contents(live) if is_keyed else dict(enumerate(contents(live)))
        for key, value in entries.items():
            if type(value) not in SCALARS and key not in skipped:
                place = Place(qualify(name, key), live if is_keyed else entries, key)
                self._queue.append((place, objects, levels))

    def _visit(self, place: Place, objects: int, levels: int = _MOST_LEVELS) -> None:
        name, value = place.name, look_up(place.table, place.key)
        kind = type(value)
        if issubclass(kind, Tensor | torch.Generator):
            self.places.append(place)
            # A quantised weight keeps its scales as attributes, and its layer moves them on first use.
            if kind in (Tensor, nn.Parameter, torch.Generator):
                return
        if not levels or id(value) in self._seen or _is_closed(kind):
            return
        self._seen[id(value)] = value
        if issubclass(kind, _CONTAINERS):
            self._add_table(Table(name, value), objects, levels - 1)
        elif issubclass(kind, tuple) and len(value) <= MOST_ITEMS:
            self._enqueue(name, value, objects, levels - 1)
        elif not objects:
            return
        elif kind is MethodType:
            self._visit(Place(name, {0: value.__self__}, 0), objects, levels)
        elif issubclass(kind, partial):
            self._visit(Place(name, {0: value.func}, 0), objects, levels)
            self._enqueue(name, value.args, objects, levels - 1)
            self._enqueue(name, value.keywords, objects, levels - 1)
        else:
            with suppress(AttributeError):
                self._add_table(
                    Table(name, object.__getattribute__(value, "__dict__"), value), objects - 1, levels - 1
                )
            if _slots_of(kind):
                self._add_table(Table(name, Slots(value), value), objects - 1, levels - 1)

    def _add_table(self, table: Table, objects: int, levels: int) -> None:
        self.tables.append(table)
        if len(table.live) <= MOST_ITEMS:
            self._enqueue(table.name, table.live, objects, levels)


def contents(live: Any) -> Any:
    """A plain dict or list of what a table holds. It is made at once, as another thread may be writing."""
    if isinstance(live, dict):
        return live.copy() if type(live) is dict else dict(list(_base_of(live).items(live)))
    return dict(live) if isinstance(live, Slots) else list(live)


def look_up(table: Any, key: Any) -> Any:
    """It runs no code of a dict's subclass, which might count the look or make a default."""
    return dict.get(table, key, ABSENT) if isinstance(table, dict) else table.get(key, ABSENT)


def are_equal(old: Any, new: Any) -> bool:
    """Whether two values are the same object, or plain and equal."""
    if old is new:
        return True
    if type(old) is not type(new) or not isinstance(old, _PLAIN):
        return False
    return len(old) == len(new) and all(map(are_equal, old, new)) if isinstance(old, tuple) else old == new


def refill(live: Any, values: Any) -> None:
    """Make a table hold `values` again, which came from `contents`."""
    if not isinstance(live, dict | Slots):
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(values)
        return
    base: Any = _base_of(live)
    for key in contents(live).keys() - values.keys():
        base.__delitem__(live, key)
    if list(live) != list(values)[: len(live)]:  # the order matters, as that of hooks does
        base.clear(live)
    for key, value in values.items():
        base.__setitem__(live, key, value)


@cache
def built_in() -> frozenset[str]:
    """The attributes that every module has."""
    return frozenset(vars(nn.Module()))


def _base_of(live: Any) -> Any:
    """The class whose methods reach a mapping's items. A subclass may refuse writes, or act on them."""
    return next(kind for kind in type(live).__mro__ if kind is Slots or kind.__module__ in _OF_MAPPINGS)


_OF_MAPPINGS = ("builtins", "collections")


def _is_closed(kind: type) -> bool:
    packages = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
    return issubclass(kind, _CLOSED_TYPES) or not _CLOSED_PACKAGES.isdisjoint(packages)


def _slots_of(kind: type) -> dict[str, Any]:
    if kind is CellType:
        return {"cell_contents": vars(CellType)["cell_contents"]}
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {key: x for space in declared for key, x in space.items() if type(x) is MemberDescriptorType}
