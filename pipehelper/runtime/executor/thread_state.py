"""The caller's thread-local state, handed to workers on purpose: a new thread inherits none of it."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from pipehelper import _torch


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


class ThreadState:
    """Grad and inference mode, autocast, streams, saved-tensor hooks and modes, as they are now."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.grad = torch.is_grad_enabled()
        self.inference = torch.is_inference_mode_enabled()
        self.autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in {"cpu", *(device.type for device in devices)}
            if torch.is_autocast_enabled(kind)
        }
        self.streams = [torch.accelerator.current_stream(d) for d in set(devices) if d.type != "cpu"]
        self.saved_tensor_hooks = _torch.saved_tensor_hooks()
        if (
            self.saved_tensor_hooks
            and getattr(self.saved_tensor_hooks[0], "__module__", None) == "torch.utils.checkpoint"
        ):
            # A checkpoint around the call knows tensors by their order, and overlapping chunks have none.
            self.saved_tensor_hooks = None
        self._modes = _torch.active_modes()
        unusual = self.inference or self.autocast or self.saved_tensor_hooks or any(self._modes)
        self._is_usual = self.grad and not unusual
        self._caller_threads = torch.get_num_threads()
        self._threads = max(1, self._caller_threads // max(1, sum(d.type == "cpu" for d in devices)))

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Run a forward pass on this worker thread as the caller would."""
        self.apply()
        if self._is_usual and torch.is_grad_enabled():  # the worker is like the caller already
            yield
            return
        with ExitStack() as stack:
            if self.inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind, dtype in self.autocast.items():
                # Autocast's own cache is shared by all threads, and would tie the chunks' graphs together.
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            if self.saved_tensor_hooks is not None:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*self.saved_tensor_hooks))
            if any(self._modes):
                stack.enter_context(_torch.modes_pushed(*self._modes))
            yield

    def apply(self) -> None:
        """Take on the caller's streams, and this worker's share of the caller's intra-op threads."""
        for stream in self.streams:
            torch.accelerator.set_stream(stream)
        if self.streams and not _thread.has_context:
            # A new thread counts as being on device 0 already, so torch does not select that device, and the
            # thread has no CUDA context. cuBLAS and cuDNN need one, and any call to the runtime binds it.
            self.streams[-1].record_event()
            _thread.has_context = True
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)

    def wait_for_caller(self) -> None:
        """A later backward pass runs on the forward's streams, so those must wait for the present ones."""
        for stream in self.streams:
            if (current := torch.accelerator.current_stream(stream.device)) != stream:
                stream.wait_stream(current)

    def restore_thread_count(self) -> None:
        """On the caller, after a run. Setting a worker's thread count also sets the process's default."""
        if self._threads != self._caller_threads:
            torch.set_num_threads(self._caller_threads)
