"""A layer's modules as one call found them, so that a replay of the call finds them so again."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from operator import is_
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.runtime.layers.overrides import Undo, is_overridden, overridden

_SMALL = 1 << 18  # elements
_MANY_IN_A_LIST, _MANY_CHILDREN = 8, 32


class _Buffer(NamedTuple):
    table: dict[str, Any]  # the module's buffers
    name: str
    original: Tensor
    version: int | None
    value: Tensor  # a copy, or the original if that is large and was not written to


_Module = tuple[type[nn.Module], dict[str, Any]]  # its class and its attributes
_Code = tuple[object, dict[str, dict[Any, Any]]]  # its class's forward, and copies of its non-empty tables


class ReplayState:
    """Their attributes and buffers, and `with_code` their parameters, children, hooks and `forward` too.

    It leaves out what lies below the modules whose ids are in `skipped`; see `expert_holders`.
    """

    def __init__(self, module: nn.Module, skipped: Container[int] = (), with_code: bool = True) -> None:
        self._root = module
        self._modules: dict[nn.Module, _Module] = {}
        self._buffers: list[_Buffer] = []
        self._code: dict[nn.Module, _Code] = {}
        self._trains: list[tuple[Tensor, bool]] = []  # each parameter, with its `requires_grad`
        self._global_hooks = _torch.global_hook_tables() if with_code else {}
        self._add(module, skipped, with_code)

    @property
    def modules(self) -> Iterator[nn.Module]:
        return iter(self._modules)

    def _add(self, module: nn.Module, skipped: Container[int], with_code: bool) -> None:
        if module in self._modules:
            return
        attributes = _copy(vars(module))
        self._modules[module] = type(module), attributes
        if with_code and isinstance(attributes[_torch.PARAMETERS], dict):  # a scripted module has none
            tables = {name: attributes[name].copy() for name in _torch.CALL_TABLES if attributes[name]}
            self._code[module] = type(module).forward, tables
            for parameter in attributes[_torch.PARAMETERS].values():
                if isinstance(parameter, nn.Parameter):
                    self._trains.append((parameter, parameter.requires_grad))
        table = _torch.own_buffers(module)
        for name, buffer in table.items():
            if buffer is not None:
                value = (buffer if buffer.requires_grad else buffer.detach()).clone()
                self._buffers.append(_Buffer(table, name, buffer, _torch.version(buffer), value))
        if id(module) not in skipped:
            for child in _torch.registered_modules(module).values():
                if child is not None:
                    self._add(child, skipped, with_code)

    def after_call(self) -> None:
        # Large buffers that look untouched, such as masks, are not worth keeping a copy of. Small ones are
        # kept anyway, because statistics are often written in ways that no version counter shows.
        for index, (table, name, buffer, version, _) in enumerate(self._buffers):
            if buffer.numel() > _SMALL and table.get(name) is buffer and _torch.version(buffer) == version:
                self._buffers[index] = _Buffer(table, name, buffer, version, buffer)

    def forget_hooks(self) -> None:
        """From now on, a replay goes by the hooks that are registered at the time."""
        self._global_hooks = {}
        for module, (_, tables) in self._code.items():
            for name in _torch.HOOK_TABLES:
                tables[name] = self._modules[module][1][name]

    def rewound(self, unfreezes: bool = False) -> AbstractContextManager[None]:
        """The modules as the call found them, and afterwards as they are now.

        A parameter that was frozen since stays so unless `unfreezes`, which is only for a block that runs no
        backward pass. That would give the parameter a gradient.
        """
        copies = [each.value if each.value is each.original else each.value.clone() for each in self._buffers]
        return overridden(partial(self._rewind, copies, unfreezes))

    def _rewind(self, buffers: list[Tensor], unfreezes: bool, undo: Undo) -> None:
        wanted = {module: self._as_found(module) for module in self._modules}
        self._add_removed_global_hooks(wanted)
        for module, state in wanted.items():
            undo[id(module)] = _write, module, _read(module)  # the replay itself may write to any of them
            _write(module, state)
        for saved, buffer in zip(self._buffers, buffers, strict=True):
            if id(saved.table) not in undo:
                undo[id(saved.table)] = _write_buffers, saved.table, dict(saved.table.items())
            saved.table[saved.name] = buffer
        for parameter, trains in self._trains:
            if (unfreezes or not trains) and (parameter.requires_grad != trains or is_overridden(parameter)):
                undo.setdefault(id(parameter), (_set_trains, parameter, parameter.requires_grad))
                _set_trains(parameter, trains)

    def _as_found(self, module: nn.Module) -> _Module:
        """A table that has changed is replaced and not edited, as the handles of hooks go on editing it."""
        kind, found = self._modules[module]
        attributes = _copy(found)
        if module in self._code:
            forward, tables = self._code[module]
            for name in _torch.CALL_TABLES:
                if (found[name] or name in tables) and not _are_alike(found[name], tables.get(name, {})):
                    attributes[name] = OrderedDict(tables.get(name, ()))
            if kind.forward is not forward and type(forward) is FunctionType:
                kind = type(kind.__name__, (kind,), {"forward": forward})  # other stages use the class itself
        return kind, attributes

    def _add_removed_global_hooks(self, wanted: dict[nn.Module, _Module]) -> None:
        """They become hooks of each module, because the global tables also apply to the other stages."""
        if not self._global_hooks:
            return
        present = {key for table in _torch.global_hook_tables().values() for key in table}
        for name, table in self._global_hooks.items():
            if removed := {key: value for key, value in table.items() if key not in present}:
                for module in {*wanted, *self._root.modules()} - {self._root}:
                    _, attributes = wanted.setdefault(module, _read(module))
                    attributes[name] = OrderedDict(removed | attributes[name])


def _copy(attributes: dict[str, Any]) -> dict[str, Any]:
    copied = attributes.copy()
    if torch.Generator in map(type, copied.values()):
        copied |= {name: x.clone_state() for name, x in copied.items() if type(x) is torch.Generator}
    return copied


def _are_alike(one: dict[Any, Any], other: dict[Any, Any]) -> bool:
    """Whether two tables hold the very same objects in the same order."""
    return list(one) == list(other) and all(map(is_, list(one.values()), other.values()))


def _read(module: nn.Module) -> _Module:
    return type(module), module.__dict__.copy()


def _write(module: nn.Module, state: _Module) -> None:
    (kind, values), attributes = state, module.__dict__
    if type(module) is not kind:
        module.__class__ = kind
    # Newer Pythons count setting an attribute to its own value as a write, which would look like state.
    if not _are_alike(attributes, values):
        attributes.update({name: x for name, x in values.items() if attributes.get(name, values) is not x})
    if len(attributes) != len(values):
        for name in attributes.keys() - values.keys():
            del attributes[name]


def _write_buffers(table: dict[str, Any], buffers: dict[str, Any]) -> None:
    for name, buffer in buffers.items():
        table[name] = buffer


def _set_trains(parameter: Tensor, trains: bool) -> None:
    parameter.requires_grad = trains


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
