"""What a step keeps, and for how long. Bytes are those of the virtual devices' allocator."""

import gc
import weakref

import pytest
import torch
from torch import nn

from pipehelper.runtime.executor.wakeups import FREE_THREADED
from tests.support import LanguageModel, language_loss, pairs, squared_error, tokens
from tests.training.tools import Apply, layers_with, pipeline


def peak_bytes(pipe, batch, compute_loss):
    """For each device, the most that a step holds beyond the weights and their gradients."""
    devices = pipe.plan.devices
    pipe.forward_backward(batch, compute_loss)
    gc.collect()
    for device in devices:
        torch.accelerator.synchronize(device)
        torch.accelerator.reset_peak_memory_stats(device)
    resting = [torch.accelerator.memory_allocated(device) for device in devices]
    pipe.forward_backward(batch, compute_loss)
    return [
        torch.accelerator.max_memory_allocated(d) - rest for d, rest in zip(devices, resting, strict=True)
    ]


def transformer():
    layer = {"d_model": 32, "nhead": 4, "dim_feedforward": 128, "batch_first": True, "norm_first": True}
    return nn.Sequential(*(nn.TransformerEncoderLayer(**layer) for _ in range(16)))


@pytest.mark.usefixtures("virtual")  # a real card's workspaces would swamp these few bytes
def test_recomputing_cuts_a_transformers_peak_fourfold(accelerators):
    """docs/performance.md quotes the figures that `pytest -s` prints here."""
    batch, peaks = tuple(torch.randn(2, 8, 32, 32)), []
    for recompute in (False, True):
        pipe = pipeline(transformer(), accelerators, schedule="1f1b", recompute=recompute)
        peaks.append(peak_bytes(pipe, batch, squared_error))
    print("peak bytes on each device, kept and recomputed:", *peaks)
    assert max(peaks[0]) >= 4 * max(peaks[1])
    assert all(kept > recomputed for kept, recomputed in zip(*peaks, strict=True))


@pytest.mark.usefixtures("virtual")  # a real card's workspaces would swamp these few bytes
def test_the_peak_of_1f1b_does_not_grow_with_the_chunks(accelerators):
    def head_peak(chunks):
        model = LanguageModel(2, vocabulary=1000, tied=False)
        pipe = pipeline(model, accelerators[:2], chunks=chunks, schedule="1f1b", balance=[1, 1])
        return peak_bytes(pipe, tokens(2 * chunks, 16, 1000), language_loss)[-1]

    assert head_peak(32) < 1.1 * head_peak(4)


@pytest.mark.parametrize("recompute", [False, True])
def test_deferred_weight_gradients_free_their_activations_as_they_go(devices, recompute):
    made, alive = [], []

    def probe(x):
        made.append(weakref.ref((y := x.tanh()).untyped_storage()))
        alive.append(sum(earlier() is not None for earlier in made))
        return y

    def most_alive(chunks):
        model = layers_with(lambda: [Apply(probe), nn.Linear(8, 8)], 2)
        pipe = pipeline(model, devices[:2], chunks=chunks, schedule="zb-h1", recompute=recompute)
        alive.clear()
        gc.disable()  # what only the collector frees is as good as leaked
        try:
            result = pipe.forward_backward(pairs(chunks), squared_error)
            assert not any(storage() is not None for storage in made)
        finally:
            gc.enable()
        assert result.loss.grad_fn is None
        return max(alive)

    # Without a GIL a tensor is freed by the thread that made it, which may be inside an operator.
    late = 2 if FREE_THREADED else 0
    assert 1 < most_alive(16) <= 2 * 2 + late  # two layers, and two chunks in flight
