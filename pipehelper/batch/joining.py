"""Join the containers and plain values of chunks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pipehelper.batch.containers import (
    MAPPING,
    Attribute,
    Kind,
    attributes,
    extras,
    is_cache,
    kind_of,
    recipe_of,
    with_attributes,
)
from pipehelper.batch.rows import holds_rows, is_per_row
from pipehelper.batch.tree import MAX_DEPTH, Path, describe, leaves, too_deep


class Joiner:
    """Joins structures and plain values. Subclasses say what becomes of tensors."""

    root: str
    remedy: str
    allows_gaps = False
    """Whether some chunks may lack an output, as one without images lacks their features."""

    @property
    def rows(self) -> list[int]:
        """The rows of each chunk."""
        raise NotImplementedError

    def tensors(self, parts: Sequence[Tensor], path: Path) -> Tensor:
        raise NotImplementedError

    def join(self, parts: Sequence[Any], path: Path = ()) -> Any:
        """Join what the chunks hold at `path`."""
        if self.allows_gaps and len(parts := [x for x in parts if x is not None] or parts) == 1:
            return parts[0]
        first = parts[0]
        cls: type = type(first)
        kind = kind_of(cls, True)
        if kind is None:
            return self.tensors(parts, path) if isinstance(first, Tensor) else self.values(parts, path)
        if len(path) >= MAX_DEPTH:
            raise too_deep()
        if cls is dict and not self.allows_gaps and (joined := self._dicts(parts, path)) is not None:
            return joined
        self.require(cls, parts, path)
        if (recipe := recipe_of(cls)) is not None:
            return self.values(parts, path) if recipe.join is None else self.joined_by(recipe.join, parts)
        if cls is PackedSequence:
            raise TypeError(self.cannot(path, "it is a PackedSequence, whose rows are interleaved"))
        if isinstance(first, (list, tuple)) and self._has_value_per_row(parts, path):
            return kind.build(first, list(chain.from_iterable(parts)))
        return self._containers(kind, parts, path)

    def joined_by(self, join: Callable[[list[Any]], Any], parts: Sequence[Any]) -> Any:
        """Join instances of a registered type."""
        return join(list(parts))

    def _containers(self, kind: Kind, parts: Sequence[Any], path: Path) -> Any:
        """Join what the chunks hold under each key."""
        first = parts[0]
        cls: type = type(first)
        values: dict[Any, Any] = {}
        for key, column in self._columns(kind, parts, path):
            if type(column[0]) is Tensor and not self.allows_gaps:
                values[key] = self.tensors(column, (*path, key))
            elif key == "batch_size" and is_cache(cls) and list(column) == self.rows:
                values[key] = sum(column)  # a static cache notes its rows
            else:
                values[key] = self.join(column, (*path, key))
        whole = (
            MAPPING.with_entries(first, values) if kind is MAPPING else kind.build(first, [*values.values()])
        )
        if cls in (tuple, list) or not (names := extras(whole)):
            return whole
        beside = [
            {Attribute(name): x for name, x in extras(part).items() if name in names or name not in values}
            for part in parts
        ]
        return with_attributes(whole, {str(name): value for name, value in self.join(beside, path).items()})

    def values(self, parts: Sequence[Any], path: Path) -> Any:
        """Join leaves that are not tensors: they must be the same in every chunk."""
        first = parts[0]
        if all(part is first for part in parts):
            return first
        self.require(type(first), parts, path)
        if holds_rows(first) or type(first).__eq__ is object.__eq__:
            raise TypeError(self.cannot(path, f"each chunk has a {type(first).__name__} of its own"))
        for part in parts:
            if part != first and (part == part or first == first):  # NaN is the same as NaN.
                raise ValueError(self.cannot(path, f"it is {first!r} in one chunk and {part!r} in another"))
        return first

    def cat(self, parts: Sequence[Tensor], dim: int, path: Path) -> Tensor:
        """Concatenate on the first chunk's device, or say why the shapes forbid it."""
        shapes = [part.shape for part in parts]
        if not all(-len(shape) <= dim < len(shape) for shape in shapes) or _differ_beside(shapes, dim):
            reason = f"its shapes {listed(shapes)} do not line up along dimension {dim}"
            raise ValueError(self.cannot(path, reason))
        return torch.cat([part.to(parts[0].device) for part in parts], dim)

    def require(self, cls: type, parts: Sequence[Any], path: Path) -> None:
        for part in parts:
            if not isinstance(part, cls):
                reason = (
                    f"it is a {type(parts[0]).__name__} in one chunk and a {type(part).__name__} in another"
                )
                raise ValueError(self.cannot(path, reason))

    def cannot(self, path: Path, reason: str) -> str:
        return f"Cannot join {describe(path, self.root)}: {reason}. {self.remedy}"

    def _has_value_per_row(self, parts: Sequence[Any], path: Path) -> bool:
        if not parts[0] or isinstance(parts[0][0], Tensor) or [len(part) for part in parts] != self.rows:
            return False
        if isinstance(parts[0], list) and len(set(self.rows)) > 1:  # lengths that follow the rows settle it
            return not any(map(holds_rows, leaves(parts)))
        return is_per_row(parts)

    def _dicts(self, parts: Sequence[Any], path: Path) -> dict[Any, Any] | None:
        """Join plain dicts that have the same keys, the usual case, in few steps. Else return `None`."""
        keys = list(parts[0])
        for part in parts:
            if type(part) is not dict or len(part) != len(keys):
                return None
        if len(keys) < 2:  # an itemgetter of one key returns no tuple
            return None
        try:
            columns = zip(keys, zip(*map(itemgetter(*keys), parts)))  # noqa: B905
        except KeyError:
            return None
        tensors, join = self.tensors, self.join
        return {
            key: (tensors if type(column[0]) is Tensor else join)(column, path + (key,))  # noqa: RUF005
            for key, column in columns
        }

    def _columns(self, kind: Kind, parts: Sequence[Any], path: Path) -> Iterable[tuple[Any, Sequence[Any]]]:
        """Each key, with what the chunks hold there."""
        if isinstance(parts[0], (list, tuple)):
            if len(lengths := set(map(len, parts))) > 1:
                reason = f"its length is {min(lengths)} in one chunk and {max(lengths)} in another"
                raise ValueError(self.cannot(path, reason))
            return zip(kind.keys(parts[0]), zip(*parts, strict=True), strict=True)
        entries = [dict(kind.items(part)) for part in parts]
        keys = list(dict.fromkeys(chain.from_iterable(entries)))
        if odd := [key for key in keys if not all(key in each for each in entries)]:
            if not (self.allows_gaps and kind is MAPPING):
                reason = f"only some chunks have {', '.join(sorted(map(repr, odd)))}"
                raise ValueError(self.cannot(path, reason))
            # A ModelOutput can be read by position, and its attributes show where each entry belongs.
            places = {name: index for index, name in enumerate(attributes(parts[0]))}
            keys.sort(key=lambda key: places.get(str(key), len(places)))
        return [(key, [each.get(key) for each in entries]) for key in keys]


def all_equal(parts: Sequence[Tensor]) -> bool:
    """Whether the tensors have the same shape and values."""
    first = parts[0]
    if any(part.shape != first.shape or part.dtype != first.dtype for part in parts):
        return False
    others = (part.to(first.device) for part in parts if part is not first)
    return all(bool(((other == first) | (other.isnan() & first.isnan())).all()) for other in others)


def _differ_beside(shapes: list[torch.Size], dim: int) -> bool:
    return len({(shape[:dim], shape[dim:][1:]) for shape in shapes}) > 1


def listed(items: Sequence[Any]) -> str:
    shown = [str(list(item) if isinstance(item, torch.Size) else item) for item in items[:4]]
    return "(" + ", ".join(shown + ["..."] * (len(items) > 4)) + ")"
