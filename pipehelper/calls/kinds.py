"""Kinds of call. What is learnt from one call is used for the later ones of its kind."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from pipehelper.batch import Cut, named_leaves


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
