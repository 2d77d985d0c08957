"""A mistake explains itself, and leaves the model as it was."""

import pickle

import pytest
import torch
from torch import nn

from pipehelper import Pipeline
from tests import support


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "fast"}, "'fast'.*gpipe, 1f1b"),
        ({"balance": [1, 1, 1, 1]}, "8"),
        ({"chunks": 0}, "chunks"),
        ({"chunks": 10**9}, "chunks"),
        ({"devices": ["vdev:0", "vdev:99"]}, "99"),
        ({"devices": []}, "device"),
        ({"layers": "blocks"}, "blocks"),
        ({"recompute": [99]}, "99"),
        ({"memory": "1KiB"}, "fit"),
        ({"timeout": -1}, "timeout"),
        ({"in_flight": [1, 2]}, "4 of them"),
        ({"in_flight": 2, "schedule": "gpipe"}, "fixed order"),
    ],
)
def test_a_refusal_leaves_the_model_untouched(virtual, accelerators, options, message):
    model = support.LanguageModel()
    with pytest.raises(ValueError, match=message):
        Pipeline(model, **{"devices": accelerators, **options})
    assert all(parameter.is_cpu for parameter in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_refusal_leaves_an_earlier_pipeline_working(virtual, accelerators):
    model, ids = support.LanguageModel(), support.tokens()["ids"]
    expected, pipe = model(ids), Pipeline(model, accelerators[:2], chunks=2)
    with virtual.fail_allocation(3, after=12), pytest.raises(torch.OutOfMemoryError):
        Pipeline(model, accelerators)
    torch.testing.assert_close(pipe(ids), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"compute_loss": lambda m, b: m(b[0]).sum(1)}, ValueError, r"shape \(5,\)\. Take its \.mean"),
        ({"compute_loss": lambda m, b: 1.0}, TypeError, "returned float"),
        ({"compute_loss": lambda m, b: m(b[0]).mean().detach()}, RuntimeError, "no_grad"),
        ({"compute_loss": None}, TypeError, "Pass compute_loss"),
        ({"compute_loss": "mse"}, TypeError, "must be a function"),
        ({"weight": lambda _: -1}, ValueError, "chunk 0 is -1.0"),
        ({"weight": lambda _: torch.tensor(float("nan"))}, ValueError, "chunk 0 is nan"),
        ({"weight": lambda chunk: chunk[0]}, ValueError, "one number"),
        ({"weight": lambda _: None}, TypeError, "must be a number"),
        ({"normalizer": 0}, ValueError, "normalizer is 0"),
        ({"normalizer": float("inf")}, ValueError, "normalizer is inf"),
        ({"scaler": 1024.0}, TypeError, "GradScaler"),
        ({"batch": support.pairs(0)}, ValueError, "no rows|empty"),
        ({"batch": {}}, ValueError, "no tensor|empty"),
    ],
)
def test_a_bad_step_adds_no_gradient(arguments, error, message):
    pipe = Pipeline(support.mlp(), ["cpu", "cpu"], chunks=2)
    with pytest.raises(error, match=message):
        pipe.forward_backward(
            **{"batch": support.pairs(), "compute_loss": support.squared_error, **arguments}
        )
    assert all(parameter.grad is None for parameter in pipe.model.parameters())


def test_a_model_without_layers_or_loss():
    with pytest.raises(ValueError, match="ModuleList"):
        Pipeline(nn.Linear(2, 2), ["cpu", "cpu"])
    with pytest.raises(ValueError, match="has no loss"):
        Pipeline(support.LanguageModel(), ["cpu", "cpu"]).forward_backward({"ids": support.tokens()["ids"]})


def test_a_pipeline_is_not_pickled_but_says_what_is():
    with pytest.raises(TypeError, match=r"pipe\.model"):
        pickle.dumps(Pipeline(support.mlp(), ["cpu", "cpu"]))


def test_a_returned_parameter_is_returned_once(devices):
    class WithTable(nn.Sequential):
        def forward(self, x):
            return super().forward(x), self[0].weight

    model = WithTable(nn.Linear(3, 2), nn.Linear(2, 2))
    assert Pipeline(model, devices[:2], chunks=2)(torch.ones(4, 3))[1].shape == (2, 3)
