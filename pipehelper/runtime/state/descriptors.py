"""Descriptors that stand on a class during a run, and send a chunk to its own view of an attribute.

For any other instance, and on any thread that runs no chunk, the attribute behaves as it did.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from functools import partial
from types import MemberDescriptorType
from typing import Any

from torch.compiler import is_dynamo_compiling

from pipehelper import _torch
from pipehelper.runtime.context import thread
from pipehelper.runtime.state.tables import ABSENT
from pipehelper.runtime.state.walk import Attribute, built_in

_IMMUTABLE, _ON_THE_HEAP = 1 << 8, 1 << 9  # of a type's flags
_OF_THE_CALL = frozenset({"forward", _torch.COMPILED_CALL})  # the runtime reads these past any descriptor

_installed: dict[tuple[type, str], _Descriptor] = {}
_lock = threading.RLock()  # steps of several pipelines may want the same class


class _Descriptor:
    def __init__(self, kind: type, key: str) -> None:
        self.kind, self.key, self.hidden = kind, key, vars(kind).get(key, ABSENT)
        self.users: set[object] = set()

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        value = ABSENT if owner is None else self.stored(owner)
        if (view := self._view_of(owner)) is not None:
            value = view.read(value)
        if value is not ABSENT:
            return value
        kind = kind or type(owner)
        default = _on_class(kind, self.key, self.kind)
        if default is ABSENT or (owner is not None and type(default) is MemberDescriptorType):
            # This also leads on to a module's `__getattr__`, which has its buffers and parameters.
            raise AttributeError(f"{kind.__name__!r} object has no attribute {self.key!r}")
        return default.__get__(owner, kind) if hasattr(type(default), "__get__") else default

    def __set__(self, owner: Any, value: Any) -> None:
        if (view := self._view_of(owner)) is None:
            self.store(owner, value)
        else:
            view.write(value, partial(self.store, owner))

    def __delete__(self, owner: Any) -> None:
        view, value = self._view_of(owner), self.stored(owner)
        if (value if view is None else view.peek(value)) is ABSENT:
            raise AttributeError(f"{type(owner).__name__!r} object has no attribute {self.key!r}")
        self.__set__(owner, ABSENT)

    def stored(self, owner: Any) -> Any:
        if not _takes_writes(below := _on_class(type(owner), self.key, self.kind)):
            return vars(owner).get(self.key, ABSENT)
        try:
            return below.__get__(owner, type(owner))
        except AttributeError:
            return ABSENT

    def store(self, owner: Any, value: Any) -> None:
        if _takes_writes(below := _on_class(type(owner), self.key, self.kind)):
            if value is not ABSENT:
                below.__set__(owner, value)
            elif self.stored(owner) is not ABSENT:
                below.__delete__(owner)
        elif value is ABSENT:
            vars(owner).pop(self.key, None)
        else:
            vars(owner)[self.key] = value

    def _view_of(self, owner: Any) -> Any:
        if is_dynamo_compiling() or (context := thread.context) is None:
            return None
        return context.observations.attributes.get((id(owner), self.key))


def can_watch(attribute: Attribute) -> bool:
    """Whether its class takes a descriptor, and has no property of that name."""
    owner, key = attribute.owner(), attribute.key
    if owner is None or type(owner).__flags__ & (_IMMUTABLE | _ON_THE_HEAP) != _ON_THE_HEAP:
        return False
    below = _on_class(type(owner), key, type(owner))
    is_plain = type(below) is MemberDescriptorType or not _takes_writes(below)
    return is_plain and key not in _OF_THE_CALL and (key == "training" or key not in built_in())


def stored(owner: Any, key: str) -> Any:
    """What the object itself holds, or `ABSENT`."""
    return _Descriptor(type(owner), key).stored(owner)


def store(owner: Any, key: str, value: Any) -> None:
    _Descriptor(type(owner), key).store(owner, value)


def install(user: object, places: Iterable[tuple[type, str]]) -> None:
    with _lock:
        for place in places:
            descriptor = _installed.setdefault(place, _Descriptor(*place))
            descriptor.users.add(user)
            type.__setattr__(*place, descriptor)


def remove(user: object) -> None:
    """It may be called again, if an interrupt cut it short."""
    with _lock:
        for (kind, key), descriptor in list(_installed.items()):
            descriptor.users.discard(user)
            if descriptor.users:
                continue
            if vars(kind).get(key) is descriptor:  # or else the model has set the class's attribute itself
                if descriptor.hidden is ABSENT:
                    type.__delattr__(kind, key)
                else:
                    type.__setattr__(kind, key, descriptor.hidden)
            del _installed[kind, key]


def _on_class(kind: type, key: str, first: type) -> Any:
    """What the classes from `first` on would have under `key` without our descriptors."""
    classes = kind.__mro__
    for each in classes[classes.index(first) :]:
        found = vars(each).get(key, ABSENT)
        if (found := found.hidden if type(found) is _Descriptor else found) is not ABSENT:
            return found
    return ABSENT


def _takes_writes(on_class: Any) -> bool:
    return hasattr(type(on_class), "__set__")
