"""Virtual accelerators for tests: ``vdev.install(4)`` gives ``vdev:0`` .. ``vdev:3``."""

import contextlib
import ctypes
from typing import NamedTuple

import torch

from . import _build, _module, _rnn
from ._build import NoCompiler as NoCompiler

_lib = _cells = None


class Entry(NamedTuple):
    kind: str  # op, copy, record, wait, host_sync, record_stream
    stream: str  # "device/stream id"; id 0 is the default stream
    thread: str
    what: str


def install(count=8):
    """Register the devices for the rest of the process. Call it before the first backward()."""
    global _lib, _cells
    if _lib is not None:
        if count != _module.device_count():
            raise RuntimeError(f"vdev is already installed with {_module.device_count()} devices")
        return
    if not 1 <= count <= 8:
        raise ValueError("count must be between 1 and 8")
    lib = ctypes.CDLL(str(_build.library()))
    lib.vdev_take_log.restype = lib.vdev_take_races.restype = ctypes.c_char_p
    lib.vdev_install(count)
    torch.utils.rename_privateuse1_backend("vdev")
    torch._register_device_module("vdev", _module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _module.default_generators = tuple(torch.ops.vdev.default_generator(i) for i in range(count))
    _lib, _cells = lib, _rnn.register()
    try:  # autograd sizes its device queues once, at the first backward() of the process
        with torch.enable_grad():
            torch.ones((), device=f"vdev:{count - 1}", requires_grad=True).sin().backward()
    except RuntimeError as error:
        raise RuntimeError("vdev.install() must come before the first backward()") from error


def take_races():
    """Return, and forget, the hazards found so far. The check is always on."""
    return _lib.vdev_take_races().decode().splitlines()


def set_capacity(index, nbytes):
    """Make a device raise torch.OutOfMemoryError above ``nbytes``; 0 lifts the limit."""
    if not 0 <= index < _module.device_count():
        raise ValueError(f"no device vdev:{index}")
    _lib.vdev_set_capacity(index, ctypes.c_int64(nbytes))


@contextlib.contextmanager
def trace():
    """Yield a list that, on exit, holds an Entry for all that any thread issued."""
    entries = []
    _lib.vdev_set_logging(1)
    try:
        yield entries
    finally:
        _lib.vdev_set_logging(0)
        entries.extend(Entry(*line.split("\t")) for line in _lib.vdev_take_log().decode().splitlines())
