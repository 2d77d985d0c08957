"""Checking a step's weights against what its loss really scored."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pipehelper._warn import warn
from pipehelper.batch.weights import weigh
from pipehelper.calls.weighing import has_count
from pipehelper.runtime.chunk import Chunk
from pipehelper.runtime.step import Step


def check_weights(step: Step, chunks: Sequence[Chunk], weights: Sequence[float], by_default: bool) -> None:
    """Say so if the chunks' means are not over what their weights count."""
    if by_default:
        _check_ignored_index(step)
    notices, used = step.engine.notices, [weights[chunk.index] for chunk in chunks]
    if len(chunks) < 2 or "weights" in notices.given:
        return
    if doubt := _doubt(step, chunks, used, by_default):
        notices.once("weights", f"The chunks were weighted by {_brief(used)}, but {doubt}")


def check_normalizer(step: Step, chunks: Sequence[Chunk], total: float, normalizer: float) -> None:
    """Say so if it seems to count something else than the default weights, whose sum is `total`."""
    notices, scoring = step.engine.notices, step.survey.scoring
    if normalizer == 1 or "normalizer" in notices.given:  # 1 asks for the sum
        return
    if normalizer < total:
        notices.once(
            "normalizer",
            f"normalizer is {normalizer:g}, but this call alone weighs {total:g}, so its gradient is scaled "
            "up. Give the sum of `result.weight` over the calls of one optimizer step, not their number.",
        )
    elif step.study.needs_scout and scoring.labels is None and len(scoring.means) == 1:
        targets = sum(weigh([chunk.batch for chunk in chunks], scoring.means[0]))
        if sum(step.rows[chunk.index] for chunk in chunks) < targets <= normalizer:
            notices.once(
                "normalizer",
                f"normalizer is {normalizer:g}, which looks like a count of targets. But the batch has no "
                f"`labels`, so this call weighs its {total:g} rows, and its gradient is far too small. Pass "
                "weight=lambda chunk: <its number of scored targets>.",
            )


def _check_ignored_index(step: Step) -> None:
    labels, ignored = step.survey.scoring.labels, step.shared.ignored
    if labels is not None and ignored and labels.ignore_index not in ignored:
        step.study.discard()
        warn(
            f"The loss now ignores index {min(ignored)}, but this step weighted its chunks as if it still "
            f"ignored {labels.ignore_index}. The next step will learn that. If the index keeps changing, "
            "pass weight=lambda chunk: <its number of scored targets>."
        )


def _doubt(step: Step, chunks: Sequence[Chunk], used: Sequence[float], by_default: bool) -> str | None:
    scoring = step.survey.scoring
    if by_default and (scoring.returns_sum or _is_divided_by_the_whole(step, chunks)):
        return (
            "their losses are sums, not means of their own, so the step's loss and gradient are too small. "
            "Take the mean, or pass weight=lambda chunk: 1 and normalizer=1."
        )
    guessed = by_default and scoring.labels is None
    over = scoring.means or (scoring.sums if guessed else [])
    if scoring.opaque:
        counts = [sum(map(float, chunk.passage.denominators or ())) for chunk in chunks]
    elif over and not (by_default and set(over) == {scoring.labels}):
        batches = [chunk.batch for chunk in chunks]
        counts = list(map(sum, zip(*(weigh(batches, count) for count in over), strict=True)))
    elif guessed and not _in_proportion([step.rows[chunk.index] for chunk in chunks], used):
        return (
            "no cross-entropy was seen to read the labels that these count. If the loss is a mean over "
            "something else, such as rows or shifted labels, it and its gradient are not the whole batch's. "
            "Pass weight=lambda chunk: <the count that its mean is over>."
        )
    else:
        return None
    if _in_proportion(counts, used):
        return None
    return (
        f"their cross-entropy scored {_brief(counts)} targets. If the loss is a mean over those, it and its "
        "gradient are not the whole batch's, and NaN if a chunk scores nothing. Pass weight=lambda chunk: "
        "<its number of scored targets>."
    )


def _is_divided_by_the_whole(step: Step, chunks: Sequence[Chunk]) -> bool:
    """Whether the scout's loss was a sum over the whole batch's rows or targets."""
    scoring, batches = step.survey.scoring, [chunk.batch for chunk in chunks]
    if not step.study.needs_scout or scoring.divisor is None or has_count(batches[0]):
        return False
    counts = [weigh(batches, count) for count in scoring.sums]
    counts.append([step.rows[chunk.index] for chunk in chunks])
    is_own = any(math.isclose(scoring.divisor, each[0], rel_tol=1e-3) for each in counts)
    return not is_own and any(math.isclose(scoring.divisor, sum(each), rel_tol=1e-3) for each in counts)


def _in_proportion(one: Sequence[float], other: Sequence[float]) -> bool:
    scale = sum(one) / sum(other)
    return all(math.isclose(a, b * scale, rel_tol=1e-4) for a, b in zip(one, other, strict=True))


def _brief(numbers: Sequence[float]) -> str:
    return ", ".join(f"{number:g}" for number in numbers[:8]) + ", ..." * (len(numbers) > 8)
