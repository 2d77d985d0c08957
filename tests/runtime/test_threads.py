"""Threads live as long as their pipeline, and get along with the user's."""

import copy
import gc
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from pipehelper import Pipeline
from tests import support
from tests.runtime.probes import worker_threads
from tests.support import assert_same_gradients


def test_a_dropped_pipeline_frees_its_threads_and_its_model(devices):
    before = worker_threads()
    checkpoint(torch.sin, torch.ones(1), use_reentrant=False)  # its first call imports, and leaves cycles
    gc.disable()
    try:
        pipe = Pipeline(support.LanguageModel(dropout=0.1), devices, chunks=4, recompute=2)
        pipe.forward_backward(support.tokens(), support.language_loss)
        pipe(support.tokens()["ids"]).sum().backward()
        weight = weakref.ref(pipe.model.layers[3].up.weight)
        assert worker_threads() - before
        del pipe
        assert not worker_threads() - before
        assert weight() is None
    finally:
        gc.enable()


def test_closing_stops_the_threads_and_leaves_the_model_usable(devices):
    before, x = worker_threads(), torch.randn(4, support.WIDTH)
    with Pipeline(support.mlp(), devices, chunks=2) as pipe:
        output = pipe(x)
    assert not worker_threads() - before
    torch.testing.assert_close(pipe.model(x), output)
    output.sum().backward()
    assert all(parameter.grad is not None for parameter in pipe.model.parameters())
    assert not worker_threads() - before
    with pytest.raises(RuntimeError, match="closed"):
        pipe(x)


def test_two_pipelines_called_from_several_threads(devices):
    models, batch = [support.LanguageModel(), support.LanguageModel()], support.tokens()
    references = copy.deepcopy(models)
    pipes = [Pipeline(model, devices, chunks=3, schedule="zb-h1") for model in models]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda pipe: pipe.forward_backward(batch, support.language_loss), pipes * 4))
    for model, reference in zip(models, references, strict=True):
        (4 * support.language_loss(reference, batch)).backward()
        assert_same_gradients(model, reference)


@pytest.mark.parametrize("pipelined", [True, False])
def test_a_teacher_inside_the_students_step(devices, pipelined):
    student, teacher, ids = support.LanguageModel(), support.LanguageModel(), support.tokens()["ids"]

    def distil(teacher):
        def loss(model, ids):
            with torch.no_grad():
                target = teacher(ids)
            return (model(ids) - target).square().mean()

        return loss

    reference = copy.deepcopy(student)
    distil(teacher)(reference, ids).backward()
    teacher_pipe, pipe = (
        Pipeline(teacher, devices[::-1], chunks=2),
        Pipeline(student, devices, chunks=3, timeout=60),
    )
    for _ in range(2):
        student.zero_grad()
        pipe.forward_backward(ids, distil(teacher_pipe if pipelined else teacher))
        assert_same_gradients(student, reference)


def test_a_call_from_inside_its_own_step_is_refused():
    pipe = Pipeline(support.mlp(), ["cpu", "cpu"], chunks=2)
    with pytest.raises(RuntimeError, match="inside its own step"):
        pipe.forward_backward(support.pairs(), lambda _, batch: support.squared_error(pipe, batch))
    with pytest.raises(RuntimeError, match="inside its own step"):
        pipe.forward_backward(support.pairs(), lambda *_: pipe.close())


def test_forked_loader_workers_can_even_use_the_pipeline():
    pipe, (x, y) = Pipeline(support.mlp(), ["cpu", "cpu"], chunks=2), support.pairs(8)
    expected = pipe(x).detach()

    @torch.no_grad()
    def predict(rows):
        return pipe(torch.stack([row for row, _ in rows]))

    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    outputs = []
    for output in DataLoader(TensorDataset(x, y), 4, collate_fn=predict, **options):
        pipe.forward_backward((x, y), support.squared_error)
        outputs.append(output)
    torch.testing.assert_close(torch.cat(outputs), expected)


def test_a_script_with_open_pipelines_exits(run_python):
    script = """
import atexit

atexit.register(lambda: caller.join())  # runs after the pipelines' own exit hooks
import threading, time, torch
from pipehelper import Pipeline
from tests import support

def endless(model, batch):
    while True:
        started.set()
        model(batch[0])
        time.sleep(0.01)

idle, busy, broken = (Pipeline(support.mlp(), ["cpu", "cpu"], chunks=4) for _ in range(3))
kept, started = idle(torch.ones(4, 8)), threading.Event()
caller = threading.Thread(target=busy.forward_backward, args=(support.pairs(), endless), daemon=True)
caller.start()
started.wait()
broken.forward_backward(support.pairs(), lambda *_: {}["missing"])
"""
    done = run_python(script, check=False, timeout=120)
    assert done.returncode == 1, done.stderr
    assert "KeyError: 'missing'" in done.stderr
    assert "closed during a step" in done.stderr


def test_a_script_with_open_pipelines_exits_on_ctrl_c(run_python):
    script = """
import os, signal, sys
from pipehelper import Pipeline
from tests import support

sys.modules["tabulate"] = None  # torch imports it at exit, which makes Python forget the interrupt

def interrupted(model, batch):
    if len(batch[0]) == 3:
        os.kill(os.getpid(), signal.SIGINT)
    return support.squared_error(model, batch)

signal.signal(signal.SIGINT, signal.default_int_handler)
one, other = (Pipeline(support.mlp(), ["cpu", "cpu"], chunks=4) for _ in range(2))
one.forward_backward(support.pairs(), support.squared_error)
other.forward_backward(support.pairs(), interrupted)
"""
    done = run_python(script, check=False, timeout=120)
    assert done.returncode == -signal.SIGINT, done.stderr
    assert done.stderr.count("KeyboardInterrupt") == 1
