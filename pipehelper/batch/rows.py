"""Which parts of a batch have rows, and where."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pipehelper.batch.containers import attributes, is_cache, kind_of
from pipehelper.batch.markers import Along, Chunks, Marker
from pipehelper.batch.tree import MAX_DEPTH, SCALARS, Path, is_opaque, leaves, named_leaves, too_deep


class Source(NamedTuple):
    """A tensor that could define the rows of a batch, or a `Chunks` marker."""

    path: Path
    value: Any
    dim: int

    @property
    def rows(self) -> int:
        return int(self.value.size(self.dim))


def sources(batch: Any, dim: int = 0, prefix: Path = (), depth: int = 0) -> Iterator[Source]:
    """The tensors that have a dimension to cut, and the `Chunks` markers, in order."""
    if depth + len(prefix) > MAX_DEPTH:
        raise too_deep()
    for path, leaf in named_leaves(batch):
        if isinstance(leaf, Tensor):
            if -leaf.ndim <= dim < leaf.ndim:
                yield Source(prefix + path, leaf, dim % leaf.ndim)
        elif isinstance(leaf, Along):
            yield from sources(leaf.value, leaf.dim, prefix + path, depth + 1)
        elif isinstance(leaf, Chunks):
            yield Source(prefix + path, leaf, dim)


def main_source(found: Sequence[Source], main_input: str | None) -> Source | None:
    """The outermost source that is named `main_input`, else the first."""
    named = [source for source in found if main_input in source.path] if main_input else []
    if named:
        return min(named, key=lambda source: source.path.index(main_input))
    return found[0] if found else None


def is_per_row(parts: Sequence[Any]) -> bool:
    """Whether these sequences, given that their lengths fit, hold one plain value for each row.

    Lists qualify, and tuples of strings, which is how a DataLoader collates a column of text. Lists of
    only `None` or empty containers do not: those are states with one place for each layer.
    """
    if isinstance(parts[0], list):
        found = leaves(parts)
        plain = not any(callable(leaf) or holds_rows(leaf) for leaf in found)
        return plain and any(leaf is not None for leaf in found)
    return all(type(part) is tuple and all(isinstance(item, (str, bytes)) for item in part) for part in parts)


def holds_rows(leaf: Any) -> bool:
    """Whether a leaf is, or keeps in its attributes, something that may belong to particular rows.

    A cache counts even while it is empty, since every chunk would fill it. Modules and functions do not.
    """
    pending, seen = [leaf], {}
    while pending:
        node = pending.pop()
        cls: type = type(node)
        if cls in SCALARS or id(node) in seen:
            continue
        seen[id(node)] = node
        if isinstance(node, Marker) or is_cache(cls):
            return True
        if hasattr(cls, "__array__"):  # tensors and NumPy's arrays
            if getattr(node, "ndim", 1):
                return True
        elif (kind := kind_of(cls)) is not None:
            pending.extend(kind.values(node))
        elif isinstance(node, (set, frozenset, deque)):
            pending.extend(node)
        elif not is_opaque(node):
            pending.extend(attributes(node).values())
    return False
