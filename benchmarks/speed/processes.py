"""Objects that live in fresh processes. Between calls those block on a pipe, and take no time from others."""

from __future__ import annotations

import multiprocessing
import pickle
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Self

PATIENCE = 600  # seconds for one call


class Processes:
    """Builds one object in a process of its own for each of `builders`, which must be picklable."""

    def __init__(self, builders: Sequence[Callable[[], Any]]) -> None:
        context = multiprocessing.get_context("spawn")
        self._members = {}
        for build in builders:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, build), daemon=True)
            process.start()
            theirs.close()
            self._members[ours] = process

    def call(self, method: str, *args: Any) -> list[Any]:
        """Call a method of all the objects at once. If one fails, the others may be stuck, so all end."""
        answers: dict[Any, Any] = {}
        try:
            for pipe in self._members:
                pipe.send((method, args))
            while pending := [pipe for pipe in self._members if pipe not in answers]:
                if not (ready := wait(pending, PATIENCE)):
                    raise TimeoutError(f"{method} took more than {PATIENCE} s in another process.")
                answers |= {pipe: _receive(pipe, method) for pipe in ready}
        except BaseException:
            self.close()
            raise
        return [answers[pipe] for pipe in self._members]

    def close(self) -> None:
        for process in self._members.values():
            process.kill()  # they hold nothing that outlives them, and a rank may be deep in a receive
        for pipe, process in self._members.items():
            process.join()
            pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _receive(pipe: Any, method: str) -> Any:
    try:
        answer, failure = pipe.recv()
    except (EOFError, ConnectionError):
        raise RuntimeError(f"Another process died during {method}. Was it out of memory?") from None
    if failure:
        raise RuntimeError(f"{method} failed in another process:\n{failure}")
    return answer


def _serve(pipe: Connection, build: Callable[[], Any]) -> None:
    try:
        served = build()
        while True:
            method, args = pipe.recv()
            # Plain pickle: `send` would move tensors to shared memory, of which containers have little.
            pipe.send_bytes(pickle.dumps((getattr(served, method)(*args), None)))
    except (EOFError, KeyboardInterrupt):
        pass
    except Exception:
        pipe.send((None, traceback.format_exc()))
