"""The parts of a batch that a registered type cuts: its instances, and entries of mappings that it knows."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from functools import cache, partial
from importlib import import_module
from numbers import Integral, Real
from typing import Any

from torch import nn

from pipehelper.batch.containers import RECIPES, Recipe, kind_of, recipe_of
from pipehelper.batch.markers import Marker
from pipehelper.batch.tree import MAX_DEPTH, too_deep

ABSENT: Any = object()
"""In the place of an entry that a chunk does without."""

# Once a library's models are in use, the module that registers its batches is imported too.
_INTEGRATIONS = {"transformers.modeling_utils": "pipehelper.integrations.transformers.batches"}


class Custom(Marker):
    """`value` with a way of its own to be cut. Its length is its number of rows.

    Attributes:
        sizes: The size of each row, or None if it fits any number of rows.
        part: `part(start, stop)` is what a chunk of those rows gets.
        caveat: If there is one, it may be cut only where the check has shown that to be right.
    """

    __slots__ = ("caveat", "part", "sizes", "value")

    def __init__(
        self,
        value: Any,
        sizes: Sequence[float] | None,
        part: Callable[[int, int], Any],
        caveat: str | None = None,
    ) -> None:
        self.value, self.sizes, self.part, self.caveat = value, sizes, part, caveat

    def __len__(self) -> int:
        return len(self.sizes or ())


def as_custom(leaf: Any) -> Custom | None:
    """`leaf` as a `Custom`, if it is one or its type is registered with a way to cut it."""
    if isinstance(leaf, Custom):
        return leaf
    cls: type = type(leaf)
    return None if (recipe := recipe_of(cls)) is None else _custom(leaf, recipe)


def recognized(batch: Any, model: nn.Module | None, *, checked: bool = False) -> Any:
    """`batch` with a `Custom` for each entry that a registered type cuts. If there is none, `batch` itself.

    Args:
        batch: It is not changed.
        model: Whose batch it is. Without one, nothing is recognized.
        checked: Whether the check will compare the chunks with the whole batch.
    """
    if model is None:
        return batch
    for library, integration in _INTEGRATIONS.items():
        if library in sys.modules:
            import_module(integration)
    # Ours come last, so that a user's type can take the place of one.
    classes = sorted(RECIPES, key=lambda cls: getattr(cls, "__module__", None) in _INTEGRATIONS.values())
    recipes = [x for x in map(RECIPES.__getitem__, classes) if x.recognize and (checked or not x.caveat)]
    return _recognized(batch, model, recipes, 0) if recipes else batch


def _recognized(node: Any, model: nn.Module, recipes: Sequence[Recipe], depth: int) -> Any:
    cls: type = type(node)
    if (kind := kind_of(cls)) is None or recipe_of(cls) is not None:
        return node
    if depth >= MAX_DEPTH:
        raise too_deep()
    entries = _entries(node, model, recipes) if isinstance(node, MutableMapping) else {}
    old = dict(kind.items(node))
    new = [
        entries[key] if key in entries else _recognized(old[key], model, recipes, depth + 1) for key in old
    ]
    return node if all(a is b for a, b in zip(old.values(), new, strict=True)) else kind.build(node, new)


def _entries(mapping: Any, model: nn.Module, recipes: Sequence[Recipe]) -> dict[Hashable, Custom]:
    """The entries that are cut by the first type that recognizes `mapping`."""
    for recipe in recipes:
        assert recipe.recognize is not None
        if (found := recipe.recognize(mapping, model)) is not None and (whole := _custom(found, recipe)):
            if not isinstance(own := whole.part(0, len(whole)), Mapping) or own.keys() - mapping.keys():
                raise TypeError(
                    f"The cut= of {type(found).__name__} must return a dict, since it has recognize=. Give "
                    f"it only keys of the mapping that was recognized, which are {list(mapping)}."
                )
            # A marker is the user's own word on how to cut an entry, so it stays.
            keys = [key for key in own if not isinstance(mapping[key], Marker)]
            return {
                key: Custom(mapping[key], whole.sizes, partial(_entry, whole, key), recipe.caveat)
                for key in keys
            }
    return {}


def _entry(whole: Custom, key: Hashable, start: int, stop: int) -> Any:
    return whole.part(start, stop).get(key, ABSENT)


def _custom(value: Any, recipe: Recipe) -> Custom | None:
    if recipe.rows is None or recipe.cut is None:
        return None
    rows = recipe.rows(value)
    rows = rows.tolist() if hasattr(rows, "tolist") else rows
    sizes = [1] * int(rows) if isinstance(rows, Integral) else rows
    is_valid = isinstance(sizes, Sequence) and all(isinstance(x, Real) and not x < 0 for x in sizes)
    if not (is_valid or sizes is None):
        raise ValueError(
            f"The rows= of {type(value).__name__} returned {rows!r:.80}. Return the number of rows, or a "
            "list with the size of each."
        )
    return Custom(value, sizes, cache(partial(recipe.cut, value)))
