"""A trainer as one batch sees it, although several batches run at once and later than they were given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, update_wrapper
from typing import Any


class Patch:
    """An attribute of one trainer that takes the place of a method, and is given that method to call."""

    def __init__(self, trainer: object, name: str, replacement: Callable[..., Any]) -> None:
        earlier = vars(trainer).get(name)
        self.own: Callable[..., Any] | None = earlier.own if isinstance(earlier, Patch) else earlier
        self._replacement, self._method = (
            replacement,
            self.own or getattr(type(trainer), name).__get__(trainer),
        )
        update_wrapper(self, self._method, updated=())  # trainers read each other's signatures
        vars(trainer)[name] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(self._method, *args, **kwargs)


def view_of(trainer: object, own: Mapping[str, Any]) -> Any:
    """The trainer without its patches, and with the attributes `own` in the place of its present ones.

    What is assigned to the view goes to the trainer too, but the view goes on reading its own value. So a
    counter adds up over the batches, and a value that a batch sets aside for later is still that batch's.
    """
    kind: type = type(trainer)
    view: Any = object.__new__(_view_class(kind))
    object.__setattr__(view, _STATE, (trainer, dict(own)))
    return view


_STATE = "_pipehelper_view"


@cache
def _view_class(kind: type) -> type:
    """A subclass, so that `super()` works in the trainer's methods."""

    def get(view: object, name: str) -> Any:
        trainer, own = object.__getattribute__(view, _STATE)
        if name in own:
            return own[name]
        if isinstance(found := vars(trainer).get(name), Patch):
            return found.own or object.__getattribute__(view, name)
        if name in vars(trainer) or name in ("__dict__", "__class__"):
            return getattr(trainer, name)
        return object.__getattribute__(view, name)

    def assign(view: object, name: str, value: Any) -> None:
        trainer, own = object.__getattribute__(view, _STATE)
        setattr(trainer, name, value)
        if not hasattr(getattr(kind, name, None), "__set__"):  # a property keeps its value elsewhere
            own[name] = value

    def delete(view: object, name: str) -> None:
        trainer, own = object.__getattribute__(view, _STATE)
        own.pop(name, None)
        vars(trainer).pop(name, None)

    methods = {"__getattribute__": get, "__setattr__": assign, "__delattr__": delete}
    return type(kind)(kind.__name__, (kind,), {**methods, "__module__": kind.__module__})
