"""Run operators on tensors that hold no data: quickly, and even where the code wants to see values."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipehelper._torch import GROUPED_MM, ITEM, fake_sibling, is_fake

aten = torch.ops.aten

# Operators that pick indices by score. They run on real random scores, unless the scores are too many.
_CHOICES = (aten.topk, aten.sort, aten.argmax, aten.argmin, aten.max, aten.min)
_MOST_SCORES = 2**24
_META = torch.device("meta")


class _ResultSpec(NamedTuple):
    """How to make an operator's result again. It is a view of the first argument unless it has `size`."""

    size: int | None
    dtype: torch.dtype
    offset: int | torch.SymInt
    shape: torch.Size
    stride: tuple[int, ...]

    def make(self, first: Tensor) -> Tensor:
        storage = (
            first.untyped_storage() if self.size is None else torch.UntypedStorage(self.size, device=_META)
        )
        meta = torch.empty(0, dtype=self.dtype, device=_META).set_(
            storage, self.offset, self.shape, self.stride
        )
        return fake_sibling(first, meta)


class FakeOpRunner:
    """Calls operators. Layers repeat the same calls, so it caches the shapes of the results."""

    def __init__(self) -> None:
        self._specs: dict[Hashable, _ResultSpec] = {}

    def __call__(self, func: Any, args: Any, kwargs: Any) -> Any:
        first = args[0] if args else None
        if not isinstance(first, Tensor) or not is_fake(first):
            return func(*args, **kwargs)
        if func is aten.index.Tensor:  # with real positions for a real mask, the result has a known shape
            args = (first, [position for index in args[1] for position in _positions(index)])
        key = (func, _describe(args), _describe(tuple(kwargs.items())))
        if (spec := self._specs.get(key)) is not None:
            return spec.make(first)
        result = _call(func, first, args[1:], kwargs)
        if isinstance(result, Tensor) and is_fake(result) and _is_repeatable(func, first, result):
            storage = result.untyped_storage()
            size = None if storage is first.untyped_storage() else storage.nbytes()
            self._specs[key] = _ResultSpec(
                size, result.dtype, result.storage_offset(), result.shape, result.stride()
            )
        return result


def _positions(index: Tensor | None) -> Sequence[Tensor | None]:
    if index is None or index.dtype is not torch.bool or not index.dim() or is_fake(index):
        return [index]
    return index.nonzero(as_tuple=True)


def _is_repeatable(func: Any, first: Tensor, result: Tensor) -> bool:
    in_place = func.overloadpacket.__name__.endswith("_") or "out" in func.name().partition(".")[2]
    plain = result.layout is torch.strided and not result.is_complex()
    return plain and not in_place and result.device == first.device


def _describe(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride(), value.storage_offset()
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    return type(value), value  # 1 and 1.0 give different dtypes


def _call(func: Any, first: Tensor, rest: Any, kwargs: Any) -> Any:
    if func is ITEM:
        return torch.zeros((), dtype=first.dtype).item()
    if func is GROUPED_MM and first.dtype != torch.bfloat16:  # its fake kernel accepts only bfloat16
        return func(first.bfloat16(), rest[0].bfloat16(), *rest[1:], **kwargs).to(first.dtype)
    result = func(first, *rest, **kwargs)
    if func.overloadpacket not in _CHOICES or not first.is_floating_point() or first.numel() > _MOST_SCORES:
        return result
    if any(isinstance(other, Tensor) for other in rest):
        return result
    # A router's choice of experts decides the shapes that follow. Random scores spread the tokens evenly.
    chosen = func(torch.rand(first.shape), *rest, **kwargs)
    if isinstance(result, tuple):
        return result[0], chosen[1].to(first.device)
    return result if result.is_floating_point() else chosen.to(first.device)
