"""Run a test's body on several gloo ranks, which are forked from one server and serve many tests."""

import contextlib
import functools
import importlib
import inspect
import multiprocessing
import os
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
from torch import distributed as dist

from tests import vdev

WORLD, PATIENCE = 4, 90


def on_ranks(*sizes):
    """The test runs on every rank of a group of each of these sizes, and gets the group first."""

    def decorate(body):
        @functools.wraps(body)
        def test(ranks, size, **arguments):
            ranks.run(size, body, **arguments)

        own = list(inspect.signature(test, follow_wrapped=False).parameters.values())[:2]
        test.__signature__ = inspect.Signature(own + list(inspect.signature(body).parameters.values())[1:])
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate


class Ranks:
    """Four processes. Smaller groups are made of the last ones, so that group and global ranks differ."""

    def __init__(self, folder, timeout=PATIENCE):
        self._folder, self._timeout, self._starts = folder, timeout, 0
        self._processes, self._pipes = [], []

    def run(self, size, body, **arguments):
        outcomes = self.outcomes(size, body, **arguments)
        if failures := [f"On rank {rank}:\n{text}" for rank, text in enumerate(outcomes) if text]:
            self.stop()
            pytest.fail("\n".join(failures), pytrace=False)

    def outcomes(self, size, body, **arguments):
        """For each rank, its traceback, "died", "unfinished", or an empty string."""
        if not self._processes:
            self._start()
        pipes = self._pipes[-size:]
        for pipe in pipes:
            pipe.send((size, body.__module__, body.__name__, arguments))
        outcomes, deadline = {}, time.monotonic() + PATIENCE + 30
        while left := [pipe for pipe in pipes if pipe not in outcomes]:
            if not (ready := wait(left, max(0, deadline - time.monotonic()))):
                break
            for pipe in ready:
                try:
                    outcomes[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    outcomes[pipe] = "died"
                if outcomes[pipe].startswith("Traceback"):  # the others may be waiting for this one
                    deadline = min(deadline, time.monotonic() + 3)
        return [outcomes.get(pipe, "unfinished") for pipe in pipes]

    def stop(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []

    def _start(self):
        context = forked()
        self._starts += 1
        store = self._folder / f"store-{self._starts}"
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, store, self._timeout, theirs), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)


def forked():
    """A multiprocessing context whose processes start with everything imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.distributed.preload"])
    return context


def loopback():
    """The environment that keeps gloo on this machine's loopback interface."""
    return {"GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo"}


def _serve(rank, store, seconds, pipe):
    os.environ.update(loopback())
    torch.set_num_threads(1)
    timeout = timedelta(seconds=seconds)
    dist.init_process_group("gloo", f"file://{store}", timeout, WORLD, rank)
    groups = {size: dist.new_group(list(range(WORLD - size, WORLD)), timeout) for size in range(1, WORLD)}
    with contextlib.suppress(vdev.NoCompiler):  # the tests that need it are skipped then
        vdev.install(8)
    with contextlib.suppress(EOFError):
        while True:
            size, module, name, arguments = pipe.recv()
            try:
                body = inspect.unwrap(getattr(importlib.import_module(module), name))
                torch.manual_seed(0)
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", category=UserWarning)
                    # A replica's share of a small batch is often one row.
                    warnings.filterwarnings("ignore", "The last . calls each ran as one chunk")
                    body(groups.get(size, dist.group.WORLD), **arguments)
            except BaseException:
                pipe.send(traceback.format_exc())
            else:
                pipe.send("")


def gathered(value, group):
    """Each rank's tensor."""
    values = [torch.empty_like(value, device="cpu") for _ in range(group.size())]
    dist.all_gather(values, value.detach().cpu().contiguous(), group)
    return values
