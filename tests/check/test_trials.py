"""The check's extra runs are few, fit in memory, draw the same noise on both sides, and leave no trace."""

import itertools
import random
import warnings
from queue import SimpleQueue

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional

from pipehelper import Pipeline
from pipehelper.check.bounds import CheckBounds
from tests.check.test_losses import CPU, UNCUT, WHOLE_LOSS, contrastive, masked_mean, stacked_pairs
from tests.check.tools import checked, said
from tests.support import WIDTH, LanguageModel, mlp, pairs, squared_error, tokens
from tests.training.tools import Apply, Stack, assert_identical, effects_of_steps, layers_with


def passes_of(model):
    """A function that gives the rows which have entered `model` since it was last called."""
    queue = SimpleQueue()
    next(model.children()).register_forward_pre_hook(lambda module, args: queue.put(len(args[0])))
    return lambda: [queue.get() for _ in range(queue.qsize())]


@pytest.mark.parametrize(("loss", "most"), [(squared_error, 4), (stacked_pairs, 8)])
def test_a_few_passes_over_a_few_rows_and_then_none(loss, most):
    model = mlp(4)
    pipe, rows = checked(model, CPU, chunks=16), passes_of(model)
    with said():
        pipe.forward_backward(pairs(64), loss)
    first = rows()
    assert max(first) == 8 and sum(first) <= 64 + most * 8
    for _ in range(3):
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        pipe.forward_backward(pairs(64), loss)
        assert rows() == [4] * 16


def test_a_steady_step_on_padded_batches_checks_nothing():
    model = LanguageModel(2)
    pipe, rows = checked(model, CPU), passes_of(model)
    pipe.forward_backward(tokens(12), masked_mean)
    rows()
    for length in range(3, 13):
        pipe.forward_backward(tokens(12, length), masked_mean)
        assert rows() == [3] * 4


def test_without_the_check_there_is_no_extra_call():
    model = mlp(4)
    pipe, rows = Pipeline(model, CPU, chunks=4), passes_of(model)
    pipe.forward_backward(pairs(8), squared_error)
    pipe(pairs(8)[0])
    assert rows() == [2] * 8


def noisy_loss(model, batch):
    x = batch[0]
    time, noise = torch.randint(1, 10, (len(x), 1), device=x.device) / 10, torch.randn_like(x)
    return functional.mse_loss(model(x + time * noise), noise)


@pytest.mark.parametrize("loss", [squared_error, noisy_loss])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_checked_run_is_the_unchecked_one_bit_for_bit(devices, loss, recompute):
    """So noise raises no alarm, and the trials leave nothing in gradients, buffers or generators."""
    batches, effects = [pairs(), pairs()], []
    for check in (False, True):
        torch.manual_seed(0)
        model = layers_with(lambda: [nn.Dropout(0.3), Apply(lambda x: x.tanh())])
        pipe = checked(model, devices, check=check, schedule="1f1b", recompute=recompute)
        effects.append(effects_of_steps(pipe, batches, loss))
        assert not pipe.fallbacks and all(module.training for module in model.modules())
    assert_identical(*effects)


def test_gradients_that_have_accumulated_stay():
    model, outside = mlp(2), nn.Parameter(torch.ones(()))
    pipe, batch = checked(model, CPU), pairs()
    (squared_error(model, batch) * outside).backward()
    before = [each.grad.clone() for each in (outside, *model.parameters())]
    pipe.forward_backward(batch, lambda *call: squared_error(*call) * outside)
    torch.testing.assert_close([each.grad / 2 for each in (outside, *model.parameters())], before)


def test_what_the_loss_records_is_only_that_of_the_real_chunks():
    metrics, calls = {"rows": []}, 0

    def loss(model, batch):
        nonlocal calls
        calls += 1
        metrics["rows"].append(len(batch[0]))
        return squared_error(model, batch)

    checked(mlp(2), CPU, schedule="sequential").forward_backward(pairs(), loss)
    assert (calls, metrics) == (4, {"rows": [3, 2, 2, 2]})


def test_the_losss_own_generator_and_a_hooked_temperature_keep_no_trace():
    generator, temperature, steps = numpy.random.default_rng(0), nn.Parameter(torch.ones(())), SimpleQueue()
    temperature.register_post_accumulate_grad_hook(steps.put)
    with pytest.warns(UserWarning, match=WHOLE_LOSS):
        checked(mlp(2), CPU).forward_backward(
            pairs(), lambda *call: squared_error(*call) * temperature * generator.random()
        )
    assert steps.qsize() == 1 and generator.random() == numpy.random.default_rng(0).random(2)[1]


