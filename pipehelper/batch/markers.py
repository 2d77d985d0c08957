"""Markers that say how a part of a batch is cut, where its shape cannot."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from pipehelper._numbers import whole_number

MAX_CHUNKS = 65_536
"""The most chunks that a batch is cut into."""


class Marker:
    """A wrapper that is removed when the batch is cut. To the walk it is a leaf."""

    __slots__ = ()


class Whole(Marker):
    """Give `value` to every chunk as it is: the same object, uncut.

    Use it for a tensor whose first dimension is not the batch's, such as a causal mask of shape `[T, T]`.

    Args:
        value: Anything.
    """

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"Whole({self.value!r})"


class Along(Marker):
    """Cut `value` along `dim`, such as position ids of shape `[3, rows, T]` along 1.

    Args:
        value: A tensor, or a nesting of tensors that all have their rows there.
        dim: The dimension that holds the rows. It may be negative.
    """

    __slots__ = ("dim", "value")

    def __init__(self, value: Any, dim: int) -> None:
        self.value = value
        self.dim = whole_number("dim", dim)

    def __repr__(self) -> str:
        return f"Along({self.value!r}, {self.dim})"


class PerRow(Marker):
    """Cut a list by its items, each of which belongs to one row, whatever their shapes suggest.

    Args:
        items: A list or a tuple with one item for each row.
    """

    __slots__ = ("items",)

    def __init__(self, items: list[Any] | tuple[Any, ...]) -> None:
        if not isinstance(items, list) and type(items) is not tuple:
            raise TypeError(
                f"PerRow takes a list or a tuple with one item for each row, not a {type(items).__name__}."
            )
        self.items = items

    def __repr__(self) -> str:
        return f"PerRow({self.items!r})"


class Chunks(Marker):
    """A batch, or a part of one, that is already cut. The pieces may differ in shape.

    It fixes the number of chunks. Tensors beside it are cut to match its rows.

    Args:
        pieces: One item for each chunk.
    """

    __slots__ = ("pieces",)

    def __init__(self, pieces: Iterable[Any]) -> None:
        if isinstance(pieces, (Tensor, Mapping, str, bytes)) or not isinstance(pieces, Iterable):
            raise TypeError(
                f"Chunks takes a list with one item for each chunk, not a {type(pieces).__name__}."
            )
        # Bounded, since the iterable may be endless.
        self.pieces = [piece for _, piece in zip(range(MAX_CHUNKS + 1), pieces, strict=False)]
        if not self.pieces:
            raise ValueError("Chunks([]) is an empty batch. Give it at least one piece.")
        check_chunk_count(len(self.pieces))

    def __repr__(self) -> str:
        return f"Chunks({self.pieces!r})"


def check_chunk_count(count: int) -> None:
    """Refuse more than `MAX_CHUNKS` chunks."""
    if count > MAX_CHUNKS:
        raise ValueError(f"A batch is cut into at most {MAX_CHUNKS} chunks, not {count}. Use larger chunks.")
