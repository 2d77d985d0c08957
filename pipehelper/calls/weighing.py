"""Weighing a step's chunks, by what is known of how its loss reads them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from pipehelper.batch import Cut, named_leaves
from pipehelper.batch.weights import find_labels, weigh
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
    if counted and not (scoring.means or scoring.opaque):
        return first
    return first if scoring.labels in (None, find_labels(pieces.chunks[0])) else first_weights(step, pieces)
