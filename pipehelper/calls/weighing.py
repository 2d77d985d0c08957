"""Weighing a step's chunks, and checking the weights against what the loss really scored."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from pipehelper.batch import Cut, named_leaves
from pipehelper.batch.weights import find_labels, weigh
from pipehelper.runtime.chunk import Chunk
from pipehelper.runtime.step import Step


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


def first_weights(step: Step, pieces: Cut) -> list[float]:
    """The default weights by all that is known so far. They are fetched before anything is launched."""
    count = step.survey.scoring.labels or find_labels(pieces.chunks[0])
    return [float(rows) for rows in pieces.rows] if count is None else weigh(pieces.chunks, count)


def final_weights(step: Step, pieces: Cut, first: list[float]) -> list[float]:
    """The default weights once the scout has seen how the loss reads the labels."""
    seen = step.survey.scoring.labels
    return first if seen in (None, find_labels(pieces.chunks[0])) else first_weights(step, pieces)


def check_weights(step: Step, chunks: Sequence[Chunk], weights: Sequence[float], by_default: bool) -> None:
    """Say so if the chunks' means are not over what their weights count."""
    notices, used = step.engine.notices, [weights[chunk.index] for chunk in chunks]
    if (
        len(chunks) > 1
        and "weights" not in notices.given
        and (doubt := _doubt(step, chunks, used, by_default))
    ):
        notices.once("weights", f"The chunks were weighted by {_brief(used)}, but {doubt}")


def _doubt(step: Step, chunks: Sequence[Chunk], used: Sequence[float], by_default: bool) -> str | None:
    scoring = step.survey.scoring
    if scoring.returns_sum and by_default:
        return (
            "their losses are sums, not means, so the step's loss and gradient are too small. Take the mean, "
            "or pass weight=lambda chunk: 1 and normalizer=1."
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


def _in_proportion(one: Sequence[float], other: Sequence[float]) -> bool:
    scale = sum(one) / sum(other)
    return all(math.isclose(a, b * scale, rel_tol=1e-4) for a, b in zip(one, other, strict=True))


def _brief(numbers: Sequence[float]) -> str:
    return ", ".join(f"{number:g}" for number in numbers[:8]) + ", ..." * (len(numbers) > 8)
