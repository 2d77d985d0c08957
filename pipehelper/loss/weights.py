"""The default weight of each chunk, by what is known of how the loss reads it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from pipehelper.batch import Cut
from pipehelper.batch.lists import is_inside
from pipehelper.loss.counts import find_labels, weigh
from pipehelper.loss.tracing import LossInfo

# Given this, a transformers head divides its sum by it. Some take a mean anyway.
COUNT = "num_items_in_batch"


@dataclass(frozen=True)
class Weights:
    """The batch's loss is the sum of the chunks' losses times `each`, divided by `total`.

    For a mean, `total` is the sum of `each`. For a sum, all of them are 1.
    """

    each: list[float]
    total: float

    @property
    def shares(self) -> list[float]:
        return [weight / self.total if weight else 0.0 for weight in self.each]

    @property
    def is_mean(self) -> bool:
        return math.isclose(sum(self.each), self.total)

    def combine(self, parts: Sequence[Tensor]) -> Tensor:
        """The batch's loss, or whatever else is weighted in this way, given that of each chunk."""
        first = parts[0]
        wide = torch.promote_types(first.dtype, torch.float32) if first.is_floating_point() else torch.float64
        # A chunk with nothing to score has a mean of NaN, which a weight of 0 would not remove.
        shares = self.shares if self.total else [1 / len(parts)] * len(parts)
        terms = [x.to(first.device, wide) * share for x, share in zip(parts, shares, strict=True) if share]
        total = torch.stack(terms).sum(0)
        return (total if first.is_floating_point() else total.round()).to(first.dtype)

    def scaled_to(self, total: float) -> Weights:
        """The same shares in another unit."""
        return Weights([share * total for share in self.shares], total)


def has_count(inputs: Any) -> bool:
    return isinstance(inputs, Mapping) and inputs.get(COUNT) is not None


def share_count(inputs: Any, share: float) -> None:
    """Give a chunk its share of the count. Either kind of head then returns the chunk's own mean."""
    inputs[COUNT] = inputs[COUNT] * share  # each chunk has containers of its own


def default_weights(pieces: Cut, loss: LossInfo) -> list[float]:
    """The scored labels of each chunk, or else its rows."""
    count = loss.labels or find_labels(pieces.chunks[0])
    if count is not None and is_inside(count.path, pieces.lists):  # These are the labels of one row only.
        count = None
    return [float(rows) for rows in pieces.rows] if count is None else weigh(pieces.chunks, count)


def revised_weights(pieces: Cut, loss: LossInfo, guessed: list[float], counted: bool) -> list[float]:
    """The default weights once the probe has shown how the loss reads the labels."""
    if counted and not (loss.means or loss.targets_computed):
        # The probe has divided a sum by its share of the count already. Any shares are right for a sum, as
        # long as they stay the same.
        return guessed
    return guessed if loss.labels in (None, find_labels(pieces.chunks[0])) else default_weights(pieces, loss)


def scored_weights(
    batches: Sequence[Any], loss: LossInfo, denominators: Sequence[Sequence[Tensor]]
) -> list[float] | None:
    """What a model's one cross-entropy was a mean over in each chunk, where `labels` do not tell."""
    if len(batches) == 1:
        return None
    if loss.targets_computed:
        return weigh(denominators, itemgetter(0)) if all(len(each) == 1 for each in denominators) else None
    return weigh(batches, loss.means[0]) if loss.labels is None and len(loss.means) == 1 else None
