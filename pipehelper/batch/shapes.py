"""How the chunks of a batch differ in shape."""

from __future__ import annotations

from collections.abc import Sequence
from operator import truediv
from typing import Any

from pipehelper.batch.tree import tensors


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

    Any input may be the one that takes the memory, so a chunk is as large as its relatively largest. Vectors,
    such as each row's class, do not count.
    """
    table = [[tensor.numel() for tensor in tensors(chunk) if tensor.dim() > 1] for chunk in chunks]
    if len(set(map(len, table))) > 1:
        return [1.0] * len(chunks)
    largest = [max(1, *column) for column in zip(*table, strict=True)]
    return [max(map(truediv, row, largest), default=1.0) for row in table]
