"""What the training tests share: a loop over chunks to compare with, and probes that leave no state."""

import copy
import random
import time
from typing import NamedTuple

import torch
import torch._dynamo  # checkpoints import it anyway; at collection, no later gc.collect() has to walk it
from torch import nn

from pipehelper import Pipeline
from tests.support import WIDTH, assert_same_gradients, gradients, squared_error


class Apply(nn.Module):
    """A function as a layer. What it records lives in its closure, where the pipeline sees no state."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Stack(nn.Module):
    """Layers, and a function `run(model, x)` that says how to call them."""

    def __init__(self, layers, run):
        super().__init__()
        self.layers, self.run = nn.ModuleList(layers), run

    def forward(self, x):
        return self.run(self, x)


def linears(count=8, width=WIDTH):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


def layers_with(make, count=4):
    """Each layer is a linear one, then what `make()` returns."""
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), *make()) for _ in range(count)))


def jitter(seed):
    """A layer that sleeps a little, for other lengths with each seed, both on the way there and back."""
    dice = random.Random(seed)

    def nap(*_):
        time.sleep(dice.choice([0, 0, 0.0005, 0.002]))

    def delay(x):
        nap()
        if x.requires_grad:
            x = x.view_as(x)
            x.register_hook(nap)
        return x

    return Apply(delay)


def pipeline(model, devices, **options):
    return Pipeline(model, devices, **{"chunks": 4, "timeout": 30, **options})


def chunks_of(batch, count=4):
    return list(zip(*(tensor.tensor_split(count) for tensor in batch), strict=True))


def loop(model, chunks, compute_loss=squared_error):
    """The promise: a loop over the chunks on one device, each weighted by its rows."""
    total, rows = 0.0, sum(len(chunk[0]) for chunk in chunks)
    for chunk in chunks:
        loss = compute_loss(model, chunk) * (len(chunk[0]) / rows)
        loss.backward()
        total += loss.detach()
    return total


def assert_trains_like_a_loop(model, devices, batch, compute_loss=squared_error, **options):
    """Two steps, for models whose rows affect each other. Returns the model that ran the loop."""
    reference = copy.deepcopy(model)
    pipe = pipeline(model, devices, **options)
    for _ in range(2):
        model.zero_grad()
        reference.zero_grad()
        expected = loop(reference, chunks_of(batch, pipe.plan.chunks), compute_loss)
        torch.testing.assert_close(pipe.forward_backward(batch, compute_loss).loss.cpu(), expected)
        assert_same_gradients(model, reference)
    return reference


def buffers(model):
    return {name: buffer.cpu().clone() for name, buffer in model.named_buffers()}


def generator_states(devices):
    accelerators = [device for device in devices if device.type != "cpu"]
    return [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in accelerators)]


class Effects(NamedTuple):
    """All that a step leaves behind."""

    loss: torch.Tensor
    gradients: dict
    buffers: dict
    generators: list


def effects_of_steps(pipe, batches, compute_loss=squared_error, *, seed=1, differentiable=False):
    torch.manual_seed(seed)
    effects = []
    for batch in batches:
        pipe.model.zero_grad()
        if differentiable:
            loss = compute_loss(pipe, batch)
            loss.backward()
        else:
            loss = pipe.forward_backward(batch, compute_loss).loss
        model, devices = pipe.model, pipe.plan.devices
        effects.append(
            Effects(loss.detach().cpu(), gradients(model), buffers(model), generator_states(devices))
        )
    return effects


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, check_device=False)


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)
