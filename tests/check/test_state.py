"""Under the check, what a call leaves on the model is what the plain model would leave."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.check.test_losses import CPU, UNCUT
from tests.check.test_outputs import Headed, rows
from tests.check.tools import assert_calls_match, assert_steps_match, checked
from tests.support import WIDTH, mlp, pairs, squared_error
from tests.training.tools import assert_close, layers_with


class Keeping(nn.Module):
    """Calls `keep(self, x)`, which may change its `table` or set an attribute."""

    def __init__(self, keep):
        super().__init__()
        self.keep = keep
        self.register_buffer("table", torch.zeros(WIDTH))

    def forward(self, x):
        self.keep(self, x)
        return x.tanh()


def count_choices(module, x):
    module.table += functional.one_hot(x.argmax(-1), WIDTH).sum(0)


def average(module, x):
    module.table.data.lerp_(x.detach().mean(0), 0.1)


def keep_penalty(module, x):
    module.penalty = x.square().mean()


def test_a_count_of_tokens_keeps_the_overlap(devices):
    model = layers_with(lambda: [Keeping(count_choices)])
    assert_steps_match(model, devices, [pairs(), pairs()], squared_error)


def test_a_moving_average_would_move_once_for_each_chunk_so_the_call_is_uncut(devices):
    model = layers_with(lambda: [Keeping(average)])
    fallback = "what the call leaves in 0.1.table"
    assert_steps_match(model, devices, [pairs(), pairs()], squared_error, fallback=fallback, overlap=False)


def test_unless_it_is_declared_harmless():
    pipe = checked(layers_with(lambda: [Keeping(average)]), CPU, harmless_state="*.table")
    assert len(pipe.forward_backward(pairs(), squared_error).chunk_losses) == 4


def test_a_penalty_that_the_loss_collects_keeps_the_overlap(devices):
    def loss(model, batch):
        return squared_error(model, batch) + sum(layer[1].penalty for layer in model)

    assert_steps_match(layers_with(lambda: [Keeping(keep_penalty)]), devices, [pairs(), pairs()], loss)


def test_a_penalty_that_the_caller_collects_after_the_call_is_the_whole_batchs():
    model, x = layers_with(lambda: [Keeping(keep_penalty)]), pairs()[0]
    reference = copy.deepcopy(model)
    with pytest.warns(UserWarning, match=UNCUT):
        checked(model, CPU)(x)
    reference(x)
    for each in (model, reference):
        each[3][1].penalty.backward()
    assert_close(model[0][0].weight.grad, reference[0][0].weight.grad)


def test_a_state_that_is_carried_between_calls(devices):
    class Recurrent(nn.Module):
        memory = 0.0

        def forward(self, x):
            x = x + self.memory
            self.memory = x.detach()
            return x

    model = Headed(lambda y: y, layers_with(lambda: [Recurrent()]))
    assert_calls_match(model, devices, [rows(), rows()], fallback=UNCUT, overlap=False)


def test_weights_that_the_forward_overwrites_are_overwritten_once():
    def shrink(module, x):
        module.weight.data.mul_(0.9)

    model = layers_with(lambda: [Keeping(shrink)], 2)
    for layer in model:
        layer[1].weight = nn.Parameter(torch.ones(()))
    with pytest.warns(UserWarning, match=UNCUT):
        checked(model, CPU).forward_backward(pairs(), squared_error)
    assert model[0][1].weight.item() == pytest.approx(0.9)


def test_a_second_model_that_the_loss_calls_keeps_no_trace():
    critic = nn.Sequential(nn.BatchNorm1d(WIDTH))
    with pytest.warns(UserWarning, match="runs on the whole batch"):
        checked(mlp(2), CPU).forward_backward(pairs(), lambda m, b: squared_error(lambda x: critic(m(x)), b))
    assert critic[0].num_batches_tracked == 1
