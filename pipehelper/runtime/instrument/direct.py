"""Calling a placed model, or a part of it, without the pipeline: one chunk, no turns, the caller's thread."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

from pipehelper import _torch
from pipehelper.batch import first_device, map_tensors
from pipehelper.runtime.config import StepConfig
from pipehelper.runtime.context import ChunkContext, Host, LayerHook, thread
from pipehelper.runtime.instrument.instrumentation import Instrumentation
from pipehelper.runtime.interrupts import restoring_thread_state
from pipehelper.runtime.layers import generators
from pipehelper.runtime.layers.checkpoints import OwnCheckpoints
from pipehelper.runtime.layers.device_mode import DeviceModeInLayers, auto_device
from pipehelper.runtime.layers.recompute import Recompute
from pipehelper.runtime.layers.rng import ChunkRNG, RNGPolicy
from pipehelper.runtime.memory.arguments import PendingArgs
from pipehelper.runtime.memory.clones import InputClones
from pipehelper.runtime.memory.parameters import ParameterStore
from pipehelper.runtime.observations import Observations
from pipehelper.runtime.offload.streamer import StreamWeights
from pipehelper.runtime.probe.cache import Known
from pipehelper.runtime.probe.facts import ModelFacts
from pipehelper.runtime.probe.reach import self_contained
from pipehelper.runtime.state.snapshot import Snapshot

T = TypeVar("T")


def call_directly(
    instrumentation: Instrumentation,
    module: nn.Module,
    forward: Callable[..., Any],
    device: torch.device,
    args: Any,
    kwargs: Any,
    host: Host | None = None,
) -> Any:
    """As with accelerate's `device_map`, the result goes to the device of the first input.

    With a `host`, nothing is moved ahead of the layers' turns, which would stall a device that others use.
    """
    is_replay = _torch.in_backward()

    def call(context: ChunkContext) -> Any:
        if is_replay or host or not instrumentation.moves:
            return forward(*args, **kwargs)
        home, fetch = first_device((args, kwargs)), context.activations.fetch
        with auto_device(False):
            pending = PendingArgs(context.activations, args, kwargs, device)
            moved_args, moved_kwargs = pending.receive()
        output = forward(*moved_args, **moved_kwargs)
        with auto_device(False):
            pending.write_back()
            if home is None:
                return output
            return map_tensors(lambda t: t if isinstance(t, nn.Parameter) else fetch(t, home), output)

    # The calls of a parallelized model draw alike with and without gradients, as its steps do.
    seeded = is_replay or (
        module.training and (torch.is_grad_enabled() or instrumentation.router is not None)
    )
    return run_directly(instrumentation, module, call, device=device, seeded=seeded, host=host)


def host_of(instrumentation: Instrumentation) -> Host | None:
    """The chunk of another pipeline that is calling this model, if its layers can use that chunk's turns."""
    chunk = thread.context
    if chunk is None or chunk.cursor is None or chunk.layer is not None or _torch.in_backward():
        return None
    own, theirs = instrumentation.stage_devices, chunk.config.devices
    if not (chunk.config.is_cut and set(own) <= set(theirs)):
        return None
    stages = []
    for stage, device in enumerate(own):
        # Several stages may share a device, as CPU workers do. Then take the one that is as far along.
        alike = stage * len(theirs) // len(own)
        on_device = (index for index, each in enumerate(theirs) if each == device)
        stages.append(min(on_device, key=lambda index: abs(index - alike)))
    return Host(chunk, stages)


def run_directly(
    instrumentation: Instrumentation,
    module: nn.Module,
    function: Callable[[ChunkContext], T],
    *,
    device: torch.device | None = None,
    seeded: bool,
    chunk: int = 0,
    instead_of_recompute: LayerHook | None = None,
    host: Host | None = None,
) -> T:
    """Run `function`, which calls `module` and may mix devices anywhere, as a chunk without turns.

    `seeded` is for checkpoints, which by themselves restore only the generators of their arguments' devices.
    `chunk` then says whose numbers to draw.
    """
    device = device or instrumentation.stage_devices[0]

    def run() -> T:
        current = torch.accelerator.current_device_index() if instrumentation.moves and not host else None
        with generators.released(), torch.accelerator.device_index(current):
            return _run(
                instrumentation,
                module,
                function,
                device,
                chunk if seeded else None,
                instead_of_recompute,
                host,
            )

    return restoring_thread_state(run, instrumentation.stage_devices)


def _run(
    instrumentation: Instrumentation,
    module: nn.Module,
    function: Callable[[ChunkContext], T],
    device: torch.device,
    chunk: int | None,
    instead_of_recompute: LayerHook | None,
    host: Host | None,
) -> T:
    links, moves, cache = instrumentation.links, instrumentation.moves, instrumentation.direct_facts
    config = StepConfig(
        instrumentation.modules, instrumentation.stage_devices, links, ParameterStore(links, {}), moves
    )
    kind, seen = (weakref.ref(module), module.training), Observations()
    known = _recall(instrumentation, module, kind)
    facts = cache.corrected(ModelFacts() if known is None else known.facts)

    hooks: list[LayerHook] = [OwnCheckpoints(always_seeds=instrumentation.draws_directly)]
    streamer = instrumentation.streamer(module, config.parameters)
    stream = None if streamer is None else StreamWeights(streamer, is_direct=True)
    if instead_of_recompute is not None:
        hooks.append(instead_of_recompute)
    if stream or (instrumentation.recomputes and instead_of_recompute is None):
        hooks.append(Recompute(InputClones(parks=bool(stream)), park=None if stream is None else stream.park))
    if chunk is not None:
        policy = RNGPolicy(instrumentation.generators, watches_all=True)
        hooks.append(ChunkRNG(generators.peek_seed(), chunk, policy, seen))
    if stream is not None:
        hooks.append(stream)
    if moves:
        hooks.append(DeviceModeInLayers(facts.self_contained, facts.needs_device_mode))
    context = ChunkContext(config, seen, device, host=host)
    context.set_hooks(hooks)
    try:
        with (
            nullcontext() if streamer is None else streamer.running(),
            context.entered(forward=not _torch.in_backward()),
            auto_device(moves),
        ):
            result = function(context)
    finally:
        config.parameters.clear()
        context.close()
        if seen.device_error:
            cache.note_device_error()
        if seen.drew:
            instrumentation.note_direct_draw()
            generators.spend_seed()
    if known is not None and seen.needs_device_mode:
        cache.remember(kind, Known(facts.merged([seen], len(config.devices)), known.snapshot))
    return result


def _recall(instrumentation: Instrumentation, module: nn.Module, kind: Any) -> Known | None:
    """Which layers can do without the device mode. None means that finding out would not pay."""
    cache = instrumentation.direct_facts
    if not instrumentation.moves or instrumentation.modules.get(weakref.ref(module)) is not None:
        return None
    if isinstance(found := cache.recall(kind), Known):
        return found
    if found.is_chronic:
        return None
    inside = set(module.modules())
    layers = [(each, layer) for each, layer in instrumentation.layers() if each in inside]
    known = Known(ModelFacts(self_contained=self_contained(layers)), Snapshot(module.named_modules()))
    cache.remember(kind, known)  # now, since a call whose layers all run in slices adds nothing to it
    return known
