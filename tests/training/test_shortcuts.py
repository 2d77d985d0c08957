"""Fused layers and the step's copies of weights step aside for whatever could tell the difference."""

import copy
import functools
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.support import (
    WIDTH,
    LanguageModel,
    assert_same_gradients,
    assert_trains_like_unsplit,
    mlp,
    pairs,
    squared_error,
)
from tests.training.tools import Stack, assert_close, buffers, chunks_of, layers_with, loop, pipeline

FUSING = {"schedule": "zb-h1"}  # it fuses weights of any size


def ids():
    return tuple(torch.randint(11, (2, 8, 5)))


def next_token(model, batch):
    return functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def assert_steps_agree(pipe, reference, batch, compute_loss, **tolerances):
    """Two steps that accumulate. The first probes."""
    for _ in range(2):
        loop(reference, chunks_of(batch), compute_loss)
        pipe.forward_backward(batch, compute_loss)
        assert_same_gradients(pipe.model, reference, **tolerances)


def inside(block, compute_loss):
    def within(model, batch):
        with block():
            return compute_loss(model, batch)

    return within


class Doubling(TorchFunctionMode):
    """As fake quantisation does, it changes what it knows to be a weight."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (functional.linear, functional.embedding) and isinstance(args[1], nn.Parameter):
            args = (args[0], 2 * args[1], *args[2:])
        return func(*args, **(kwargs or {}))


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def patched(owner, name):
    return mock.patch.object(owner, name, doubled(getattr(owner, name)))


def halving_activations():
    return saved_tensors_hooks(lambda x: x / 2 if x.dim() == 2 and x.is_floating_point() else x, lambda x: x)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("block", "is_fused"),
    [
        (nullcontext, True),
        (lambda: torch.device("cpu"), True),
        (Doubling, False),
        (Watching, False),
    ],
)
def test_the_shortcut_is_taken_unless_a_mode_is_on(devices, block, is_fused, recompute):
    model, nodes = LanguageModel(2, tied=False), []
    for module in (model.layers[1].up, model.head, model.embed)[: 3 if devices[0].type == "cpu" else 2]:
        module.register_forward_hook(lambda _, __, output: nodes.append(output.grad_fn.name()))
    pipe = pipeline(model, devices[:2], recompute=recompute, **FUSING)
    warnings.filterwarnings("ignore", "The model changes")
    for _ in range(2):
        pipe.forward_backward(ids(), inside(block, next_token))
    assert {name in ("_LinearBackward", "_LookupBackward") for name in nodes} == {is_fused}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("where", ["around", "loss", "layer"])
def test_a_function_mode_sees_each_layer(devices, where, recompute):
    model, compute_loss, batch = LanguageModel(2, tied=False), next_token, ids()
    if where == "layer":
        layers = (Stack(layer, inside(Doubling, lambda m, x: m.layers[0](x).tanh())) for layer in mlp(2))
        model, compute_loss, batch = nn.Sequential(*layers), squared_error, pairs(8)
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2], recompute=recompute, **FUSING)
    with Doubling() if where == "around" else nullcontext():
        compute_loss = inside(Doubling, compute_loss) if where == "loss" else compute_loss
        assert_steps_agree(pipe, reference, batch, compute_loss)


def test_a_function_mode_sees_the_weights_under_autocast(devices):
    class Direct(nn.Linear):
        def forward(self, x):
            return functional.linear(x, self.weight)

    model, batch = layers_with(lambda: [Direct(WIDTH, WIDTH, bias=False)], 2), pairs(8)
    reference = copy.deepcopy(model).to(devices[0])
    pipe = pipeline(model, devices[:2])
    with Doubling(), torch.autocast(devices[0].type, torch.bfloat16), torch.no_grad():
        for _ in range(2):
            expected = reference(batch[0].to(devices[0]))
            torch.testing.assert_close(pipe(batch[0]).cpu(), expected.cpu())


@pytest.mark.parametrize("before_building", [False, True])
@pytest.mark.parametrize(
    "target",
    [
        (nn.Linear, "forward"),
        (nn.Embedding, "forward"),
        (functional, "linear"),
        (functional, "embedding"),
        (torch, "embedding"),
        (functional, "layer_norm"),
        (torch.Tensor, "unsqueeze"),
    ],
    ids=lambda target: f"{target[0].__name__}.{target[1]}",
)
def test_a_patch_takes_effect_exactly_once(devices, target, before_building):
    model = LanguageModel(2, tied=False)
    reference = copy.deepcopy(model)
    with patched(*target) if before_building else nullcontext():
        pipe = pipeline(model, devices[:2], **FUSING)
    with patched(*target):
        assert_steps_agree(pipe, reference, ids(), next_token)


def test_a_class_that_was_patched_before_the_import(run_python):
    run_python(
        """
