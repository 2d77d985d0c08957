"""Attributes through which a user's `training_step` depends on its `compute_loss` having run."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from types import FunctionType
from typing import Any

from pipehelper.batch import leaves
from pipehelper.calls.functions import method_of, names_in
from pipehelper.integrations.transformers.views import Patch

_LIBRARIES = ("transformers.", "trl.", "pipehelper.")  # their steps are known to need no such care
_MOST_ITEMS = 1000


def users_steps(trainer: object) -> list[Callable[..., Any]]:
    """The `training_step`s that the user has written for this trainer."""
    steps = (vars(each).get("training_step") for each in (trainer, *type(trainer).__mro__))
    unpatched = (step.own if isinstance(step, Patch) else step for step in steps)
    return [step for step in unpatched if step is not None and not _is_librarys(step)]


def attributes_in(trainer: object, steps: Iterable[Callable[..., Any]]) -> set[str]:
    """The names that these read, also in the user's other methods that they call, but for the loss."""
    names: set[str] = set()
    functions = [getattr(step, "__func__", step) for step in steps]
    for function in functions:
        if isinstance(function, FunctionType) and not _is_librarys(function):
            new = set(names_in(function.__code__).keys) - names - {"compute_loss"}
            names |= new
            functions += filter(None, (method_of(trainer, name) for name in new))
    return names


def fingerprints(trainer: object, names: set[str]) -> dict[str, Hashable]:
    """For each of these attributes, something that changes when it is assigned or its items change."""
    return {name: _fingerprint(value) for name, value in vars(trainer).items() if name in names}


def _fingerprint(value: Any) -> Hashable:
    if not isinstance(value, dict | list):
        return value if isinstance(value, int | float | str) else id(value)
    return len(value), tuple(map(id, leaves(value))) if len(value) <= _MOST_ITEMS else None


def _is_librarys(function: Callable[..., Any]) -> bool:
    return str(getattr(function, "__module__", "")).startswith(_LIBRARIES)
