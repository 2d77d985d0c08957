"""After a failure at any point, the weights are whole, the devices are empty and the next step is exact."""

import copy
import itertools
import os
import signal
import sys
import threading
import time

import pytest
import torch

from pipehelper.runtime.offload.mirrors import Mirror
from tests.offload.tools import allocated, language_model, streaming
from tests.runtime.test_interrupts import interrupt_at
from tests.support import assert_same_gradients, language_loss, tokens


class Bench:
    def __init__(self, devices, way):
        self.model, self.batch, self.devices, self.way = language_model(6), tokens(4), devices, way
        self.reference, self.weights = copy.deepcopy(self.model), list(self.model.parameters())
        language_loss(self.reference, self.batch).backward()
        self.pipe = streaming(self.model, devices, chunks=2)
        self.step()
        self.model.zero_grad()
        self.held = allocated(devices)

    def step(self):
        if self.way == "step":
            self.pipe.forward_backward(self.batch, language_loss)
        else:
            language_loss(self.pipe if self.way == "pipe" else self.model, self.batch).backward()

    def assert_recovers(self):
        assert list(map(id, self.model.parameters())) == list(map(id, self.weights))
        torch.testing.assert_close(
            self.model.state_dict(), self.reference.state_dict(), rtol=0, atol=0, check_device=False
        )
        self.model.zero_grad()
        self.step()
        assert_same_gradients(self.model, self.reference)
        self.model.zero_grad()
        assert allocated(self.devices) == self.held
        assert not any(thread.name.startswith("pipehelper-transfer") for thread in threading.enumerate())


@pytest.fixture(params=["step", "pipe", "direct"])
def bench(request, accelerators):
    return Bench(accelerators[:2], request.param)


@pytest.mark.parametrize(("fault", "stride"), [("upload", 7), ("download", 5), ("memory", 31)])
def test_a_copy_or_an_allocation_fails(bench, virtual, fault, stride):
    arm = {
        "upload": lambda after: virtual.fail_copy("cpu", 1, after=after),
        "download": lambda after: virtual.fail_copy(1, "cpu", after=after),
        "memory": lambda after: virtual.fail_allocation(1, after=after),
    }[fault]
    for after in itertools.count(0, stride):
        try:
            with arm(after) as armed:
                bench.step()
            break
        except RuntimeError:
            assert armed.fired
        bench.assert_recovers()
    assert not armed.fired
    assert after > 2 * stride


def test_ctrl_c_during_a_transfer(bench, monkeypatch):
    def interrupt_and_upload(mirror):
        if next(countdown) == 0:
            os.kill(os.getpid(), signal.SIGINT)
        upload(mirror)

    upload = Mirror.upload
    monkeypatch.setattr(Mirror, "upload", interrupt_and_upload)
    for after in range(0, 44, 11):
        countdown = itertools.count(after, -1)
        with pytest.raises(KeyboardInterrupt):
            bench.step()
        bench.assert_recovers()


def test_ctrl_c_as_a_transfers_thread_starts_leaves_no_copy_running(accelerators, monkeypatch):
    """The copy would write to memory that has been freed."""
    bench, began, ended = Bench(accelerators[:2], "direct"), threading.Event(), threading.Event()

    def start_and_interrupt(thread, start=threading.Thread.start):
        start(thread)
        began.wait(0.3)
        raise KeyboardInterrupt

    def slow_upload(_):
        began.set()
        time.sleep(0.3)
        ended.set()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", start_and_interrupt)
        patch.setattr(Mirror, "upload", slow_upload)
        bench.step()
    assert ended.is_set() or not began.is_set()
    bench.assert_recovers()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_between_any_two_lines_of_the_caller(bench):
    for count in itertools.count(0, 41):
        sys.settrace(interrupt_at(count))
        try:
            bench.step()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        bench.assert_recovers()
    assert count > 100


def test_it_works_where_nothing_can_be_pinned(accelerators, virtual, monkeypatch):
    def empty(*args, pin_memory=False, **kwargs):
        if pin_memory:
            raise RuntimeError("out of memory")
        return plain(*args, **kwargs)

    plain = torch.empty
    monkeypatch.setattr(torch, "empty", empty)
    bench = Bench(accelerators[:2], "step")
    assert not any(weight.is_pinned() for weight in bench.weights)
    bench.assert_recovers()
