"""Memory and threads depend on the schedule, not on the number of chunks or steps."""

import gc
import itertools
import threading
import weakref

import pytest
import torch

from pipehelper import Pipeline
from tests import support
from tests.runtime.probes import worker_threads


def peaks(accelerators, schedule, chunks):
    """Each device's peak above what it holds between steps."""
    model = support.LanguageModel(width=32, vocabulary=500, tied=False)
    pipe = Pipeline(model, accelerators, chunks=chunks, schedule=schedule, balance=[2] * 4)
    batch = support.tokens(2 * chunks, 64, 500)
    pipe.forward_backward(batch, support.language_loss)
    before = [torch.accelerator.memory_allocated(device) for device in accelerators]
    for device in accelerators:
        torch.accelerator.reset_peak_memory_stats(device)
    pipe.forward_backward(batch, support.language_loss)
    return [
        torch.accelerator.max_memory_allocated(d) - held for d, held in zip(accelerators, before, strict=True)
    ]


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
def test_peaks_are_flat_in_the_number_of_chunks(virtual, accelerators, schedule):
    few, many = (peaks(accelerators, schedule, chunks) for chunks in (8, 32))
    assert many == pytest.approx(few, rel=0.1)


def test_under_gpipe_they_are_not(virtual, accelerators):
    few, many = (peaks(accelerators, "gpipe", chunks) for chunks in (4, 16))
    assert many[1] > 3 * few[1]


@pytest.mark.filterwarnings("ignore:The last . calls each ran as one chunk")
def test_a_long_run_of_changing_shapes_stays_flat(virtual, accelerators):
    """`python -m benchmarks.long_run` does the same for 10,000 steps."""
    pipe = Pipeline(support.LanguageModel(2, dropout=0.1), accelerators[:2], chunks=3)
    shapes = itertools.cycle(itertools.product(range(1, 6), range(2, 7)))

    def objects_after(steps):
        for rows, length in itertools.islice(shapes, steps):
            pipe.forward_backward(support.tokens(rows, length), lambda m, b: support.language_loss(m, b))
        return len(gc.get_objects())

    objects_after(50)
    memory, threads = [torch.accelerator.memory_allocated(index) for index in range(2)], worker_threads()
    gc.disable()  # a step must not even leave cycles behind
    try:
        before = objects_after(25)
        assert objects_after(200) - before < 100
    finally:
        gc.enable()
    assert [torch.accelerator.memory_allocated(index) for index in range(2)] == memory
    assert len(worker_threads() - threads) <= 1


@pytest.mark.parametrize("differentiable", [False, True])
@pytest.mark.parametrize("accumulated", [1, 2])
def test_zero_grad_frees_the_gradients_at_once(virtual, accelerators, differentiable, accumulated):
    """Workers make them, and on free-threaded Python a tensor may wait for the thread that made it."""
    model, batch = support.LanguageModel(2), support.tokens()
    pipe = Pipeline(model, accelerators[:2], chunks=2, schedule="zb-h1")
    idle = [torch.accelerator.memory_allocated(index) for index in range(2)]
    for _ in range(accumulated):
        if differentiable:
            support.language_loss(pipe, batch).backward()
        else:
            pipe.forward_backward(batch, support.language_loss)
    model.zero_grad()
    assert [torch.accelerator.memory_allocated(index) for index in range(2)] == idle


def test_idle_workers_free_what_the_user_drops():
    model, kept, freed = support.mlp(), [], threading.Event()
    pipe = Pipeline(model, ["cpu", "cpu"], chunks=2)

    def compute_loss(model, batch):
        kept.append(torch.zeros(1))
        return support.squared_error(model, batch)

    pipe.forward_backward(support.pairs(4), compute_loss)
    weakref.finalize(kept[-1], freed.set)
    kept.clear()
    assert freed.wait(20)
