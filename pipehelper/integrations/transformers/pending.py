"""Losses that are computed later than the code around them believes, and only as long as it cannot tell."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any, Protocol

from torch import Tensor

from pipehelper import _torch
from pipehelper.batch import map_tensors
from pipehelper.runtime.layers.shortcuts import OwnMode
from pipehelper.runtime.memory.parameters import lies_in_weight
from pipehelper.runtime.state.writes import written_by

_SCALE = {"mul", "div", "__rmul__", "__truediv__", "true_divide", "multiply", "divide"}
_SCALE_IN_PLACE = {"mul_", "div_", "__imul__", "__idiv__", "__itruediv__"}
_KEEP = {"mean", "sum", "float", "clone", "to", "squeeze"}
_LAYOUT = (Tensor.device, Tensor.is_cuda, Tensor.is_cpu, Tensor.shape, Tensor.ndim)
_REVEALING = (Tensor.grad, Tensor.data)


class Source(Protocol):
    """The call whose loss is pending."""

    def value(self) -> Tensor:
        """The loss, which is computed now if it has not been yet."""

    def backward(self, factor: Tensor) -> bool:
        """Promise the gradient of the loss times `factor`. False means that it has been computed already."""


class PendingLoss(Tensor):
    """A source's loss times `factor`. Scaling, detaching and `backward` leave it pending."""

    source: Source
    factor: Tensor
    is_detached: bool

    @classmethod
    def of(cls, source: Source, factor: Tensor, is_detached: bool = False) -> PendingLoss:
        loss = factor.as_subclass(cls)
        loss.source, loss.factor, loss.is_detached = source, factor, is_detached
        return loss

    def computed(self) -> Tensor:
        loss = self.source.value().to(self.factor.device) * self.factor
        return loss.detach() if self.is_detached else loss

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if args and isinstance(loss := args[0], cls):
            others = args[1:]
            if name == "__get__" and getattr(func, "__self__", None) in _LAYOUT:
                return func(loss.factor)
            if name == "detach":
                return cls.of(loss.source, loss.factor, is_detached=True)
            if name in _KEEP or (name in _SCALE and _is_number(*others, **kwargs)):
                return cls.of(loss.source, func(loss.factor, *others, **kwargs), loss.is_detached)
            if name in _SCALE_IN_PLACE and _is_number(*others, **kwargs):
                loss.factor = func(loss.factor.clone(), *others)
                return loss
            is_plain = not (others or loss.is_detached) and all(
                x is None or x is False for x in kwargs.values()
            )
            if name == "backward" and is_plain and loss.source.backward(loss.factor):
                return None
        args, kwargs = map_tensors(lambda x: x.computed() if isinstance(x, cls) else x, (args, kwargs))
        return func(*args, **kwargs)


def _is_number(other: Any = None, /, *more: Any, **options: Any) -> bool:
    is_constant = type(other) is Tensor and not other.dim() and not other.requires_grad
    return (isinstance(other, Real) or is_constant) and not (more or options)


class WatchWeights(OwnMode):
    """Calls `before` whenever this thread is about to use a gradient or to change a weight."""

    def __init__(self, before: Callable[[], None]) -> None:
        super().__init__()
        self._before, self._thread = before, threading.get_ident()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_revealing = (
            name in ("__set__", "requires_grad_", "detach") or getattr(func, "__self__", None) in _REVEALING
        )
        touched = args[:1] if is_revealing else written_by(func, args, kwargs)
        if threading.get_ident() == self._thread and any(map(_is_weight, touched)):
            self._before()
        return func(*args, **kwargs)


@contextmanager
def unwatched() -> Iterator[None]:
    """For code that is known not to do either, and that would be slow under a function mode."""
    function_modes, dispatch_modes = _torch.active_modes()
    others = [mode for mode in function_modes if not isinstance(mode, WatchWeights)]
    with _torch.modes_replaced(others, dispatch_modes):
        yield


def _is_weight(tensor: Tensor) -> bool:
    """A view counts, as in `weight[index] += noise`."""
    return not isinstance(tensor, PendingLoss) and lies_in_weight(tensor)
