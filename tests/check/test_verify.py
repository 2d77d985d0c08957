"""`pipe.verify` tells a right step from a wrong one, and leaves no trace."""

import copy
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipehelper import Chunks, Whole
from pipehelper.runtime.layers.replay_state import ReplayState
from pipehelper.runtime.memory.activations import ActivationCache
from tests.check.test_losses import CPU, contrastive
from tests.support import (
    WIDTH,
    LanguageModel,
    gradients,
    language_loss,
    mlp,
    pairs,
    squared_error,
    tokens,
)
from tests.training.tools import (
    Stack,
    assert_identical,
    buffers,
    effects_of_steps,
    generator_states,
    layers_with,
    pipeline,
)


def test_a_right_step_matches(devices):
    model, batch = LanguageModel(4), tokens()
    expected = language_loss(model, batch).item()
    verification = pipeline(model, devices[:2], schedule="zb-v").verify(batch, language_loss)
    assert verification and not verification.differing and not verification.without_dropout
    assert (verification.loss, verification.plain_loss) == pytest.approx((expected, expected))
    assert list(verification.errors) == [name for name, _ in model.named_parameters()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_under_autocast_is_no_difference(devices, dtype):
    with torch.autocast(devices[0].type, dtype):
        assert pipeline(LanguageModel(2), devices[:2]).verify(tokens(), language_loss)


def test_marked_and_precut_batches(devices):
    pipe = pipeline(LanguageModel(2), devices[:2])
    assert pipe.verify(Chunks([tokens(2, 3), tokens(3, 7)]), language_loss)
    assert pipe.verify(
        {**tokens(4), "gain": Whole(torch.rand(4))},
        lambda m, chunk: language_loss(m, chunk) * chunk["gain"].sum(),
    )


def test_it_names_the_parameters_that_a_batch_wide_loss_reaches(devices):
    def run(model, x):
        early = model.layers[0](x)
        return model.layers[1](early), early

    def compute_loss(model, chunk):
        output, early = model(chunk[0])
        return functional.mse_loss(output, chunk[1]) + early.mean(0).square().sum()

    verification = pipeline(Stack(mlp(2), run), devices[:2]).verify(pairs(), compute_loss)
    assert not verification
    assert verification.differing == ["layers.0.0.weight", "layers.0.0.bias"]
    assert "DIFFERS" in str(verification) and "layers.0.0.bias" in str(verification)


def test_it_finds_a_masked_mean_that_was_weighted_by_rows(devices):
    def compute_loss(model, chunk):
        return ((model(chunk[0]) - chunk[1]).square() * chunk[2]).sum() / chunk[2].sum()

    pipe, batch = pipeline(mlp(2), devices[:2]), (*pairs(), torch.ones(9, WIDTH).tril())
    assert not pipe.verify(batch, compute_loss)
    assert pipe.verify(batch, compute_loss, weight=lambda chunk: chunk[2].sum())


def test_a_gradient_that_is_not_finite_is_no_match(devices):
    batch = pairs()
    batch[0][0, 0] = torch.nan
    assert not pipeline(mlp(2), devices[:2]).verify(batch, squared_error)


def test_dropout_is_left_out_of_the_comparison(devices):
    pipe = pipeline(LanguageModel(2, dropout=0.5), devices[:2], recompute=True)
    verification = pipe.verify(tokens(), language_loss)
    assert verification and verification.without_dropout
    assert all(module.training for module in pipe.model.modules())


def test_a_model_with_dropout_that_has_a_loss_only_in_training(devices):
    """As detectors do."""

    def run(model, x):
        x = model.layers[1](model.layers[0](x))
        return {"loss": x.square().mean()} if model.training else x

    model = Stack(layers_with(lambda: [nn.Dropout()], 2), run)
    assert pipeline(model, devices[:2]).verify(pairs()[0], lambda model, x: model(x)["loss"])


@pytest.mark.parametrize("fails", [False, True])
def test_gradients_buffers_and_generators_stay_as_they_were(devices, fails):
    warnings.filterwarnings("ignore", "BatchNorm")

    def compute_loss(model, chunk):
        loss = squared_error(model, chunk)
        if fails and len(chunk[0]) == 12:
            raise KeyError("in the plain step")
        return loss

    model, batch = layers_with(lambda: [nn.BatchNorm1d(WIDTH), nn.Dropout()], 2), pairs(12)
    twin, pipe = pipeline(copy.deepcopy(model), devices[:2]), pipeline(model, devices[:2])
    for each in (twin, pipe):
        effects_of_steps(each, [batch])
    model[0][0].bias.grad = None
    tensors = [parameter.grad for parameter in model.parameters()]
    before = gradients(model), buffers(model), generator_states(devices)
    if fails:
        with pytest.raises(KeyError):
            pipe.verify(batch, compute_loss)
    else:
        assert "0.1.weight" in pipe.verify(batch, compute_loss).differing
    assert_identical((gradients(model), buffers(model), generator_states(devices)), before)
    assert all(p.grad is tensor for p, tensor in zip(model.parameters(), tensors, strict=True))
    assert_identical(effects_of_steps(pipe, [batch]), effects_of_steps(twin, [batch]))


def test_no_gradient_reaches_anything_outside_the_model(devices):
    temperature, (x, y) = nn.Parameter(torch.ones(())), pairs()
    x.requires_grad_()
    assert pipeline(mlp(2), devices[:2]).verify((x, y), lambda *call: squared_error(*call) * temperature)
    assert x.grad is None
    assert temperature.grad is None


def with_a_temporary_hook(model, batch):
    with model[1][0].register_forward_hook(lambda module, args, output: output + 1):
        return squared_error(model, batch)


def test_the_plain_step_is_not_recomputed(monkeypatch):
    pipe = pipeline(mlp(2), CPU, recompute=True)
    assert pipe.verify(pairs(), with_a_temporary_hook)
    monkeypatch.setattr(ReplayState, "rewound", lambda *_, **__: nullcontext())  # a fault in our recompute
    assert not pipe.verify(pairs(), with_a_temporary_hook)


@pytest.mark.distinct_devices(2)
def test_the_plain_step_does_not_rely_on_our_copies(accelerators, monkeypatch):
    class Writing(nn.Linear):
        def forward(self, x, notes):
            notes.add_(super().forward(x))
            return x.tanh()

    def run(model, x):
        notes = torch.zeros_like(x)
        return model.layers[1](model.layers[0](x, notes), notes) + notes.tanh()

    pipe = pipeline(Stack([Writing(WIDTH, WIDTH) for _ in range(2)], run), accelerators[:2])
    assert pipe.verify(pairs(), squared_error)
    monkeypatch.setattr(ActivationCache, "_overwrite", lambda *_: None)  # a fault in our copies
    assert not pipe.verify(pairs(), squared_error)


def denoising(model, batch):
    time, noise = torch.rand(len(batch[0]), 1, device=batch[0].device), torch.randn_like(batch[0])
    return functional.mse_loss(model(batch[0] + time * noise), noise)


def test_both_steps_get_the_same_noise(devices):
    pipe = pipeline(mlp(2), devices[:2])
    verification = pipe.verify(pairs(), denoising)
    assert verification and not verification.without_dropout
    assert pipe.verify(Chunks([pairs(2), pairs(5)]), denoising)
    wrong = pipe.verify(pairs(), lambda model, batch: denoising(model, batch) * len(batch[0]))
    assert not wrong and not wrong.inconclusive


def test_noise_that_cannot_be_shared_is_said_to_prove_nothing():
    def loss(model, batch):
        return squared_error(model, (torch.stack([row + torch.randn(WIDTH) for row in batch[0]]), batch[1]))

    verification = pipeline(mlp(2), CPU).verify(pairs(), loss)
    assert not verification and verification.inconclusive
    assert "random numbers" in str(verification) and "weight=" not in str(verification)


@pytest.mark.parametrize("loss", [contrastive, lambda model, batch: model(batch[0]).square().sum()])
def test_it_verifies_what_a_checked_pipeline_runs(loss):
    warnings.filterwarnings("ignore", "The loss runs")
    assert not pipeline(mlp(2), CPU).verify(pairs(), loss)
    assert pipeline(mlp(2), CPU, check=True).verify(pairs(), loss)
