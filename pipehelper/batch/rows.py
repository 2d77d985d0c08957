"""Which parts of a batch have rows, and where."""

from __future__ import annotations

import inspect
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn

from pipehelper._numbers import whole_number
from pipehelper.batch.containers import attributes, is_cache, kind_of, recipe_of
from pipehelper.batch.custom import as_custom
from pipehelper.batch.markers import Along, Chunks, Marker, PerRow, check_chunk_count
from pipehelper.batch.tree import (
    MAX_DEPTH,
    SCALARS,
    Path,
    describe,
    is_opaque,
    leaves,
    named_leaves,
    too_deep,
)

_MOST_ATTRIBUTES = 128


class Source(NamedTuple):
    """A tensor, a list or a `Custom` that could define the rows of a batch, or a `Chunks` marker."""

    path: Path
    value: Any
    dim: int

    @property
    def rows(self) -> int:
        return int(self.value.size(self.dim)) if isinstance(self.value, Tensor) else len(self.value)

    @property
    def is_list(self) -> bool:
        return isinstance(self.value, (list, tuple))


def sources(batch: Any, dim: int = 0, prefix: Path = (), depth: int = 0) -> Iterator[Source]:
    """The tensors and registered objects with rows, the lists in `PerRow`, and the `Chunks`, in order."""
    if depth + len(prefix) > MAX_DEPTH:
        raise too_deep()
    for path, leaf in named_leaves(batch, registered=False):
        if isinstance(leaf, Tensor):
            if -leaf.ndim <= dim < leaf.ndim:
                yield Source(prefix + path, leaf, dim % leaf.ndim)
        elif isinstance(leaf, Along):
            yield from sources(leaf.value, leaf.dim, prefix + path, depth + 1)
        elif isinstance(leaf, Chunks):
            yield Source(prefix + path, leaf, dim)
        elif isinstance(leaf, PerRow):
            yield Source(prefix + path, leaf.items, 0)
        elif (custom := as_custom(leaf)) is not None and custom.sizes is not None:
            yield Source(prefix + path, custom, 0)


def main_source(found: Sequence[Source], main_input: str | None) -> Source | None:
    """The outermost source that is named `main_input`, else the first."""
    named = [source for source in found if main_input in source.path] if main_input else []
    if named:
        return min(named, key=lambda source: source.path.index(main_input))
    return found[0] if found else None


def even_rows(total: int, most: int) -> list[int]:
    """The rows of at most `most` chunks, which differ by at most one."""
    count = min(total, whole_number("chunks", most, least=1))
    check_chunk_count(count)
    size, longer = divmod(total, count)
    return [size + 1] * longer + [size] * (count - longer)


def balanced_rows(sizes: Sequence[float], most: int) -> list[int]:
    """The rows of at most `most` chunks, none empty, whose `sizes` have about equal sums."""
    rows = even_rows(len(sizes), most)
    if len(set(sizes)) == 1:
        return rows
    running, bounds = list(accumulate(sizes, initial=0.0)), [0]
    for left in range(len(rows), 1, -1):
        # Each aims at an equal share of what remains, so one large row does not starve the chunks after it.
        aim = running[bounds[-1]] + (running[-1] - running[bounds[-1]]) / left
        stop = bisect_left(running, aim, bounds[-1] + 1, len(sizes) - left + 1)
        bounds.append(stop - (stop > bounds[-1] + 1 and aim - running[stop - 1] < running[stop] - aim))
    return [stop - start for start, stop in pairwise([*bounds, len(sizes)])]


def name_of(path: Path, call: bool) -> str:
    """How a message spells a part of a batch, or of the `(args, kwargs)` of a call."""
    if call and path:
        return describe(path[1:], "kwargs" if path[0] else "args")
    return describe(path, "batch")


def refuse_no_rows(main: Source, call: bool) -> None:
    if not main.rows:
        size = f"shape {list(main.value.shape)}" if isinstance(main.value, Tensor) else "no items"
        raise ValueError(
            f"The batch is empty: {name_of(main.path, call)} has {size}. Skip batches that have no rows."
        )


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
        if isinstance(node, Marker) or is_cache(cls) or recipe_of(cls) is not None:
            return True
        if hasattr(cls, "__array__"):  # tensors and NumPy's arrays
            if getattr(node, "ndim", 1):
                return True
        elif (kind := kind_of(cls)) is not None:
            pending.extend(kind.values(node))
        elif isinstance(node, (set, frozenset, deque)):
            pending.extend(node)
        elif not is_opaque(node) or _is_callable_record(node):
            pending.extend(attributes(node).values())
    return False


def may_be_data(function: Any, rows: int) -> bool:
    """Whether a callable object keeps a tensor with the batch's rows, or keeps one and takes no input.

    Only its nearest attributes are read, since a tokenizer has a whole vocabulary among them.
    """
    if _is_code(function):
        return False
    call = getattr(type(function).__call__, "__code__", None)
    takes_nothing = call is not None and call.co_argcount == 1 and not call.co_flags & inspect.CO_VARKEYWORDS
    found = list(attributes(function).values())
    for node in islice(found, _MOST_ATTRIBUTES):
        cls: type = type(node)
        if cls in SCALARS or isinstance(node, nn.Parameter):
            continue
        if isinstance(node, Tensor):
            if node.ndim and (takes_nothing or len(node) == rows):
                return True
        elif (kind := kind_of(cls)) is not None:
            found.extend(islice(kind.values(node), _MOST_ATTRIBUTES))
        elif not is_opaque(node):
            found.extend(attributes(node).values())
    return False


def _is_code(node: Any) -> bool:
    return not callable(node) or isinstance(node, (type, nn.Module, partial)) or inspect.isroutine(node)


def _is_callable_record(node: Any) -> bool:
    """Whether it is read like a mapping, or its call only lists its contents, as a graph's does."""
    if _is_code(node):
        return False
    cls = type(node)
    if hasattr(cls, "keys") and hasattr(cls, "__getitem__"):
        return True
    return inspect.isgeneratorfunction(cls.__call__) and cls.__call__.__code__.co_argcount == 1
