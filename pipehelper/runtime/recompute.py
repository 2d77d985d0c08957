"""Running a layer again in the backward pass, exactly as it ran the first time and without a trace."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipehelper import _torch
from pipehelper.batch import leaves, map_tensors, snapshot

if TYPE_CHECKING:
    from pipehelper.runtime.gates import Gate
    from pipehelper.runtime.passage import Passage


class _Buffer(NamedTuple):
    owner: nn.Module
    name: str
    value: Tensor


class Recomputation:
    """One call of a layer that keeps its inputs and drops its activations."""

    def __init__(self, passage: Passage, gate: Gate) -> None:
        self._passage, self._gate, self._device = passage, gate, passage.device
        self._seed = None if passage.dice is None else passage.dice.seed
        self._live: tuple[Any, Any] | None = None

    def run(self, args: Any, kwargs: Any) -> Any:
        gate = self._gate
        inputs = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        versions = list(map(_torch.version, inputs))
        self._live = args, kwargs
        # As they are now: the layer may append to a cache, or overwrite its input.
        self._arguments = self._untouched(snapshot((args, kwargs)))
        buffers = list(_buffers(gate.module))
        self._buffers = [buffer._replace(value=buffer.value.clone()) for buffer in buffers]
        buffer_versions = [_torch.version(buffer.value) for buffer in buffers]

        # Given the tensors, `checkpoint` knows the autocast device and notices later writes to them.
        kept = [leaf for leaf in leaves(self._arguments) if isinstance(leaf, Tensor)]
        output = checkpoint(self._call, *kept, use_reentrant=False, preserve_rng_state=False)

        gate.writes_inputs = bool(gate.writes_inputs) or versions != list(map(_torch.version, inputs))
        self._buffers = [
            saved
            for saved, buffer, version in zip(self._buffers, buffers, buffer_versions, strict=True)
            if _has_moved(buffer, version)
        ]
        return output

    def _call(self, *_: Tensor) -> Any:
        if self._live is not None:
            (args, kwargs), self._live = self._live, None
            return self._passage.run_layer(self._gate, args, kwargs, checkpointed=True)
        with self._passage.replaying(self._gate, self._device, self._seed), _swapped(self._buffers):
            return self._passage.run_layer(self._gate, *self._untouched(snapshot(self._arguments)))

    def _untouched(self, arguments: Any) -> Any:
        if self._gate.writes_inputs is False:
            return arguments
        clones: dict[int, Tensor] = {}  # a tensor that is passed twice stays one tensor
        return map_tensors(lambda t: t if _is_weight(t) else clones.setdefault(id(t), t.clone()), arguments)


@contextmanager
def buffers_protected(module: nn.Module) -> Iterator[None]:
    """Keep a replay by the model's own checkpointing from updating buffers a second time."""
    with _swapped(list(_buffers(module))):
        yield


@contextmanager
def _swapped(buffers: list[_Buffer]) -> Iterator[None]:
    present = [buffer._replace(value=getattr(buffer.owner, buffer.name)) for buffer in buffers]
    try:
        with torch.no_grad():
            for owner, name, value in buffers:
                setattr(owner, name, value.clone())
        yield
    finally:
        for owner, name, value in present:
            setattr(owner, name, value)


def _buffers(layer: nn.Module) -> Iterator[_Buffer]:
    for owner in layer.modules():
        for name, value in _torch.own_buffers(owner).items():
            if value is not None:
                yield _Buffer(owner, name, value)


def _has_moved(buffer: _Buffer, version: int | None) -> bool:
    rebound = getattr(buffer.owner, buffer.name) is not buffer.value
    # The normalisation kernels write their statistics without counting it.
    return rebound or _torch.version(buffer.value) != version or isinstance(buffer.owner, _torch.NormBase)


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter)
