"""Streaming for one call of the model, and for its backward pass.

Nothing here knows the schedule. A layer asks for its stage when it is about to run, so any order is right.
In the breadth-first order of a step, each stage is then uploaded once for each direction.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper._warn import warn
from pipehelper.batch import tensors
from pipehelper.runtime.config import Layer
from pipehelper.runtime.context import LayerCall, LayerHook, Proceed
from pipehelper.runtime.executor.timer import TurnTiming
from pipehelper.runtime.memory.aliases import is_plain
from pipehelper.runtime.memory.links import Links
from pipehelper.runtime.memory.parameters import ParameterStore
from pipehelper.runtime.offload.lanes import Lane, StreamedStage
from pipehelper.runtime.offload.mirrors import Mirror

_ONLY_BACKWARD = (
    "The gradients of streamed weights come only from backward() without inputs=, unless the call was made "
    "through pipe(...). This one gives them none."
)


class Streamer:
    """`layers` are those that the call may run. `record` is as for `Lane`."""

    def __init__(
        self,
        layers: Iterable[tuple[nn.Module, Layer]],
        links: Links,
        parameters: ParameterStore,
        record: Callable[[TurnTiming], None] | None,
    ) -> None:
        self._lanes: dict[int, Lane] = {}
        self.places: dict[str, tuple[Lane, StreamedStage]] = {}
        for module, layer in sorted(layers, key=lambda pair: pair[1].stages):
            if (worker := layer.streamed_by) is None:
                continue
            if worker not in self._lanes:
                self._lanes[worker] = Lane(worker, layer.device, links, parameters, record)
            stages = self._lanes[worker].stages
            if not stages or stages[-1].index != layer.stages[0]:
                stages.append(StreamedStage(layer.stages[0]))
            stages[-1].layers.append((module, layer))
            self.places[layer.name] = self._lanes[worker], stages[-1]

    @contextmanager
    def running(self) -> Iterator[None]:
        """The block for a pass through the model. Afterwards the devices hold nothing of it."""
        try:
            yield
            self.finish()
        finally:
            self.close()

    def finish(self) -> None:
        with _torch.no_function_modes():
            for lane in self._lanes.values():
                lane.finish()

    def close(self) -> None:
        with _torch.no_function_modes():
            for lane in self._lanes.values():
                lane.close()


class StreamWeights(LayerHook):
    """For one chunk. A direct call has no step to end its backward pass, so it must see to that itself."""

    def __init__(self, streamer: Streamer, is_direct: bool) -> None:
        self._streamer, self._is_direct = streamer, is_direct
        self._needed: Callable[..., None] | None = None  # what the running layer's nodes call before they run
        self._backward = _torch.NO_BACKWARD
        self._used: set[StreamedStage] = set()

    def park(self, layer: Layer, inputs: Sequence[Tensor]) -> Callable[[], object]:
        """Let a recomputed layer's copies of its inputs wait on the host. The result brings them back."""
        if layer.name not in self._streamer.places:
            return lambda: None
        own = {_torch.storage_id(x): x for x in inputs if x.requires_grad and is_plain(x) and not x.is_cpu}
        mirrors = list(map(Mirror, own.values()))
        _, stage = self._streamer.places[layer.name]
        stage.inputs.update(mirrors)
        stage.will_go_back = True
        return partial(self._enter_backward, layer.name, mirrors)  # which keeps the mirrors alive

    def run_layer(self, proceed: Proceed, call: LayerCall) -> Any:
        if (name := call.layer.name) not in self._streamer.places:
            return proceed(call)
        if call.is_replay:
            self._enter_backward(name)
        try:
            stage = self._enter(name, call.is_replay)
            self._needed = None if call.is_replay else partial(self._before_node, name)
            output = stage.twins[name].run(partial(proceed, call))
            self.after_autograd_function(output)
            return output
        finally:
            self._needed = None
            if not call.is_replay:
                self.after_backward()

    def after_autograd_function(self, output: Any) -> None:
        # Most nodes get a weight from the replay, which loads it. One of bitsandbytes holds it by itself.
        if self._needed is not None:
            with _torch.no_function_modes():
                for node in {x.grad_fn for x in tensors(output) if x.grad_fn is not None}:
                    node.register_prehook(self._needed)

    def after_backward(self) -> None:
        while self._used:
            self._used.pop().users.discard(self)

    def _enter(self, name: str, backward: bool) -> StreamedStage:
        lane, stage = self._streamer.places[name]
        self._used.add(stage)
        with _torch.no_function_modes():
            lane.enter(stage, self, backward)
        return stage

    def _enter_backward(self, name: str, *_: object) -> StreamedStage:
        if self._is_direct and (backward := _torch.backward_id()) not in (self._backward, _torch.NO_BACKWARD):
            self._backward = backward
            _torch.after_backward(_EndOfBackward(self, self._streamer))
        return self._enter(name, backward=True)

    def _before_node(self, name: str, *_: object) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{name} cannot be differentiated twice (create_graph=True) with offload=True: the second "
                "pass would not find its weights and inputs on the device. Leave out one of the two."
            )
        twins = self._enter_backward(name).twins[name]
        if not _torch.backward_fills_every_grad() and any(weight.requires_grad for weight in twins.weights):
            warn(_ONLY_BACKWARD)


class _EndOfBackward:
    """Autograd calls it after a backward pass, and only drops it after one that has failed."""

    def __init__(self, hook: StreamWeights, streamer: Streamer) -> None:
        self._hook, self._streamer = hook, streamer
        self._has_run = False

    def __call__(self) -> None:
        self._hook.after_backward()
        with self._streamer.running():
            self._has_run = True

    def __del__(self) -> None:
        if not self._has_run:  # on free-threaded Python this may come as late as the next backward pass
            self._hook.after_backward()
            self._streamer.close()
