"""Copies between the host and one device, made by a thread and on a stream of their own.

A copy of pageable memory blocks its thread, and must not stop the one that launches the device's work.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch


class TransferQueue:
    """Runs jobs in order. Each waits for what the device had queued when it was submitted."""

    def __init__(self, stream: torch.Stream) -> None:
        self._stream = stream
        self._thread: ThreadPoolExecutor | None = None
        self._errors: list[BaseException] = []

    def submit(self, job: Callable[[], None]) -> Future[torch.Event]:
        def run(ready: torch.Event) -> torch.Event:
            torch.accelerator.set_stream(self._stream)
            self._stream.wait_event(ready)
            with torch.no_grad():
                job()
            return self._stream.record_event()

        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "pipehelper-transfer")
            # After Ctrl-C during a thread's start, `close` would free memory under that thread's first job.
            self._thread.submit(int)
        return self._thread.submit(run, self._compute().record_event())

    def finish(self, job: Future[torch.Event]) -> None:
        """Make the device wait for a job's copies. The host waits only until they are queued."""
        try:
            self._compute().wait_event(job.result())
        except BaseException as error:
            self._errors.append(error)
            raise

    def close(self) -> None:
        """Drop the jobs that have not begun, and wait for the others."""
        if self._thread is not None:
            self._thread.shutdown(cancel_futures=True)
            self._stream.synchronize()  # the caller may change the host's weights next
            self._compute().wait_stream(self._stream)
            self._thread = None
        while self._errors:  # a job holds its error, whose frames hold the job and its gradients
            traceback.clear_frames(self._errors.pop().__traceback__)

    def _compute(self) -> torch.Stream:
        return torch.accelerator.current_stream(self._stream.device)
