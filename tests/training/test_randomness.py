"""A step's random numbers depend on the seed, the chunk and the place in the model, and on nothing else."""

import copy
import itertools
import threading
import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pipehelper import Chunks
from tests.support import SCHEDULES, WIDTH, assert_same_gradients, mlp, pairs, squared_error
from tests.training.tools import (
    Apply,
    Stack,
    assert_close,
    assert_identical,
    chunks_of,
    effects_of_steps,
    generator_states,
    jitter,
    layers_with,
    loop,
    pipeline,
)


def shuffled(timing, noise=lambda x: functional.dropout(x, 0.3), count=4):
    """The same model each time, whose layers take other times."""
    torch.manual_seed(0)
    seeds = itertools.count(100 * timing)
    return layers_with(lambda: [jitter(next(seeds)), Apply(noise), nn.Tanh(), jitter(next(seeds))], count)


def noisy_loss(model, batch):
    x, y = batch
    return functional.mse_loss(functional.dropout(model(x + torch.randn_like(x)), 0.1), y)


def test_a_seeded_step_repeats_exactly_whatever_the_timing(devices, schedule):
    batches = [pairs()] * 2
    pipes = [pipeline(shuffled(timing), devices[:2], chunks=3, schedule=schedule) for timing in range(2)]
    first = effects_of_steps(pipes[0], batches, noisy_loss)
    assert_identical(effects_of_steps(pipes[1], batches, noisy_loss), first)
    # This time with no probe.
    assert_identical(effects_of_steps(pipes[0], batches[:1], noisy_loss), first[:1])
    assert first[0].loss != first[1].loss


def test_the_draws_depend_on_the_seed_but_not_on_schedule_or_split(devices):
    batches = [pairs()] * 2
    single = pipeline(shuffled(0), devices[:1])
    expected = [effects[:2] for effects in effects_of_steps(single, batches, noisy_loss)]
    assert effects_of_steps(single, batches[:1], noisy_loss, seed=2)[0].loss != expected[0][0]
    for schedule in SCHEDULES:
        pipe = pipeline(shuffled(0), devices[:2], schedule=schedule)
        assert_close([effects[:2] for effects in effects_of_steps(pipe, batches, noisy_loss)], expected)


def test_every_way_to_draw_repeats(devices):
    def noise(x):
        x = x + torch.rand(x.shape, device=x.device) + torch.randn(x.shape).to(x.device) + torch.randn_like(x)
        x = x[:, torch.randperm(WIDTH, device=x.device)] * torch.randint(1, 3, x.shape, device=x.device)
        return torch.native_dropout(x * torch.empty_like(x).uniform_(), 0.2, True)[0]

    batches = [pairs()] * 2
    runs = [effects_of_steps(pipeline(shuffled(timing, noise), devices), batches) for timing in range(2)]
    assert_identical(*runs)


def test_masks_differ_between_layers_calls_chunks_and_steps(devices):
    draws = []

    def noise(x):
        draws.append(tuple(torch.rand(4, device=x.device).tolist()))
        return x

    pipe = pipeline(shuffled(0, noise), devices)
    for _ in range(2):
        pipe.forward_backward(pairs(), lambda model, chunk: noise(model(model(chunk[0]))).sum())
    with torch.no_grad():
        pipe(pairs()[0])
        pipe(pairs()[0])
    assert len(set(draws)) == len(draws) == 2 * 4 * (2 * 4 + 1) + 2 * 4 * 4


@pytest.mark.parametrize("recompute", [False, True])
def test_the_gradient_is_the_unsplit_models_for_the_masks_that_were_drawn(devices, recompute):
    masks = [[] for _ in range(4)]

    def draw(seen, x):
        seen.append(torch.rand_like(x) < 0.5)
        return x * seen[-1]

    drawers = (Apply(partial(draw, seen)) for seen in masks)
    model, batch = layers_with(lambda: [next(drawers), nn.Tanh()]), pairs()
    reference = copy.deepcopy(model)
    pipeline(model, devices, schedule="gpipe", recompute=recompute).forward_backward(batch, squared_error)
    for layer, seen in zip(reference, masks, strict=True):
        layer[1].function = lambda x, seen=seen: x * seen.pop(0).cpu()
    loop(reference, chunks_of(batch))
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
def test_layer_drop_repeats(devices, schedule):
    def run(model, x):
        for layer in model.layers:
            x = x if torch.rand(()) < 0.3 else x + layer(x)
        return x * model.gain

    batches, runs = [pairs()] * 3, []
    for timing, name in enumerate(["sequential", schedule]):
        model = Stack(shuffled(timing), run)
        model.gain = nn.Parameter(torch.ones(WIDTH))
        runs.append(effects_of_steps(pipeline(model, devices[:2], schedule=name), batches))
    assert_close(*runs)


def test_dropout_that_is_switched_on_later_repeats(devices):
    batches, runs = [pairs()] * 2, []
    for timing in range(2):
        torch.manual_seed(0)
        model = layers_with(lambda timing=timing: [jitter(timing), nn.Dropout(0.0)])
        pipe = pipeline(model, devices)
        effects_of_steps(pipe, batches[: 2 * timing])
        for layer in model:
            layer[2].p = 0.5
        runs.append(effects_of_steps(pipe, batches))
    assert_identical(*runs)


