"""Running a layer again in the backward pass, exactly as it ran the first time and without a trace."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipehelper import _torch
from pipehelper.batch import map_tensors, snapshot, tensors
from pipehelper.runtime.randomness import replayed_seed

if TYPE_CHECKING:
    from pipehelper.runtime.gates import Gate
    from pipehelper.runtime.passage import Passage


_SMALL = 1 << 18


class Call:
    """The circumstances of one call of a gate, kept for its replay by our checkpoint or the model's."""

    def __init__(self, gate: Gate, device: torch.device, seed: int | None) -> None:
        self.gate, self.device, self.seed = gate, device, seed
        self.source: torch.device | None = None  # of its input, if the layer has places in several stages
        modules = list(gate.module.modules())
        self._attributes = [(vars(module), _copy(vars(module))) for module in modules]
        self._buffers = [
            (module, name, buffer, _torch.version(buffer), buffer.detach().clone())
            for module in modules
            for name, buffer in _torch.own_buffers(module).items()
            if buffer is not None
        ]

    def returned(self) -> None:
        """Let go of large buffers that the call has left alone, such as masks."""
        self._buffers = [
            (module, name, buffer, version, value)
            for module, name, buffer, version, value in self._buffers
            if buffer.numel() <= _SMALL  # statistics are often written in ways that no version counts
            or getattr(module, name) is not buffer
            or _torch.version(buffer) != version
        ]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """The layer's attributes and buffers as the call found them, and afterwards as they are now."""
        present = [(attributes, dict(attributes)) for attributes, _ in self._attributes]
        buffers = [(module, name, getattr(module, name)) for module, name, *_ in self._buffers]
        try:
            _restore([(attributes, _copy(values)) for attributes, values in self._attributes])
            for module, name, _, _, value in self._buffers:
                _torch.own_buffers(module)[name] = value.clone()
            yield
        finally:
            _restore(present)
            for module, name, buffer in buffers:
                _torch.own_buffers(module)[name] = buffer


class Checkpointed(dict["Gate", list[Call]]):
    """One chunk's calls that lay inside the model's own checkpoints, which do not say what they replay."""

    def add(self, call: Call) -> None:
        self.setdefault(call.gate, []).append(call)

    def latest(self, gate: Gate) -> Call:
        return self[gate][-1]

    def find(self, gate: Gate, source: torch.device | None) -> Call:
        """The call being replayed: the one that the restored seed points to, or else the latest like it."""
        seed, calls = replayed_seed(), self.get(gate)
        if not calls:  # a direct call's passage ended with its forward
            return Call(gate, gate.device, seed)
        call = max(reversed(calls), key=lambda c: (seed is not None and c.seed == seed, c.source == source))
        calls.remove(call)
        calls.insert(0, call)  # kept for a second backward pass
        return call


class Recomputation:
    """A call of a layer that keeps its inputs and drops its activations."""

    def __init__(self, passage: Passage, call: Call) -> None:
        self._passage, self._call = passage, call
        self._live: tuple[Any, Any] | None = None

    def run(self, args: Any, kwargs: Any) -> Any:
        gate = self._call.gate
        if gate.loses_inputs is None:
            self._passage.inputs_to_check += [(gate, x, _torch.version(x)) for x in tensors((args, kwargs))]
        self._live = args, kwargs
        self._arguments = self._spare((args, kwargs))
        # RReLU saves its noise before it draws it, so stopping at the last saved tensor would leave garbage.
        early_stop = not any(isinstance(module, nn.RReLU) for module in gate.module.modules())
        # Given the tensors, `checkpoint` knows the autocast device, and raises if they are written to later.
        kept = tensors(self._arguments)
        return checkpoint(
            self._run, *kept, use_reentrant=False, preserve_rng_state=False, early_stop=early_stop
        )

    def _run(self, *_: Tensor) -> Any:
        if self._live is not None:
            (args, kwargs), self._live = self._live, None
            passage = self._passage
            expected, passage.hooks = passage.hooks, _torch.saved_tensor_hooks()
            try:
                return passage.run_layer(self._call.gate, args, kwargs)
            finally:
                passage.hooks = expected
        return self._passage.recompute(self._call, lambda: self._spare(self._arguments))

    def _spare(self, arguments: Any) -> Any:
        """A copy of all that might change: the layer may append to a cache, or overwrite its input."""
        arguments = snapshot(arguments)
        if self._call.gate.loses_inputs is False:
            return arguments
        clones = {id(x): x if isinstance(x, nn.Parameter) else x.clone() for x in tensors(arguments)}
        return map_tensors(lambda tensor: clones[id(tensor)], arguments)


def learn_which_inputs_are_lost(inputs: list[tuple[Gate, Tensor, int | None]]) -> None:
    """At the end of a forward: only layers whose inputs were overwritten since need to keep clones."""
    for gate, tensor, version in inputs:
        gate.loses_inputs = bool(gate.loses_inputs) or _torch.version(tensor) != version
    inputs.clear()


def _copy(attributes: dict[str, Any]) -> dict[str, Any]:
    copied = dict(attributes)
    if torch.Generator in map(type, attributes.values()):
        copied |= {name: x.clone_state() for name, x in attributes.items() if type(x) is torch.Generator}
    return copied


def _restore(saved: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    for attributes, values in saved:
        if len(attributes) != len(values) or not all(map(is_, attributes.values(), values.values())):
            attributes.update(values)
            for name in attributes.keys() - values.keys():
                del attributes[name]
