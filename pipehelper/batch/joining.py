"""Join the outputs of chunks into the output of the whole batch."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pipehelper.batch.containers import Attribute, Kind, extras, is_cache, kind_of, with_attributes
from pipehelper.batch.rows import holds_rows, is_per_row
from pipehelper.batch.tree import MAX_DEPTH, Path, describe, leaves, too_deep


def join(
    outputs: Sequence[Any],
    rows: Sequence[int],
    *,
    dim: int = 0,
    weights: Sequence[float] | None = None,
    losses: Container[Path] = (),
) -> Any:
    """Join what a model returned for each chunk. Gradients flow, and each leaf keeps its device.

    Args:
        outputs: One output for each chunk. A single output is returned as it is.
        rows: The rows of each chunk.
        dim: Where to look for the rows first.
        weights: What each chunk's loss is a mean over; by default its rows.
        losses: Where they have losses, besides those that a name or the first place gives away.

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
    return _OutputJoiner(rows, dim, weights, losses).join(outputs)


class Joiner:
    """Joins structures and plain values. Subclasses say what becomes of tensors."""

    root: str
    remedy: str

    @property
    def rows(self) -> list[int]:
        """The rows of each chunk."""
        raise NotImplementedError

    def tensors(self, parts: Sequence[Tensor], path: Path) -> Tensor:
        raise NotImplementedError

    def join(self, parts: Sequence[Any], path: Path = ()) -> Any:
        """Join what the chunks hold at `path`."""
        first = parts[0]
        cls: type = type(first)
        kind = kind_of(cls, True)
        if kind is None:
            return self.tensors(parts, path) if isinstance(first, Tensor) else self.values(parts, path)
        if len(path) >= MAX_DEPTH:
            raise too_deep()
        if cls is dict and (joined := self._dicts(parts, path)) is not None:
            return joined
        self.require(cls, parts, path)
        if cls is PackedSequence:
            raise TypeError(self.cannot(path, "it is a PackedSequence, whose rows are interleaved"))
        if isinstance(first, (list, tuple)) and self._has_value_per_row(parts):
            return kind.build(first, list(chain.from_iterable(parts)))
        values: list[Any] = []
        for key, column in self._columns(kind, parts, path):
            if type(column[0]) is Tensor:
                values.append(self.tensors(column, (*path, key)))
            elif key == "batch_size" and is_cache(cls) and list(column) == self.rows:
                values.append(sum(column))  # a static cache notes its rows
            else:
                values.append(self.join(column, (*path, key)))
        if cls in (tuple, list) or not extras(first):
            return kind.build(first, values)
        beside = [{Attribute(name): value for name, value in extras(part).items()} for part in parts]
        joined = {str(name): value for name, value in self.join(beside, path).items()}
        return with_attributes(kind.build(first, values), joined)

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
            reason = f"its shapes {_listed(shapes)} do not line up along dimension {dim}"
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

    def _has_value_per_row(self, parts: Sequence[Any]) -> bool:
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
        for other in entries:
            if odd := other.keys() ^ entries[0].keys():
                raise ValueError(
                    self.cannot(path, f"only some chunks have {', '.join(sorted(map(repr, odd)))}")
                )
        return [(key, [other[key] for other in entries]) for key in entries[0]]


class _OutputJoiner(Joiner):
    """Finds the rows of each tensor from its shapes, and averages losses."""

    root = "output"
    remedy = (
        "Return tensors with their rows first, or use a single chunk. To work on each chunk's own output, "
        "use forward_backward and return what you need from compute_loss."
    )

    def __init__(
        self, rows: Sequence[int], dim: int, weights: Sequence[float], losses: Container[Path]
    ) -> None:
        self._losses = losses
        self._rows, self._total, self.dim = list(rows), sum(rows), dim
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
        if not any(shapes) and first.is_floating_point() and (_is_loss(path) or path in self._losses):
            wide = torch.promote_types(first.dtype, torch.float32)
            return self._loss([part.to(first.device, wide) for part in parts]).to(first.dtype)
        dims = self._other_dims(shapes)
        if all_equal(parts):
            if not dims or not first.numel() or all(part.is_set_to(first) for part in parts):
                return first
            reason = f"it is equal in all chunks, yet its shape {list(first.shape)} could hold their rows"
        elif len(dims) == 1:
            return self.cat(parts, dims[0], path)
        elif not any(shapes):
            reason = "it is a scalar that differs between chunks (a loss is averaged if named so, or first)"
        else:
            which = "more than one dimension" if dims else "no dimension"
            reason = f"{which} of its shapes {_listed(shapes)} follows the chunks' rows {_listed(self.rows)}"
        raise ValueError(self.cannot(path, reason))

    def values(self, parts: Sequence[Any], path: Path) -> Any:
        if all(isinstance(part, float) for part in parts) and _is_named_loss(path):
            return self._loss(parts)
        return super().values(parts, path)

    def _other_dims(self, shapes: list[torch.Size]) -> list[int]:
        """The dimensions that could hold the rows, given that the expected one does not."""
        ndim = len(shapes[0])
        if not ndim or any(len(shape) != ndim for shape in shapes):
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


def all_equal(parts: Sequence[Tensor]) -> bool:
    """Whether the tensors have the same shape and values."""
    first = parts[0]
    if any(part.shape != first.shape or part.dtype != first.dtype for part in parts):
        return False
    others = (part.to(first.device) for part in parts if part is not first)
    return all(bool(((other == first) | (other.isnan() & first.isnan())).all()) for other in others)


def _is_named_loss(path: Path) -> bool:
    return any(isinstance(key, str) and "loss" in key.lower() for key in path)


def _is_loss(path: Path) -> bool:
    return path in ((), (0,)) or _is_named_loss(path)


def _differ_beside(shapes: list[torch.Size], dim: int) -> bool:
    return len({(shape[:dim], shape[dim:][1:]) for shape in shapes}) > 1


def _listed(items: Sequence[Any]) -> str:
    shown = [str(list(item) if isinstance(item, torch.Size) else item) for item in items[:4]]
    return "(" + ", ".join(shown + ["..."] * (len(items) > 4)) + ")"
