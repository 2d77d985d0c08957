"""The attributes of a model at one moment, to compare with later."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from itertools import chain, compress
from operator import ne
from types import FunctionType
from typing import Any, NamedTuple

from torch import Generator, Tensor, nn
from torch.utils.hooks import RemovableHandle

from pipehelper import _torch
from pipehelper.batch.tree import SCALARS
from pipehelper.placement.discover.layers import qualify
from pipehelper.runtime.state.tables import ABSENT, Slots, are_equal, contents
from pipehelper.runtime.state.walk import MOST_ITEMS, Attribute, Place, Table, Walk

_NOT_HELD: Any = object()


class How(Enum):
    SET = auto()  # an attribute has another value
    REGISTERED = auto()  # a buffer or a parameter is another tensor, which is no plain assignment
    ITEMS = auto()  # a container holds other things
    WRITTEN = auto()  # a tensor was written in place


class Change(NamedTuple):
    """Something in a model that is not as it was.

    Attributes:
        name: The way to it from the model.
        how: The kind of change.
        attribute: The attribute that any code has to read to get at it, if there is such a one.
        plain_key: The last part of the name, if it is an attribute whose values are numbers or the like.
        is_inert: Whether what has come can make a call go no other way than what was there.
    """

    name: str
    how: How = How.ITEMS
    attribute: Attribute | None = None
    plain_key: str | None = None
    is_inert: bool = False


class _Held:
    """What a table held. Parameters and modules are known by their ids alone."""

    __slots__ = ("ids", "is_modules", "is_registry", "keys", "length", "table", "values", "version")

    def __init__(self, table: Table) -> None:
        owner = table.owner() if table.owner else None
        self.table, self.is_modules = table, owner is None or isinstance(owner, nn.Module)
        self.is_registry = isinstance(owner, nn.Module) and table.live is not vars(owner)
        self.read()

    def read(self) -> None:
        live = self.table.live
        self.version = _torch.dict_version(live) if isinstance(live, dict) else None
        self.length = len(live)
        now: Any = contents(live) if self.length <= MOST_ITEMS else []
        self.keys: list[Any] | None = list(now) if isinstance(now, dict) else None
        values = now if self.keys is None else list(now.values())
        self.ids = list(map(id, values))
        # Holding these keeps their ids from being reused.
        self.values = [_NOT_HELD if isinstance(x, nn.Parameter | nn.Module) else x for x in values]

    def changes(self) -> Iterator[Change]:
        table = self.table
        whole = Change(table.name, How.ITEMS, table.via)
        if self.length > MOST_ITEMS:  # a vocabulary or the like is watched for its length only
            yield from [whole] * (len(table.live) != self.length and not table.is_bound)
            return
        now, before = contents(table.live), list(zip(self.ids, self.values, strict=True))
        if table.is_bound and not any(map(_is_floating, now.values() if isinstance(now, dict) else now)):
            return
        if self.keys is None:
            if len(now) != len(before) or not all(map(_is_unchanged, before, now)):
                yield whole
            return
        old = dict(zip(self.keys, before, strict=True))
        how = How.ITEMS if table.owner is None else How.REGISTERED if self.is_registry else How.SET
        for key in old | now:
            was, value = old.get(key, (id(ABSENT), ABSENT)), now.get(key, ABSENT)
            if not _is_unchanged(was, value):
                is_plain = how is How.SET and all(x is ABSENT or type(x) in SCALARS for x in (was[1], value))
                is_callback = type(was[1]) is type(value) is FunctionType and not self.is_modules
                name, plain_key = qualify(table.name, key), key if is_plain else None
                is_inert = is_callback or _are_alike(was[1], value) or self._is_repeated_hook(value)
                yield Change(name, how, table.attribute(key), plain_key, is_inert)

    def _is_repeated_hook(self, value: Any) -> bool:
        """transformers adds the same hook again whenever checkpointing is switched on."""
        if not self.table.name.endswith("hooks") or type(value) is not FunctionType or value.__closure__:
            return False
        return any(getattr(hook, "__code__", None) is value.__code__ for hook in self.values)


class _Tables:
    """Some tables, with a quick way to those that may have changed. The usual case has no loop in Python."""

    def __init__(self, members: Iterable[_Held]) -> None:
        members = list(members)
        self._dicts = [held for held in members if held.version is not None]
        self._others = [held for held in members if held.version is None]
        self._live_dicts = [held.table.live for held in self._dicts]
        self._live_others = [held.table.live for held in self._others]
        self.is_empty = not members
        self.index()

    def index(self) -> None:
        self._versions = [held.version for held in self._dicts]
        self._lengths = [held.length for held in self._others]
        self._filled = [_values(held.table.live) for held in self._others if held.ids]
        self._ids = [each for held in self._others for each in held.ids]

    def touched(self) -> list[_Held]:
        versions = list(map(_torch.dict_version, self._live_dicts))
        found = (
            []
            if versions == self._versions
            else list(compress(self._dicts, map(ne, versions, self._versions)))
        )
        with suppress(RuntimeError, KeyError):  # another thread is changing one of them
            has_same_lengths = list(map(len, self._live_others)) == self._lengths
            if has_same_lengths and list(map(id, chain.from_iterable(self._filled))) == self._ids:
                return found
        return found + self._others


class Snapshot:
    """The attributes of some modules, with what lies in their containers and objects.

    It keeps no module or parameter alive, so weights that the user replaces are freed at once.
    `in_layers` has the names of the modules that lie inside a layer.

    Attributes:
        is_expected: Tells the changes that are no news, and are left out.
    """

    def __init__(self, modules: Iterable[tuple[str, nn.Module]], in_layers: Container[str] = ()) -> None:
        named = list(modules)
        self._modules = [
            weakref.ref(m, partial(_on_module_freed, weakref.ref(self), name)) for name, m in named
        ]
        self._freed_module: str | None = None
        self._in_layers = in_layers
        self._busy: set[int] = set()
        self.is_expected: Callable[[Change], bool] = _nothing
        walk = Walk().add_modules(named)
        self._bypassed = walk.bypassed
        self._in_books = tuple(f"{name}." for name in walk.bookkeepers)
        self._hold(walk.tables, [place for place in walk.places if isinstance(place.value, Tensor)])

    @property
    def needs_glances(self) -> bool:
        return not self._glanced.is_empty

    def changes(self) -> list[Change]:
        """What was set, or written in place, since the snapshot."""
        found = self._set_in(self._all.touched())
        if (now := self._read_tensors()) != self._tensors:
            # A module may be freed at any time, so the lengths can differ.
            for place, new, old in zip(self.places, now, self._tensors, strict=False):
                if new != old and new[0] == old[0]:
                    found += self._changes_to_tensor(place, new, old)
        return found

    def changes_outside_layers(self) -> list[Change]:
        """What was set there. Writes in place can wait, because they cannot be undone unseen."""
        return self._set_in(self._outer.touched())

    def glance(self) -> list[Change]:
        """`changes_outside_layers`, only for the tables in which `put_back` would not show anything."""
        return self._set_in(touched) if (touched := self._glanced.touched()) else []

    def changes_between_calls(self) -> list[Change]:
        """What was set. Writes to tensors, as by an optimizer, are accepted, and so are inert changes.

        So are the records of a trainer or a metric, which change at every step.
        """
        self._tensors = self._read_tensors()
        changes = self._set_in(touched := self._all.touched())
        if all(change.is_inert or change.name.startswith(self._in_books) for change in changes):
            self._accept(touched)
            return []
        return changes

    def put_back(self, replays: bool) -> list[Table]:
        """The dicts that were written and hold the same as before, if that is not their habit."""
        return [
            held.table
            for held in self._all.touched()
            if _counts_writes(held)
            and id(held.table.live) not in self._busy
            and not (replays and _is_rewound(held))
            and not any(held.changes())
            and not self.is_expected(Change(held.table.name, How.ITEMS, held.table.via))
        ]

    def touched_dicts(self) -> set[int]:
        return {id(held.table.live) for held in self._all.touched() if held.version is not None}

    def allow_writes_to(self, dicts: Iterable[int]) -> None:
        """These, from `touched_dicts`, are written by every call, so `put_back` says nothing about them."""
        self._busy.update(dicts)

    def accept(self) -> None:
        """Take what the tables hold now for what to compare with."""
        self._accept(self._all.touched())

    def change_at(self, place: Place) -> Change:
        """The change that a write to the tensor in this place is."""
        return self._checked(Change(place.name, How.WRITTEN, place.attribute))

    def find(self, names: Container[str]) -> Iterator[Attribute]:
        """The present attributes that have these names."""
        for held in self._held:
            if held.table.owner is not None:
                found = (key for key in held.keys or () if qualify(held.table.name, key) in names)
                yield from filter(None, map(held.table.attribute, found))

    def _hold(self, tables: Iterable[Table], places: list[Place]) -> None:
        self._held, self.places = list(map(_Held, tables)), places
        outer = [held for held in self._held if held.table.module not in self._in_layers]
        self._all, self._outer = _Tables(self._held), _Tables(outer)
        self._glanced = _Tables(held for held in outer if not _counts_writes(held))
        self._look_ups = [partial(_getter_of(place.table.live), place.key) for place in places]
        self._tensors = self._read_tensors()

    def _accept(self, touched: list[_Held]) -> None:
        for held in touched:
            held.read()
        if touched:
            for tables in (self._all, self._outer, self._glanced):
                tables.index()

    def _set_in(self, touched: list[_Held]) -> list[Change]:
        found = [] if self._freed_module is None else [Change(self._freed_module)]
        found += [self._checked(change) for held in touched for change in held.changes()]
        return [change for change in found if not self.is_expected(change)]

    def _checked(self, change: Change) -> Change:
        is_bypassed = change.how is not How.SET and change.attribute in self._bypassed
        return change._replace(attribute=None) if is_bypassed else change

    def _read_tensors(self) -> list[tuple[int, int | None, bool]]:
        if not (found := [look_up() for look_up in self._look_ups]):
            return []  # and `_torch` may be gone, if the model is freed as the interpreter exits
        with _torch.no_function_modes():
            try:
                return [(id(x), _torch.writes(x), x.requires_grad) for x in found]
            except (AttributeError, RuntimeError):  # one is gone, or keeps no count
                return [
                    (id(x), _torch.version(x), x.requires_grad) if isinstance(x, Tensor) else (0, 0, False)
                    for x in found
                ]

    def _changes_to_tensor(self, place: Place, new: Any, old: Any) -> list[Change]:
        found = [self.change_at(place)] * (new[1] != old[1])
        found += [Change(f"{place.name}.requires_grad", How.WRITTEN)] * (new[2] != old[2])
        return [change for change in found if not self.is_expected(change)]

    def _let_go(self, module: str) -> None:
        """The tables include a freed module's weights, which they would keep alive."""
        self._freed_module = self._freed_module or module
        self._hold((), [])


