"""A layer's attributes and buffers as one call found them, so that a replay of the call finds them again."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipehelper import _torch

_SMALL = 1 << 18  # elements
_MANY_IN_A_LIST, _MANY_CHILDREN = 8, 32


class _Buffer(NamedTuple):
    table: dict[str, Any]  # the module's buffers
    name: str
    version: int | None
    value: Tensor


class ReplayState:
    """It leaves out what lies below the modules whose ids are in `skipped`; see `expert_holders`."""

    def __init__(self, module: nn.Module, skipped: Container[int] = ()) -> None:
        self._attributes: dict[nn.Module, dict[str, Any]] = {}
        self._buffers: list[tuple[Tensor, _Buffer]] = []
        self._add(module, skipped)

    @property
    def modules(self) -> Iterator[nn.Module]:
        return iter(self._attributes)

    def _add(self, module: nn.Module, skipped: Container[int]) -> None:
        if module in self._attributes:
            return
        self._attributes[module] = _copy(vars(module))
        table = _torch.own_buffers(module)
        for name, buffer in table.items():
            if buffer is not None:
                saved = _Buffer(table, name, _torch.version(buffer), buffer.detach().clone())
                self._buffers.append((buffer, saved))
        if id(module) not in skipped:
            for child in _torch.registered_modules(module).values():
                if child is not None:
                    self._add(child, skipped)

    def after_call(self) -> None:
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


def expert_holders(layers: Iterable[nn.Module]) -> frozenset[int]:
    """The ids of the modules in `layers` that hold many others, of which one call may use only a few.

    Recording all of those at every call would cost more than running the few. They can be left out while
    the model is watched for changes of its attributes, unless they have state that such a watch can miss.
    """
    return frozenset(
        id(holder)
        for layer in layers
        for holder in layer.modules()
        if len(_torch.registered_modules(holder))
        >= (_MANY_IN_A_LIST if isinstance(holder, nn.ModuleList | nn.ModuleDict) else _MANY_CHILDREN)
        and not any(map(_must_be_recorded, holder.modules()))
    )


def _must_be_recorded(module: nn.Module) -> bool:
    has_generator = torch.Generator in map(type, vars(module).values())
    return (
        bool(_torch.own_buffers(module)) or has_generator or isinstance(module, nn.RReLU)
    )  # see `Recompute`
