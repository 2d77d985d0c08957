"""Hooks on the nodes that add to `.grad`, and the user's own autograd functions across devices."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional

from tests.support import (
    LanguageModel,
    assert_same_gradients,
    assert_trains_like_unsplit,
    mlp,
    pairs,
    squared_error,
)
from tests.training.test_shortcuts import FUSING, assert_steps_agree, ids, next_token
from tests.training.tools import Stack, assert_close, pipeline

# Hooks on the node that adds to `.grad`


@contextmanager
def node_hooks(parameters, seen):
    """One halves the gradient, and one records `.grad` afterwards. Neither expects None."""
    views = [parameter.view_as(parameter) for parameter in parameters]
    for index, (view, parameter) in enumerate(zip(views, parameters, strict=True)):
        node = get_gradient_edge(view).node.next_functions[0][0]
        node.register_prehook(lambda gradients: (gradients[0] / 2,))
        node.register_hook(lambda *_, i=index, p=parameter: seen.update({i: p.grad.cpu().clone()}))
    yield views


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("form", ["forward_backward", "call", "in the loss"])
def test_hooks_on_the_accumulating_node(devices, form, tied):
    model, batch = LanguageModel(2, tied=tied), ids()
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2], **FUSING)
    assert_steps_agree(pipe, reference, batch, next_token)
    found, expected, held = {}, {}, []

    def weights(each):
        return [each.embed.weight, each.layers[1].up.weight, each.layers[1].up.bias]

    def registering(each, chunk):
        if not held:
            held.append(node_hooks(weights(each), found))
            held[0].__enter__()
        return next_token(each, chunk)

    with node_hooks(weights(reference), expected):
        next_token(reference, batch).backward()
    if form == "in the loss":
        pipe = pipeline(model, devices[:2], schedule="sequential") if tied else pipe
        pipe.forward_backward(batch, registering)
    else:
        with node_hooks(weights(model), found):
            if form == "call":
                next_token(pipe, tuple(x.to(devices[0]) for x in batch)).backward()
            else:
                pipe.forward_backward(batch, next_token)
    assert_same_gradients(model, reference)
    assert_close(found, expected)


# An autograd function over tensors of two devices


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels, moves_it):
        weight = weight.to(hidden.device) if moves_it else weight
        scores = (hidden @ weight.t()).log_softmax(-1)
        slope = (scores.exp() - functional.one_hot(labels, len(weight))) / len(labels)
        ctx.save_for_backward(hidden, weight, slope)
        return functional.nll_loss(scores, labels)

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight, slope = ctx.saved_tensors
        return gradient * slope @ weight, gradient * slope.t() @ hidden, None, None


@pytest.mark.parametrize("moves_it", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_a_fused_loss_over_the_heads_weight(devices, tied, moves_it):
    def fused(model, batch):
        x = model.embed(batch[0])
        for layer in model.layers:
            x = layer(x)
        return FusedLoss.apply(model.norm(x).flatten(0, 1), model.head.weight, batch[1].flatten(), moves_it)

    assert_trains_like_unsplit(LanguageModel(4, tied=tied), devices[:2], ids(), fused)


def test_an_autograd_function_over_activations_of_two_devices(devices):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[1], gradient * ctx.saved_tensors[0]

    def run(model, x):
        first = model.layers[0](x)
        return Product.apply(first, model.layers[1](first))

    assert_trains_like_unsplit(Stack(mlp(2), run), devices[:2], pairs(), squared_error)


def test_a_hook_that_is_registered_after_the_layer_has_run(devices):
    def compute_loss(model, batch):
        loss, weight = squared_error(model, batch), model[1][0].weight
        node = get_gradient_edge(weight).node
        handle = node.register_prehook(lambda gradients: handle.remove() or (gradients[0] / 2,))
        return loss

    model = nn.Sequential(*(nn.Sequential(nn.Linear(200, 200), nn.Tanh()) for _ in range(2)))
    assert_trains_like_unsplit(model, devices[:2], pairs(width=200), compute_loss, schedule="sequential")
