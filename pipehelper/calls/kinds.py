"""Kinds of call. What is learnt from one call is used for the later ones of its kind.

A kind is made of code objects, names and plain values, so it keeps nothing else alive.
"""

from __future__ import annotations

import enum
import math
import numbers
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import chain
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipehelper.batch import Cut, leaves, named_leaves
from pipehelper.batch.containers import attributes, recipe_of
from pipehelper.batch.lists import is_inside
from pipehelper.batch.tree import Path, named_sequences
from pipehelper.calls.functions import (
    bound_values,
    call_of,
    global_values,
    is_installed,
    method_of,
    names_in,
    variables_of,
)

__all__ = ["Unread", "kind_of_call", "magnitude", "variables_of"]

_MOST_DEPTH = 24
_MOST_CHOICES = 16
_ROUTINES = (FunctionType, MethodType, BuiltinFunctionType, partial)


class Unread(NamedTuple):
    """Holds a function that is no part of a kind, since the caller tells its kinds apart by itself."""

    function: Callable[..., Any]


def kind_of_call(function: Callable[..., Any] | None, pieces: Cut) -> Hashable:
    """Calls of the same code, set the same way, on batches of one structure are expected to behave alike."""
    return _Settings().of(function), _structure(pieces, is_call=function is None)


def _structure(pieces: Cut, is_call: bool) -> Hashable:
    """What the batch has where. It leaves out whatever belongs to particular rows."""
    first, last = pieces.chunks[pieces.fullest()], pieces.chunks[-1]
    lists = {
        path: None
        for path, node in named_sequences(first)
        if path in pieces.lists or (not (is_call and len(path) < 2) and _is_data(path, node))
    }
    found: list[Hashable] = [path for path in lists if not is_inside(path, lists)]
    found += [
        (path, 0 in lengths) for path, lengths in sorted(pieces.ragged.items(), key=lambda x: repr(x[0]))
    ]
    others: dict[Path, Any] | None = None
    for path, leaf in named_leaves(first, registered=False):
        if lists and is_inside(path, lists):
            continue
        cls: type = type(leaf)
        if isinstance(leaf, Tensor):
            found.append((path, leaf.dtype))
        elif recipe_of(cls) is not None:
            found.append((path, _name_of(cls), _fields(leaf)))
        elif isinstance(leaf, str):
            # Where `Chunks` have a string each, it is a text or an identifier of their rows.
            others = others or dict(named_leaves(last))
            other = others.get(path)
            found.append((path, str(leaf) if isinstance(other, str) and other == leaf else str))
        elif isinstance(leaf, numbers.Real):
            found.append((path, leaf if isinstance(leaf, bool) else magnitude(leaf)))
        else:
            found.append((path, _Settings().of(leaf) if isinstance(leaf, _ROUTINES) else _setting(leaf)))
    return tuple(found)


def _fields(registered: Any) -> Hashable:
    """The tensors and switches of a registered object. Its lists and other values may go by its rows."""
    named = [(path, x) for path, x in named_leaves(registered) if all(isinstance(key, str) for key in path)]
    return tuple((path, getattr(x, "dtype", x)) for path, x in named if isinstance(x, Tensor | bool))


def _is_data(path: Path, items: Sequence[Any]) -> bool:
    """Whether these are plain values, such as texts, whose number and contents change with the rows."""
    if not items or (isinstance(items[0], Tensor) and (items[0].ndim or isinstance(items, tuple))):
        return False
    if isinstance(items, tuple) and (not path or len(set(map(type, items)) - {type(None)}) > 1):
        return False
    return not any(isinstance(x, _ROUTINES) or (isinstance(x, Tensor) and x.ndim) for x in leaves(items))


def _setting(value: Any) -> Hashable:
    """A switch, a name, a shift or an ignored index. Of other numbers, only the magnitude counts."""
    if value is None or type(value) in (bool, str, torch.dtype):
        return value
    if isinstance(value, enum.Enum):
        return _name_of(type(value)), value.name
    if isinstance(value, numbers.Real):
        return "number", value if type(value) is int and value in (-100, -1, 1) else magnitude(value)
    return (_name_of(value if isinstance(value, (type, BuiltinFunctionType)) else type(value)),)


