"""Weighing a step's chunks, and checking the weights against what the loss really scored."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from pipehelper._warn import warn
from pipehelper.batch import Cut, named_leaves
from pipehelper.batch.weights import find_labels, weigh
from pipehelper.runtime.chunk import Chunk
from pipehelper.runtime.step import Step

# Given this, a transformers head divides its sum by it. Some take a mean anyway.
COUNT = "num_items_in_batch"


def kind_of_call(function: Callable[..., Any] | None, pieces: Cut) -> Hashable:
    """Calls of the same code, set the same way, on batches of one structure are expected to behave alike."""
    bound: list[Any] = []
    while isinstance(function, partial):
        bound += [*function.args, *function.keywords.values()]
        function = function.func
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # not assigned yet
            bound.append(cell.cell_contents)
    bound += [*(getattr(function, "__defaults__", None) or ()), *getattr(function, "__dict__", {}).values()]
    named = named_leaves(pieces.chunks[0])
    structure = tuple((path, getattr(x, "dtype", x)) for path, x in named if isinstance(x, Tensor | bool))
    code: Any = getattr(function, "__code__", type(function))
    return code, tuple(map(_setting, bound)), structure


def _setting(value: Any) -> Hashable:
    """A switch, a name, a shift or an ignored index. Other values, such as a step count, change too often."""
    is_setting = type(value) in (bool, str) or (type(value) is int and value in (-100, -1, 0, 1))
    return value if is_setting else None


def has_count(inputs: Any) -> bool:
    return isinstance(inputs, Mapping) and inputs.get(COUNT) is not None


def share_count(inputs: Any, share: float) -> None:
    """With its share of the count, either kind of head returns what a weighted mean adds up rightly."""
    inputs[COUNT] = inputs[COUNT] * share  # each chunk has containers of its own


def first_weights(step: Step, pieces: Cut) -> list[float]:
    """The default weights by all that is known so far. They are fetched before anything is launched."""
    count = step.survey.scoring.labels or find_labels(pieces.chunks[0])
    return [float(rows) for rows in pieces.rows] if count is None else weigh(pieces.chunks, count)


def final_weights(step: Step, pieces: Cut, first: list[float], counted: bool) -> list[float]:
    """The default weights once the scout has seen how the loss reads the labels.

    A scout that has divided a sum by its share of a count has settled the shares, and any will do.
    """
    scoring = step.survey.scoring
    settled = counted and not (scoring.means or scoring.opaque)
    return (
        first
        if settled or scoring.labels in (None, find_labels(pieces.chunks[0]))
        else first_weights(step, pieces)
    )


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


def check_weights(step: Step, chunks: Sequence[Chunk], weights: Sequence[float], by_default: bool) -> None:
    """Say so if the chunks' means are not over what their weights count."""
    notices, used = step.engine.notices, [weights[chunk.index] for chunk in chunks]
    scoring, ignored = step.survey.scoring, step.shared.ignored
    if by_default and scoring.labels is not None and ignored and scoring.labels.ignore_index not in ignored:
        step.engine.forget_surveys()
        warn(
            f"The loss now ignores index {min(ignored)}, but this step weighted its chunks as if it still "
            f"ignored {scoring.labels.ignore_index}. The next step will learn that. If the index keeps "
            "changing, pass weight=lambda chunk: <its number of scored targets>."
        )
    if (
        len(chunks) > 1
        and "weights" not in notices.given
        and (doubt := _doubt(step, chunks, used, by_default))
    ):
        notices.once("weights", f"The chunks were weighted by {_brief(used)}, but {doubt}")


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
