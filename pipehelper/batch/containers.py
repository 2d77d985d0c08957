"""The kinds of container that a batch is made of: how each is read, rebuilt and edited.

Rebuilding calls no constructor where it can be avoided. Constructors validate, convert and derive fields, and
their signatures differ from class to class.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

import torch
from torch import nn


class Attribute(str):
    """A key in a path that is spelt `.name` rather than `['name']`."""

    __slots__ = ()


class Kind:
    """A kind of container. The defaults suit sequences."""

    def keys(self, node: Any) -> Iterable[Hashable]:
        return range(len(node))

    def values(self, node: Any) -> Iterable[Any]:
        return node

    def items(self, node: Any) -> Iterable[tuple[Hashable, Any]]:
        return zip(self.keys(node), self.values(node), strict=True)

    def build(self, node: Any, values: Sequence[Any]) -> Any:
        """Return a container like `node` that holds `values` under the same keys."""
        raise NotImplementedError

    def is_mutable(self, node: Any) -> bool:
        return False

    def edit(self, node: Any, before: dict[Any, Any], after: dict[Any, Any]) -> None:
        """Make in `node` the changes that lead from the entries `before` to those `after`."""
        raise NotImplementedError


class _Tuple(Kind):
    def keys(self, node: Any) -> Iterable[Hashable]:
        names = getattr(node, "_fields", ())
        return map(Attribute, names) if len(names) == len(node) else range(len(node))

    def build(self, node: Any, values: Sequence[Any]) -> Any:
        cls = type(node)
        if cls is tuple:
            return tuple(values)
        if hasattr(cls, "n_sequence_fields"):  # a structseq, such as the result of torch.max
            return cls(values)
        return with_attributes(tuple.__new__(cls, values), attributes(node))


class _List(Kind):
    def build(self, node: Any, values: Sequence[Any]) -> Any:
        if type(node) is list:
            return list(values)
        new = list.__new__(type(node))
        list.extend(new, values)
        return with_attributes(new, attributes(node))

    def is_mutable(self, node: Any) -> bool:
        return True

    def edit(self, node: Any, before: dict[Any, Any], after: dict[Any, Any]) -> None:
        if len(before) != len(after) or _changed(before, after):
            list.__setitem__(node, slice(None), after.values())


class _Mapping(Kind):
    def keys(self, node: Any) -> Iterable[Hashable]:
        return node.keys()

    def values(self, node: Any) -> Iterable[Any]:
        return node.values()

    def build(self, node: Any, values: Sequence[Any]) -> Any:
        # `strict` alone would cost a fifth of a small rebuild.
        return self.with_entries(node, dict(zip(node, values)))  # noqa: B905

    def with_entries(self, node: Any, entries: dict[Any, Any]) -> Any:
        """Return a mapping like `node` that holds `entries`, whatever their keys."""
        cls = type(node)
        if cls is dict:
            return entries
        if isinstance(node, dict):
            return _dict_like(node, entries)
        if isinstance(node, UserDict):
            return with_attributes(object.__new__(cls), attributes(node) | {"data": entries})
        try:
            return cls(entries)  # a shallow copy would share its hidden storage with the original
        except TypeError as error:
            raise TypeError(
                f"Cannot rebuild a {cls.__name__}, since {cls.__name__}(a_dict) fails. Pass a dict instead."
            ) from error

    def is_mutable(self, node: Any) -> bool:
        return isinstance(node, MutableMapping)

    def edit(self, node: Any, before: dict[Any, Any], after: dict[Any, Any]) -> None:
        for key in before.keys() - after.keys():
            node.pop(key, None)
        for key, value in _changed(before, after).items():
            node[key] = value


class _Object(Kind):
    """All of an object's attributes. A dataclass's fields alone would miss what `__post_init__` derived."""

    def keys(self, node: Any) -> Iterable[Hashable]:
        return map(Attribute, attributes(node))

    def values(self, node: Any) -> Iterable[Any]:
        return attributes(node).values()

    def build(self, node: Any, values: Sequence[Any]) -> Any:
        return with_attributes(object.__new__(type(node)), dict(zip(attributes(node), values, strict=True)))

    def is_mutable(self, node: Any) -> bool:
        return not getattr(getattr(node, "__dataclass_params__", None), "frozen", False)

    def edit(self, node: Any, before: dict[Any, Any], after: dict[Any, Any]) -> None:
        for name in before.keys() - after.keys():
            with suppress(AttributeError):
                object.__delattr__(node, name)
        with_attributes(node, {str(name): value for name, value in _changed(before, after).items()})


TUPLE, LIST, MAPPING, OBJECT = _Tuple(), _List(), _Mapping(), _Object()


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What `register_type` was told of a class. `kind` is for one that is no container by itself."""

    rows: Callable[[Any], Any] | None = None
    cut: Callable[[Any, int, int], Any] | None = None
    join: Callable[[list[Any]], Any] | None = None
    recognize: Callable[[Any, nn.Module], Any] | None = None
    caveat: str | None = None
    kind: Kind = OBJECT


