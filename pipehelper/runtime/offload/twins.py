"""A layer's weights on its device. They stand in for the host's parameters while the layer runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.batch import map_tensors, snapshot, tensors
from pipehelper.placement.quantised import is_bitsandbytes
from pipehelper.runtime.memory.aliases import is_plain
from pipehelper.runtime.offload.gradients import Gradient
from pipehelper.runtime.offload.mirrors import Mirror

_locks: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()  # calls may come from any thread


class _Running(threading.local):
    twins: Twins | None = None


_running = _Running()


class _Swap(NamedTuple):
    """An attribute of `module`, and what takes its place."""

    module: nn.Module
    key: str
    original: Any
    twin: Any


class _Parameters(dict[str, Any]):
    """A module's table of parameters, in which only the thread that runs the layer finds the twins.

    Another chunk's loss may be reading the model's parameters, and a twin would lose its memory under it.
    """

    def __init__(self, originals: dict[str, Any], twins: dict[str, Tensor]) -> None:
        super().__init__(originals | twins)
        self._originals, self._given = originals, originals | twins
        self.thread: int | None = None

    def __getitem__(self, key: str) -> Any:
        return dict.__getitem__(self, key) if self._shows_twins() else self._originals[key]

    def items(self) -> Any:
        return dict.items(self) if self._shows_twins() else self._originals.items()

    def _shows_twins(self) -> bool:
        # The compiler cannot trace a thread's identity, and its guards read the table directly.
        return torch.compiler.is_dynamo_compiling() or self.thread == threading.get_ident()

    def is_intact(self) -> bool:
        return list(map(id, self.values())) == list(map(id, self._given.values()))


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
            self._storages = set(map(_torch.storage_id, self._made.values()))
        self._tables = [swap.twin for swap in self._swaps if swap.key == _torch.PARAMETERS]

    def run(self, layer: Callable[[], Any]) -> Any:
        """Call the layer with the twins in place."""
        versions = list(map(_torch.version, self.weights.values()))
        _torch.intercept_checkpoints(_replayed_with_twins)
        output = self.call_installed(layer)
        is_written = versions != list(map(_torch.version, self.weights.values()))
        if is_written or not all(table.is_intact() for table in self._tables):
            raise RuntimeError(
                f"{self._name} changes a weight in its forward pass, but that weight is streamed, so the "
                "change would be lost. Make it a buffer, which stays on the device."
            )
        with _torch.no_function_modes():
            if not any(map(self._is_view, tensors(output))):
                return output
            return map_tensors(lambda x: x.clone() if self._is_view(x) else x, output)

    def take_gradients(self) -> list[Gradient]:
        found = []
        for weight, twin in self.weights.items():
            gradient, twin.grad = twin.grad, None
            if gradient is not None and weight.requires_grad:
                found.append(Gradient(weight, gradient.to_dense()))
        return found

    def remove(self) -> None:
        for module, key, original, twin in self._swaps:
            if vars(module).get(key) is twin:
                vars(module)[key] = original

    def call_installed(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (outer := _running.twins) is self:
            return function(*args, **kwargs)
        caches = torch.is_autocast_cache_enabled()
        with self._lock:
            try:
                torch.set_autocast_cache_enabled(False)  # it would keep a cast of every layer's weights
                for table in self._tables:
                    table.thread = threading.get_ident()
                for module, key, _, twin in self._swaps:
                    vars(module)[key] = twin
                _running.twins = self
                return function(*args, **kwargs)
            finally:
                _running.twins = outer
                torch.set_autocast_cache_enabled(caches)
                self.remove()

    def _is_view(self, tensor: Tensor) -> bool:
        """Whether it would lose its memory with the twins."""
        return is_plain(tensor.data) and _torch.storage_id(tensor) in self._storages

    def _swaps_in(self, module: nn.Module) -> Iterator[_Swap]:
        own = _torch.own_parameters(module)
        on_host = {key: weight for key, weight in own.items() if weight is not None and weight.is_cpu}
        for weight in on_host.values():
            if weight not in self.weights:
                self.weights[weight] = self._twin_of(weight)
        if on_host:
            twins = {key: self.weights[weight] for key, weight in on_host.items()}
            yield _Swap(module, _torch.PARAMETERS, own, _Parameters(own, twins))
        for key, value in vars(module).items():
            # An 8-bit layer moves its weight into such an object of its own.
            if on_host and is_bitsandbytes(value) and not isinstance(value, Tensor | nn.Module):
                yield _Swap(module, key, value, snapshot(value, self._on_device))
            # The layer is recomputed already, so transformers' checkpoint would only run it a third time.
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


def _replayed_with_twins(function: Callable[..., Any], preserves: bool) -> tuple[Callable[..., Any], bool]:
    """A checkpoint inside a layer runs its function again after the layer has returned."""
    twins = _running.twins
    return function if twins is None else partial(twins.call_installed, function), preserves
