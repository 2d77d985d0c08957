"""What the tests of state share."""

import threading
import time
import types
from contextlib import contextmanager

import pytest
import torch

from tests.support import (
    WIDTH,
    assert_same_gradients,
    pairs,
    squared_error,
)
from tests.training.tools import (
    Apply,
    Stack,
    assert_close,
    chunks_of,
    layers_with,
    loop,
)


def slow_layers():
    """Slow enough for chunks to interleave, without which shared state does no harm."""
    return layers_with(lambda: [Apply(lambda x: time.sleep(0.0005) or x.tanh())])


def keeping(store, fetch):
    """A model that keeps its first layer's result until after its last."""

    def run(model, x):
        store(model, x := model.layers[0](x))
        for layer in model.layers[1:]:
            x = layer(x)
        return x * fetch(model)

    model = Stack(slow_layers(), run)
    model.stack, model.table, model.context = [], {}, types.SimpleNamespace()
    model.register_buffer("scratch", torch.zeros(2, WIDTH))
    return model


@contextmanager
def warns_once(match):
    with pytest.warns(UserWarning, match=match) as caught:
        yield
    assert len(caught) == 1
    assert "tests" in caught[0].filename  # the user's line, not the library's


def meeting(early, late):
    """Returns a block that fails unless `early`'s second call and `late`'s first are under way at once.

    They are modules inside layers of neighbouring stages. Call this before the first step, as it adds hooks.
    """
    waits = {}

    def hook(module, _):
        if waits.get(module) and (wait := waits[module].pop(0)):
            wait()

    @contextmanager
    def overlapping():
        barrier = threading.Barrier(2, timeout=20)
        waits.update({early: [None, barrier.wait], late: [barrier.wait]})
        yield
        assert not any(waits.values())

    early.register_forward_pre_hook(hook)
    late.register_forward_pre_hook(hook)
    return overlapping


def assert_steps_like_a_loop(pipe, reference, compute_loss=squared_error, steps=3, batch=None):
    for _ in range(steps):
        pipe.model.zero_grad()
        reference.zero_grad()
        data = batch or pairs(12)
        expected = loop(reference, chunks_of(data), compute_loss)
        assert_close(pipe.forward_backward(data, compute_loss).loss, expected)
        assert_same_gradients(pipe.model, reference)