def magnitude(number: Any) -> str:
    """Whether it is 0, and for a small factor its power of ten, since its term may grow until it matters."""
    if not number or isinstance(number, numbers.Integral) or not 0 < abs(number) < 1:
        return "some" if number else "zero"
    return f"1e{math.floor(math.log10(abs(number)))}"


def _name_of(named: Any) -> str:
    """A class is not kept itself, since its methods may close over a model."""
    return f"{named.__module__}.{named.__qualname__}"


class _Settings:
    """Describes a function by its code, the functions that it wraps, and the settings that they read."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Hashable] = {}

    def of(self, value: Any, keys: Sequence[str] = (), depth: int = 0, owner: Any = None) -> Hashable:
        """`keys` are what the code at hand may read of an object. `owner` is the `self` of a method."""
        if value is None or isinstance(value, (str, int, float, Tensor, type, ModuleType, enum.Enum, Unread)):
            return _setting(value)
        visit = id(value), id(owner), None if isinstance(value, _ROUTINES) else keys
        if depth > _MOST_DEPTH or visit in self._seen:
            return self._seen.get(visit)
        self._seen[visit] = len(self._seen)
        if isinstance(value, FunctionType):
            return self._function(value, depth + 1, owner)
        if isinstance(value, MethodType):
            return self.of(value.__func__, (), depth, value.__self__)
        if isinstance(value, partial):
            bound = [value.func, *value.args, *value.keywords.values()]
            return tuple(value.keywords), self._each(bound, _keys_of(bound), depth + 1)
        return _setting(value), self._contents(value, keys, depth + 1)

    def _function(self, function: FunctionType, depth: int, owner: Any) -> Hashable:
        bound = bound_values(function)
        # A library's global variables are not the user's settings, and may be counters or caches.
        for value in () if is_installed(function) else global_values(function):
            is_foreign = isinstance(value, FunctionType) and is_installed(value) and not value.__closure__
            bound.append(_name_of(value) if is_foreign else value)
        keys = _keys_of([function, *bound])
        own = () if owner is None else self._attributes(owner, keys, depth)
        return function.__code__, self._each(bound, keys, depth, owner), own

    def _each(self, values: Sequence[Any], keys: Sequence[str], depth: int, owner: Any = None) -> Hashable:
        # Beside a list of functions, a small number may be the index of the one that is called.
        choices = max((len(value) for value in values if _are_choices(value)), default=0)
        return tuple(
            ("index", value)
            if type(value) is int and 0 <= value < choices
            else self.of(value, keys, depth, owner if isinstance(value, FunctionType) else None)
            for value in values
        )

    def _contents(self, value: Any, keys: Sequence[str], depth: int) -> Hashable:
        if isinstance(value, (list, tuple)) and not hasattr(value, "_fields"):
            # Any other list may be a record that the function adds to.
            is_fixed = isinstance(value, tuple) and len(value) <= _MOST_CHOICES
            return self._each(value, keys, depth) if is_fixed or _are_choices(value) else None
        if isinstance(value, tuple):
            return self._each(value, keys, depth)
        if isinstance(value, dict):
            return self._each([dict.get(value, key) for key in keys if key in value], keys, depth)
        call = call_of(value) if callable(value) else None
        if isinstance(value, nn.Module) and call and is_installed(call) and list(value.children()):
            return None  # A library's whole model is too large to read at every step.
        wrapped = ("__wrapped__",) if callable(value) and not keys else ()
        return self._attributes(value, keys or wrapped, depth), call and self.of(call, (), depth, value)

    def _attributes(self, owner: Any, keys: Sequence[str], depth: int) -> Hashable:
        own = attributes(owner)
        if isinstance(owner, nn.Module):
            own.update(owner.named_children())
        methods = [method for key in keys if key not in own and (method := method_of(owner, key))]
        methods = [method for method in methods if not is_installed(method)]
        values = [own[key] for key in keys if key in own]
        return self._each(values, keys, depth), self._each(methods, keys, depth, owner)


def _keys_of(values: Sequence[Any]) -> tuple[str, ...]:
    """What these functions read of objects. One of them may hand an object to another."""
    keys = [names_in(value.__code__).keys for value in values if isinstance(value, FunctionType)]
    return keys[0] if len(keys) == 1 else tuple(dict.fromkeys(chain.from_iterable(keys)))


def _are_choices(value: Any) -> bool:
    return type(value) in (list, tuple) and 0 < len(value) <= _MOST_CHOICES and all(map(callable, value))
