"""Copies between the host and one device, made by a thread and on a stream of their own.

A copy of pageable memory blocks its thread, and so does adding a gradient to the host's. Neither may stop the
thread that launches the device's work.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.runtime.offload.mirrors import PIECE_BYTES, pieces_of, pinned


class TransferQueue:
    """Runs jobs in order. Each waits for what the device had queued when it was submitted."""

    def __init__(self, stream: torch.Stream) -> None:
        self._stream = stream
        self._thread: ThreadPoolExecutor | None = None

    def submit(self, job: Callable[[], None]) -> Future[torch.Event]:
        def run(ready: torch.Event) -> torch.Event:
            torch.accelerator.set_stream(self._stream)
            self._stream.wait_event(ready)
            with torch.no_grad():
                job()
            return self._stream.record_event()

        self._thread = self._thread or ThreadPoolExecutor(1, "pipehelper-transfer")
        return self._thread.submit(run, self._compute().record_event())

    def finish(self, job: Future[torch.Event]) -> None:
        """Make the device wait for a job's copies. The host waits only until they are queued."""
        self._compute().wait_event(job.result())

    def close(self) -> None:
        """Drop the jobs that have not begun, and wait for the others."""
        if self._thread is not None:
            self._thread.shutdown(cancel_futures=True)
            self._stream.synchronize()  # the caller may change the host's weights next
            self._compute().wait_stream(self._stream)
            self._thread = None

    def _compute(self) -> torch.Stream:
        return torch.accelerator.current_stream(self._stream.device)


class GradientDownload:
    """Takes the gradients of some twins, to add them to those of the host's parameters."""

    def __init__(self, twins: Sequence[tuple[nn.Parameter, Tensor]]) -> None:
        self._copies: list[tuple[Tensor, Tensor, bool]] = []  # from, to, and whether to add
        self._hooked: list[tuple[nn.Parameter, Tensor]] = []
        for weight, twin in twins:
            gradient, twin.grad = twin.grad, None
            if gradient is not None and weight.requires_grad:
                self._plan(weight, gradient.to_dense())

    def __bool__(self) -> bool:
        return bool(self._copies)

    def run(self) -> None:
        """The job. While one half of a staging buffer fills, the host empties the other."""
        if not self._copies:
            return
        size = min(PIECE_BYTES, max(source.nbytes for source, _, _ in self._copies))
        halves = [pinned(size + -size % 16, torch.uint8) for _ in range(2)]
        empty_other_half: Callable[[], object] = bool  # there is nothing in it yet
        while self._copies:
            source, target, adds = self._copies.pop()
            for on_device, on_host in zip(pieces_of(source), pieces_of(target), strict=True):
                halves.reverse()
                staged = halves[0].view(source.dtype)[: len(on_device)].copy_(on_device, non_blocking=True)
                arrival = torch.accelerator.current_stream(source.device).record_event()
                empty_other_half()
                arrival.synchronize()  # the gradient's memory is free to go after this
                empty_other_half = partial(Tensor.add_ if adds else Tensor.copy_, on_host, staged)
        empty_other_half()

    def run_hooks(self) -> None:
        """After the job: these gradients go through autograd, so that the hooks see them."""
        for weight, gradient in self._hooked:
            torch.autograd.backward([weight], [gradient])

    def _plan(self, weight: nn.Parameter, gradient: Tensor) -> None:
        gradient, earlier = gradient.to(weight.dtype), weight.grad
        is_alike = earlier is None or (
            earlier.layout is torch.strided
            and (earlier.dtype, earlier.stride()) == (gradient.dtype, gradient.stride())
        )
        if is_alike and earlier is not None and not _torch.has_hooks(weight):
            self._copies.append((gradient, earlier.data, True))
            return
        target = torch.empty_like(gradient, device="cpu")
        self._copies.append((gradient, target, False))
        if is_alike and not _torch.has_hooks(weight):
            weight.grad = target
        else:
            self._hooked.append((weight, target))
