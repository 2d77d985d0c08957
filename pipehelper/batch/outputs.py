"""Join the outputs of chunks into the output of the whole batch."""

from __future__ import annotations

import math
import operator
from collections.abc import Container, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from pipehelper.batch.containers import LIST, Kind, is_cache
from pipehelper.batch.cutting import Cut
from pipehelper.batch.doubts import OnDoubt, warn_each_time
from pipehelper.batch.joining import Joiner, all_equal, listed
from pipehelper.batch.lists import are_alike, are_layers, are_mappings, have_rows
from pipehelper.batch.rows import holds_rows
from pipehelper.batch.tree import Path, describe, leaves, tensors


def join(
    outputs: Sequence[Any],
    rows: Sequence[int],
    *,
    dim: int = 0,
    weights: Sequence[float] | None = None,
    losses: Container[Path] = (),
    batch: Cut | None = None,
    on_doubt: OnDoubt = warn_each_time,
) -> Any:
    """Join what a model returned for each chunk. Gradients flow, and each leaf keeps its device.

    Args:
        outputs: One output for each chunk. A single output is returned as it is.
        rows: The rows of each chunk.
        dim: Where to look for the rows first.
        weights: What each chunk's loss is a mean over; by default its rows.
        losses: Where they have losses, besides those that a name or the first place gives away.
        batch: The chunks that the model was given, which help to tell what a list's items are.
        on_doubt: Is told of each list whose shapes leave open how to join it.

    Raises:
        ValueError: The outputs differ in structure, or a leaf's shapes and values do not say how to join it.
        TypeError: They hold an object that cannot be joined.
    """
    weights = rows if weights is None else weights
    if not outputs or not len(outputs) == len(rows) == len(weights):
        raise ValueError(
            f"Cannot join {len(outputs)} outputs with {len(rows)} row counts and {len(weights)} weights."
        )
    if len(outputs) == 1:
        return outputs[0]
    return _OutputJoiner(rows, dim, weights, losses, batch, on_doubt).join(outputs)


