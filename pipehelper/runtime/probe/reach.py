"""What a layer's code can get hold of, other than its arguments.

Watching a layer is not enough to know what it may do, because a branch that no chunk has taken yet may use a
tied weight, another layer, or a tensor in a closure. So this follows its attributes and its code.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper.batch.tree import SCALARS
from pipehelper.runtime.config import Layer
from pipehelper.runtime.layers.forward import Forward

_DEPTH = 4  # the references that are followed from a module
_MOST_ITEMS = 1000  # of one container; a larger one is a vocabulary or the like
_SET_GENERATORS = frozenset({"manual_seed", "fork_rng", "set_rng_state"})


def self_contained(layers: Iterable[tuple[nn.Module, Layer]]) -> frozenset[str]:
    """The names of the layers that can reach only tensors of their own device."""
    cleared: defaultdict[torch.device, dict[int, Any]] = defaultdict(dict)
    return frozenset(
        layer.name
        for module, layer in layers
        if not layer.is_outer
        and not _reaches(module, partial(_is_foreign, layer.device), cleared[layer.device])
    )


def set_generators(layers: Iterable[tuple[nn.Module, Layer]]) -> frozenset[str]:
    """The names of the layers whose code may seed or rewind the default random generators."""
    cleared: dict[int, Any] = {}
    return frozenset(layer.name for module, layer in layers if _reaches(module, _sets_generators, cleared))


def names_in(code: CodeType) -> Iterator[str]:
    """The attributes and global variables that some code uses. Its strings count too, for `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def _is_foreign(device: torch.device, value: Any) -> bool:
    if issubclass(type(value), Tensor):
        return value.device != device and not (value.is_cpu and value.dim() == 0)
    # During a call, another stage may put a tensor into an empty container that a function shares with it.
    return type(value) is FunctionType and any(map(_is_empty, _variables_of(value)))


def _sets_generators(value: Any) -> bool:
    is_the_models = type(value) is FunctionType and not _is_general(value)
    return is_the_models and not _SET_GENERATORS.isdisjoint(names_in(value.__code__))


def _reaches(root: nn.Module, is_sought: Callable[[Any], bool], cleared: dict[int, Any]) -> bool:
    """`cleared` has what earlier searches went through in vain. Layers share most of their code."""
    seen: dict[int, Any] = {}
    queue: deque[tuple[Any, int]] = deque([(root, _DEPTH)])
    while queue:
        value, depth = queue.popleft()
        if type(value) in SCALARS or id(value) in seen or id(value) in cleared:
            continue
        if is_sought(value):
            return True
        seen[id(value)] = value
        if issubclass(type(value), nn.Module):
            parts = (*vars(value).values(), *type(value).__mro__)
            queue += ((part, _DEPTH) for part in parts if not _is_empty(part))
        elif depth:
            queue += ((part, depth - 1) for part in _parts_of(value))
    cleared.update(seen)
    return False


def _parts_of(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is FunctionType:
        return _variables_of(value)
    if issubclass(kind, type):
        is_the_models = issubclass(value, nn.Module) and not _is_general(value)
        return [part for name, part in vars(value).items() if name != "__init__"] if is_the_models else ()
    if issubclass(kind, Forward):
        return [value.replaced]
    if issubclass(kind, weakref.ref):
        return [value()]
    return () if issubclass(kind, ModuleType | Tensor) else gc.get_referents(value)[:_MOST_ITEMS]


def _variables_of(function: FunctionType) -> list[Any]:
    """What a function can name, besides its arguments."""
    if _is_general(function):
        return []
    names = set(names_in(function.__code__))
    variables = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    variables += [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            variables.append(cell.cell_contents)
    # A Python module or a class can serve as a namespace, as in `settings.table`.
    namespaces = [vars(variable) for variable in variables if issubclass(type(variable), ModuleType | type)]
    return [*variables, *(space[name] for space in namespaces for name in names if name in space)]


def _is_general(code: FunctionType | type) -> bool:
    """PyTorch's and Python's own code holds none of a model's tensors."""
    package = (code.__module__ or "").partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def _is_empty(value: Any) -> bool:
    return type(value) in (dict, list, deque) and not value
