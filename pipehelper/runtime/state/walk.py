"""Where a model can keep things: its modules' attributes, and the containers and objects below those."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pipehelper import _torch
from pipehelper.batch.tree import SCALARS
from pipehelper.placement.discover.layers import qualify
from pipehelper.runtime.state.tables import Slots, contents, look_up, slots_of

MOST_ITEMS = 1000  # a larger container, such as a vocabulary, is not entered
_MOST_OBJECTS = 4  # on the way down from a module: a registry, its hook, that one's manager, and its state
_MOST_LEVELS = 9  # of objects and containers together
_CONTAINERS = (dict, list, set, deque)
_CLOSED_TYPES: tuple[type, ...] = (type, ModuleType, FunctionType, BuiltinFunctionType, nn.Module)
_CLOSED_TYPES += (torch.optim.Optimizer, DataLoader)
# Their objects are made for several threads to use, or are our own.
_CLOSED_PACKAGES = {"threading", "_thread", "queue", "_queue", "logging", "multiprocessing", "concurrent"}
_CLOSED_PACKAGES |= {"asyncio", "_io", "weakref", "_weakrefset", "enum", "pathlib", "unittest", "pipehelper"}


@dataclass(frozen=True, slots=True)
class Attribute:
    """One attribute of one object. It is known by its name, and keeps no module alive.

    Attributes:
        name: The way to it from the model.
        key: Its own name.
        owner: Returns the object, or None if that was a module and has been freed.
        module: The name of the module that is the owner, or below which that was found.
    """

    name: str
    key: str = field(compare=False)
    owner: Callable[[], Any] = field(compare=False)
    module: str = field(compare=False)


class Table(NamedTuple):
    """Something that holds values and can be changed.

    Attributes:
        name: The way to it from the model.
        live: A dict, list, set, deque or `Slots`.
        module: The name of the module below which it was found.
        owner: Returns the object whose attributes it holds. A container of items has none.
        via: For such a container, the last attribute on the way to it.
        is_bound: Whether it is a container among the arguments of a partial, which often serves as a log.
    """

    name: str
    live: Any
    module: str = ""
    owner: Callable[[], Any] | None = None
    via: Attribute | None = None
    is_bound: bool = False

    def attribute(self, key: Any) -> Attribute | None:
        """The attribute that code has to read to get at the value under `key`."""
        if self.owner is None or not isinstance(key, str):
            return self.via
        return Attribute(qualify(self.name, key), key, self.owner, self.module)


class Place(NamedTuple):
    """Where a value is kept. For a sequence, `table.live` is a copy, by position."""

    table: Table
    key: Any

    @property
    def name(self) -> str:
        return qualify(self.table.name, self.key)

    @property
    def attribute(self) -> Attribute | None:
        return self.table.attribute(self.key)

    @property
    def value(self) -> Any:
        return look_up(self.table.live, self.key)


class Walk:
    """Goes breadth first, so that each thing has its shortest name.

    Attributes:
        tables: All that was found of those.
        places: Those of the tensors, parameters included, and of the generators.
        bypassed: The attributes that lead to a container which can also be reached another way.
        bookkeepers: The names of the trainers and metrics, such as a `LightningModule` holds.
    """

    def __init__(self) -> None:
        self.tables: list[Table] = []
        self.places: list[Place] = []
        self.bypassed: set[Attribute | None] = set()
        self.bookkeepers: list[str] = []
        self._seen: dict[int, tuple[Any, Place]] = {}
        self._queue: deque[tuple[Any, Place, int, int]] = deque()

    def add_modules(self, modules: Iterable[tuple[str, nn.Module]]) -> Walk:
        for name, module in modules:
            if _torch.is_scripted(module):  # its attributes are not in Python
                continue
            if _keeps_books(type(module)) and not list(module.parameters()):
                self.bookkeepers.append(name)
            (parameters, children), buffers, hooks = _torch.registries(module)
            for live in (vars(module), parameters, buffers):
                self.tables.append(table := Table(name, live, name, weakref.ref(module)))
                self._enqueue(table, _MOST_OBJECTS, _MOST_LEVELS, skipped=built_in())
            self.tables.append(Table(name, children, name))
            self.tables += [Table(qualify(name, "hooks"), live, name) for live in hooks]
            if functions := [hook for live in hooks for hook in live.values()]:
                self._enqueue(Table(qualify(name, "hooks"), functions, name), _MOST_OBJECTS, _MOST_LEVELS)
        return self._finish()

    def add_shallowly(self, values: Iterable[Any]) -> Walk:
        """The values' own attributes and their plain containers, but no object that those refer to."""
        for value in values:
            if isinstance(value, nn.Module):
                self._add_table(Table("", vars(value)), 0, _MOST_LEVELS)
            else:
                self._enqueue(
                    Table("", [value]), int(not isinstance(value, (*_CONTAINERS, tuple))), _MOST_LEVELS
                )
        return self._finish()

    def _finish(self) -> Walk:
        while self._queue:
            self._visit(*self._queue.popleft())
        return self

    def _enqueue(self, table: Table, objects: int, levels: int, skipped: Container[Any] = ()) -> None:
        if not isinstance(table.live, dict | Slots):
            table = table._replace(live=dict(enumerate(contents(table.live))))
        for key, value in contents(table.live).items():
            if type(value) not in SCALARS and key not in skipped:
                self._queue.append((value, Place(table, key), objects, levels))

    def _visit(self, value: Any, place: Place, objects: int, levels: int) -> None:
        if issubclass(kind := type(value), Tensor | torch.Generator):
            self.places.append(place)
            # A quantised weight keeps its scales as attributes, and its layer moves them on first use.
            if kind in (Tensor, nn.Parameter, torch.Generator):
                return
        if not levels or is_closed(kind):
            return
        if id(value) in self._seen:
            if issubclass(kind, (*_CONTAINERS, tuple)):
                self.bypassed.add(self._seen[id(value)][1].attribute)
            return
        self._seen[id(value)] = value, place
        table = Table(place.name, value, place.table.module, None, place.attribute, place.table.is_bound)
        if issubclass(kind, _CONTAINERS):
            self._add_table(table, objects, levels - 1)
        elif issubclass(kind, tuple):
            if len(value) <= MOST_ITEMS:
                self._enqueue(table, objects, levels - 1)
        elif objects and kind is MethodType:
            self._visit(value.__self__, place, objects, levels)
        elif objects and issubclass(kind, partial):
            self._visit(value.func, place, objects, levels)
            for arguments in (value.args, value.keywords):  # the function gets them without any attribute
                self._enqueue(table._replace(live=arguments, via=None, is_bound=True), objects, levels - 1)
        elif objects:
            if _keeps_books(kind):
                self.bookkeepers.append(place.name)
            table = Table(
                table.name, value, table.module, None if issubclass(kind, Tensor) else lambda: value
            )
            with suppress(AttributeError):
                attributes = object.__getattribute__(value, "__dict__")
                self._add_table(table._replace(live=attributes), objects - 1, levels - 1)
            if slots_of(kind):
                self._add_table(table._replace(live=Slots(value)), objects - 1, levels - 1)

    def _add_table(self, table: Table, objects: int, levels: int) -> None:
        self.tables.append(table)
        if len(table.live) <= MOST_ITEMS:
            self._enqueue(table, objects, levels)


@cache
def built_in() -> frozenset[str]:
    """The attributes that every module has."""
    return frozenset(vars(nn.Module()))


def _keeps_books(kind: type) -> bool:
    """It goes by name, since many libraries have such a class and none of them need be installed."""
    return any(base.__name__ in ("Trainer", "Metric") for base in kind.__mro__)


def is_closed(kind: type) -> bool:
    """Whether objects of this type are never entered."""
    packages = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
    return issubclass(kind, _CLOSED_TYPES) or not _CLOSED_PACKAGES.isdisjoint(packages)
