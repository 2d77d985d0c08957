"""Real threads, traced and replayed. A kernel takes 10, and the host's own time is left out."""

import queue
import threading
from concurrent.futures import Future

import pytest
import torch

from tests.vdev.replay import Machine, replay


def makespan(log):
    return replay(log, Machine(launch=0, host_scale=0), lambda entry: 10).makespan


def work(device):
    """Keep this thread waiting for one kernel."""
    torch.ones((), device=f"vdev:{device}")
    torch.accelerator.synchronize(device)


def run_together(*functions):
    threads = [threading.Thread(target=function) for function in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def taken_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock


# Each is made before the trace, and has a way to give and a way to take.
SIGNALS = {
    "lock": (taken_lock, lambda lock: lock.release(), lambda lock: lock.acquire()),
    "simple queue": (queue.SimpleQueue, lambda box: box.put(1), lambda box: box.get()),
    "queue": (queue.Queue, lambda box: box.put(1), lambda box: box.get()),
    "event": (threading.Event, threading.Event.set, threading.Event.wait),
    "semaphore": (lambda: threading.Semaphore(0), threading.Semaphore.release, threading.Semaphore.acquire),
    "future": (Future, lambda future: future.set_result(1), Future.result),
}


@pytest.mark.parametrize("taker_first", [True, False])
@pytest.mark.parametrize("name", SIGNALS)
def test_a_thread_waits_for_its_signal_whether_or_not_it_had_to(virtual, name, taker_first):
    make, give, take = SIGNALS[name]
    signal = make()
    sides = [lambda: (work(0), give(signal)), lambda: (take(signal), work(1))]
    with virtual.trace(host=True) as log:
        run_together(*reversed(sides) if taker_first else sides)
    assert makespan(log) == 20


@pytest.mark.parametrize("kind", [threading.Lock, threading.RLock])
@pytest.mark.parametrize(("is_shared", "expected"), [(True, 20), (False, 10)])
def test_only_a_shared_lock_keeps_threads_apart(virtual, kind, is_shared, expected):
    locks = [kind()] * 2 if is_shared else [kind(), kind()]

    def work_with_lock(device):
        with locks[device]:
            work(device)

    with virtual.trace(host=True) as log:
        run_together(lambda: work_with_lock(0), lambda: work_with_lock(1))
    assert makespan(log) == expected


def test_a_thread_runs_between_its_start_and_its_join(virtual):
    with virtual.trace(host=True) as log:
        work(0)
        run_together(lambda: work(1))
        work(2)
    assert makespan(log) == 30


def test_a_failed_attempt_is_not_logged(virtual):
    lock, box = taken_lock(), queue.SimpleQueue()
    with virtual.trace(host=True) as log, pytest.raises(queue.Empty):
        assert not lock.acquire(blocking=False)
        box.get_nowait()
    assert not [entry for entry in log if entry.event in (id(lock), id(box))]


def test_the_host_is_measured_only_on_request(virtual):
    with virtual.trace(host=True) as followed:
        work(0)
    with virtual.trace() as plain, threading.Lock():
        work(0)
    assert all(entry.host > 0 for entry in followed)
    assert [(entry.kind, entry.host) for entry in plain] == [("op", 0), ("host_sync", 0)]
