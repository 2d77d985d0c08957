"""Whatever goes wrong, the caller hears of it, nothing hangs, nothing is kept, and the next step is exact."""

import copy
import gc
import itertools
import os
import signal
import threading
import time
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from pipehelper import Pipeline, schedules
from pipehelper.runtime.memory.gradients import Gradients
from tests import support
from tests.runtime.probes import Script, numbered
from tests.support import SCHEDULES, assert_same_gradients


class Fault(Exception):
    pass


@contextmanager
def no_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Bench:
    """A pipeline of probes, and the checks that follow each failed step."""

    def __init__(self, devices, schedule, chunks=3, **options):
        self.layers = len(schedules.layout(schedule, len(devices)))
        self.script, self.batch = Script(), numbered(chunks)
        self.model = self.script.model(self.layers)
        self.reference = copy.deepcopy(self.model)
        support.squared_error(self.reference, self.batch).backward()
        self.activations = activations = weakref.WeakValueDictionary()
        for layer in self.model:
            layer.linear.register_forward_hook(
                lambda _, inputs, out: activations.update({id(t): t for t in (*inputs, out)})
            )
        options = {
            "chunks": chunks,
            "schedule": schedule,
            "balance": [1] * self.layers,
            "timeout": 60,
            **options,
        }
        self.pipe = Pipeline(self.model, devices, **options)

    def step(self):
        return self.pipe.forward_backward(self.batch, self.script.loss)

    def check_recovery(self):
        late = []
        self.script.action = lambda *where: late.append(where)
        assert not self.activations
        assert not late
        torch.testing.assert_close(self.model.state_dict(), self.reference.state_dict(), check_device=False)
        self.model.zero_grad()
        self.step()
        assert_same_gradients(self.model, self.reference)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_an_error_at_every_turn(devices, schedule):
    bench = Bench(devices[:2], schedule, recompute=True)
    places = [*itertools.product(["forward", "backward", "recompute"], range(bench.layers), range(3))]
    places += [("loss", None, chunk) for chunk in range(3)]
    with no_collector():
        for place, kind in zip(places, itertools.cycle([Fault, SystemExit, KeyError, MemoryError])):

            def fail(*where, place=place, kind=kind):
                if where == place:
                    raise kind("on purpose")

            bench.script.action = fail
            with pytest.raises(kind, match="on purpose") as caught:
                bench.step()
            _, layer, chunk = place
            stage = bench.layers - 1 if layer is None else layer
            (note,) = caught.value.__notes__
            assert f"chunk {chunk}, stage {stage} on {bench.pipe.plan.stages[stage].device}" in note
            del caught
            bench.check_recovery()


@pytest.mark.parametrize("schedule", ["zb-h1", "zb-v", "v-half"])
def test_an_error_in_every_deferred_gradient(devices, schedule, monkeypatch):
    bench = Bench(devices[:2], schedule)
    for doomed in range(3 * bench.layers):

        def add_product(*arguments, calls=itertools.count(), doomed=doomed, real=Gradients.add_product):  # noqa: B008
            if next(calls) == doomed:
                raise Fault
            real(*arguments)

        with no_collector():
            with (
                monkeypatch.context() as patch,
                pytest.raises(Fault, match="deferred weight gradient of chunk"),
            ):
                patch.setattr(Gradients, "add_product", add_product)
                bench.step()
            bench.check_recovery()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_an_error_in_every_transfer(virtual, accelerators, schedule):
    bench = Bench(accelerators[:2], schedule)
    for source, target in [(0, 1), (1, 0)]:
        for after in itertools.count():
            with no_collector():
                try:
                    with virtual.fail_copy(source, target, after=after) as fault:
                        bench.step()
                except RuntimeError as error:
                    assert fault.fired and "chunk" in error.__notes__[0]
                else:
                    assert after >= 3 and not fault.fired
                    break
                bench.check_recovery()


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
def test_out_of_memory_anywhere_frees_everything(virtual, accelerators, schedule):
    bench = Bench(accelerators[:2], schedule, chunks=2)
    bench.step()
    bench.model.zero_grad()
    idle = [torch.accelerator.memory_allocated(index) for index in range(2)]
    for after in itertools.count(0, 3):
        with no_collector():
            try:
                with virtual.fail_allocation(1, after=after):
                    bench.step()
                break
            except torch.OutOfMemoryError:
                bench.model.zero_grad()
                assert [torch.accelerator.memory_allocated(index) for index in range(2)] == idle
    assert after > 20
    bench.check_recovery()


