"""Joining the outputs of slices into those of the whole call."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from pipehelper.batch import describe
from pipehelper.batch.joining import Joiner
from pipehelper.batch.tree import Path
from pipehelper.loss.weights import Weights
from pipehelper.slices.layout import Slice
from pipehelper.slices.tokens import CannotSlice, Tokens


class SliceJoiner(Joiner):
    """A tensor is a loss, or it has the shape (rows, tokens, ...), or else (rows * tokens, ...).

    Args:
        parts: The rows of the call.
        slices: Of those.
        weights: Those of the slices' losses.
        kept: The outputs that `logits_to_keep` shortens.
        shifted: Those that have nothing for the last token, since it has no label.
    """

    root, remedy = "output", ""

    def __init__(
        self,
        parts: Sequence[Tokens],
        slices: Sequence[Slice],
        weights: Weights,
        kept: Collection[Path],
        shifted: Collection[Path],
    ) -> None:
        self._parts, self._slices, self._weights = parts, slices, weights
        self._kept, self._shifted = kept, shifted

    @property
    def rows(self) -> list[int]:
        return [self._parts[each.part].rows for each in self._slices]

    def tensors(self, parts: Sequence[Tensor], path: Path) -> Tensor:
        self.require(Tensor, parts, path)
        if not parts[0].dim():
            return self._weights.combine(parts)
        by_part = groupby(zip(self._slices, parts, strict=True), lambda pair: pair[0].part)
        rows = [self._along_tokens(self._parts[part], list(pairs), path) for part, pairs in by_part]
        return rows[0] if len(rows) == 1 else self.cat(rows, 0, path)

    def _along_tokens(self, tokens: Tokens, pairs: list[tuple[Slice, Tensor]], path: Path) -> Tensor:
        if path in self._kept:
            return self.cat([x for each, x in pairs if tokens.logits_between(each.start, each.stop)], 1, path)
        shapes = [(tokens.rows, each.stop - each.start) for each, _ in pairs]
        found = [x for _, x in pairs]
        if all(x.shape[:2] == shape for x, shape in zip(found, shapes, strict=True)):
            return self.cat([*found[:-1], found[-1][:, :-1]] if path in self._shifted else found, 1, path)
        if all(len(x) == rows * length for x, (rows, length) in zip(found, shapes, strict=True)):
            return torch.flatten(self.cat([x.unflatten(0, (tokens.rows, -1)) for x in found], 1, path), 0, 1)
        raise CannotSlice(f"Its {describe(path, self.root)} does not have one entry for each token.")

    def _has_value_per_row(self, parts: Sequence[Any], path: Path) -> bool:
        return False
