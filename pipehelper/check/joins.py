"""Joining outputs by rules that a whole run has shown, and not by what their shapes suggest."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pipehelper.batch import Cut, tensors
from pipehelper.batch.joining import Joiner, all_equal
from pipehelper.batch.tree import Path
from pipehelper.check.outcome import Digest, are_close
from pipehelper.loss.weights import Weights


@dataclass
class Rules:
    """How to join the outputs of one kind of call. A tensor that is not named here must be weighed.

    Attributes:
        dims: The dimension in which each tensor is concatenated.
        lists: The lists and tuples that are chained, since they have an item for each row.
        shared: The tensors that are the same in every chunk.
        allows_gaps: Whether a chunk may lack inputs that others have, and so their outputs.
    """

    dims: dict[Path, int] = field(default_factory=dict)
    lists: set[Path] = field(default_factory=set)
    shared: set[Path] = field(default_factory=set)
    allows_gaps: bool = False


class RuleJoiner(Joiner):
    """`weights` are for the tensors that are sums or means over the rows."""

    root, remedy = "output", ""

    def __init__(self, rules: Rules, rows: list[int], weights: Mapping[Path, Weights]) -> None:
        self.rules, self._rows, self.weights = rules, rows, dict(weights)
        self.allows_gaps = rules.allows_gaps

    @property
    def rows(self) -> list[int]:
        return self._rows

    def tensors(self, parts: Sequence[Tensor], path: Path) -> Tensor:
        self.require(Tensor, parts, path)
        if (dim := self.rules.dims.get(path)) is not None:
            return self.cat(parts, dim, path)
        if (weights := self.weights.get(path)) is not None and len(parts) == len(self.rows):
            return weights.combine(parts)
        if path not in self.rules.shared:
            raise ValueError(self.cannot(path, "the rows that were checked did not show how"))
        if all(part is parts[0] for part in parts) or all_equal(parts):
            return parts[0]
        raise ValueError(self.cannot(path, "it differs between chunks"))

    def _has_value_per_row(self, parts: Sequence[Any], path: Path) -> bool:
        return path in self.rules.lists


Fit = Callable[[Path, Sequence[Tensor], Tensor, torch.dtype], Weights | None]
"""Finds the weights, if any, under which the chunks' vectors at a path add up to the whole batch's."""


class LearningJoiner(RuleJoiner):
    """Makes each rule as it comes to it. `expected` has the digests of the whole batch's outputs."""

    def __init__(self, pieces: Cut, expected: Mapping[Path, Any], tolerance: float, fit: Fit) -> None:
        super().__init__(Rules(allows_gaps=bool(pieces.ragged)), pieces.rows, {})
        self._expected, self._tolerance, self._fit = expected, tolerance, fit
        self.saw_rows_differ = False

    def tensors(self, parts: Sequence[Tensor], path: Path) -> Tensor:
        self.require(Tensor, parts, path)
        if not isinstance(whole := self._expected.get(path), Digest):
            raise ValueError(self.cannot(path, "the whole batch gives no such tensor"))
        shapes = [part.shape for part in parts]
        if all(shape == whole.shape for shape in shapes):
            found = [Digest.of(part) for part in parts]
            if not (all_equal(parts) and are_close(found[0], whole, self._tolerance)):
                if (
                    weights := self._fit(path, [each.values for each in found], whole.values, whole.dtype)
                ) is None:
                    raise ValueError(self.cannot(path, "it is neither a mean nor a sum of the chunks' own"))
                self.weights[path] = weights
                self.saw_rows_differ |= not all_equal(parts)
            else:
                self.rules.shared.add(path)
            return super().tensors(parts, path)
        dims = [dim for dim, size in enumerate(whole.shape) if shapes[0][dim : dim + 1] != (size,)]
        if len(dims) > 1:
            reason = f"the whole batch gives the shape {list(whole.shape)}, and a chunk {list(shapes[0])}"
            raise ValueError(self.cannot(path, reason))
        self.rules.dims[path] = dim = dims[0] if dims else 0
        joined = super().tensors(parts, path)
        if joined.shape[dim] % sum(self.rows) or not joined.numel():
            self.saw_rows_differ = True
        else:
            rows = joined.detach().movedim(dim, 0).reshape(sum(self.rows), -1)
            self.saw_rows_differ |= bool((rows != rows[0]).any())
        return joined

    def joined_by(self, join: Callable[[list[Any]], Any], parts: Sequence[Any]) -> Any:
        self.saw_rows_differ |= not all(map(all_equal, zip(*map(tensors, parts), strict=False)))
        return super().joined_by(join, parts)

    def _has_value_per_row(self, parts: Sequence[Any], path: Path) -> bool:
        places = {
            each[len(path)] for each in self._expected if each[:-1][: len(path)] == path and each != path
        }
        if len(places) > len(parts[0]) and len(places) == sum(map(len, parts)):
            self.rules.lists.add(path)
            self.saw_rows_differ = True
        return path in self.rules.lists
