"""Loads the compiled backend and registers it with torch."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p

import torch

from tests.vdev import _build, _kernels, _module

# The functions at the end of csrc/backend.cpp: result, then arguments.
SIGNATURES = {
    "vdev_install": (None, [c_int]),
    "vdev_set_shapes_only": (c_bool, [c_bool]),
    "vdev_follow_host": (None, [c_bool]),
    "vdev_watch_method": (None, [c_void_p, c_char_p]),
    "vdev_trace_threads": (None, [c_char_p, c_int64]),
    "vdev_set_event_timer": (None, [c_void_p]),
    "vdev_set_tracing": (c_bool, [c_bool]),
    "vdev_take_trace": (c_char_p, []),
    "vdev_take_races": (c_char_p, []),
    "vdev_set_capacity": (None, [c_int, c_int64]),
    "vdev_set_link_broken": (c_bool, [c_int, c_int, c_bool]),
    "vdev_set_copy_fuse": (c_int64, [c_int, c_int, c_int64]),
    "vdev_set_allocation_fuse": (c_int64, [c_int, c_int64]),
}
MAX_DEVICES = 8

_native = None


def native():
    if _native is None:
        raise RuntimeError("call vdev.install() first")
    return _native


def install(count=MAX_DEVICES):
    """Register the devices for the rest of the process. Call it before the first ``backward()``."""
    global _native
    if not 1 <= count <= MAX_DEVICES:
        raise ValueError(f"count must be between 1 and {MAX_DEVICES}, not {count}")
    if _native is not None:
        if count != _module.device_count():
            raise RuntimeError(f"vdev is already installed with {_module.device_count()} devices")
        return
    _native = _load()
    _kernels.register()  # first, as the backend claims every op that is left
    _native.vdev_install(count)
    torch.utils.rename_privateuse1_backend("vdev")
    if torch.__version__ < "2.13":  # without this, it takes the devices for unused and never synchronises one
        _module._lazy_init = lambda: None
    torch._register_device_module("vdev", _module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _module.default_generators = tuple(torch.ops.vdev.default_generator(index) for index in range(count))
    try:  # autograd sizes its device queues once, at the first backward() of the process
        with torch.enable_grad():
            torch.ones((), device=f"vdev:{count - 1}", requires_grad=True).sin().backward()
    except RuntimeError as error:
        raise RuntimeError("vdev.install() must come before the first backward()") from error


def take_races():
    """Return, and forget, a line for each race found so far. The check is always on."""
    return native().vdev_take_races().decode().splitlines()


def _load():
    library = ctypes.CDLL(str(_build.shared_library()))
    for name, (result, arguments) in SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
