"""The one walk over nested batches.

Tuples, lists, mappings, named tuples and dataclasses are containers, and keep their types. So are
registered types, and with `caches=True` objects that have a `reorder_cache` method. Everything else is a
leaf, even `torch.Size`.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipehelper.batch.containers import (
    LIST,
    OBJECT,
    Attribute,
    Kind,
    attributes,
    is_cache,
    kind_of,
    recipe_of,
)

Path = tuple[Hashable, ...]

MAX_DEPTH = 100
"""The deepest nesting accepted. It also stops the walk of a batch that contains itself."""

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})


class Rebuilt(NamedTuple):
    """A mutable container that `map_tensors` copied, with the values of both at that moment."""

    kind: Kind
    original: Any
    copy: Any
    keys: list[Hashable]
    old: list[Any]
    new: list[Any]


def too_deep() -> ValueError:
    """The error for a walk that passed `MAX_DEPTH`."""
    return ValueError(
        f"The batch contains itself, or is nested more than {MAX_DEPTH} levels deep. "
        "Remove the reference that leads back, or flatten it."
    )


def describe(path: Path, root: str = "") -> str:
    """Spell a path as the Python that reaches the leaf, such as `batch['inputs'][0].mask`."""
    return root + "".join(f".{key}" if isinstance(key, Attribute) else f"[{key!r}]" for key in path)


def leaves(tree: Any, *, caches: bool = False) -> list[Any]:
    """Every leaf, depth first."""
    found: list[Any] = []
    _gather((tree,), caches, 0, found)
    return found


def tensors(tree: Any, *, caches: bool = False) -> list[Tensor]:
    """The leaves that are tensors."""
    return [leaf for leaf in leaves(tree, caches=caches) if isinstance(leaf, Tensor)]


def first_device(tree: Any) -> torch.device | None:
    """The device of the first tensor, which is where a call's results go."""
    return next((tensor.device for tensor in tensors(tree)), None)


def _gather(nodes: Iterable[Any], caches: bool, depth: int, found: list[Any]) -> None:
    if depth > MAX_DEPTH:
        raise too_deep()
    for node in nodes:
        cls: type = type(node)
        if cls is Tensor or (kind := kind_of(cls, caches)) is None:
            found.append(node)
        else:
            _gather(kind.values(node), caches, depth + 1, found)


def named_leaves(tree: Any, *, caches: bool = False, registered: bool = True) -> list[tuple[Path, Any]]:
    """Every leaf, depth first, with the keys that lead to it.

    With `registered=False` an instance of a registered type is a leaf, as it is to the rules for cutting.
    """
    found: list[tuple[Path, Any]] = []
    _gather_named(tree, (), caches, registered, found)
    return found


def _gather_named(
    node: Any, path: Path, caches: bool, registered: bool, found: list[tuple[Path, Any]]
) -> None:
    cls: type = type(node)
    if (kind := kind_of(cls, caches)) is None or (not registered and recipe_of(cls) is not None):
        found.append((path, node))
    elif len(path) >= MAX_DEPTH:
        raise too_deep()
    else:
        for key, value in kind.items(node):
            _gather_named(value, (*path, key), caches, registered, found)


def named_sequences(tree: Any) -> list[tuple[Path, Any]]:
    """Every list and plain tuple with the keys that lead to it, each before those that it holds."""
    found: list[tuple[Path, Any]] = []
    _gather_sequences(tree, (), found)
    return found


def _gather_sequences(node: Any, path: Path, found: list[tuple[Path, Any]]) -> None:
    cls: type = type(node)
    if (kind := kind_of(cls)) is None or recipe_of(cls) is not None:
        return
    if len(path) >= MAX_DEPTH:
        raise too_deep()
    if cls is tuple or kind is LIST:
        found.append((path, node))
    for key, value in node.items() if cls is dict else kind.items(node):
        if type(value) is not Tensor and type(value) not in SCALARS:
            _gather_sequences(value, (*path, key), found)


def map_tensors(
    fn: Callable[[Tensor], Any], tree: Any, *, caches: bool = False, rebuilt: list[Rebuilt] | None = None
) -> Any:
    """Replace each tensor by `fn(tensor)`. A container in which nothing changed is returned itself.

    Args:
        fn: Called once for each place that holds a tensor.
        tree: Any nesting. It is not changed.
        caches: Whether to enter key-value caches.
        rebuilt: Receives a record of each mutable container that was copied, for `write_back`.
    """
    return _map(fn, Tensor, tree, caches, rebuilt, {}, 0)


