"""Autocast, models cast whole, loss scaling, clipping and stock optimizers."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.support import (
    WIDTH,
    LanguageModel,
    assert_same_gradients,
    gradients,
    language_loss,
    mlp,
    pairs,
    squared_error,
    tokens,
)
from tests.training.tools import Apply, Stack, assert_close, assert_identical, layers_with, linears, pipeline

HALVES = [torch.float16, torch.bfloat16]


def assert_same_but_for_rounding(model, reference, dtype):
    found, expected = gradients(model), gradients(reference)
    for name, gradient in expected.items():
        assert found[name].dtype == gradient.dtype
        error = (found[name].double() - gradient.double()).norm() / gradient.double().norm()
        assert error < 8 * torch.finfo(dtype).eps, name


def in_float(model, batch):
    return functional.mse_loss(model(batch[0]).float(), batch[1].float())


def test_autocast_under_every_schedule(devices, schedule):
    model, batch = LanguageModel(4), tokens()
    reference = copy.deepcopy(model).to(devices[0])
    pipe = pipeline(model, devices[:2], schedule=schedule, recompute=2)
    for dtype in HALVES:  # the second adds to the gradients of the first
        with torch.autocast(devices[0].type, dtype):
            expected = language_loss(reference, {key: value.to(devices[0]) for key, value in batch.items()})
            result = pipe.forward_backward(batch, language_loss)
        expected.backward()
        assert result.loss.item() == pytest.approx(expected.item(), rel=1e-3)
        assert_same_but_for_rounding(model, reference, dtype)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float64])
def test_a_model_cast_whole_after_it_was_placed(devices, dtype):
    model, batch = mlp(4), [tensor.to(dtype) for tensor in pairs()]
    reference, pipe = copy.deepcopy(model).to(dtype), pipeline(model, devices, schedule="zb-h1")
    pipe.forward_backward(pairs(), in_float)
    model.zero_grad()
    model.to(dtype)
    for _ in range(2):
        squared_error(reference, batch).backward()
        pipe.forward_backward(batch, squared_error)
    assert_same_but_for_rounding(model, reference, dtype)


def test_workers_and_recomputation_see_the_callers_modes(devices):
    seen, kind = set(), devices[0].type

    def probe(x):
        seen.add((x.dtype, torch.is_grad_enabled(), torch.is_inference_mode_enabled()))
        return x.tanh()

    pipe = pipeline(layers_with(lambda: [Apply(probe)]), devices, recompute=True)
    for dtype, mode, expected in [
        (torch.bfloat16, torch.enable_grad, (True, False)),
        (torch.float16, torch.no_grad, (False, False)),
        (torch.bfloat16, torch.inference_mode, (False, True)),
        (torch.float32, torch.enable_grad, (True, False)),
    ]:
        seen.clear()
        with torch.autocast(kind, None if dtype == torch.float32 else dtype, dtype != torch.float32), mode():
            pipe.forward_backward(pairs(), in_float)
            loss = in_float(pipe, pairs())
        if loss.requires_grad:
            loss.backward()  # recomputes outside the block
        assert seen == {(dtype, *expected)}


def test_a_layer_that_turns_autocast_off_computes_in_full_precision(devices):
    def exactly(model, x):
        with torch.autocast(x.device.type, enabled=False):
            return model.layers[0](x.float())

    model, batch = nn.Sequential(*(Stack([layer], exactly) for layer in linears(2))), pairs()
    reference = copy.deepcopy(model)
    squared_error(reference, batch).backward()
    with torch.autocast(devices[0].type, torch.bfloat16):
        pipeline(model, devices[:2], schedule="zb-h1").forward_backward(batch, squared_error)
    assert_same_gradients(model, reference)


class Casts(TorchDispatchMode):
    """Counts, by address, the casts to a lower precision on all the threads of a step."""

    def __init__(self):
        super().__init__()
        self.sources = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default and kwargs.get("dtype") in HALVES:
            self.sources.append(args[0].untyped_storage().data_ptr())
        return func(*args, **kwargs or {})

    def of_matrices(self, model):
        counts = Counter(self.sources)
        return {n: counts[p.untyped_storage().data_ptr()] for n, p in model.named_parameters() if p.dim() > 1}


class Mixed(nn.Module):
    """Each way in which a weight meets autocast."""

    def __init__(self):
        super().__init__()
        self.linear, self.conv = nn.Linear(WIDTH, WIDTH), nn.Conv1d(3, 3, 1)
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.bare, self.turned = (nn.Parameter(torch.eye(WIDTH)) for _ in range(2))

    def forward(self, x):
        x = self.conv(self.linear(x)) @ self.bare @ self.turned.T
        return x + self.attention(x, x, x, need_weights=False)[0]


@pytest.mark.parametrize("how", ["plain", "deferred", "recomputed", "own checkpoints"])
def test_weights_are_cast_once_a_step_frozen_or_not(devices, how):
    def run(model, x):
        for layer in model.layers:
            x = checkpoint(layer, x, use_reentrant=False) if how == "own checkpoints" else layer(x)
        return model.head(x)

    model, batch = Stack([Mixed(), Mixed().requires_grad_(False)], run), tuple(torch.randn(2, 6, 3, WIDTH))
    model.head = nn.Linear(WIDTH, WIDTH)
    schedule = "zb-h1" if how == "deferred" else "gpipe"
    pipe = pipeline(model, devices[:2], chunks=3, schedule=schedule, recompute=how == "recomputed")
    for _ in range(2):
        with torch.autocast(devices[0].type, torch.bfloat16), Casts() as casts:
            pipe.forward_backward(batch, in_float)
        counts = casts.of_matrices(model)
        assert counts == dict.fromkeys(counts, 1)


def test_the_cast_weights_follow_the_optimizer_inside_one_autocast_block(devices):
    model, batch = nn.Sequential(Mixed(), Mixed()), tuple(torch.randn(2, 6, 3, WIDTH))
    reference = copy.deepcopy(model).to(devices[0])
    pipe = pipeline(model, devices[:2], chunks=2)
    with torch.autocast(devices[0].type, torch.float16):
        pipe.forward_backward(batch, in_float)
        model.zero_grad()
        for parameter in (*model.parameters(), *reference.parameters()):
            parameter.data.mul_(1.5)
        pipe.forward_backward(batch, in_float)
        expected = in_float(reference, [tensor.to(devices[0]) for tensor in batch])
    expected.backward()
    assert_same_but_for_rounding(model, reference, torch.float16)


def test_the_scaler_skips_all_stages_together(devices, schedule):
    overflow = []

    def probe(x):
        x = x.view_as(x)
        x.register_hook(lambda gradient: gradient * torch.inf if overflow and len(x) == 3 else gradient)
        return x

    model, batch = mlp(4), pairs()
    model[0].append(Apply(probe))  # in one chunk, behind the first layer only
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2], schedule=schedule)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.5), torch.amp.GradScaler(devices[0].type, 1024)

    def step():
        optimizer.zero_grad()
        loss = pipe.forward_backward(batch, squared_error, scaler=scaler).loss
        scaler.step(optimizer)
        scaler.update()
        return loss

    expected = squared_error(reference, batch)
    expected.backward()
    overflow.append(True)
    assert_close(step(), expected)
    assert model[-1][0].weight.grad.isfinite().all()
    assert scaler.get_scale() == 512
    assert_identical(model.state_dict(), reference.state_dict())

    overflow.clear()
    step()
    torch.optim.SGD(reference.parameters(), 0.5).step()
    assert scaler.get_scale() == 512
    assert_close(model.state_dict(), reference.state_dict())


def test_the_scaler_saves_gradients_that_fp16_would_lose(devices):
    def faint(model, batch):
        return in_float(model, batch) * 1e-8

    model, batch = linears(2), pairs()
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2])
    faint(reference, batch).backward()
    scaler = torch.amp.GradScaler(devices[0].type, 2.0**30)
    with torch.autocast(devices[0].type, torch.float16):
        pipe.forward_backward(batch, faint, scaler=torch.amp.GradScaler(devices[0].type, enabled=False))
        assert not any(parameter.grad.any() for parameter in model.parameters())
        pipe.forward_backward(batch, faint, scaler=scaler)
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    assert_same_but_for_rounding(model, reference, torch.float16)


def test_clipping_uses_the_norm_of_the_whole_model(devices):
    model = Stack(
        [nn.Linear(1, 1, bias=False) for _ in range(2)], lambda m, x: 3 * m.layers[0](x) + 4 * m.layers[1](x)
    )
    pipeline(model, devices[:2]).forward_backward(torch.ones(4, 1), lambda model, x: model(x).mean())
    assert nn.utils.clip_grad_norm_(model.parameters(), 1).item() == pytest.approx(5)
    assert [parameter.grad.item() for parameter in model.parameters()] == pytest.approx([0.6, 0.8])


def test_a_tied_weight_is_clipped_and_stepped_once(devices, schedule):
    model = LanguageModel(4)
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2], chunks=2, schedule=schedule)
    optimizers = [torch.optim.AdamW(each.parameters(), 0.01, eps=1e-4) for each in (model, reference)]
    for _ in range(3):
        batch = tokens()
        pipe.forward_backward(batch, language_loss)
        language_loss(reference, batch).backward()
        assert_close(*(nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, reference)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    assert model.head.weight is model.embed.weight
    assert_close(model.state_dict(), reference.state_dict())
    assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers))