def test_retrying_with_more_chunks_inside_the_handler(virtual, accelerators):
    model, batch = support.mlp(), support.pairs(4096)
    reference = copy.deepcopy(model)
    support.squared_error(reference, batch).backward()
    pipe = Pipeline(model, accelerators, chunks=2, schedule="1f1b")
    virtual.set_capacity(2, torch.accelerator.memory_allocated(2) + 100_000)
    with pytest.raises(torch.OutOfMemoryError) as _still_held:
        pipe.forward_backward(batch, support.squared_error)
    model.zero_grad()
    Pipeline(model, accelerators, chunks=32, schedule="1f1b").forward_backward(batch, support.squared_error)
    assert_same_gradients(model, reference)


def test_a_failed_step_keeps_earlier_gradients():
    bench = Bench(["cpu", "cpu"], "zb-h1")
    bench.step()
    bench.script.action = lambda *where: 1 / 0
    with pytest.raises(ZeroDivisionError):
        bench.step()
    assert_same_gradients(bench.model, bench.reference)


def test_a_model_cannot_swallow_the_cancellation():
    class Forgiving(torch.nn.Sequential):
        def forward(self, x):
            for layer in self:
                try:
                    x = layer(x)
                except Exception:
                    swallowed.append(True)
            return x

    swallowed, script = [], Script()
    pipe = Pipeline(Forgiving(*script.model(4)), ["cpu"] * 4, chunks=8, schedule="gpipe")
    script.action = lambda *where: where == ("loss", None, 1) and 1 / 0
    with pytest.raises(ZeroDivisionError):
        pipe.forward_backward(numbered(8), script.loss)
    assert not swallowed


def test_an_error_in_the_callers_own_backward(devices):
    bench = Bench(devices[:2], "auto")
    loss = support.squared_error(bench.pipe, bench.batch)
    bench.script.action = lambda *where: where == ("backward", 0, 1) and 1 / 0
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    bench.check_recovery()


@pytest.mark.parametrize("backward", [False, True])
def test_an_output_that_is_dropped_frees_its_activations(devices, backward):
    bench = Bench(devices[:2], "auto", recompute=[0])
    with no_collector():
        output = bench.pipe(bench.batch[0])
        assert bench.activations
        if backward:
            output.sum().backward()
        else:
            del output
        assert not bench.activations