def map_instances(fn: Callable[[Any], Any], target: type, tree: Any) -> Any:
    """Like `map_tensors`, for the leaves that are instances of `target`."""
    return _map(fn, target, tree, False, None, {}, 0)


def _map(
    fn: Callable[[Any], Any],
    target: type,
    node: Any,
    caches: bool,
    rebuilt: list[Rebuilt] | None,
    copies: dict[int, tuple[Any, Any]],
    depth: int,
) -> Any:
    cls: type = type(node)
    if (kind := kind_of(cls, caches)) is None:
        return fn(node) if isinstance(node, target) else node
    if copies and id(node) in copies:  # a container that is passed twice stays one container
        return copies[id(node)][1]
    if depth >= MAX_DEPTH:
        raise too_deep()
    old = node if cls is tuple else list(kind.values(node))
    new = None
    for index, value in enumerate(old):
        if type(value) is target:
            mapped = fn(value)
        elif type(value) in SCALARS:
            continue
        else:
            mapped = _map(fn, target, value, caches, rebuilt, copies, depth + 1)
        if mapped is not value:
            if new is None:
                new = list(old)
            new[index] = mapped
    if new is None:
        return node
    if cls is tuple:
        return tuple(new)
    result = kind.build(node, new)
    copies[id(node)] = node, result  # holding the node keeps its id from being reused
    if rebuilt is not None and kind.is_mutable(node):
        rebuilt.append(Rebuilt(kind, node, result, list(kind.keys(node)), old, new))
    return result


def write_back(rebuilt: Iterable[Rebuilt]) -> None:
    """Repeat on each original container what was done to its copy since `map_tensors` made it.

    Entries that were left alone, or only changed places, remain the original objects.
    """
    for kind, original, duplicate, keys, old, new in rebuilt:
        before = dict(zip(keys, old, strict=True))
        handed_out = dict(zip(keys, new, strict=True))
        origin = {id(mapped): value for mapped, value in zip(new, old, strict=True)}
        after = {
            key: before[key] if key in before and handed_out[key] is value else origin.get(id(value), value)
            for key, value in kind.items(duplicate)
        }
        kind.edit(original, before, after)


def snapshot(tree: Any, replace: Callable[[Tensor], Tensor] | None = None) -> Any:
    """Copy everything that a call could change, other than tensors, so that the call can be replayed.

    Containers, generators of random numbers and plain objects are copied. Tensors, modules, callables and
    whatever cannot be copied are shared. Cycles are allowed. `replace`, if given, supplies a substitute for
    each tensor outside of key-value caches.
    """
    return _snapshot(tree, replace, {}, 0)


def _snapshot(
    node: Any, replace: Callable[[Tensor], Tensor] | None, copies: dict[int, tuple[Any, Any]], depth: int
) -> Any:
    cls: type = type(node)
    if replace is not None and isinstance(node, Tensor):
        return replace(node)
    if cls in SCALARS or depth > MAX_DEPTH or is_opaque(node):
        return node
    if id(node) in copies:
        return copies[id(node)][1]
    kind = kind_of(cls, True)
    if kind is OBJECT and is_cache(cls):
        replace = None
    if kind is not None and (kind is OBJECT or cls in (list, dict)):
        duplicate = kind.build(node, list(kind.values(node)))
    elif kind is not None:
        # Built from finished entries, as it may refuse edits. A cycle through it leads to the original.
        copies[id(node)] = node, node
        values = [_snapshot(value, replace, copies, depth + 1) for value in kind.values(node)]
        try:
            copies[id(node)] = node, kind.build(node, values)
        except TypeError:
            return node
        return copies[id(node)][1]
    elif (duplicate := _shallow_copy(node)) is node:
        return node
    kind = kind or OBJECT
    copies[id(node)] = node, duplicate
    before = dict(kind.items(duplicate))
    after = {key: _snapshot(value, replace, copies, depth + 1) for key, value in before.items()}
    kind.edit(duplicate, before, after)
    return duplicate


def _shallow_copy(node: Any) -> Any:
    has_state = isinstance(node, (set, deque, bytearray, torch.Generator)) or attributes(node)
    if not has_state or hasattr(type(node), "__del__"):  # a copy would close what the original owns
        return node
    try:
        duplicate = copy.copy(node)
    except Exception:  # locks, files and handles each refuse in their own way
        return node
    return node if getattr(duplicate, "__dict__", 0) is getattr(node, "__dict__", 1) else duplicate


def is_opaque(node: Any) -> bool:
    """Whether `node` is a tensor or code, whose attributes are no part of a batch."""
    cls: type = type(node)
    return isinstance(node, (Tensor, ModuleType)) or (
        callable(node) and not (is_cache(cls) or recipe_of(cls))
    )