RECIPES: dict[type | str, Recipe] = {}
"""By class, or by its full name where importing it would be slow."""


def add_recipe(cls: type | str, recipe: Recipe) -> None:
    RECIPES[cls] = recipe
    recipe_of.cache_clear()
    kind_of.cache_clear()


@functools.lru_cache(maxsize=1024)
def recipe_of(cls: type) -> Recipe | None:
    """That of `cls`, or of its nearest base that is registered."""
    names = (name for base in cls.__mro__ for name in (base, f"{base.__module__}.{base.__qualname__}"))
    return next((RECIPES[name] for name in names if name in RECIPES), None)


@functools.lru_cache(maxsize=1024)
def kind_of(cls: type, caches: bool = False) -> Kind | None:
    """The kind of container that instances of `cls` are, or `None` if they are leaves."""
    recipe = recipe_of(cls)
    if issubclass(cls, (torch.Tensor, torch.Size, nn.Module)):
        return None
    if is_cache(cls) and not caches:
        return None
    if issubclass(cls, tuple):
        return TUPLE
    if issubclass(cls, list):
        return LIST
    if recipe is not None and not issubclass(cls, dict):
        return recipe.kind
    if issubclass(cls, Mapping):
        return MAPPING
    return OBJECT if dataclasses.is_dataclass(cls) or is_cache(cls) else None


def is_cache(cls: type) -> bool:
    """Whether `cls` is a key-value cache, or a layer of one, as transformers writes them."""
    return callable(getattr(cls, "reorder_cache", None)) and not issubclass(cls, nn.Module)


def attributes(node: object) -> dict[str, Any]:
    """The instance's own attributes, from its slots and its `__dict__`."""
    cls: type = type(node)
    found = {}
    for name, slot in _slots(cls).items():
        with suppress(AttributeError):  # a slot that was never set
            found[name] = slot.__get__(node)
    if cls.__dictoffset__:
        found.update(vars(node))
    return found


def extras(node: Any) -> dict[str, Any]:
    """What a subclass of tuple, list, dict or UserDict keeps in attributes, beside its entries."""
    if not isinstance(node, (tuple, list, dict, UserDict)):
        return {}
    found = attributes(node)
    if isinstance(node, UserDict):
        found.pop("data", None)
    mirrored = set(node) if isinstance(node, dict) else ()
    return {name: value for name, value in found.items() if name not in mirrored}


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    # In the order declared, since the first tensor of a batch defines its rows.
    order = {name: index for index, name in enumerate(getattr(cls, "__dataclass_fields__", ()))}
    slots = [
        (name, slot)
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, MemberDescriptorType)
    ]
    return dict(sorted(slots, key=lambda item: order.get(item[0], len(order))))


def with_attributes(node: Any, values: dict[str, Any]) -> Any:
    """Set attributes past any `__setattr__`, and return `node`."""
    cls: type = type(node)
    slots = _slots(cls)
    for name, value in values.items():
        if name in slots:
            slots[name].__set__(node, value)
        else:
            vars(node)[name] = value
    return node


def _dict_like(node: dict[Any, Any], entries: dict[Any, Any]) -> Any:
    base: Any = OrderedDict if isinstance(node, OrderedDict) else dict
    new = base.__new__(type(node))
    for key, value in entries.items():
        base.__setitem__(new, key, value)
    if isinstance(node, defaultdict):
        new.default_factory = node.default_factory
    if getattr(node, "__dict__", None) is node:  # the idiom for a dict with attribute access
        new.__dict__ = new
        return new
    # ModelOutput and its like keep each entry a second time, as an attribute.
    mirrored = {
        name: entries[name] if name in entries and dict.get(node, name) is value else value
        for name, value in attributes(node).items()
    }
    return with_attributes(new, mirrored)


def _changed(before: dict[Any, Any], after: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in after.items() if key not in before or before[key] is not value}
