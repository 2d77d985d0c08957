"""Variables through which a forward hook hands a tensor to the loss, which overlapping chunks would share.

Hooks that only log are common, so a variable counts only if the loss names it too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.batch.tree import SCALARS
from pipehelper.runtime.context import LayerHook
from pipehelper.runtime.observations import Observations
from pipehelper.runtime.state.snapshot import Change
from pipehelper.runtime.state.subject import Subject, is_declared
from pipehelper.runtime.state.tables import ABSENT, Slots, look_up
from pipehelper.runtime.state.walk import Walk, is_closed

_MOST_CALLS = 3  # that are followed from one function to those that it names


class Variable(NamedTuple):
    name: str
    holder: Any  # a closure's cell, or a dict such as the globals
    key: str

    @property
    def value(self) -> Any:
        return look_up(self.holder if isinstance(self.holder, dict) else Slots(self.holder), self.key)

    def identities(self) -> set[Any]:
        """Two functions share a variable if they have one of these in common."""
        value = self.value
        is_atom = value is ABSENT or type(value) in SCALARS
        return {(id(self.holder), self.key)} | (set() if is_atom else {id(value)})


def shared_with_hooks(subject: Subject) -> list[Variable]:
    """The variables that both the call and a forward hook name. The hook may be on a teacher, too."""
    named = list(_variables(subject.shared.code, _MOST_CALLS))
    models = {id(x): x for x in (subject.model, *(each.value for each in named)) if isinstance(x, nn.Module)}
    tables = (
        table for model in models.values() for m in model.modules() for table in _torch.registries(m)[2]
    )
    hooked = [each for table in tables for hook in table.values() for each in _variables(hook, _MOST_CALLS)]
    known = {identity for each in hooked for identity in each.identities()}
    containers = dict(subject.shared.containers)
    found = [Variable(name, containers, name) for name in containers]
    found += [each for each in named if each.identities() & known and not is_closed(type(each.value))]
    return [each for each in found if not is_declared(each.name, subject.declared)]


class LookAtVariables(LayerHook):
    """For a chunk that runs alone. What is stored and read within one turn is safe."""

    def __init__(self, variables: list[Variable], observations: Observations) -> None:
        self._before = [(each, _floats_in(each)) for each in variables]
        self._changed = observations.changed

    def before_turn(self) -> None:
        for variable, before in self._before:
            if _floats_in(variable).keys() - before.keys():
                self._changed[Change(variable.name)] = None

    def after_forward(self) -> None:
        self._before = []


def _floats_in(variable: Variable) -> Mapping[int, Tensor]:
    found = (place.value for place in Walk().add_shallowly([variable.value]).places)
    return {id(x): x for x in found if isinstance(x, Tensor) and x.is_floating_point()}


def _variables(function: Callable[..., Any], calls: int) -> Iterator[Variable]:
    if type(function) is MethodType:
        yield Variable("self", {"self": function.__self__}, "self")
        yield from _variables(function.__func__, calls)
    elif type(function) is partial:
        bound = {f"argument {i}": x for i, x in enumerate(function.args)} | function.keywords
        yield from (Variable(name, bound, name) for name in bound)
        yield from _variables(function.func, calls)
    elif type(function) is FunctionType and calls:
        code, cells = function.__code__, function.__closure__ or ()
        own = [
            Variable(name, cell, "cell_contents") for name, cell in zip(code.co_freevars, cells, strict=True)
        ]
        own += [
            Variable(name, function.__globals__, name)
            for name in code.co_names
            if name in function.__globals__
        ]
        for each in own:
            yield each
            yield from _variables(each.value, calls - 1)
