"""What shapes say about the chunks of a batch, and what they leave open."""

from __future__ import annotations

from collections.abc import Sequence
from operator import truediv
from typing import Any

from torch import Tensor

from pipehelper.batch.tree import Path, named_leaves, tensors


def varying_dims(chunks: Sequence[Any]) -> frozenset[tuple[int, int]]:
    """The (tensor, dim) pairs in which the chunks differ."""
    shapes = {tuple(tensor.shape for tensor in tensors(chunk)) for chunk in chunks}
    return frozenset(
        (tensor, dim)
        for tensor, variants in enumerate(zip(*shapes, strict=False))
        for dim, sizes in enumerate(zip(*variants, strict=False))
        if len(set(sizes)) > 1
    )


def relative_sizes(chunks: Sequence[Any]) -> list[float]:
    """Each chunk's size, where the largest is 1.

    Any input may be the one that takes the memory, so a chunk is as large as its relatively largest.
    """
    table = [_bulk(tensors(chunk)) for chunk in chunks]
    if len(set(map(len, table))) > 1:
        return [1.0] * len(chunks)
    largest = [max(1, *column) for column in zip(*table, strict=True)]
    return [max(map(truediv, row, largest), default=1.0) for row in table]


def _bulk(inputs: Sequence[Tensor]) -> list[int]:
    """Their sizes, but for scalars, and for vectors that only have a number for each row of another."""
    rows = {len(tensor) for tensor in inputs if tensor.dim() > 1}
    return [x.numel() for x in inputs if x.dim() > 1 or (x.dim() == 1 and len(x) not in rows)]


def rows_in_doubt(tree: Any, rows: int, trusted: Sequence[Tensor]) -> tuple[Path, Tensor] | None:
    """A tensor whose rows may be in dimension 1, as in `[3, rows, T]` positions or a recurrent state.

    That size is no news if it is also the second of a `trusted` tensor. Nor is one channel of an image.
    """
    if any(tensor.shape[1:2] == (rows,) for tensor in trusted):
        return None
    for path, leaf in named_leaves(tree):
        is_stack = isinstance(leaf, Tensor) and (leaf.dim() == 3 or (leaf.dim() > 3 and rows > 1))
        if is_stack and leaf.shape[:2] == (rows, rows):
            return path, leaf
    return None
