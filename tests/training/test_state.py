"""Models that keep per-call state on their modules, and BatchNorm."""

import copy
import time
import types
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipehelper import Chunks
from tests.support import (
    WIDTH,
    assert_same_gradients,
    assert_trains_like_unsplit,
    pairs,
    squared_error,
)
from tests.training.tools import (
    Apply,
    Stack,
    assert_close,
    assert_trains_like_a_loop,
    buffers,
    chunks_of,
    layers_with,
    loop,
    pipeline,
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


@pytest.mark.parametrize("schedule", ["auto", "sequential", "gpipe", "zb-v"])
def test_an_attribute_is_named_and_the_gradient_is_right(devices, schedule):
    model = keeping(lambda m, x: setattr(m, "skip", x), lambda m: m.skip)
    if schedule == "sequential":  # nothing overlaps, so there is nothing to say
        assert_trains_like_unsplit(model, devices[:2], pairs(), squared_error, schedule=schedule)
    else:
        with warns_once("changes skip during a call"):
            assert_trains_like_unsplit(model, devices[:2], pairs(), squared_error, schedule=schedule)


PLACES = {
    "stack": (lambda m, x: m.stack.append(x), lambda m: m.stack.pop()),
    "table.skip": (lambda m, x: m.table.update(skip=x), lambda m: m.table.pop("skip")),
    "context.skip": (lambda m, x: setattr(m.context, "skip", x), lambda m: m.context.skip),
    "scratch": (lambda m, x: m.scratch.copy_(x.detach()), lambda m: m.scratch.clone()),
    "layers.0.0.kept": (lambda m, x: setattr(m.layers[0][0], "kept", x), lambda m: m.layers[0][0].kept),
}


@pytest.mark.parametrize("name", PLACES)
def test_state_is_found_wherever_it_is_kept(devices, name):
    def compute_loss(model, chunk):
        return functional.mse_loss(model(chunk[0]), chunk[1])

    with warns_once(f"changes {name} during"):
        assert_trains_like_a_loop(keeping(*PLACES[name]), devices, pairs(8), compute_loss)


def test_a_flag_that_the_loss_sets_and_restores(devices):
    """As peft's `disable_adapter()` does for a reference pass."""

    def compute_loss(model, chunk):
        for layer in model:
            layer.gain = 0.5
        with torch.no_grad():
            target = model(chunk[0])
        for layer in model:
            layer.gain = 1.0
        return functional.mse_loss(model(chunk[0]), target + chunk[1])

    model = nn.Sequential(*(Stack([layer], lambda m, x: m.layers[0](x) * m.gain) for layer in slow_layers()))
    for layer in model:
        layer.gain = 1.0
    with warns_once(r"0\.gain"):
        assert_trains_like_unsplit(model, devices, pairs(), compute_loss)


def test_state_in_the_differentiable_form_and_in_evaluation(devices):
    model, batch = keeping(lambda m, x: setattr(m, "skip", x), lambda m: m.skip), pairs()
    reference, pipe = copy.deepcopy(model), pipeline(model, devices)
    with warns_once("skip"):
        for _ in range(2):
            squared_error(pipe, batch).backward()
            squared_error(reference, batch).backward()
            with torch.no_grad():
                assert_close(pipe(batch[0]), reference(batch[0]))
    assert_same_gradients(model, reference)


def test_a_table_built_on_first_use_is_no_state(devices):
    def store(model, x):
        if not model.table:
            model.table["gain"] = torch.linspace(1, 2, WIDTH, device=x.device)

    assert_trains_like_unsplit(keeping(store, lambda m: m.table["gain"]), devices, pairs(), squared_error)


def test_an_attribute_set_between_steps_is_no_state(devices):
    model, batch = keeping(lambda m, x: None, lambda m: m.gain * m.scratch[0]), pairs()
    reference, pipe = copy.deepcopy(model), pipeline(model, devices)
    for gain in (1.0, 2.0, 3.0):
        for each in (model, reference):
            each.gain = gain
            each.scratch.add_(1)
        assert_close(pipe.forward_backward(batch, squared_error).loss, squared_error(reference, batch))


def test_a_size_kept_on_the_model_that_first_varies_in_a_later_step(devices):
    """In the first step all chunks store the same number, and the second ends on it again."""
    model = keeping(lambda m, x: setattr(m, "length", x.shape[1]), lambda m: m.length)
    reference, pipe = copy.deepcopy(model), pipeline(model, devices, schedule="gpipe")
    with pytest.warns(UserWarning, match="length"):
        for lengths in [(3, 3, 3, 3), (3, 7, 5, 3)]:
            chunks = [tuple(torch.randn(2, 2, length, WIDTH)) for length in lengths]
            loss = pipe.forward_backward(Chunks(chunks), squared_error).loss
            assert_close(loss, loop(reference, chunks))


def test_state_that_appears_late_is_reported_and_safe_from_then_on(devices):
    kept = []

    def store(model, x):
        if kept:
            model.skip = x.detach().mean()

    model, batch = keeping(store, lambda m: getattr(m, "skip", 1)), pairs()
    reference, pipe = copy.deepcopy(model), pipeline(model, devices)
    pipe.forward_backward(batch, squared_error)
    kept.append(True)
    with warns_once("skip.*this step may be wrong"):
        pipe.forward_backward(batch, squared_error)
    assert_close(pipe.forward_backward(batch, squared_error).loss, loop(reference, chunks_of(batch)))


def test_the_sequential_schedule_is_safe_for_state_outside_modules(devices):
    stack = []
    model = keeping(lambda m, x: stack.append(x), lambda m: stack.pop())
    assert_trains_like_unsplit(model, devices, pairs(), squared_error, schedule="sequential")


# BatchNorm


def convolutional(norm=nn.BatchNorm2d, **options):
    """Only the first BatchNorm sees what it would see of a whole batch."""
    return nn.Sequential(
        nn.Conv2d(2, 2, 1), norm(2, **options), nn.Conv2d(2, 2, 1), nn.Tanh(), nn.BatchNorm2d(2), nn.Tanh()
    )


def images(rows=9):
    return torch.randn(rows, 2, 3, 3) + torch.arange(rows).view(-1, 1, 1, 1), torch.randn(rows, 2, 3, 3)


def test_batch_norm_warns_once_and_trains_like_a_loop(devices, schedule):
    with warns_once(r"BatchNorm \(1\) normalises each chunk"):
        assert_trains_like_a_loop(convolutional(), devices[:2], images(), schedule=schedule)


class NormAndActivation(nn.BatchNorm2d):
    """As in timm: a BatchNorm with a `forward` of its own."""

    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize(
    ("norm", "options"),
    [
        (nn.BatchNorm2d, {}),
        (nn.BatchNorm2d, {"momentum": None}),
        (nn.BatchNorm2d, {"momentum": 0.7, "affine": False}),
        (NormAndActivation, {}),
    ],
    ids=["default", "cumulative", "no weights", "subclass"],
)
@pytest.mark.parametrize("differentiable", [False, True])
def test_running_statistics_move_as_for_one_batch(devices, norm, options, differentiable):
    warnings.filterwarnings("ignore", "BatchNorm")
    model = convolutional(norm, **options)
    reference, pipe = copy.deepcopy(model), pipeline(model, devices)
    for rows in (9, 5, 12):
        batch = images(rows)
        reference(batch[0])
        squared_error(pipe, batch).backward() if differentiable else pipe.forward_backward(
            batch, squared_error
        )
        assert_close(buffers(model[1]), buffers(reference[1]))
    assert model[4].num_batches_tracked == 3
    assert not any(buffer.requires_grad for buffer in model.buffers())


def test_a_batch_norm_called_twice_moves_twice(devices):
    def twice(model, chunk):
        return functional.mse_loss(model(chunk[0]), model(chunk[1]))

    model, batch = convolutional(), images()
    reference = copy.deepcopy(model)
    twice(reference, batch)
    with warns_once("BatchNorm"):
        pipeline(model, devices).forward_backward(batch, twice)
    assert_close(buffers(model[1]), buffers(reference[1]))


def test_batch_norm_without_running_statistics_warns_in_eval_mode_too(devices):
    with warns_once("BatchNorm"):
        assert_trains_like_a_loop(convolutional(track_running_stats=False).eval(), devices, images())


@pytest.mark.parametrize(("training", "chunks"), [(False, 8), (True, 1)], ids=["eval mode", "one chunk"])
def test_batch_norm_is_exact_and_silent_where_chunks_cannot_matter(devices, training, chunks):
    model, batch = convolutional().train(training), images(8)
    reference = assert_trains_like_a_loop(model, devices, batch, chunks=chunks)
    assert_close(buffers(model), buffers(reference))
    reference.zero_grad()
    squared_error(reference, batch).backward()
    assert_same_gradients(model, reference)
