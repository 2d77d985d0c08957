"""Which layers have no way to meet a tensor of another device, other than through their arguments.

Only those may run without `AutoDeviceMode`. Watching a layer is not enough to tell, because a branch that no
chunk has taken yet may use a tied weight, another layer, or a tensor in a closure.
"""

from __future__ import annotations

import gc
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper.batch.tree import SCALARS
from pipehelper.runtime.context import Layer
from pipehelper.runtime.layers.forward import Forward

_DEPTH = 4  # the references that are followed from a module, or from one of its methods
_MOST_ITEMS = 1000  # of one container; a larger one is a vocabulary or the like


def self_contained(layers: Iterable[tuple[nn.Module, Layer]]) -> frozenset[str]:
    """The names of those layers from which only tensors of their own device can be reached."""
    cleared: defaultdict[torch.device, dict[int, Any]] = defaultdict(dict)  # layers share most of their code
    return frozenset(
        layer.name
        for module, layer in layers
        if layer.stages and _reaches_only(layer.device, module, cleared[layer.device])
    )


def _reaches_only(device: torch.device, root: nn.Module, cleared: dict[int, Any]) -> bool:
    seen: dict[int, Any] = {}
    queue: deque[tuple[Any, int]] = deque([(root, _DEPTH)])
    while queue:
        value, depth = queue.popleft()
        if type(value) in SCALARS or id(value) in seen or id(value) in cleared:
            continue
        seen[id(value)] = value
        kind = type(value)
        if issubclass(kind, Tensor):
            if value.device != device and not (value.is_cpu and value.dim() == 0):
                return False
        elif issubclass(kind, nn.Module):
            queue += (
                (part, _DEPTH) for part in (*vars(value).values(), *kind.__mro__) if not _is_empty(part)
            )
        elif depth and kind is FunctionType:
            variables = list(_variables_of(value))
            if any(map(_is_empty, variables)):  # another stage may put a tensor there during a call
                return False
            queue += ((variable, depth - 1) for variable in variables)
        elif depth:
            queue += ((part, depth - 1) for part in _parts_of(value))
    cleared.update(seen)
    return True


def _parts_of(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, type):
        is_the_models = issubclass(value, nn.Module) and not value.__module__.startswith("torch.")
        return [part for name, part in vars(value).items() if name != "__init__"] if is_the_models else ()
    if issubclass(kind, Forward):
        return [value.replaced]
    if issubclass(kind, weakref.ref):
        return [value()]
    return () if issubclass(kind, ModuleType) else gc.get_referents(value)[:_MOST_ITEMS]


def _variables_of(function: FunctionType) -> Iterator[Any]:
    """What a function can name, besides its arguments."""
    if (function.__module__ or "").startswith("torch."):
        return
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            yield cell.cell_contents
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    yield from (function.__globals__.get(name) for name in _names_in(function.__code__))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_empty(value: Any) -> bool:
    return type(value) in (dict, list, deque) and not value
