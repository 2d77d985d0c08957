"""`pipe(x)` in the caller's own graph."""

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
    language_loss,
    mlp,
    pairs,
    squared_error,
    tokens,
)
from tests.training.tools import Stack, assert_close, effects_of_steps, layers_with, linears, pipeline


def both(model, devices, **options):
    """The unsplit model and the pipeline, which the tests call alike."""
    return copy.deepcopy(model), pipeline(model, devices, **options)


def test_backward_under_every_schedule(devices, schedule):
    reference, pipe = both(LanguageModel(4), devices[:2], schedule=schedule, chunks=3)
    for _ in range(2):
        batch = tokens()
        for call in (reference, pipe):
            language_loss(call, batch).backward()
        assert_same_gradients(pipe.model, reference)


@pytest.mark.parametrize(
    "options", [{}, {"schedule": "zb-h1", "recompute": True}], ids=["plain", "recomputed"]
)
def test_a_loss_over_the_whole_batch_between_other_modules(devices, options):
    """A contrastive loss on two calls, which no loop over chunks could give."""
    reference, pipe = both(linears(4), devices, **options)
    before, (x, y) = nn.Linear(WIDTH, WIDTH), pairs()
    found = []
    for call, model in [(reference, reference), (pipe, pipe.model)]:
        before.zero_grad()
        similarity = call(before(x)).mul_(3) @ call(y).T
        decay = sum(parameter.square().sum().cpu() for parameter in model.parameters())
        (functional.cross_entropy(similarity, torch.arange(len(x))) + 0.01 * decay).backward()
        found.append(before.weight.grad)
    assert_close(*found)
    assert_same_gradients(pipe.model, reference)


@pytest.mark.parametrize("hooked", [False, True])
def test_autograd_grad_returns_gradients_and_stores_none(devices, hooked):
    warnings.filterwarnings("ignore", "The AccumulateGrad node")  # torch 2.11's, about two devices' streams
    reference, pipe = both(LanguageModel(4), devices, schedule="zb-h1", recompute=2)
    batch, found = tokens(), []
    for call, model in [(reference, reference), (pipe, pipe.model)]:
        if hooked:
            model.layers[1].up.weight.register_hook(lambda gradient: 2 * gradient)
        found.append(torch.autograd.grad(language_loss(call, batch), list(model.parameters())))
    assert_close(*found)
    assert all(parameter.grad is None for parameter in pipe.model.parameters())


def test_backward_with_inputs_fills_only_those(devices):
    reference, pipe = both(mlp(4), devices, schedule="zb-h1")
    (x, y), found = pairs(), []
    for call, model in [(reference, reference), (pipe, pipe.model)]:
        found.append(x.clone().requires_grad_())
        squared_error(call, (found[-1], y)).backward(inputs=[found[-1], model[1][0].weight])
    assert_close(found[0].grad, found[1].grad)
    assert_same_gradients(pipe.model, reference)


def test_outputs_may_go_back_one_at_a_time(devices):
    def run(model, x):
        early = model.layers[1](model.layers[0](x))
        return early, model.layers[3](model.layers[2](early)), early.argmax(1)

    reference, pipe = both(Stack(mlp(4), run), devices, recompute=True)
    x = pairs()[0]
    for call in (reference, pipe):
        call(x)[0][:2].sum().backward()  # later stages and most chunks get nothing
    assert_same_gradients(pipe.model, reference)
    for call in (reference, pipe):
        early, late, _ = call(x)
        early.sum().backward(retain_graph=True)
        late.square().sum().backward()
    assert_same_gradients(pipe.model, reference)
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        late.sum().backward()


def test_a_second_derivative_is_refused(devices):
    x = pairs()[0].requires_grad_()
    with pytest.raises(RuntimeError, match="differentiated twice"):
        torch.autograd.grad(pipeline(mlp(2), devices[:2])(x).sum(), x, create_graph=True)


def test_a_weight_changed_before_the_backward_is_refused_as_on_one_device(devices):
    pipe = pipeline(mlp(2), devices[:2], schedule="zb-h1")
    loss = squared_error(pipe, pairs())
    with torch.no_grad():
        pipe.model[1][0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_it_draws_the_masks_of_forward_backward(devices):
    pipe, batches = pipeline(layers_with(lambda: [nn.Dropout()]), devices, recompute=True), [pairs()] * 2
    assert_close(effects_of_steps(pipe, batches, differentiable=True), effects_of_steps(pipe, batches))