@pytest.mark.skipif(
    threading.current_thread() is not threading.main_thread(), reason="signals go to the main thread"
)
@pytest.mark.parametrize("balance", [[1, 1], [2]], ids=["between stages", "within a stage"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_ctrl_c_waits_for_the_running_layer_and_no_other(phase, balance):
    bench, seen = Bench(["cpu", "cpu"], "sequential", balance=balance), []

    def interrupt(*where):
        seen.append(where)
        if where == (phase, phase == "backward", 1):
            handled = threading.Event()
            hear.append(handled.set)
            os.kill(os.getpid(), signal.SIGINT)
            assert handled.wait(20)
            time.sleep(0.3)
            seen.append("finished")

    def on_signal(*_):
        hear.pop()()
        raise KeyboardInterrupt

    hear, bench.script.action = [], interrupt
    previous = signal.signal(signal.SIGINT, on_signal)
    try:
        with pytest.raises(KeyboardInterrupt):
            bench.step()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert seen[-1] == "finished"
    bench.check_recovery()


def test_a_failed_step_computes_no_more_deferred_gradients(monkeypatch):
    script, paying, paid = Script(), threading.Event(), []
    pipe = Pipeline(script.model(4), ["cpu", "cpu"], chunks=2, schedule="zb-h1", balance=[1, 3], timeout=60)

    def add_product(_, weight, worker, *factors):
        if worker == 1:
            paid.append(weight)
            paying.set()
            time.sleep(0.3)

    def fail(*where):
        if where == ("backward", 0, 1) and paying.wait(20):
            raise Fault

    script.action = fail
    monkeypatch.setattr(Gradients, "add_product", add_product)
    with pytest.raises(Fault):
        pipe.forward_backward(numbered(2), script.loss)
    assert len(paid) == 1  # of the three in that turn


def test_a_stall_is_reported_and_the_pipeline_outlives_it():
    bench, release = Bench(["cpu", "cpu"], "1f1b", timeout=2), threading.Event()
    bench.step()
    bench.script.action = lambda *where: where == ("forward", 1, 0) and release.wait(60)
    try:
        with pytest.raises(TimeoutError) as caught:
            bench.step()
        assert "worker 1 (cpu) is given to turn 1F0 (chunk 0); waiting for it: 1F1" in str(caught.value)
        assert "the forward of chunk 0, stage 1 on cpu, in 1" in str(caught.value)
        with pytest.raises(RuntimeError, match="still running"):
            bench.step()
    finally:
        release.set()
    bench.model.zero_grad()
    bench.step()
    assert_same_gradients(bench.model, bench.reference)


def test_a_faulty_link_is_found_and_avoided(virtual, accelerators):
    with virtual.break_link(1, 2), virtual.break_link(0, 3), pytest.warns(UserWarning) as caught:
        support.assert_trains_like_unsplit(
            support.LanguageModel(), accelerators, support.tokens(), support.language_loss
        )
    assert [str(warning.message)[:36] for warning in caught] == [
        "Direct copies from vdev:1 to vdev:2 ",
        "Direct copies from vdev:0 to vdev:3 ",
    ]


def test_a_link_that_corrupts_only_gradients_is_found(virtual, accelerators):
    with virtual.break_link(2, 1), pytest.warns(UserWarning, match="from vdev:2 to vdev:1 arrive corrupted"):
        support.assert_trains_like_unsplit(
            support.LanguageModel(), accelerators, support.tokens(), support.language_loss
        )


def test_weights_are_not_placed_over_a_faulty_link(virtual, accelerators):
    model, x = support.mlp(), torch.randn(4, support.WIDTH)
    expected = model(x)
    with virtual.break_link(0, 2), pytest.warns(UserWarning, match="arrive corrupted"):
        torch.testing.assert_close(Pipeline(model.to(accelerators[0]), accelerators, chunks=2)(x), expected)


class Checkpointing(torch.nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


@pytest.mark.parametrize("replays", ["none", "ours", "its own"])
@pytest.mark.parametrize("differentiable", [False, True])
def test_the_handler_of_an_out_of_memory_error_has_the_room(virtual, accelerators, differentiable, replays):
    model, (x, _) = support.mlp(4), support.pairs(64)
    model = Checkpointing(*model) if replays == "its own" else model
    pipe = Pipeline(model, accelerators[:2], chunks=2, schedule="1f1b", recompute=replays == "ours")

    def step():
        if differentiable:
            return pipe(x).square().mean().backward()
        return pipe.forward_backward(x, lambda model, x: model(x).square().mean())

    step()
    model.zero_grad()
    gc.collect()
    idle = [torch.accelerator.memory_allocated(index) for index in range(2)]
    for after in itertools.count(0, 2):
        with no_collector():
            try:
                with virtual.fail_allocation(0, after=after):
                    step()
                break
            except torch.OutOfMemoryError:
                model.zero_grad()
                assert [torch.accelerator.memory_allocated(index) for index in range(2)] == idle, after
    assert after > 20
