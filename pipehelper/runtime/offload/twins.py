"""A layer's weights on its device. They stand in for the host's parameters while the layer runs."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.batch import snapshot
from pipehelper.placement.quantised import is_bitsandbytes
from pipehelper.runtime.offload.mirrors import Mirror

_locks: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()  # calls may come from any thread


class _Swap(NamedTuple):
    """A parameter of `module`, or else another attribute of it, and what takes its place."""

    module: nn.Module
    key: str
    original: Any
    twin: Any

    @property
    def table(self) -> dict[str, Any]:
        return _torch.own_parameters(self.module) if isinstance(self.twin, Tensor) else vars(self.module)


class Twins:
    """For one call of the model and its backward pass, so they cannot fall behind the host's weights.

    Attributes:
        weights: The twin of each parameter that is on the host.
        mirrors: Their memory, with that of their scales.
    """

    def __init__(self, name: str, layer: nn.Module, device: torch.device) -> None:
        self._name, self._device = name, device
        self._lock = _locks.setdefault(layer, threading.RLock())
        self.weights: dict[nn.Parameter, Tensor] = {}
        self.mirrors: list[Mirror] = []
        self._made: dict[Hashable, Tensor] = {}
        with self._lock, torch.inference_mode(False), _torch.no_function_modes():
            self._swaps = [swap for module in layer.modules() for swap in self._swaps_in(module)]

    @contextmanager
    def installed(self) -> Iterator[None]:
        """A block in which the layer has them."""
        versions, caches = list(map(_torch.version, self.weights.values())), torch.is_autocast_cache_enabled()
        with self._lock:
            try:
                torch.set_autocast_cache_enabled(False)  # it would keep a cast of every layer's weights
                for swap in self._swaps:
                    swap.table[swap.key] = swap.twin
                yield
                is_intact = all(swap.table.get(swap.key) is swap.twin for swap in self._swaps)
            finally:
                torch.set_autocast_cache_enabled(caches)
                self.remove()
        if not is_intact or versions != list(map(_torch.version, self.weights.values())):
            raise RuntimeError(
                f"{self._name} changes a weight in its forward pass, but that weight is streamed, so the "
                "change would be lost. Make it a buffer, which stays on the device."
            )

    def remove(self) -> None:
        for swap in self._swaps:
            if swap.table.get(swap.key) is swap.twin:
                swap.table[swap.key] = swap.original

    def _swaps_in(self, module: nn.Module) -> Iterator[_Swap]:
        on_host = {key: x for key, x in _torch.own_parameters(module).items() if x is not None and x.is_cpu}
        for key, weight in on_host.items():
            if weight not in self.weights:
                self.weights[weight] = self._twin_of(weight)
            yield _Swap(module, key, weight, self.weights[weight])
        for key, value in vars(module).items():
            # An 8-bit layer moves its weight into such an object of its own.
            if on_host and is_bitsandbytes(value) and not isinstance(value, Tensor | nn.Module):
                yield _Swap(module, key, value, snapshot(value, self._on_device))
            # The layer is recomputed already, and a replay by its own checkpoint would not find the twins.
            elif key == "gradient_checkpointing" and value is True:
                yield _Swap(module, key, True, False)

    def _twin_of(self, weight: nn.Parameter) -> Tensor:
        if _torch.inner_tensors(weight):
            return nn.Parameter(self._on_device(weight), weight.requires_grad)
        twin = _torch.as_parameter_like(self._on_device(weight), weight)
        vars(twin).update(snapshot(vars(weight), self._on_device))  # the scales of bitsandbytes are there
        return twin

    def _on_device(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            return tensor
        if _torch.inner_tensors(tensor):
            return _torch.with_inner_tensors(tensor, self._on_device)
        if (key := (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())) not in self._made:
            self._made[key], mirror = Mirror.of(tensor, self._device)
            self.mirrors.append(mirror)
        return self._made[key]
