"""Leaving the caller's thread as it was found, wherever Ctrl-C strikes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from pipehelper import _torch
from pipehelper.runtime.context import thread
from pipehelper.runtime.layers import generators

T = TypeVar("T")


def restoring_thread_state(function: Callable[[], T], devices: Iterable[torch.device]) -> T:
    """Call `function`, and if it is interrupted, put back the thread-local state that we switch.

    A `with` block cannot promise that: Ctrl-C may come after its `__enter__` has switched something and
    before the block has begun. With grad mode left off, later steps would silently train nothing.
    """
    grad, multithreading = torch.is_grad_enabled(), _torch.is_multithreading_enabled()
    modes, hooks, context = _torch.function_mode_depth(), _torch.saved_tensor_hooks(), thread.context
    streams = [
        torch.accelerator.current_stream(device.index) for device in set(devices) if device.type != "cpu"
    ]
    index = torch.accelerator.current_device_index() if streams else None
    try:
        return function()
    except KeyboardInterrupt as interrupt:
        # Freeing the frames ends the blocks that were left open, which must not happen after the restore.
        _torch.clear_frames(interrupt)
        torch.set_grad_enabled(grad)
        torch.autograd.set_multithreading_enabled(multithreading)
        while _torch.function_mode_depth() > modes:
            _torch.pop_function_mode()
        while _torch.saved_tensor_hooks() not in (hooks, None):
            _torch.pop_saved_tensor_hooks()
        for stream in streams:
            torch.accelerator.set_stream(stream)
        if index is not None:
            torch.accelerator.set_device_index(index)
        thread.context = context
        if context is None:
            generators.release_all()
        raise