def test_only_the_modules_that_draw_are_silenced():
    """What the model does only in training must stay in view."""

    def run(model, x):
        x = model.layers[1](model.layers[0](x))
        return x - x.mean(0) if model.training else x

    pipe = checked(Stack(layers_with(lambda: [nn.Dropout()], 2), run), CPU)
    with pytest.warns(UserWarning, match=UNCUT):
        pipe.forward_backward(pairs(), squared_error)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + x[torch.randperm(len(x))],
        lambda x: x + torch.from_numpy(numpy.random.rand(*x.shape)).float(),
        lambda x: x + x.flip(0) if random.random() < 1e-9 else x,
        lambda x: x + x.flip(0) if torch.rand(()) < 1e-9 else x,
    ],
)
def test_noise_that_chunks_cannot_share_stays_in_a_whole_loss(mix):
    pipe = checked(mlp(2), CPU)
    with pytest.warns(UserWarning, match=f"{WHOLE_LOSS}.*random numbers"), pipe.profile() as profile:
        pipe.forward_backward(pairs(), lambda model, batch: squared_error(model, (mix(batch[0]), batch[1])))
    assert len({span.turn.chunk for span in profile.timeline.spans}) == 4


def test_a_module_that_draws_from_numpy_in_training_is_silenced():
    class Masking(nn.Module):
        def forward(self, x):
            return x * torch.from_numpy(numpy.random.rand(*x.shape) < 0.9) if self.training else x

    pipe = checked(layers_with(lambda: [Masking()], 2), CPU)
    assert len(pipe.forward_backward(pairs(), squared_error).chunk_losses) == 4


def test_a_draw_of_the_loss_does_not_silence_the_module_that_runs_next():
    pipe = checked(nn.Sequential(Apply(lambda x: x), nn.BatchNorm1d(WIDTH), *mlp(2)), CPU)
    with pytest.warns(UserWarning, match=UNCUT):
        pipe.forward_backward(pairs(), lambda *call: random.random() * squared_error(*call))


def scarce(model, most):
    """Make the model run out of memory on more than `most` rows."""

    def refuse(module, args):
        if len(args[0]) > most:
            raise torch.OutOfMemoryError("no room")

    model[0].register_forward_pre_hook(refuse)
    return model


def test_a_sample_that_does_not_fit_is_halved():
    pipe = checked(scarce(mlp(2), 2), CPU, chunks=8)
    result = pipe.forward_backward(pairs(16), lambda model, batch: model(batch[0]).square().sum())
    assert (result.weight, len(result.chunk_losses), pipe.fallbacks) == (1, 8, ())


def test_with_no_room_for_two_rows_it_runs_unchecked_and_says_so():
    pipe = checked(scarce(mlp(2), 1), CPU, chunks=8)
    with pytest.warns(UserWarning, match="unchecked.*no room"):
        assert len(pipe.forward_backward(pairs(8), squared_error).chunk_losses) == 8


def test_the_check_fits_on_devices_that_the_whole_batch_would_overflow(virtual, accelerators):
    model, batch = mlp(8, 64), (torch.randn(128, 64, 64), torch.randn(128, 64, 64))
    pipe = checked(model, accelerators, chunks=32, schedule="1f1b")
    for index in range(2):
        virtual.set_capacity(index, 4 << 20)
    assert len(pipe.forward_backward(batch, squared_error).chunk_losses) == 32
    assert not pipe.fallbacks
    with pytest.raises(torch.OutOfMemoryError):
        squared_error(model, [tensor.to(accelerators[0]) for tensor in batch])


def test_ctrl_c_during_a_check_leaves_everything_as_it_was():
    model, calls = layers_with(lambda: [nn.BatchNorm1d(WIDTH), nn.Dropout()], 2), itertools.count()
    pipe = checked(model, CPU)
    before = {name: value.clone() for name, value in model.state_dict().items()}

    def loss(model, batch):
        result = contrastive(model, batch)
        if next(calls) == 3:
            raise KeyboardInterrupt
        return result

    with pytest.raises(KeyboardInterrupt):
        pipe.forward_backward(pairs(), loss)
    assert_identical(dict(model.state_dict()), before)
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_calls_that_never_look_alike_are_told():
    pipe = checked(mlp(2), CPU)
    with said() as texts:
        for step in range(9):
            pipe.forward_backward((*pairs(), f"step {step}"), squared_error)
    assert any("Every call is checked anew" in text for text in texts)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, index: x[index],
        lambda x, index: x[None, :, index],
        lambda x, index: x.gather(dim=1, index=index.expand(3, 2)),
        lambda x, index: x.index_add_(0, index, x[:2].clone()),
        lambda x, index: functional.embedding(index, x),
        lambda x, index: functional.cross_entropy(x[:2], index),
    ],
)
def test_an_index_out_of_range_is_refused_before_the_kernel_sees_it(use):
    with CheckBounds():
        use(torch.ones(3, 3), torch.tensor([0, 2]))
        with pytest.raises(IndexError, match="got an index that is out of range"):
            use(torch.ones(3, 3), torch.tensor([0, 3]))


def test_a_model_that_builds_a_module_that_draws_in_every_call():
    class Rebuilding(nn.Linear):
        def forward(self, x):
            return nn.Dropout(1e-9)(super().forward(x))

    model, batch = nn.Sequential(Rebuilding(4, 4), nn.Linear(4, 4)), torch.randn(8, 4)
    with warnings.catch_warnings(action="ignore"):
        found = Pipeline(model, ["cpu", "cpu"], chunks=2, check=True)(batch)
    torch.testing.assert_close(found, model(batch))
