"""Random numbers that depend on the step, the chunk and the place in the model, and on nothing else.

A chunk's forward pass is a chain of segments: the code before a layer, the layer, the code after it. Each
has a seed that follows from the one before. A segment that is known to draw locks the default generators
that it needs, seeds them, and puts them back as they were. Using the real generators keeps compiled code and
the model's own checkpoints working. Segments that draw nothing, or on different devices, never wait.

A segment may also draw for the first time in any chunk, and a checkpoint must then replay those numbers. So
such a late draw is intercepted and given a private generator, whose state is logged. Interception is turned
on for the whole process, and for good, by the first run that needs it. It adds some microseconds to each
random operator, and changes no number outside a step.

All workers share the CPU's generator, so layers that lock it cannot overlap. Where the probe finds that
intercepted operators are its only users, all draws on the CPU are therefore treated as late ones.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper.placement.devices import CPU
from pipehelper.runtime.context import ChunkContext, LayerCall, LayerHook, Proceed, thread
from pipehelper.runtime.layers import generators
from pipehelper.runtime.layers.generators import GeneratorLock, next_seed
from pipehelper.runtime.layers.replay_log import ReplayLog
from pipehelper.runtime.observations import Observations

Draws = Mapping[Hashable, frozenset[torch.device]]
"""For each segment that was watched, the devices on which it drew."""

_NOWHERE: frozenset[torch.device] = frozenset()


@dataclass(frozen=True, slots=True)
class RNGPolicy:
    """How the chunks of one run use the generators.

    Attributes:
        devices: All whose generators they may use, in the order of their locks.
        draws: The generators that each segment must hold, as far as is known.
        set_generators: The recomputed layers that may seed or rewind the default generators themselves.
        watches_all: Whether every segment takes all generators, to find out which it uses.
        contended: Whether any segment is expected to seed a generator. A backward turn must then hold
            them all, if it replays a checkpoint that sets them without a lock.
        expects_replays: Whether the model is known to have such checkpoints, or has recomputed layers.
        checkpoints: Whether it is known to have the former.
        restores_generators: Whether some of those set the generators themselves.
        intercepts: Whether late draws must be intercepted from the start.
        is_idle: Whether every segment is known to draw nothing, and none is expected to be replayed.
        callers_seed: The CPU generator's seed outside of all segments.
    """

    devices: Sequence[torch.device]
    draws: Draws = field(default_factory=dict)
    set_generators: frozenset[str] = frozenset()
    watches_all: bool = False
    contended: bool = False
    expects_replays: bool = False
    checkpoints: bool = False
    restores_generators: bool = False
    intercepts: bool = False
    is_idle: bool = False
    callers_seed: int = field(default_factory=torch.initial_seed)


class ChunkRNG(LayerHook):
    """One chunk's chain of segments."""

    def __init__(self, step_seed: int, chunk: int, policy: RNGPolicy, observations: Observations) -> None:
        self._origin, self._policy, self._seen = (step_seed, chunk), policy, observations
        # A checkpoint saves the generators, so its replay needs them all to have been ours.
        self._takes_all = policy.watches_all or (policy.restores_generators and policy.contended)
        self.only_in_checkpoints = policy.is_idle
        self.expects_checkpoints = policy.watches_all or policy.checkpoints
        self._name: Hashable = None  # of the segment that is running
        self._seeded: _Seeded | None = None
        self._private: dict[torch.device, torch.Generator] = {}
        self._late_draws: ReplayLog[Tensor | None] = ReplayLog()
        self._backward_lock: GeneratorLock | None = None

    @cached_property
    def _seed(self) -> int:
        """That of the latest segment. Most chunks never need one."""
        return generators.chunk_seed(*self._origin)

    def before_forward(self) -> None:
        self._begin("", self._advance())

    def before_layer(self, call: LayerCall) -> None:
        if not call.is_replay:
            self._end()  # the wait for a turn comes next
            call.seed = self._advance()

    def run_layer(self, proceed: Proceed, call: LayerCall) -> Any:
        if call.is_replay:
            return self._replay(proceed, call)
        if self._seen.checkpoints:
            intercept_late_draws()
        self._begin(call.layer.name, self._seed, call)
        output = proceed(call)
        self._end()
        self._begin(("after", call.layer.name), self._advance())
        return output

    def after_forward(self) -> None:
        self._end()

    def before_backward(self) -> None:
        is_contended = self._policy.contended or any(self._seen.draws.values())
        is_restored = self._seen.restores_generators or self._seen.has_late_checkpoint
        if is_contended and (self._policy.restores_generators or is_restored):
            self._backward_lock = GeneratorLock(self._policy.devices)

    def after_backward(self) -> None:
        if (lock := self._backward_lock) is not None:
            self._backward_lock = None
            lock.release()

    def draw(self, device: torch.device, draw: _torch.Draw) -> Any:
        """Run a random operator on `device`, with the generator that it should have."""
        if (context := thread.context) is not None:
            context.notice_checkpoint()  # one inside a layer may show nowhere else
        checkpoints = _torch.checkpoints()
        self._seen.drew_in_backward |= _torch.in_backward() and checkpoints.replayed is None
        # An autograd function may save the default generator's state, to draw the same in its backward pass.
        self._seen.needs_cpu_generator |= device == CPU and (
            self._seen.drew_in_backward
            or any(map(_torch.is_foreign, checkpoints.open))
            or _is_unlogged(checkpoints)
        )
        seeded = self._seeded if self._seeded is not None and device in self._seeded.devices else None
        generator = None if self._takes_all else self._generator(device, checkpoints, seeded is not None)
        return draw(generator) if seeded is None else seeded.watch(device, partial(draw, generator))

    def _generator(
        self, device: torch.device, checkpoints: _torch.Checkpoints, is_seeded: bool
    ) -> torch.Generator | None:
        """None stands for the default generator."""
        if _torch.in_backward():
            state = self._late_draws.next(checkpoints)
            generator = None if state is None else torch.Generator(device).set_state(state)
        else:
            generator = None if is_seeded else self._private_generator(device, checkpoints)
        self._late_draws.record(checkpoints, None if generator is None else generator.get_state())
        return generator

    def _private_generator(
        self, device: torch.device, checkpoints: _torch.Checkpoints
    ) -> torch.Generator | None:
        """It gives the numbers that the default generator will give, once the segment is known to draw."""
        seen = self._seen
        seen.late_draws[self._name] = seen.late_draws.get(self._name, _NOWHERE) | {device}
        seen.drew = True
        if (seed := torch.initial_seed()) != self._policy.callers_seed and not generators.is_our_seed(seed):
            return None  # the model has seeded the generators itself, and expects those numbers
        if _is_unlogged(checkpoints):
            return None
        if device not in self._private:
            self._private[device] = torch.Generator(device).manual_seed(self._seed)
        return self._private[device]

    def _advance(self) -> int:
        self._seed = next_seed(self._seed)
        return self._seed

    def _begin(self, name: Hashable, seed: int, call: LayerCall | None = None) -> None:
        policy, self._name = self._policy, name
        known = policy.draws.get(name)
        catches_late_draws = policy.expects_replays or self._seen.checkpoints
        if self._takes_all or (known is None and not catches_late_draws):
            devices = policy.devices
        else:
            devices = self._needed(known or _NOWHERE, call)
        if devices:
            self._seen.drew |= bool(known)
            self._seeded = _Seeded(devices, seed, watched=[d for d in devices if d not in (known or ())])

    def _end(self) -> None:
        self._private.clear()
        if (seeded := self._seeded) is not None:
            self._seeded = None
            if (used := seeded.end()) is not None:
                self._seen.draws[self._name] = self._seen.draws.get(self._name, _NOWHERE) | used
                self._seen.drew |= bool(used)
            self._seen.needs_cpu_generator |= CPU in seeded.used_directly

    def _needed(self, known: frozenset[torch.device], call: LayerCall | None) -> Sequence[torch.device]:
        # Fused and compiled kernels accept no private generator, and code that sets the default one needs
        # that. So a layer that may be replayed, and may run any of these, is seeded in case it draws. No
        # other stage waits for that, unless it shares the device.
        replays_any = self._policy.checkpoints and not self._policy.restores_generators
        if call is not None and (call.layer.recomputed or (replays_any and call.layer.stages)):
            if call.layer.name in self._policy.set_generators:
                known |= {CPU, call.device}
            elif call.compiled or call.device != CPU:
                known |= {call.device}
        return [device for device in self._policy.devices if device in known] if known else ()

    def _replay(self, proceed: Proceed, call: LayerCall) -> Any:
        if call.seed is None:
            return proceed(call)
        name, devices = call.layer.name, self._policy.devices
        if call.context.config.takes_turns and not all(map(generators.is_held, devices)):
            drawn = self._policy.draws.get(name, _NOWHERE) | self._seen.draws.get(name, _NOWHERE)
            devices = self._needed(drawn, call)
        seeded = _Seeded(devices, call.seed)
        try:
            return proceed(call)
        finally:
            seeded.end()


