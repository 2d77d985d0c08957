"""Checking a step's weights against what its loss really scored. Each check returns a warning, or None."""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pipehelper.loss.counts import weigh
from pipehelper.loss.tracing import LossInfo
from pipehelper.loss.weights import has_count


@dataclass(frozen=True)
class WeightedChunks:
    """The chunks of a step that ran. Each sequence has an entry for each of them.

    Attributes:
        batches: Their inputs.
        rows: Their numbers of rows.
        weights: The weights that they were given.
        denominators: What their classification losses divided by, where that was counted.
        ignored: The indexes that any of those losses ignored.
        loss: How the probe's loss read its batch.
        by_default: Whether the weights are ours, and not the user's.
        just_probed: Whether the probe was the first of these chunks.
    """

    batches: Sequence[Any]
    rows: Sequence[int]
    weights: Sequence[float]
    denominators: Sequence[Sequence[Tensor]]
    ignored: Set[int]
    loss: LossInfo
    by_default: bool
    just_probed: bool


def check_ignored_index(chunks: WeightedChunks) -> str | None:
    """Whether the loss has stopped ignoring the index that the weights left out."""
    labels, ignored = chunks.loss.labels, chunks.ignored
    if not chunks.by_default or labels is None or not ignored or labels.ignore_index in ignored:
        return None
    return (
        f"The loss now ignores index {min(ignored)}, but this step weighted its chunks as if it still "
        f"ignored {labels.ignore_index}. The next step will learn that. If the index keeps changing, "
        "pass weight=lambda chunk: <its number of scored targets>."
    )


def check_weights(chunks: WeightedChunks) -> str | None:
    """Whether the chunks' means are over something else than their weights count."""
    doubt = _doubt(chunks) if len(chunks.batches) > 1 else None
    return doubt and f"The chunks were weighted by {_brief(chunks.weights)}, but {doubt}"


def check_normalizer(chunks: WeightedChunks, total: float, normalizer: float) -> str | None:
    """Whether it seems to count something else than the default weights, whose sum is `total`."""
    if normalizer == 1:  # that asks for the sum
        return None
    if normalizer < total:
        return (
            f"normalizer is {normalizer:g}, but this call alone weighs {total:g}, so its gradient is scaled "
            "up. Give the sum of `result.weight` over the calls of one optimizer step, not their number."
        )
    loss = chunks.loss
    if not chunks.just_probed or loss.labels is not None or len(loss.means) != 1:
        return None
    if not sum(chunks.rows) < sum(weigh(chunks.batches, loss.means[0])) <= normalizer:
        return None
    return (
        f"normalizer is {normalizer:g}, which looks like a count of targets. But the batch has no "
        f"`labels`, so this call weighs its {total:g} rows, and its gradient is far too small. Pass "
        "weight=lambda chunk: <its number of scored targets>."
    )


def _doubt(chunks: WeightedChunks) -> str | None:
    loss, by_default = chunks.loss, chunks.by_default
    if by_default and (loss.returns_sum or _is_divided_by_the_whole(chunks)):
        return (
            "their losses are sums, not means of their own, so the step's loss and gradient are too small. "
            "Take the mean, or pass weight=lambda chunk: 1 and normalizer=1."
        )
    guessed = by_default and loss.labels is None
    over = loss.means or (loss.sums if guessed else ())
    if loss.targets_computed:
        counts = [sum(map(float, each)) for each in chunks.denominators]
    elif over and not (by_default and set(over) == {loss.labels}):
        counts = list(map(sum, zip(*(weigh(chunks.batches, count) for count in over), strict=True)))
    elif guessed and not _in_proportion(chunks.rows, chunks.weights):
        return (
            "no cross-entropy was seen to read the labels that these count. If the loss is a mean over "
            "something else, such as rows or shifted labels, it and its gradient are not the whole batch's. "
            "Pass weight=lambda chunk: <the count that its mean is over>."
        )
    else:
        return None
    if _in_proportion(counts, chunks.weights):
        return None
    return (
        f"their cross-entropy scored {_brief(counts)} targets. If the loss is a mean over those, it and its "
        "gradient are not the whole batch's, and NaN if a chunk scores nothing. Pass weight=lambda chunk: "
        "<its number of scored targets>."
    )


def _is_divided_by_the_whole(chunks: WeightedChunks) -> bool:
    """Whether the probe's loss was a sum over the whole batch's rows or targets."""
    divisor = chunks.loss.divisor
    if not chunks.just_probed or divisor is None or has_count(chunks.batches[0]):
        return False
    counts = [*(weigh(chunks.batches, count) for count in chunks.loss.sums), chunks.rows]
    is_own = any(math.isclose(divisor, each[0], rel_tol=1e-3) for each in counts)
    return not is_own and any(math.isclose(divisor, sum(each), rel_tol=1e-3) for each in counts)


def _in_proportion(one: Sequence[float], other: Sequence[float]) -> bool:
    scale = sum(one) / sum(other)
    return all(math.isclose(a, b * scale, rel_tol=1e-4) for a, b in zip(one, other, strict=True))


def _brief(numbers: Sequence[float]) -> str:
    return ", ".join(f"{number:g}" for number in numbers[:8]) + ", ..." * (len(numbers) > 8)
