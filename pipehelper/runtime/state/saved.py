"""A record of a model's state that can be put back, so that an extra run of its code leaves no trace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from pipehelper import _torch
from pipehelper.batch import map_tensors
from pipehelper.placement.discover.layers import qualify
from pipehelper.runtime.state.tables import ABSENT, are_equal, contents, refill
from pipehelper.runtime.state.walk import Place, Table, Walk, built_in
from pipehelper.runtime.state.writes import SMALL, have_same_contents, memory_of, written_by


class SavedState:
    """The attributes of `model` as they are now, with the contents of its small tensors.

    Of each of `others`, it records the own attributes and the plain containers, tensors and generators in
    those. It enters no further object, since that may be a loader or a logger that other threads use.
    Gradients and the default generators are not part of it.
    """

    def __init__(self, model: nn.Module, others: Iterable[Any] = ()) -> None:
        walk = Walk().add_modules(model.named_modules())
        self._own = _Record(walk)
        walk.tables, walk.places = list(_other_registries(model)), []
        self._others = _Record(walk.add_shallowly(others))
        self._uncopied: defaultdict[int | None, list[_SavedTensor]] = defaultdict(list)
        for saved in (*self._own.tensors, *self._others.tensors):
            if saved.copy is None:
                self._uncopied[memory_of(saved.data)].append(saved)

    def restore(self) -> None:
        """Put everything back. It may be called many times."""
        self._others.restore()
        self._own.restore()

    def changes(self) -> dict[str, Any]:
        """The changed names of the model, with copies of their present values. A deleted one has None."""
        with _torch.no_function_modes():
            return {name: _copied(value) for name, value in self._own.changes()}

    def overwritten(self) -> list[Place]:
        """Where the model keeps tensors whose contents have changed. It waits for their devices."""
        with _torch.no_function_modes():
            return [saved.place for saved in self._own.tensors if saved.has_changed()]

    def guarding_writes(self) -> TorchFunctionMode:
        """A block in which a parameter or a large tensor is copied just before the first write to it."""
        return _Guard(self.before_function)

    def before_function(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """What `guarding_writes` does, for a caller that has a function mode of its own."""
        for tensor in written_by(function, args, kwargs):
            for saved in self._uncopied.pop(memory_of(tensor), ()):
                saved.keep_contents()


class _Guard(TorchFunctionMode):
    def __init__(self, before_function: Callable[[Any, Any, Any], None]) -> None:
        super().__init__()
        self._before_function = before_function

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not is_dynamo_compiling():
            self._before_function(func, args, kwargs)
        return func(*args, **kwargs)


class _SavedTensor:
    """`data` keeps the tensor's memory and shape, which `tensor.data = ...` and `resize_` would replace."""

    def __init__(self, place: Place, tensor: Tensor) -> None:
        self.place, self.tensor, self.data, self.trains = place, tensor, tensor.data, tensor.requires_grad
        self.copy: Tensor | None = None
        if not isinstance(tensor, nn.Parameter) and tensor.numel() <= SMALL:
            self.keep_contents()

    def keep_contents(self) -> None:
        with _torch.no_function_modes(), _torch.outside_transforms():
            self.copy = self.data.clone()

    def has_changed(self) -> bool:
        if self.copy is None:
            return self._has_moved()
        return not have_same_contents(self.tensor.data, self.copy)

    def restore(self) -> None:
        with torch.inference_mode(self.data.is_inference()):
            if self._has_moved():
                self.tensor.data = self.data
            if self.copy is not None and self.has_changed():
                self.data.copy_(self.copy)  # through `data`, so that a graph which saved it stays valid
            if self.tensor.requires_grad != self.trains:
                self.tensor.requires_grad_(self.trains) if self.tensor.is_leaf else self.tensor.detach_()

    def _has_moved(self) -> bool:
        now, then = (
            (memory_of(x), x.shape, x.stride(), x.storage_offset()) for x in (self.tensor, self.data)
        )
        return now != then


class _Record:
    def __init__(self, walk: Walk) -> None:
        self._tables = [(table, contents(table.live)) for table in walk.tables]
        self._generators: list[tuple[str, torch.Generator, Tensor]] = []
        self.tensors: list[_SavedTensor] = []
        with _torch.no_function_modes():
            for place in walk.places:
                if isinstance(value := place.value, torch.Generator):
                    self._generators.append((place.name, value, value.get_state()))
                elif isinstance(value, Tensor) and memory_of(value) is not None:
                    self.tensors.append(_SavedTensor(place, value))

    def restore(self) -> None:
        for table, before in self._tables:
            if not _holds(contents(table.live), before):
                refill(table.live, before)
        with _torch.no_function_modes():
            for saved in self.tensors:
                saved.restore()
        for _, generator, state in self._generators:
            generator.set_state(state)

    def changes(self) -> Iterator[tuple[str, Any]]:
        for saved in self.tensors:
            if saved.has_changed():
                yield saved.place.name, saved.tensor
            if saved.tensor.requires_grad != saved.trains:
                yield f"{saved.place.name}.requires_grad", saved.tensor.requires_grad
        for name, generator, state in self._generators:
            if not torch.equal(now := generator.get_state(), state):
                yield name, now
        for table, before in self._tables:  # last, since a tensor above may no longer be the one in its place
            yield from _differences(table, before)


def _other_registries(model: nn.Module) -> Iterator[Table]:
    """The tables that go with those of the walk, such as backward hooks and the options of forward hooks."""
    for module in model.modules():
        for key in built_in():
            if isinstance(table := vars(module).get(key), dict | set):
                yield Table("", table)


def _holds(now: Any, before: Any) -> bool:
    if len(now) != len(before) or not all(map(is_, now, before)):
        return False
    return not isinstance(now, dict) or all(map(is_, now.values(), before.values()))


def _differences(table: Table, before: Any) -> Iterator[tuple[str, Any]]:
    if _holds(now := contents(table.live), before):
        return
    if isinstance(now, dict):
        for key in before | now:
            if not are_equal(before.get(key, ABSENT), now.get(key, ABSENT)) and not table.is_scratch(key):
                yield qualify(table.name, key), now.get(key)
    elif not are_equal(tuple(before), tuple(now)):
        yield table.name, now


def _copied(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone(), value)
