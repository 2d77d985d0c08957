"""A layer's attributes and buffers as one call found them, so that a replay of the call finds them again."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pipehelper import _torch
from pipehelper.runtime.layers.forward import Forward

_SMALL = 1 << 18  # elements
_MANY_IN_A_CONTAINER, _MANY_CHILDREN = 8, 32


class _Buffer(NamedTuple):
    table: dict[str, Any]  # the module's buffers
    name: str
    version: int | None
    value: Tensor


class ReplayState:
    """With `lazily`, a submodule that has an `ExpertForward` is recorded only if the call runs it."""

    def __init__(self, module: nn.Module, lazily: bool) -> None:
        self._lazily = lazily
        self._attributes: dict[nn.Module, dict[str, Any]] = {}
        self._buffers: list[tuple[Tensor, _Buffer]] = []
        self.add(module)

    @property
    def modules(self) -> Iterator[nn.Module]:
        return iter(self._attributes)

    def add(self, module: nn.Module) -> None:
        if module in self._attributes:
            return
        self._attributes[module] = _copy(vars(module))
        table = _torch.own_buffers(module)
        for name, buffer in table.items():
            if buffer is not None:
                saved = _Buffer(table, name, _torch.version(buffer), buffer.detach().clone())
                self._buffers.append((buffer, saved))
        for child in _torch.registered_modules(module).values():
            if child is not None and not (self._lazily and _announces_its_calls(child)):
                self.add(child)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Surrounds the call."""
        outer, _thread.recording = _thread.recording, (*_thread.recording, self)
        try:
            yield
        finally:
            _thread.recording = outer
        # Large buffers that look untouched, such as masks, are not worth keeping a copy of. Small ones are
        # kept anyway, because statistics are often written in ways that no version counter shows.
        self._buffers = [
            (buffer, saved)
            for buffer, saved in self._buffers
            if buffer.numel() <= _SMALL
            or saved.table.get(saved.name) is not buffer
            or _torch.version(buffer) != saved.version
        ]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """The attributes and buffers as the call found them, and afterwards as they are now."""
        now = {
            module: found if _holds(module, found) else vars(module).copy()
            for module, found in self._attributes.items()
        }
        buffers = [(saved, _real(saved.table[saved.name])) for _, saved in self._buffers]
        try:
            for module, found in self._attributes.items():
                if now[module] is not found:
                    _restore(module, _copy(found))
            for saved, real in buffers:
                stand_in = saved.value.clone()
                vars(stand_in)[_REAL] = real
                saved.table[saved.name] = stand_in
            yield
        finally:
            for module, values in now.items():
                if not _holds(module, values):
                    _restore(module, values)
            for saved, real in buffers:
                saved.table[saved.name] = real


# Two stages may replay a module that they share at the same time. Each then finds the other's stand-in for a
# buffer, so a stand-in carries the real buffer under this name, and both put that back.
_REAL = "_pipehelper_real_buffer"


def _real(buffer: Tensor | None) -> Tensor | None:
    return getattr(buffer, _REAL, buffer)


def _copy(attributes: dict[str, Any]) -> dict[str, Any]:
    copied = attributes.copy()
    if torch.Generator in map(type, copied.values()):
        copied |= {name: x.clone_state() for name, x in copied.items() if type(x) is torch.Generator}
    return copied


def _holds(module: nn.Module, values: dict[str, Any]) -> bool:
    attributes = module.__dict__
    return len(attributes) == len(values) and all(map(is_, attributes.values(), values.values()))


def _restore(module: nn.Module, values: dict[str, Any]) -> None:
    attributes = vars(module)
    attributes.update(values)
    for name in attributes.keys() - values.keys():
        del attributes[name]


class _Thread(threading.local):
    recording: tuple[ReplayState, ...] = ()


_thread = _Thread()


class ExpertForward(Forward):
    """On each of many sibling modules inside a layer, of which one call may use only a few."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            for state in _thread.recording:
                state.add(self.module)
        return self.inner(*args, **kwargs)


def experts_in(layer: nn.Module) -> Iterator[nn.Module]:
    """The submodules that should get an `ExpertForward`.

    Those with buffers are left out, since their parent could write to these without a trace and a call.
    """
    for parent in layer.modules():
        children = list(parent.children())
        # A module with a forward of its own usually calls all its children, unless they are very many.
        is_container = isinstance(parent, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        if len(children) >= (_MANY_IN_A_CONTAINER if is_container else _MANY_CHILDREN):
            yield from (c for c in children if next(c.buffers(), None) is None and not _torch.is_scripted(c))


def _announces_its_calls(module: nn.Module) -> bool:
    """A pre-hook or compiled code would run before the `ExpertForward` does, or without it."""
    attributes = vars(module)
    return type(attributes.get("forward")) is ExpertForward and not _torch.runs_code_before_forward(module)