def test_draws_that_the_first_chunk_does_not_make_repeat(devices):
    """Like masking that is applied to long inputs only. It takes the pipeline a step to notice."""

    def noise(x):
        return functional.dropout(x, 0.3) if x.shape[1] > 2 else x

    batches = [Chunks([tuple(torch.randn(2, 2, length, WIDTH)) for length in (2, 3, 4, 5)])] * 2
    pipes = [pipeline(shuffled(timing, noise), devices) for timing in range(2)]
    for pipe in pipes:
        effects_of_steps(pipe, batches[:1])
    assert_identical(*(effects_of_steps(pipe, batches) for pipe in pipes))


def napping(x):
    time.sleep(0.001)
    return x.tanh()


def checkpointing(reentrant=False):
    def run(model, x):
        x = model.layers[0](x)
        for layer in model.layers[1:]:
            x = checkpoint(layer, x, use_reentrant=reentrant)
        return x

    return Stack(layers_with(lambda: [Apply(napping)]), run)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "build", [mlp, checkpointing, partial(checkpointing, True)], ids=["plain", "checkpoints", "reentrant"]
)
def test_a_model_that_draws_nothing_leaves_the_generators_alone(devices, build, recompute):
    model, batch = build(), pairs()
    before = generator_states(devices)
    pipe = pipeline(model, devices, recompute=recompute)
    for _ in range(2):
        pipe.forward_backward(batch, squared_error)
        assert_identical(generator_states(devices), before)
    squared_error(pipe, batch).backward()
    squared_error(model, batch).backward()
    assert_identical(generator_states(devices), before)


def test_the_backward_of_a_call_does_not_rewind_the_generators(devices):
    """If it did, the code around the call would draw the same numbers in the next step."""
    pipe = pipeline(checkpointing(), devices)
    for _ in range(3):
        loss = functional.dropout(pipe(torch.randn(8, WIDTH).to(devices[-1]))).sum() + torch.rand(())
        before = generator_states(devices)
        loss.backward()
        assert_identical(generator_states(devices), before)


def test_dropout_in_eval_mode_draws_nothing(devices):
    pipe, batch = pipeline(layers_with(lambda: [nn.Dropout()]), devices), pairs()
    pipe.forward_backward(batch, squared_error)
    pipe.model.eval()
    before = generator_states(devices)
    losses = [pipe.forward_backward(batch, squared_error).loss for _ in range(2)]
    assert_identical(generator_states(devices), before)
    assert_identical(*losses)


@pytest.mark.parametrize("replay", [None, "recompute", "checkpoint"])
def test_cpu_workers_draw_at_the_same_time(replay):
    """They share one generator, so each would wait for the other if its layer held that."""

    def build(meet):
        def run(model, x):
            for layer in model.layers:
                x = checkpoint(layer, x, use_reentrant=False) if replay == "checkpoint" else layer(x)
            return x

        torch.manual_seed(0)
        stages = itertools.count()
        return Stack(
            layers_with(lambda: [nn.Dropout(), Apply(partial(meet, next(stages))), nn.Tanh()], 2), run
        )

    def meet(stage, x):
        if next(calls[stage], False):
            met.append(barrier.wait())
        return x

    barrier, calls, met, batch = threading.Barrier(2, timeout=20), [iter(()), iter(())], [], pairs()
    pipe = pipeline(build(meet), ["cpu", "cpu"], schedule="gpipe", recompute=replay == "recompute")
    effects_of_steps(pipe, [batch])
    calls[:] = iter([False, True]), iter([True])  # the second chunk's first layer, and the first's second
    found = effects_of_steps(pipe, [batch])
    assert sorted(met) == [0, 1]
    assert_close(found, effects_of_steps(pipeline(build(lambda _, x: x), ["cpu"]), [batch]))


def past_interception(x):
    """As native code does, which takes the default generator for itself."""
    return functional.dropout(x) * torch.rand(x.shape, generator=torch.default_generator)


def same_mask_twice(x):
    with torch.random.fork_rng(devices=[]):
        first = functional.dropout(x)
    return first + functional.dropout(x.tanh())


@pytest.mark.parametrize("noise", [past_interception, same_mask_twice])
def test_code_that_needs_the_default_generator_gets_it_in_every_chunk(noise):
    batches = [pairs()] * 2
    alone = effects_of_steps(pipeline(shuffled(0, noise), ["cpu"], schedule="sequential"), batches)
    pipe = pipeline(shuffled(1, noise), ["cpu", "cpu"], recompute=True)
    assert_close(effects_of_steps(pipe, batches), alone)
    assert_close(effects_of_steps(pipe, batches[:1]), alone[:1])  # with no probe


class Reversible(torch.autograd.Function):
    """It draws its masks again from the generator's state, and in the opposite order."""

    @staticmethod
    def forward(ctx, x):
        ctx.states = []
        for _ in range(2):
            ctx.states.append(torch.default_generator.get_state())
            x = x * torch.rand_like(x) + 1
        return x

    @staticmethod
    def backward(ctx, gradient):
        for state in reversed(ctx.states):
            gradient = gradient * torch.rand(gradient.shape, generator=torch.Generator().set_state(state))
        return gradient


def test_an_autograd_function_may_save_the_default_generators_state():
    def plain(x):
        return (x * torch.rand_like(x) + 1) * torch.rand_like(x) + 1

    batches = [pairs()] * 2
    pipes = [pipeline(shuffled(0, noise), ["cpu", "cpu"]) for noise in (Reversible.apply, plain)]
    assert_close(*(effects_of_steps(pipe, batches) for pipe in pipes))
