"""State that passes rows from one call to the next. No order of chunks mends it, so such calls run uncut."""

import copy

import pytest
import torch
from torch import nn

from tests.support import (
    WIDTH,
    assert_same_gradients,
    pairs,
    squared_error,
)
from tests.training.stateful import keeping, slow_layers, warns_once
from tests.training.tools import (
    Stack,
    assert_close,
    assert_trains_like_a_loop,
    pipeline,
)

pytestmark = pytest.mark.filterwarnings("error")


class Recurrent(nn.Module):
    """It goes on from the hidden state of its last call, whose rows come second."""

    def __init__(self):
        super().__init__()
        self.cell, self.hidden, self.calls = nn.GRU(WIDTH, WIDTH), None, 0

    def forward(self, x):
        self.calls += 1
        y, hidden = self.cell(x[None], self.hidden)
        self.hidden = hidden.detach()
        return y[0]


class Remembering(nn.Linear):
    """As in Transformer-XL, its memory is a list."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.memory, self.calls = [], 0

    def forward(self, x):
        self.calls += 1
        y = super().forward(sum(self.memory[-2:], x)).tanh()
        self.memory.append(y.detach())
        return y


class Conditioned(nn.Linear):
    """It keeps what its first call got, as a cache of cross-attention does."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.calls = 0
        self.register_buffer("condition", None)

    def forward(self, x):
        self.calls += 1
        if self.condition is None:
            self.condition = x.detach().tanh()
        return super().forward(x * self.condition)


@pytest.mark.parametrize("layer", [Recurrent, Remembering, Conditioned])
@pytest.mark.parametrize("rows", [8, 7])
@pytest.mark.parametrize("way", ["forward_backward", "call"])
def test_the_batch_runs_uncut_from_the_first_step_on(devices, layer, rows, way):
    model = nn.Sequential(*(layer() for _ in range(4)))
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2])
    with warns_once("rows in 0.*run uncut"):
        for batch in (pairs(rows) for _ in range(3)):
            squared_error(reference, batch).backward()
            if way == "call":
                squared_error(pipe, batch).backward()
            else:
                pipe.forward_backward(batch, squared_error)
            assert_same_gradients(model, reference)
    assert [each.calls for each in model] == [3] * 4
    assert len(pipe.fallbacks) == 1 and "wrong" not in pipe.fallbacks[0]


def test_later_steps_call_the_loss_once():
    rows = []

    def compute_loss(model, chunk):
        rows.append(len(chunk[0]))
        return squared_error(model, chunk)

    pipe = pipeline(nn.Sequential(Recurrent(), Recurrent()), ["cpu", "cpu"])
    with warns_once("uncut"):
        for _ in range(3):
            pipe.forward_backward(pairs(8), compute_loss)
    assert rows == [2, 2, 8, 8, 8]


@pytest.mark.parametrize("layer", [Recurrent, Remembering])
def test_rows_that_an_uncut_call_has_left(devices, layer):
    model, batch = nn.Sequential(layer(), layer()), pairs(12)
    model(batch[0])
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2])
    with warns_once("uncut"):
        assert_close(pipe.forward_backward(batch, squared_error).loss, squared_error(reference, batch))
        with torch.no_grad():
            assert_close(pipe(batch[0]), reference(batch[0]))


def test_rows_that_are_first_read_in_a_later_step():
    reuses = []

    def run(model, x):
        x = x + (model.last.mean() if reuses else 0)
        model.last = x.detach()
        return model.layers[1](model.layers[0](x))

    model = Stack(slow_layers()[:2], run)
    pipe = pipeline(model, ["cpu", "cpu"])
    pipe.forward_backward(pairs(12), squared_error)
    reuses.append(True)
    with warns_once("rows in last.*was wrong"):
        pipe.forward_backward(pairs(12), squared_error)
    batch = pairs(12)
    expected = squared_error(copy.deepcopy(model), batch)
    assert_close(pipe.forward_backward(batch, squared_error).loss, expected)


def test_a_table_with_as_many_rows_as_a_chunk_is_no_cache(devices):
    def store(model, x):
        if not model.table:
            model.table["gain"] = x.new_ones(len(x), WIDTH).cumsum(1).to(x)

    model = keeping(store, lambda m: m.table["gain"])
    assert_trains_like_a_loop(model, devices, pairs(8))


def test_a_replay_finds_its_own_chunks_state_although_the_next_went_ahead(devices):
    class Masked(nn.Linear):
        def forward(self, x):
            return (super().forward(x) * self.shared["mask"]).tanh()

    def run(model, x):
        model.shared["mask"] = x.sigmoid()
        return model.layers[1](model.layers[0](x))

    model = Stack([Masked(WIDTH, WIDTH) for _ in range(2)], run)
    model.shared = model.layers[0].shared = model.layers[1].shared = {}
    with warns_once("shared.mask.*one at a time"):
        assert_trains_like_a_loop(model, devices[:2], pairs(8), recompute=True)
