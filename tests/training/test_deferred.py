"""Weight gradients that bypass autograd, as under zero-bubble schedules, are autograd's all the same."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support import (
    WIDTH,
    LanguageModel,
    assert_same_gradients,
    assert_trains_like_unsplit,
    gradients,
    language_loss,
    mlp,
    pairs,
    squared_error,
    tokens,
)
from tests.training.tools import Apply, Stack, assert_close, jitter, layers_with, linears, pipeline


@pytest.fixture(params=["zb-h1", "zb-v"])
def deferring(request):
    return request.param


def test_a_weight_with_two_owners(devices, deferring):
    model = layers_with(lambda: [nn.Tanh(), jitter(0)])
    model[3][0].weight = model[2][0].weight = model[0][0].weight
    assert_trains_like_unsplit(model, devices[:2], pairs(), squared_error, schedule=deferring)


def test_weights_that_the_loss_also_reads(devices, deferring):
    def decayed(model, batch):
        return squared_error(model, batch) + 0.1 * sum(p.square().sum() for p in model.parameters())

    model, batch = mlp(4), pairs()
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2], schedule=deferring)
    for _ in range(2):
        decayed(reference, batch).backward()
        pipe.forward_backward(batch, decayed)
        assert_same_gradients(model, reference)


def gradient_penalty(model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad((output := model(x)).sum(), x, create_graph=True)
    return functional.mse_loss(output, batch[1]) + slope.square().sum(1).mean()


def adversarial(model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x)
    return squared_error(model, (batch[0] + slope, batch[1]))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("compute_loss", [gradient_penalty, adversarial])
def test_gradients_taken_inside_the_loss_do_not_leak(devices, compute_loss, recompute):
    options = {"schedule": "zb-v", "recompute": recompute, "chunks": 2}
    assert_trains_like_unsplit(mlp(4), devices[:2], pairs(), compute_loss, **options)


def test_hooks_fire_once_a_chunk_with_its_gradient(devices, deferring):
    model, batch, seen, done = mlp(4), pairs(), [], []
    pipe = assert_trains_like_unsplit(model, devices[:2], batch, squared_error, schedule=deferring)
    expected = gradients(model)
    model[1][0].weight.register_hook(lambda gradient: seen.append(gradient.cpu().clone()) or 2 * gradient)
    model[2][0].weight.register_post_accumulate_grad_hook(
        lambda weight: done.append(weight.grad.cpu().clone())
    )
    model.zero_grad()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*hook")
        pipe.forward_backward(batch, squared_error)
    assert len(seen) == len(done) == 4
    assert_close([sum(seen), done[-1]], [expected["1.0.weight"], expected["2.0.weight"]])
    assert_close(gradients(model), {**expected, "1.0.weight": 2 * expected["1.0.weight"]})


def test_weights_may_be_frozen_and_thawed_between_steps(devices, deferring):
    """Also a whole first stage, and a whole last one."""
    model, batch = LanguageModel(4, tied=False), tokens()
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2], chunks=2, schedule=deferring)
    for frozen in [
        ("embed", "layers.0", "layers.1"),
        (),
        ("layers.2", "layers.3", "norm", "head"),
        ("weight",),
    ]:
        for each in (model, reference):
            each.zero_grad()
            for name, parameter in each.named_parameters():
                parameter.requires_grad_(not (name.startswith(frozen) or name.endswith(frozen)))
        language_loss(reference, batch).backward()
        pipe.forward_backward(batch, language_loss)
        assert_same_gradients(model, reference)


def old_weight_norm(linear):
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(linear)


@pytest.mark.parametrize("compute", [nn.utils.parametrizations.weight_norm, old_weight_norm])
def test_computed_weights(devices, deferring, compute):
    warnings.filterwarnings("ignore", "The model changes .*weight")  # the old kind sets an attribute
    model, batch = linears(4), pairs()
    reference = copy.deepcopy(model)
    for layer in (*model, *reference):
        compute(layer)
    pipe = pipeline(model, devices[:2], schedule=deferring)
    for _ in range(2):
        squared_error(reference, batch).backward()
        pipe.forward_backward(batch, squared_error)
        assert_same_gradients(model, reference)


class Negated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return -x

    @staticmethod
    def backward(ctx, gradient):
        return gradient.neg_()


def test_a_gradient_that_is_overwritten_later_is_right_or_refused(devices):
    """The sum hands one gradient to a linear layer and then to a function that writes to it."""

    def run(model, x):
        return Negated.apply(x) + model.layers[0](x)

    model = nn.Sequential(*(Stack([layer], run) for layer in linears(4)))
    assert_trains_like_unsplit(copy.deepcopy(model), devices[:2], pairs(), squared_error, schedule="1f1b")
    with pytest.raises(RuntimeError, match="changed a gradient in place"):
        pipeline(model, devices[:2], schedule="zb-h1").forward_backward(pairs(), squared_error)


def test_layers_that_reuse_or_overwrite_what_a_linear_layer_made(devices, deferring):
    def run(model, x):
        linear = model.layers[0]
        return linear(linear(x).relu_().mT.contiguous().mT).add_(x) + linear(x[0, 0] * 0)

    model = nn.Sequential(*(Stack([layer], run) for layer in linears(4)))
    batch = tuple(torch.randn(2, 9, 3, WIDTH))
    assert_trains_like_unsplit(model, devices[:2], batch, squared_error, schedule=deferring)


def test_large_weights_are_added_in_place_under_any_schedule(devices):
    model = nn.Sequential(nn.Linear(256, 128), Apply(torch.tanh), nn.Linear(128, 256))
    assert_trains_like_unsplit(model, devices[:2], pairs(width=256), squared_error, schedule="1f1b")


def test_a_sparse_embedding_keeps_its_sparse_gradient():
    model = LanguageModel(2, tied=False)
    model.embed.sparse = True
    reference, batch = copy.deepcopy(model), tokens()
    language_loss(reference, batch).backward()
    pipeline(model, ["cpu"] * 2, schedule="zb-h1").forward_backward(batch, language_loss)
    assert model.embed.weight.grad.is_sparse
    assert_close(model.embed.weight.grad.to_dense(), reference.embed.weight.grad.to_dense())
