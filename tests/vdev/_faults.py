"""Makes the devices misbehave. A device is an index, a name or a ``torch.device``."""

import contextlib
import dataclasses
import functools

import torch

from tests.vdev import _module
from tests.vdev._backend import native

HOST = -1
UNARMED = -1


@dataclasses.dataclass
class Fault:
    """Once its block has ended, ``fired`` says whether the failure came about."""

    fired: bool = False


def set_capacity(device, nbytes):
    """Make a device raise ``torch.OutOfMemoryError`` above ``nbytes``; 0 lifts the limit."""
    native().vdev_set_capacity(_index(device), nbytes)


@contextlib.contextmanager
def break_link(source, target):
    """Make copies from ``source`` to ``target`` silently deliver zeros. Either may be ``"cpu"``."""
    set_broken = functools.partial(native().vdev_set_link_broken, _place(source), _place(target))
    was_broken = set_broken(True)
    try:
        yield
    finally:
        set_broken(was_broken)


def fail_copy(source, target, *, after=0):
    """In a ``with`` block, let ``after`` such copies pass, and raise ``RuntimeError`` in the next alone."""
    return _armed(functools.partial(native().vdev_set_copy_fuse, _place(source), _place(target)), after)


def fail_allocation(device, *, after=0):
    """In a ``with`` block, let ``after`` allocations pass, and run out of memory in the next alone."""
    return _armed(functools.partial(native().vdev_set_allocation_fuse, _index(device)), after)


@contextlib.contextmanager
def _armed(set_fuse, after):
    if after < 0:
        raise ValueError(f"after must not be negative, got {after}")
    fault, outer = Fault(), set_fuse(after)
    try:
        yield fault
    finally:
        fault.fired = set_fuse(outer) == UNARMED


def _index(device):
    index = _module.index_of(device)
    if not 0 <= index < _module.device_count():
        raise ValueError(f"there is no device vdev:{index}")
    return index


def _place(device):
    return HOST if device in ("cpu", torch.device("cpu")) else _index(device)