import copy, functools, torch
forward = torch.nn.Linear.forward
torch.nn.Linear.forward = functools.wraps(forward)(lambda self, x: 2 * forward(self, x))
from tests.support import assert_trains_like_unsplit, mlp, pairs, squared_error
assert_trains_like_unsplit(mlp(2), ["cpu"] * 2, pairs(), squared_error, schedule="zb-h1")
"""
    )


def test_a_patched_conv1d(devices):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    model = nn.Sequential(conv1d(WIDTH, WIDTH), conv1d(WIDTH, WIDTH))
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2], **FUSING)
    for target in [(conv1d, "forward"), (torch, "addmm")]:
        with patched(*target):
            assert_steps_agree(pipe, reference, pairs(8), squared_error)


class Twice(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Loud(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return 2 * result if func in (functional.linear, functional.embedding) else result


def swap_class(module, **members):
    module.__class__ = type("Swapped", (type(module),), members)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: swap_class(module, forward=doubled(type(module).forward)),
        lambda module: swap_class(module, weight=property(lambda self: 2 * self._parameters["weight"])),
        lambda module: parametrize.register_parametrization(module, "weight", Twice()),
        lambda module: setattr(module.weight, "__class__", Loud),
    ],
    ids=["forward", "property", "parametrization", "subclass"],
)
def test_a_module_that_is_changed_between_steps(devices, change):
    model, batch = LanguageModel(2, tied=False), ids()
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2], **FUSING)
    assert_steps_agree(pipe, reference, batch, next_token)
    for each in (model, reference):
        change(each.embed)
        change(each.layers[1].up)
    assert_steps_agree(pipe, reference, batch, next_token)


def test_saved_tensor_hooks_get_what_pytorch_saves(devices):
    model = LanguageModel(2, tied=False)
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2], **FUSING)
    assert_steps_agree(pipe, reference, ids(), inside(halving_activations, next_token))


@pytest.mark.parametrize("in_layers", [False, True])
def test_a_mode_that_has_ended_before_the_models_own_replay(devices, in_layers):
    """The weights are square, so a replay that saved one untransposed would go unnoticed."""

    def run(model, x):
        for layer in model.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    model = nn.Sequential(Stack(mlp(2), run), Stack(mlp(2), run)) if in_layers else Stack(mlp(4), run)
    assert_trains_like_unsplit(model, devices[:2], pairs(), inside(Watching, squared_error), **FUSING)


def test_batch_norm_shows_a_mode_its_real_arguments_and_a_patch_applies_once(devices):
    class Slower(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is functional.batch_norm:
                seen.add(kwargs["momentum"])
            return func(*args, **(kwargs or {}))

    warnings.filterwarnings("ignore", "BatchNorm")
    model, batch, seen = layers_with(lambda: [nn.BatchNorm1d(WIDTH)], 2), pairs(16), set()
    looped, whole = copy.deepcopy(model), copy.deepcopy(model)
    pipe = pipeline(model, devices[:2])
    with Slower():
        pipe.forward_backward(batch, squared_error)
    whole(batch[0])
    assert seen == {0.1}
    assert_close(buffers(model[0]), buffers(whole[0]))
    model.zero_grad()
    with patched(functional, "batch_norm"):
        assert_steps_agree(pipe, looped, batch, squared_error, rtol=1e-3, atol=1e-4)
    assert model[0][1].num_batches_tracked == 3


def test_the_runtimes_own_mode_keeps_the_weight_of_an_l1_loss(devices):
    def weighted(model, batch):
        weight = torch.arange(WIDTH, device=batch[1].device).expand_as(batch[1]).float()
        return functional.l1_loss(model(batch[0]), batch[1], weight=weight)

    assert_trains_like_unsplit(mlp(2), devices[:2], pairs(), weighted)
