"""Weights on another device or in another dtype: made once a step, and shared by all its chunks."""

from __future__ import annotations

import threading
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.runtime.memory.accumulators import Accumulator
from pipehelper.runtime.memory.gradients import store_for
from pipehelper.runtime.memory.links import Links


def is_weight(tensor: Tensor) -> bool:
    """A parameter, or a view of all of one, such as its transpose. A slice is cheaper to copy by itself."""
    if isinstance(tensor, nn.Parameter):
        return True
    if not isinstance(base := _torch.base_of(tensor), nn.Parameter):
        return False
    whole = tensor.numel() == base.numel() and tensor.dtype == base.dtype
    return whole and base.is_contiguous() and base.storage_offset() == tensor.storage_offset() == 0


def lies_in_weight(tensor: Tensor) -> bool:
    """Whether it is a parameter or any view of one. Unlike with `is_weight`, a part of it counts."""
    return isinstance(tensor, nn.Parameter) or isinstance(_torch.base_of(tensor), nn.Parameter)


class ParameterStore:
    """`ready` marks where each device's queue stood when the step began. A copy need not wait for more."""

    def __init__(self, links: Links, ready: Mapping[torch.device, torch.Event]) -> None:
        self._links, self._ready = links, ready
        self._values: dict[tuple[Tensor, torch.device, torch.dtype], tuple[Tensor, int | None]] = {}
        self._accumulators: dict[Tensor, Accumulator] = {}
        self._pins: list[Tensor] = []
        self._lock = threading.Lock()

    def value(self, parameter: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The parameter's value there, with no graph."""
        if parameter.device == device and parameter.dtype == dtype:
            return parameter
        version = _torch.version(parameter)
        with self._lock:
            value, copied_at = self._values.get((parameter, device, dtype), (None, version))
            if value is None or copied_at != version:
                ready = self._ready.get(parameter.device) if value is None else None
                with torch.inference_mode(False):  # a later pass of the same step may want to save it
                    value = self._links.move(parameter.detach(), device, ready).to(dtype)
                self._values[parameter, device, dtype] = value, version
            return value

    def get(self, parameter: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
        """The same value, with a way back for its gradient. It may be any tensor that `is_weight`."""
        if not isinstance(parameter, nn.Parameter) and (base := _torch.base_of(parameter)) is not None:
            with torch.set_grad_enabled(torch.is_grad_enabled() and parameter.requires_grad):
                return self.get(base, device, dtype).as_strided(parameter.shape, parameter.stride(), 0)
        value = self.value(parameter, device, dtype or parameter.dtype)
        if value is parameter or not (parameter.requires_grad and torch.is_grad_enabled()):
            return value
        return _UseCopy.apply(parameter, [value], self)

    def accumulator(self, parameter: Tensor, is_shared: bool = True) -> Accumulator:
        """For a forward pass to keep in its graph. The node stays pinned until `clear`."""
        if (found := self._accumulators.get(parameter)) is None:
            with self._lock:
                found = self._accumulators[parameter] = Accumulator(parameter, is_shared, self._pins)
        return found

    def deliver(self, gradient: Tensor, accumulator: Accumulator) -> Tensor | None:
        """What to hand to autograd for a parameter's gradient, which may have arisen on another device."""
        parameter = accumulator.parameter
        if gradient.device == parameter.device:
            return gradient
        if gradient.layout is torch.strided and (turn := store_for(accumulator)) is not None:
            turn.add(parameter, gradient)  # it travels to the parameter once, at the end of the step
            return None
        return self.send_home(gradient, parameter)

    def send_home(self, gradient: Tensor, parameter: Tensor) -> Tensor:
        return self._links.move(gradient, parameter.device)

    def expect_writes(self) -> None:
        """The model writes to weights during the step, so copies must wait for more than its start."""
        with self._lock:
            self._ready = {}
        self._links.fence()

    def forget(self, parameters: Container[Tensor]) -> None:
        """Free the copies of these."""
        with self._lock:
            self._values = {key: value for key, value in self._values.items() if key[0] not in parameters}

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
            self._accumulators.clear()
            self._pins.clear()


class _UseCopy(torch.autograd.Function):
    """Each use has a node of its own. One that all chunks shared could not run in each one's turn."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, value: list[Tensor], store: ParameterStore) -> Tensor:
        ctx.store = store
        ctx.accumulator = None if value[0].device == parameter.device else store.accumulator(parameter)
        ctx.set_materialize_grads(False)
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        if gradient is None or ctx.accumulator is None:
            return gradient, None, None
        return ctx.store.deliver(gradient, ctx.accumulator), None, None
