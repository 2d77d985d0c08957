"""Memory, modules and weights that several arguments, stages or pipelines have in common."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pipehelper import Pipeline
from tests.runtime.probes import Script, numbered
from tests.support import (
    WIDTH,
    assert_same_gradients,
    assert_trains_like_unsplit,
    gradients,
    pairs,
    squared_error,
)
from tests.training.tools import Stack, assert_identical, jitter, layers_with, linears, pipeline

pytestmark = pytest.mark.filterwarnings("error")


class WritesThenReads(nn.Linear):
    def forward(self, x, view):
        x.mul_(0.5)
        return super().forward(x.tanh()) + view


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("alias", [lambda x: x[:, 1:2], torch.Tensor.detach], ids=["view", "detached"])
def test_arguments_that_share_memory_keep_sharing_it(devices, alias, recompute):
    def run(model, x):
        x = x.clone()
        for layer in model.layers:
            x = layer(x, alias(x))
        return x

    model = Stack([WritesThenReads(WIDTH, WIDTH) for _ in range(4)], run)
    assert_trains_like_unsplit(model, devices, pairs(), squared_error, recompute=recompute)


def test_an_argument_that_a_layer_kept_follows_later_writes(accelerators):
    class Keeping(nn.Linear):
        def forward(self, x, kept):
            kept.append(x)
            return super().forward(x.tanh())

    def run(model, x):
        x, kept = x.clone(), []
        for layer in model.layers:
            x += layer(x, kept)
        return sum(kept)

    model = Stack([Keeping(WIDTH, WIDTH) for _ in range(4)], run)
    assert_trains_like_unsplit(model, accelerators, pairs(), squared_error)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("group", [1, 2, 3])
def test_one_layer_in_several_stages_inside_the_models_checkpoints(accelerators, reentrant, group):
    def segment(layers, x):
        y = x
        for layer in layers:
            y = layer(y)
        return x + y

    def run(model, x):
        x = model.first(x)
        for start in range(0, 6, group):
            x = checkpoint(partial(segment, model.layers[start : start + group]), x, use_reentrant=reentrant)
        return x

    model = Stack([nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())] * 6, run)
    model.first = nn.Linear(WIDTH, WIDTH)
    options = {"layers": "layers", "balance": [1, 4, 1], "steps": 4}
    assert_trains_like_unsplit(model, accelerators[:3], pairs(), squared_error, **options)


def test_a_tied_weight_under_reentrant_checkpoints_repeats_exactly(devices):
    def run(model, x):
        x = model.layers[0](x)
        for layer in model.layers[1:]:
            x = checkpoint(layer, x, use_reentrant=True)
        return x

    model, batch = Stack(layers_with(lambda: [nn.Tanh(), jitter(0)]), run), pairs(16)
    model.layers[3][0].weight = model.layers[1][0].weight
    options = {"chunks": 8, "schedule": "1f1b", "balance": [2, 2]}
    pipe = assert_trains_like_unsplit(model, devices[:2], batch, squared_error, **options)
    first = gradients(model)
    for _ in range(8):
        model.zero_grad()
        pipe.forward_backward(batch, squared_error)
        assert_identical(gradients(model), first)


@pytest.mark.distinct_devices(2)  # on one card, recomputed layers take turns at its generator
def test_a_module_with_a_buffer_that_two_stages_recompute_at_once(devices):
    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.ones(WIDTH))

        def forward(self, x):
            return x * self.gain

    script, batch, shared = Script(), numbered(4), Gain()
    model = nn.Sequential(*(nn.Sequential(shared, layer) for layer in script.model(2)))
    reference, buffer = copy.deepcopy(model), shared.gain
    squared_error(reference, batch).backward()
    pipe = pipeline(model, devices[:2], schedule="gpipe", recompute=True)
    met = script.meet(("recompute", 0, 0), ("recompute", 1, 1))
    pipe.forward_backward(batch, script.loss)
    assert len(met) == 2 and shared.gain is buffer
    assert_same_gradients(model, reference)


def test_two_pipelines_that_share_a_trunk_both_overlap(devices):
    script, batch = Script(), numbered(4)
    trunk = script.model(2)
    models = [
        Stack(trunk, lambda model, x: model.head(model.layers[1](model.layers[0](x)))) for _ in range(2)
    ]
    for model in models:
        model.head = nn.Linear(WIDTH, WIDTH)
    references = [copy.deepcopy(model) for model in models]
    pipes = [pipeline(model, devices[:2], schedule="1f1b", balance=[1, 1]) for model in models]
    for pipe, reference in [*zip(pipes, references, strict=True)] * 2:
        pipe.model.zero_grad()
        reference.zero_grad()
        met = script.meet(("forward", 0, 2), ("backward", 1, 1))
        pipe.forward_backward(batch, script.loss)
        squared_error(reference, batch).backward()
        assert len(met) == 2
        assert_same_gradients(pipe.model, reference)


@pytest.mark.distinct_devices(2)
def test_a_pipeline_says_so_if_another_has_moved_their_common_layers(accelerators):
    trunk = linears(4)
    first, _ = (
        pipeline(
            nn.Sequential(trunk, nn.Linear(WIDTH, WIDTH)), accelerators[:2], layers=trunk, balance=balance
        )
        for balance in ([2, 2], [3, 1])
    )
    with pytest.warns(UserWarning, match=r"0\.2 .*another Pipeline"):
        first.forward_backward(pairs(), squared_error)


@pytest.mark.parametrize("what", ["layer", "weight"])
def test_what_the_user_replaces_is_freed_at_once(devices, what):
    model = linears(4)
    pipe = Pipeline(model, devices[:2], chunks=2, schedule="zb-h1")
    pipe.forward_backward(pairs(), squared_error)
    with torch.no_grad():
        pipe.forward_backward(pairs(), squared_error)
        model(pairs()[0])
    old, device = weakref.ref(model[0].weight), devices[0]
    gc.disable()
    try:
        if what == "layer":
            model[0] = nn.Linear(WIDTH, WIDTH, device=device)
        else:
            model[0].weight = nn.Parameter(torch.ones(WIDTH, WIDTH, device=device))
        assert old() is None
    finally:
        gc.enable()
    pipe.forward_backward(pairs(), squared_error)
    assert model[0].weight.grad is not None


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_tensor_that_layers_pass_through_stays_one_tensor(accelerators, mode):
    class InPlace(nn.Linear):
        def forward(self, x, same):
            x.add_(super().forward(x.tanh()))
            return x.add_(same.tanh())

    def run(model, x):
        x = first = x.clone()
        for layer in model.layers:
            x = layer(x, first)
        return x + first

    model, x = Stack([InPlace(WIDTH, WIDTH) for _ in range(4)], run), pairs()[0]
    expected = model(x).detach()
    pipe = pipeline(model, accelerators)
    with mode():
        torch.testing.assert_close(pipe(x), expected, rtol=1e-4, atol=1e-5)


def test_weights_can_still_be_swapped_after_a_step(devices):
    """PyTorch converts tensor subclasses so, and refuses a tensor that anybody refers to weakly."""
    model = layers_with(lambda: [nn.BatchNorm1d(WIDTH).eval()])
    pipe = pipeline(model, devices[:2], recompute=True)
    pipe.forward_backward(pairs(), squared_error)
    model.zero_grad()
    for tensor in (model[0][0].weight, model[0][1].running_mean):
        torch.utils.swap_tensors(tensor, copy.deepcopy(tensor))
    assert pipe.forward_backward(pairs(), squared_error).loss.isfinite()


def test_a_tied_weight_whose_first_use_some_chunks_skip_repeats_exactly():
    def run(model, x):
        for layer in model.layers[1:] if x[0, 0] > 0 else model.layers:
            x = layer(x)
        return x

    model, batch = Stack(layers_with(lambda: [nn.Tanh(), jitter(0)]), run), pairs(32)
    model.layers[3][0].weight = model.layers[0][0].weight
    pipe, found = pipeline(model, ["cpu"] * 4, chunks=16, schedule="1f1b"), []
    for _ in range(8):
        model.zero_grad()
        pipe.forward_backward(batch, squared_error)
        found.append(gradients(model))
    assert_identical(found[1:], found[:-1])
