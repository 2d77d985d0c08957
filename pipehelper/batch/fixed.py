"""Split by a fixed number of rows and join along a stated dimension, as `PipelineHelper` does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pipehelper._numbers import whole_number
from pipehelper.batch.cutting import Cutter
from pipehelper.batch.joining import Joiner, all_equal
from pipehelper.batch.markers import Chunks, check_chunk_count
from pipehelper.batch.rows import Source, sources
from pipehelper.batch.tree import Path, describe, named_leaves


def rows_source(item: Any, dim: int) -> Source | None:
    """The first tensor that does not merely broadcast along `dim`, else the first that does."""
    first = None
    for source in sources(item, whole_number("dim", dim)):
        if isinstance(source.value, Chunks):
            raise TypeError(
                f"{describe(source.path, 'batch')} is already in Chunks. Use its pieces as they are."
            )
        if source.rows != 1:
            return source
        first = first or source
    if first is None:
        for path, leaf in named_leaves(item):
            if isinstance(leaf, Tensor) and leaf.ndim:
                raise IndexError(
                    f"{describe(path, 'batch')} of shape {list(leaf.shape)} has no dimension {dim}."
                )
    return first


def split(item: Any, main: Source | None, size: int, dim: int) -> list[Any]:
    """Cut `item` into chunks of `size` rows, of which the last may be short."""
    if main is None or not main.rows:
        return _Splitter([0], main).cut(item, dim)
    full, rest = divmod(main.rows, size)
    check_chunk_count(full + bool(rest))
    return _Splitter([size] * full + [rest] * bool(rest), main).cut(item, dim)


def concatenate(items: Sequence[Any], dim: int) -> Any:
    """Undo `split`."""
    return _Concatenator(items, dim).join(items)


class _Splitter(Cutter):
    def cut(self, node: Any, dim: int = 0, path: Path = (), depth: int = 0) -> list[Any]:
        for key, value in node.items() if isinstance(node, dict) else ():
            if type(value) is not Tensor and isinstance(value, (dict, tuple)) and not value:
                raise ValueError(
                    f"{describe((*path, key), 'batch')} is an empty {type(value).__name__} inside a dict, "
                    "which split does not accept. Leave the key out, or set it to None."
                )
        return super().cut(node, dim, path, depth)


class _Concatenator(Joiner):
    """Concatenates every tensor, other than those that `split` gave to all chunks."""

    root = "chunks[i]"
    remedy = "Give every chunk the same structure, with tensors that differ only along that dimension."

    def __init__(self, items: Sequence[Any], dim: int) -> None:
        self.dim, self._items = dim, items

    def tensors(self, parts: Any, path: Path) -> Tensor:
        first, dim = parts[0], self.dim
        size = None
        try:
            if (size := first.shape[dim]) != 1 and first is not parts[-1]:
                return torch.cat(parts, dim)
        except (RuntimeError, IndexError, TypeError):
            pass  # explained below, or mended if the chunks are on different devices
        self.require(Tensor, parts, path)
        if not first.ndim:
            if not all_equal(parts):
                reason = "it is a scalar that differs between chunks (unsqueeze it to collect the values)"
                raise ValueError(self.cannot(path, reason))
            return first
        return first if len(parts) == 1 or self._was_shared(parts, size) else self.cat(parts, dim, path)

    def _was_shared(self, parts: Sequence[Tensor], size: int | None) -> bool:
        rows = self.rows
        if not rows:  # with nothing else to go by, the caller means a concatenation
            return False
        if all(part is parts[0] for part in parts):
            return size == 1 or rows != [size] * len(parts)
        # A broadcast tensor, of which each chunk got a copy on its way through the devices.
        return size == 1 and max(rows) > 1 and all_equal(parts)

    @cached_property
    def rows(self) -> list[int]:
        """The rows of each chunk, read from the first tensor that is each chunk's own and not a broadcast."""
        ones: list[int] = []
        first, *others = [dict(named_leaves(item, caches=True)) for item in self._items]
        for path, leaf in first.items():
            parts: list[Any] = [leaf, *(other.get(path) for other in others)]
            if all(isinstance(part, Tensor) and -part.ndim <= self.dim < part.ndim for part in parts):
                sizes = [part.shape[self.dim] for part in parts]
                if all(part is leaf for part in parts):
                    continue
                if set(sizes) != {1}:
                    return sizes
                ones = sizes
        return ones
