"""The methods of a parallelized model that differ from its own, apart from `forward`.

Each does what the model's own did once the instrumentation has no `router`, as in a copy of part of a model.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipehelper import _torch
from pipehelper.runtime.instrument.instrumentation import Instrumentation, Router
from pipehelper.runtime.layers.forward import Forward

_MOVES = {Tensor.cpu, Tensor.cuda, Tensor.xpu}


class Generate(Forward):
    """`model.generate`, as the pipeline runs it."""

    method = "generate"

    def __init__(self, module: nn.Module, instrumentation: Instrumentation) -> None:
        super().__init__(module, self.method)
        self.instrumentation = instrumentation

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (router := self.instrumentation.router) is None:
            return self.inner(*args, **kwargs)
        return router.generate(self.inner, args, kwargs)


class KeepPlacement(Forward):
    """The method behind `to`, `cuda`, `half` and their like, which a module's parent calls too.

    The one on the model itself holds the `router`, so that a copy of the whole model has one.
    """

    method = _torch.APPLY

    def __init__(self, module: nn.Module, instrumentation: Instrumentation, router: Router | None) -> None:
        super().__init__(module, self.method)
        self.instrumentation, self.router = instrumentation, router

    def __call__(self, convert: Callable[[Tensor], Tensor], /, *args: Any, **kwargs: Any) -> Any:
        if not self.instrumentation.is_in_place():  # it was loaded onto other devices, and is a plain model
            self.instrumentation.router = None
        if (router := self.instrumentation.router) is not None and router.is_open:
            for child in filter(self._is_unplaced, self.module.children()):
                getattr(child, self.method)(convert)
            convert = partial(_without_moving, convert)
        return self.inner(convert, *args, **kwargs)

    def _is_unplaced(self, child: nn.Module) -> bool:
        """Such a module, a metric for one, has tensors that no plan knows. They go where the user says."""
        is_layer = self.instrumentation.modules.get(weakref.ref(child)) is not None
        return not is_layer and next(chain(child.parameters(), child.buffers()), None) is None

    def _load(self, fields: dict[str, Any]) -> None:
        super()._load(fields)
        self.instrumentation.router = self.router or self.instrumentation.router


def _without_moving(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    with _StayOnDevice():
        return convert(tensor)


class _StayOnDevice(TorchFunctionMode):
    """Takes the device out of each conversion. The meta device stays in, since that discards a model."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _MOVES:
            return args[0]
        if func is Tensor.to:
            device, dtype, layout = _torch.conversion(*args[1:], **kwargs)
            if device is not None and device.type != "meta":
                return args[0].to(dtype=dtype, memory_format=layout or torch.preserve_format)
        return func(*args, **kwargs)
