"""Getting between a forward and its decorators.

A decorator may set the whole model up for one call and undo that afterwards, as diffusers does to scale its
adapters. Chunks that each did so would spoil it for each other, but they can share one such setting.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

Function = Callable[..., Any]


def with_body(function: Function, replace: Callable[[Function], Function]) -> Function | None:
    """A copy of a decorated function, whose decorators call `replace(body)` in the place of its body.

    It is None if the function has no decorator that is written as a closure with `functools.wraps`.
    """
    if not isinstance(function, FunctionType) or (inner := vars(function).get("__wrapped__")) is None:
        return None
    cells = function.__closure__ or ()
    if not any(_holds(cell, inner) for cell in cells):
        return None
    stand_in = CellType(with_body(inner, replace) or replace(inner))
    closure = tuple(stand_in if _holds(cell, inner) else cell for cell in cells)
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _holds(cell: CellType, value: object) -> bool:
    with suppress(ValueError):  # the variable is not assigned yet
        return cell.cell_contents is value
    return False
