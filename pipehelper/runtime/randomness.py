"""Random numbers that depend on the step, the chunk and the place in the model, and on nothing else.

A chunk's forward is a chain of stretches: code before a module, the module, code after it. Each stretch
has a seed that follows from the one before. A stretch that is known to draw borrows the default generators
it needs, seeded, and puts them back as they were. Those that draw nothing, or from different generators,
never wait for each other.

Using the real generators keeps `torch.compile` and the model's own checkpoints working. A checkpoint also
restores the CPU generator's seed, which tells a replayed gate where in the chain it is.
"""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from pipehelper.placement.devices import CPU

_TAG, _BITS = 0x5EED, 48  # the top bits mark a seed as ours
_MASK = (1 << _BITS) - 1

_locks: dict[torch.device, threading.RLock] = {}  # generators are process-wide, so their locks are too
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)

Draws = dict[Hashable, tuple[torch.device, ...]]
"""For each stretch seen so far, the devices on which it drew."""


def generators_of(devices: Iterable[torch.device]) -> tuple[torch.device, ...]:
    """The CPU and `devices`, in the one order in which their locks are taken."""
    return tuple(sorted({CPU, *devices}, key=str))


def _get_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device == CPU else torch.get_device_module(device).get_rng_state(device)


def _set_state(device: torch.device, state: Tensor) -> None:
    if device == CPU:
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


class States:
    """The generators as they are now."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._states = {}
        for device in devices:
            with _lock(device):
                self._states[device] = _get_state(device)

    def have_moved(self) -> bool:
        now = States(self._states)._states
        return not all(torch.equal(state, now[device]) for device, state in self._states.items())

    def restore(self) -> None:
        for device, state in self._states.items():
            with _lock(device):
                _set_state(device, state)


def peek_seed() -> int:
    """A seed that follows from the CPU generator's state, which stays: a model may draw nothing."""
    generator = torch.Generator()
    with _lock(CPU):
        generator.set_state(torch.get_rng_state())
    return _draw_seed(generator)


def spend_seed() -> None:
    """Move the CPU generator on, so that the next step draws other numbers."""
    with _lock(CPU):
        _draw_seed(torch.default_generator)


def let_go() -> None:
    """Release whichever generators this thread still holds."""
    for lock in list(_locks.values()):
        with suppress(RuntimeError):
            while True:
                lock.release()


def chunk_seed(step_seed: int, chunk: int) -> int:
    digest = hashlib.blake2b(f"{step_seed}/{chunk}".encode(), digest_size=_BITS // 8).digest()
    return _TAG << _BITS | int.from_bytes(digest)


def replayed_seed() -> int | None:
    """In a checkpoint's replay: the seed of the stretch that comes next, if the checkpoint began in one."""
    seed = torch.initial_seed()
    return _next(seed) if seed >> _BITS == _TAG else None


class Dice:
    """One chunk's use of the generators."""

    def __init__(self, seed: int, generators: Sequence[torch.device], draws: Draws) -> None:
        self.seed = seed
        self.drew = False
        self.learning = False  # look at every stretch, not only those never seen
        self.exclusive = False  # the model's own checkpoints set generators behind our back: take them all
        self._generators, self._draws = generators, draws
        self._stretch: Hashable = None
        self._borrowed: list[tuple[torch.device, Tensor]] = []
        self._seeded: dict[torch.device, Tensor] = {}

    def begin(self, stretch: Hashable, suspect: torch.device | None = None) -> None:
        """Start the next stretch. `suspect` is a generator to seed even if it was never seen to be used."""
        self.seed = _next(self.seed)
        self.resume(stretch, suspect)

    def resume(self, stretch: Hashable, suspect: torch.device | None = None) -> None:
        """Start the stretch whose seed is `self.seed`."""
        known = self._draws.get(stretch)
        if known == () and suspect is None and not (self.learning or self.exclusive):
            return
        if known is None or self.learning:
            needed = watched = self._generators
        else:
            needed = [d for d in self._generators if self.exclusive or d in known or d == suspect]
            watched = [d for d in needed if d not in known]
        self._stretch = stretch
        self.drew = self.drew or bool(known)
        for device in needed:
            self._take(device)
            _seed(device, self.seed)
        self._seeded = {device: _get_state(device) for device in watched}

    def end(self) -> None:
        """End the stretch. Always called before waiting for a turn, so generators cannot deadlock."""
        if not self._borrowed:
            return
        if self._seeded:
            used = {d for d, state in self._seeded.items() if not torch.equal(state, _get_state(d))}
            self._draws[self._stretch] = tuple(used.union(self._draws.get(self._stretch, ())))
            self.drew = self.drew or bool(used)
        self._give_back()

    def leave_seeded(self) -> None:
        """Seed the next stretch of a replayed checkpoint, which itself restores the generators afterwards."""
        if not any(self._draws.values()):
            return
        self.seed = _next(self.seed)
        for device in self._generators:
            _seed(device, self.seed)

    def hold_all(self) -> None:
        """Keep other chunks off the generators until `end`, for a backward turn that replays checkpoints."""
        self._seeded = {}
        for device in self._generators:
            self._take(device)

    def fork(self, seed: int) -> Dice:
        """Dice that repeat the chain from `seed`."""
        dice = Dice(seed, self._generators, self._draws)
        dice.exclusive = self.exclusive
        return dice

    @contextmanager
    def put_down(self) -> Iterator[None]:
        """Free the generators while this thread waits for others that may need them."""
        held = {device: _get_state(device) for device, _ in self._borrowed}
        self._give_back()
        try:
            yield
        finally:
            for device, state in held.items():
                self._take(device)
                _set_state(device, state)

    def _take(self, device: torch.device) -> None:
        _lock(device).acquire()
        self._borrowed.append((device, _get_state(device)))

    def _give_back(self) -> None:
        while self._borrowed:
            device, state = self._borrowed.pop()
            _set_state(device, state)
            _lock(device).release()


def _next(seed: int) -> int:
    return _TAG << _BITS | (seed * 0x5DEECE66D + 11) & _MASK  # drand48's full-period step


def _lock(device: torch.device) -> threading.RLock:
    return _locks.get(device) or _locks.setdefault(device, threading.RLock())


def _draw_seed(generator: torch.Generator) -> int:
    return int(torch.empty((), dtype=torch.int64, device=CPU).random_(generator=generator))


def _seed(device: torch.device, seed: int) -> None:
    if device == CPU:
        torch.default_generator.manual_seed(seed)
    else:
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(seed)
