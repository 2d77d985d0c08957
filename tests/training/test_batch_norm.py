"""BatchNorm, which sees one chunk at a time."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support import (
    assert_same_gradients,
    squared_error,
)
from tests.training.stateful import warns_once
from tests.training.tools import (
    assert_close,
    assert_trains_like_a_loop,
    buffers,
    pipeline,
)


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
