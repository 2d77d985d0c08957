"""The automatic schedule gives each device two stages where a simulation says that this pays."""

import copy

import pytest
import torch
from torch import nn

from pipehelper import Pipeline, parallelize
from pipehelper.placement import link_rate, make_plan
from tests.overlap import overlapping
from tests.support import assert_same_gradients, squared_error


def adapted(width=1024, layers=8, device="meta"):
    """Only the biases train, so there are no weight gradients to fill idle time with."""
    model = nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(layers)))
    for layer in model:
        layer.weight.requires_grad_(False)
    return model


def workers(model, devices=("cpu", "cpu"), **options):
    return [stage.worker for stage in make_plan(model, devices, **options).stages]


def test_two_stages_where_they_pay():
    assert workers(adapted()) == workers(adapted(), optimizer="none") == [0, 1, 0, 1]
    assert workers(adapted(), example=torch.empty(8, 512, 1024), optimizer="none") == [0, 1, 0, 1]


def test_more_chunks_are_held_only_where_they_are_known_to_fit():
    example = {"example": torch.empty(32, 128, 1024), "compute_loss": lambda model, x: model(x).sum()}
    held = [make_plan(adapted(), ["cpu"] * 2, **x).in_flight for x in ({}, {"recompute": True}, example)]
    assert held == [(2, 2), (3, 3), (3, 3)]


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: adapted(width=32), {}),
        (lambda: adapted(layers=3), {}),
        (adapted, {"chunks": 1}),
        (adapted, {"chunks": 64}),
        (adapted, {"balance": [4, 4]}),
        (adapted, {"schedule": "1f1b"}),
        (adapted, {"example": torch.empty(8, 1, 1024), "chunks": 8, "optimizer": "none"}),
    ],
)
def test_one_stage_where_they_do_not_or_the_user_has_chosen(build, options):
    assert workers(build(), **options) == [0, 1]


@pytest.mark.parametrize(("rate", "expected"), [(5e10, [0, 1, 0, 1]), (1e8, [0, 1])])
def test_the_link_is_timed(accelerators, monkeypatch, rate, expected):
    assert link_rate.rate_between(accelerators[:2]) > 0
    monkeypatch.setattr(link_rate, "measure_link", lambda _: rate)
    assert workers(adapted(8192, layers=64), accelerators[:2], memory="1TiB") == expected


def test_such_a_model_overlaps_and_gets_its_gradient():
    model, batch = adapted(512, device="cpu"), (torch.randn(8, 512), torch.randn(8, 512))
    reference = copy.deepcopy(model)
    pipe = Pipeline.of(parallelize(model, ["cpu"] * 2, chunks=4))
    assert pipe.plan.balance == (2, 2, 2, 2)
    for _ in range(3):
        with overlapping(model, backward=True):
            pipe.forward_backward(batch, squared_error)
        with overlapping(model, backward=True):
            squared_error(model, batch).backward()
        (2 * squared_error(reference, batch)).backward()
        assert_same_gradients(model, reference)
