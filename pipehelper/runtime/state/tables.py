"""Reading and refilling the things that hold values: dicts, lists, sets, deques and slots."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from types import CellType, MemberDescriptorType
from typing import Any

ABSENT: Any = object()
_PLAIN = (bool, int, float, str, tuple)
_OF_MAPPINGS = ("builtins", "collections")


class Slots(MutableMapping[str, Any]):
    """The slots of an object, or the contents of a closure's cell, as if they were a `__dict__`."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._members = owner, slots_of(type(owner))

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


def contents(live: Any, retries: int = 100) -> Any:
    """A plain dict or list of what a table holds. It is made at once, as another thread may be writing."""
    try:
        if isinstance(live, dict):
            return live.copy() if type(live) is dict else dict(list(_base_of(live).items(live)))
        return dict(live) if isinstance(live, Slots) else list(live)
    except (RuntimeError, KeyError):  # without a GIL, a write can interrupt a deque or an OrderedDict
        if not retries:
            raise
    return contents(live, retries - 1)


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


def slots_of(kind: type) -> dict[str, Any]:
    if kind is CellType:
        return {"cell_contents": vars(CellType)["cell_contents"]}
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {key: x for space in declared for key, x in space.items() if type(x) is MemberDescriptorType}


def _base_of(live: Any) -> Any:
    """The class whose methods reach a mapping's items. A subclass may refuse writes, or act on them."""
    return next(kind for kind in type(live).__mro__ if kind is Slots or kind.__module__ in _OF_MAPPINGS)
