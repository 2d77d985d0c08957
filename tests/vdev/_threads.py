"""Adds to a trace how threads wait for each other, whoever made the locks and whenever.

Everything in `threading`, `queue` and `concurrent.futures` rests on locks, simple queues and conditions.
csrc/locks.h is the other half.
"""

import contextlib
import ctypes
import functools
import itertools
import queue
import threading
from unittest import mock

from tests.vdev._backend import native

_numbers = itertools.count()


@contextlib.contextmanager
def followed():
    _watch_builtin_methods()
    condition, thread = threading.Condition, threading.Thread
    with (
        # A thread that finds a condition fulfilled never waits, but it still depends on who fulfilled it.
        _logging(condition, "notify", before="notify"),
        _logging(condition, "__enter__", after="heed"),
        _logging(thread, "start", before="notify"),
        _logging(thread, "_bootstrap_inner", before="heed", after="notify"),
        _logging(thread, "join", after="heed"),
    ):
        native().vdev_follow_host(True)
        try:
            yield
        finally:
            native().vdev_trace_threads(b"end", -1)
            native().vdev_follow_host(False)


def _logging(owner, name, before=None, after=None):
    original = getattr(owner, name)

    def method(self, *args, **kwargs):
        number = vars(self).setdefault("_vdev_number", next(_numbers))  # an id() would come round again
        if before:
            _log(before, number)
        result = original(self, *args, **kwargs)
        if after:
            _log(after, number)
        return result

    return mock.patch.object(owner, name, method)


def _log(kind, number):
    native().vdev_trace_threads(kind.encode(), number)


@functools.cache  # for good, since an idle worker is inside one of these calls from one trace to the next
def _watch_builtin_methods():
    lock, rlock, simple = threading.Lock(), threading.RLock(), queue.SimpleQueue()
    methods = {
        "acquire": [lock.acquire, lock.__enter__, rlock.acquire, rlock.__enter__, rlock._acquire_restore],
        "release": [lock.release, lock.__exit__, rlock.release, rlock.__exit__, rlock._release_save],
        "put": [simple.put, simple.put_nowait],
        "get": [simple.get, simple.get_nowait],
    }
    for kind, found in methods.items():
        for method in found:
            native().vdev_watch_method(_address_of_function_pointer(method), kind.encode())


def _address_of_function_pointer(method):
    """A built-in method starts with a pointer to its definition, which holds a name and then the function."""
    definition = ctypes.c_void_p.from_address(id(method) + object.__basicsize__).value
    if ctypes.c_char_p.from_address(definition).value != method.__name__.encode():
        raise RuntimeError("this Python lays out its built-in methods in a way that vdev does not know")
    return definition + ctypes.sizeof(ctypes.c_void_p)