def _on_module_freed(snapshot: weakref.ref[Snapshot], name: str, _: object) -> None:
    if (alive := snapshot()) is not None:
        alive._let_go(name)


def _nothing(_: Change) -> bool:
    return False


def _counts_writes(held: _Held) -> bool:
    """Python may count it as a write when a plain object's attribute is set to the value that it has."""
    owner = held.table.owner
    is_exact = not held.table.is_bound if owner is None else isinstance(owner, weakref.ref)
    return held.version is not None and is_exact


def _is_rewound(held: _Held) -> bool:
    """A replay gives a module copies of its buffers and generators for a while."""
    return held.is_registry or any(isinstance(value, Generator) for value in held.values)


def _is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _getter_of(live: Any) -> Callable[[Any], Any]:
    return dict.get.__get__(live) if isinstance(live, dict) else live.get


def _values(live: Any) -> Collection[Any]:
    return live.values() if isinstance(live, Slots) else live


def _are_alike(old: Any, new: Any) -> bool:
    """Switching something off and on again often builds the same objects anew."""
    if type(old) is not type(new):
        return False
    if type(old) is partial:
        before, now = ((each.func, *each.args, *each.keywords.items()) for each in (old, new))
        return are_equal(before, now)
    is_list_of_handles = type(old) is list and all(type(each) is RemovableHandle for each in (*old, *new))
    return type(old) is RemovableHandle or (is_list_of_handles and len(old) == len(new) > 0)


def _is_unchanged(before: tuple[int, Any], now: Any) -> bool:
    return before[0] == id(now) or are_equal(before[1], now)