class _OutputJoiner(Joiner):
    """Finds the rows of each tensor from its shapes, and averages losses."""

    root = "output"
    remedy = (
        "Return tensors with their rows first, or use a single chunk. To work on each chunk's own output, "
        "use forward_backward and return what you need from compute_loss."
    )

    def __init__(
        self,
        rows: Sequence[int],
        dim: int,
        weights: Sequence[float],
        losses: Container[Path],
        batch: Cut | None = None,
        on_doubt: OnDoubt = warn_each_time,
    ) -> None:
        self._losses, self._batch, self._on_doubt = losses, batch, on_doubt
        self._rows, self._total, self.dim = list(rows), sum(rows), dim
        ragged = () if batch is None else batch.ragged.values()
        self.allows_gaps = any(0 in lengths for lengths in ragged)
        # Outputs may go by these too: the nodes or the images of each chunk that has any.
        self._items = [[length for length in lengths if length] for lengths in ragged]
        self.weights = [float(weight) for weight in weights]
        if not all(0 <= weight < math.inf for weight in self.weights):
            raise ValueError(f"The chunks' weights must be finite and not negative, but are {self.weights}.")
        if not any(self.weights):  # nothing was scored: report what the model does, as for the whole batch
            self.weights = [float(count) for count in rows]

    @property
    def rows(self) -> list[int]:
        return self._rows

    def tensors(self, parts: Any, path: Path) -> Tensor:
        first, dim = parts[0], self.dim
        if first is parts[-1] and first.ndim and all(part is first for part in parts):
            return first  # a parameter or a buffer, whatever its shape suggests
        try:  # The usual case. Reading every chunk's shape first would cost as much as joining small tensors.
            if (
                first.shape[dim] == self._rows[0]
                and (joined := torch.cat(parts, dim)).shape[dim] == self._total
            ):
                return joined
        except (RuntimeError, IndexError, TypeError):
            pass
        self.require(Tensor, parts, path)
        shapes = [part.shape for part in parts]
        if all(len(shape) > dim for shape in shapes) and [shape[dim] for shape in shapes] == self.rows:
            return self.cat(parts, dim, path)
        is_loss = first.is_floating_point() and (_is_loss(path) or path in self._losses)
        if is_loss and not any(shapes) and len(parts) == len(self.rows):
            wide = torch.promote_types(first.dtype, torch.float32)
            return self._loss([part.to(first.device, wide) for part in parts]).to(first.dtype)
        lengths = [shape[0] if shape else 0 for shape in shapes]
        if lengths in self._items:
            return self.cat(parts, 0, path)
        dims = self._other_dims(shapes)
        if all_equal(parts):
            if not dims or not first.numel() or all(part.is_set_to(first) for part in parts):
                return first
            reason = f"it is equal in all chunks, yet its shape {list(first.shape)} could hold their rows"
        elif len(dims) == 1:
            return self.cat(parts, dims[0], path)
        elif not dims and any(_in_proportion(lengths, items) for items in self._items):
            return self.cat(parts, 0, path)
        elif not any(shapes):
            reason = "it is a scalar that differs between chunks (a loss is averaged if named so, or first)"
        else:
            which = "more than one dimension" if dims else "no dimension"
            reason = f"{which} of its shapes {listed(shapes)} follows the chunks' rows {listed(self.rows)}"
        raise ValueError(self.cannot(path, reason))

    def values(self, parts: Sequence[Any], path: Path) -> Any:
        if all(isinstance(part, float) for part in parts) and _is_named_loss(path):
            return self._loss(parts)
        return super().values(parts, path)

    def _has_value_per_row(self, parts: Sequence[Any], path: Path) -> bool:
        if path and self._has_value_per_item(parts):
            return True
        if not self._follow_rows(parts):
            return False
        if len(set(self.rows)) > 1 or super()._has_value_per_row(parts, path):
            return True
        if not _may_be_rows(parts):
            return False
        held = tensors(parts)
        came_in_lists = self._batch is not None and bool(self._batch.lists)
        if came_in_lists and (are_mappings(parts[0]) or not have_rows(held, self.rows[0])):
            return True
        # What belongs to a layer has the same first size in every chunk, and is never missing in some.
        return not held or len(set(map(_first_sizes, parts))) > 1

    def _containers(self, kind: Kind, parts: Sequence[Any], path: Path) -> Any:
        if kind is not LIST or not self._follow_rows(parts) or not _may_be_rows(parts):
            return super()._containers(kind, parts, path)
        held, rows = tensors(parts[0]), self.rows[0]
        inputs = tensors(self._batch.chunks[0]) if self._batch is not None else []
        if are_layers(held, rows, inputs) or all(map(operator.is_, held, tensors(parts[-1]))):
            return super()._containers(kind, parts, path)
        try:
            joined = super()._containers(kind, parts, path)
            outcome = "Its items are joined one by one, which is wrong if each belongs to one row"
        except (TypeError, ValueError):
            if have_rows(held, rows):
                raise
            joined = kind.build(parts[0], list(chain.from_iterable(parts)))
            outcome = "The lists are concatenated, which is wrong unless each item belongs to one row"
        name = describe(path, self.root)
        self._on_doubt(
            ("list", name),
            f"Each chunk's {name} has as many items as the chunk has rows. {outcome}. To settle it, stack "
            "the rows in tensors, return a tuple where the items are not rows, or use unequal chunks.",
        )
        return joined

    def _has_value_per_item(self, parts: Sequence[Any]) -> bool:
        """Whether these hold a tensor for each image, say, and not one for each layer of all images."""
        lengths, held = list(map(len, parts)), list(chain.from_iterable(parts))
        if lengths not in self._items or not all(isinstance(x, Tensor) and x.ndim for x in held):
            return False
        if len(set(lengths)) > 1:
            return True
        columns = (list(map(len, column)) for column in zip(*parts, strict=True))
        return are_alike(held) and any(sizes not in [self.rows, *self._items] for sizes in columns)

    def _follow_rows(self, parts: Sequence[Any]) -> bool:
        return len(parts[0]) == self._rows[0] and list(map(len, parts)) == self._rows

    def _other_dims(self, shapes: list[torch.Size]) -> list[int]:
        """The dimensions that could hold the rows, given that the expected one does not."""
        ndim = len(shapes[0])
        if not ndim or len(shapes) != len(self.rows) or any(len(shape) != ndim for shape in shapes):
            return []
        dims = [dim for dim in range(ndim) if [shape[dim] for shape in shapes] == self.rows]
        # Tokens flattened row by row. Had time come first, the chunks' tokens would interleave.
        per_row = shapes[0][0] // self.rows[0]
        flattened = self.dim == 0 and [shape[0] for shape in shapes] == [per_row * n for n in self.rows]
        return [0] if flattened and (ndim == 2 or not dims) else dims

    def _loss(self, parts: Sequence[Any]) -> Any:
        total = sum(self.weights)
        # A chunk with nothing to score has a loss of NaN, which a weight of 0 would not remove.
        return sum(
            part * (weight / total) for part, weight in zip(parts, self.weights, strict=True) if weight
        )


def _may_be_rows(parts: Sequence[Any]) -> bool:
    """Whether these are lists of like items with data in them. A cache belongs to a layer."""
    if not isinstance(parts[0], list) or not are_alike(list(chain.from_iterable(parts))):
        return False
    found = leaves(parts)
    has_data = any(isinstance(leaf, Tensor) or holds_rows(leaf) for leaf in found)
    return has_data and not any(is_cache(type(leaf)) for leaf in found)


def _in_proportion(one: Sequence[int], other: Sequence[int]) -> bool:
    is_alike = len(one) == len(other) and all(one)
    return is_alike and all(a * other[0] == b * one[0] for a, b in zip(one, other, strict=True))


def _first_sizes(items: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(None if item is None else tuple(x.shape[:1] for x in tensors(item)) for item in items)


def _is_named_loss(path: Path) -> bool:
    return any(isinstance(key, str) and "loss" in key.lower() for key in path)


def _is_loss(path: Path) -> bool:
    return path in ((), (0,)) or _is_named_loss(path)