class _Seeded:
    """The default generators of `devices`, locked and seeded until `end`.

    Attributes:
        used_directly: Those of the `watched` that something other than an intercepted operator has changed.
    """

    def __init__(
        self, devices: Sequence[torch.device], seed: int, watched: Sequence[torch.device] = ()
    ) -> None:
        self.devices, self._lock = devices, GeneratorLock(devices)
        for device in devices:
            generators.set_seed(device, seed)
        self._expected = {device: generators.get_state(device) for device in watched}
        self._drawn: set[torch.device] = set()
        self.used_directly: set[torch.device] = set()

    def watch(self, device: torch.device, draw: Callable[[], Any]) -> Any:
        """Make an intercepted draw."""
        if device not in self._expected:
            return draw()
        self._compare(device)
        self._drawn.add(device)
        result = draw()
        self._expected[device] = generators.get_state(device)
        return result

    def end(self) -> frozenset[torch.device] | None:
        """Those of the watched generators that were used, or None if none was watched."""
        for device in self._expected:
            self._compare(device)
        self._lock.release()
        return frozenset(self._drawn | self.used_directly) if self._expected else None

    def _compare(self, device: torch.device) -> None:
        if not torch.equal(self._expected[device], generators.get_state(device)):
            self.used_directly.add(device)


def _is_unlogged(checkpoints: _torch.Checkpoints) -> bool:
    """Whether this may be in a kind of checkpoint that can only restore the default generator."""
    context = thread.context
    return not (checkpoints.open or _torch.in_backward()) and context is not None and context.in_checkpoint()


def intercept_late_draws() -> None:
    _torch.intercept_draws(_draw)


def rng_of(context: ChunkContext | None) -> ChunkRNG | None:
    hooks = () if context is None else context.all_hooks().members
    return next((hook for hook in hooks if isinstance(hook, ChunkRNG)), None)


def _draw(device: torch.device, draw: _torch.Draw) -> Any:
    return draw(None) if (rng := rng_of(thread.context)) is None else rng.draw(device, draw)
