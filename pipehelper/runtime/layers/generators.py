"""PyTorch's default random generators, which all threads share, and the seeds that we give them."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from pipehelper.placement.devices import CPU

_TAG, _BITS = 0x5EED, 48  # the top bits mark a seed as ours
_MASK = (1 << _BITS) - 1

_locks: dict[torch.device, threading.RLock] = {}  # generators are process-wide, so their locks are too
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)


def generators_of(devices: Iterable[torch.device]) -> tuple[torch.device, ...]:
    """The CPU and `devices`, in the one order in which their locks are taken."""
    return tuple(sorted({CPU, *devices}, key=str))


def get_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device == CPU else torch.get_device_module(device).get_rng_state(device)


def _set_state(device: torch.device, state: Tensor) -> None:
    if device == CPU:
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def set_seed(device: torch.device, seed: int) -> None:
    if device == CPU:
        torch.default_generator.manual_seed(seed)
    else:
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(seed)


class States:
    """The generators as they are now."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._states = {}
        for device in devices:
            with _lock(device):
                self._states[device] = get_state(device)

    @property
    def devices(self) -> list[torch.device]:
        return list(self._states)

    def moved(self) -> set[torch.device]:
        """The devices whose generators have changed since."""
        now = States(self._states)._states
        return {device for device, state in self._states.items() if not torch.equal(state, now[device])}

    def restore(self) -> None:
        for device, state in self._states.items():
            with _lock(device):
                _set_state(device, state)


class GeneratorLock:
    """Gives this thread some generators to itself. `release` puts them back as they were.

    No thread waits for a turn while it holds one, and all take them in one order, so they cannot deadlock.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._found: dict[torch.device, Tensor] = {}
        # Adding to what the thread holds could break the order, so that is given up in the meantime.
        self._outer = [] if all(map(is_held, devices)) else _suspend()
        _thread.locks.append(self)
        self._acquire(devices)

    def release(self) -> None:
        self._give_back()
        _thread.locks.remove(self)
        _resume(self._outer)

    def _acquire(self, devices: Iterable[torch.device]) -> None:
        for device in devices:
            _lock(device).acquire()
            self._found[device] = get_state(device)

    def _give_back(self) -> None:
        while self._found:
            device, state = self._found.popitem()
            _set_state(device, state)
            _lock(device).release()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.locks: list[GeneratorLock] = []


_thread = _Thread()
_Suspended = list[tuple[GeneratorLock, dict[torch.device, Tensor]]]


def is_held(device: torch.device) -> bool:
    """Whether this thread has the device's generator to itself."""
    return any(device in lock._found for lock in _thread.locks)


def held() -> list[torch.device]:
    """Those whose generators it has, in the order of their locks."""
    return sorted({device for lock in _thread.locks for device in lock._found}, key=str)


@contextmanager
def released() -> Iterator[None]:
    """Free this thread's generators while it waits for other threads, which may need them."""
    suspended = _suspend()
    try:
        yield
    finally:
        _resume(suspended)


def _suspend() -> _Suspended:
    suspended: _Suspended = []
    while _thread.locks:
        lock = _thread.locks.pop()
        suspended.insert(0, (lock, {device: get_state(device) for device in lock._found}))
        lock._give_back()
    return suspended


def _resume(suspended: _Suspended) -> None:
    for lock, states in suspended:
        _thread.locks.append(lock)
        lock._acquire(states)
        for device, state in states.items():
            _set_state(device, state)


def release_all() -> None:
    """Free whatever this thread still holds, after Ctrl-C has interrupted the bookkeeping above."""
    while _thread.locks:
        for device, state in _thread.locks.pop()._found.items():
            _set_state(device, state)
    for lock in list(_locks.values()):
        with suppress(RuntimeError):
            while True:
                lock.release()


def _lock(device: torch.device) -> threading.RLock:
    return _locks.get(device) or _locks.setdefault(device, threading.RLock())


# Seeds


def peek_seed() -> int:
    """A seed that follows from the CPU generator's state. That state stays, as a model may draw nothing."""
    generator = torch.Generator()
    with _lock(CPU):
        generator.set_state(torch.get_rng_state())
    return _draw_seed(generator)


def spend_seed() -> None:
    """Move the CPU generator on, so that the next step draws other numbers."""
    with _lock(CPU):
        _draw_seed(torch.default_generator)


def chunk_seed(step_seed: int, chunk: int) -> int:
    digest = hashlib.blake2b(f"{step_seed}/{chunk}".encode(), digest_size=_BITS // 8).digest()
    return _TAG << _BITS | int.from_bytes(digest)


def next_seed(seed: int) -> int:
    return _TAG << _BITS | (seed * 0x5DEECE66D + 11) & _MASK  # drand48's step, which has a full period


def is_our_seed(seed: int) -> bool:
    return seed >> _BITS == _TAG


def restored_seed() -> int | None:
    """In a checkpoint's replay: the seed that comes next, if the checkpoint has restored one of ours."""
    seed = torch.initial_seed()
    return next_seed(seed) if is_our_seed(seed) else None


@contextmanager
def own_numbers(salt: int, device: torch.device) -> Iterator[None]:
    """Draw numbers that depend on `salt`, and yet leave the generators in a state that does not."""
    seed, devices = next_seed(chunk_seed(peek_seed(), salt)), generators_of([device])
    lock = GeneratorLock(devices)
    try:
        for each in devices:
            set_seed(each, seed)
        yield
    finally:
        lock.release()
        spend_seed()


def _draw_seed(generator: torch.Generator) -> int:
    return int(torch.empty((), dtype=torch.int64, device=CPU).random_(generator=generator))
