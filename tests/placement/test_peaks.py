"""Predicted peaks against the allocators' own counters."""

import gc

import peft
import pytest
import torch

from pipehelper import Pipeline
from tests.placement.models import gpt2, llama, squared, stack, t5, tokens


def wide_llama():
    return llama(hidden_size=192, intermediate_size=192, vocab_size=256)


def adapted():
    return peft.get_peft_model(llama(hidden_size=64), peft.LoraConfig(r=4, target_modules=["q_proj"]))


def in_bfloat16(model, chunk):
    with torch.autocast(torch.accelerator.current_accelerator().type, torch.bfloat16):
        return model(**chunk).loss


def measured_peaks(devices, build, batch, compute_loss=None, **options):
    """The plan, and each device's peak in a step that finds gradients and optimizer state in place."""
    gc.collect()
    before = [torch.accelerator.memory_allocated(device) for device in devices]
    model = build()
    with Pipeline(model, devices, chunks=6, example=batch, compute_loss=compute_loss, **options) as pipe:
        optimizer = torch.optim.AdamW(model.parameters())
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        optimizer.step()
        for device in devices:
            torch.accelerator.reset_peak_memory_stats(device)
        pipe.forward_backward(batch, compute_loss)
        optimizer.step()
    peaks = [torch.accelerator.max_memory_allocated(device) for device in devices]
    return pipe.plan, [peak - start for peak, start in zip(peaks, before, strict=True)]


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (wide_llama, {}),
        (wide_llama, {"recompute": True}),
        (lambda: llama(hidden_size=64), {"schedule": "zb-h1", "recompute": True}),
        (lambda: llama(hidden_size=64), {"schedule": "gpipe", "compute_loss": in_bfloat16}),
        (lambda: gpt2(vocab_size=2048), {"schedule": "1f1b"}),
        (lambda: t5(num_layers=4), {"schedule": "zb-v"}),
        (adapted, {}),
    ],
    ids=["llama", "recompute", "recompute-split", "autocast", "tied-head", "t5", "lora"],
)
def test_a_transformers_peaks_are_within_15_percent(accelerators, virtual, build, options):
    plan, peaks = measured_peaks(accelerators, build, tokens(12, 64), **options)
    assert plan.measured and plan.optimizer == "adam"
    assert [need.peak for need in plan.memory] == pytest.approx(peaks, rel=0.15)


@pytest.mark.parametrize("rows", [6, 3072], ids=["optimizer-bound", "activation-bound"])
def test_a_plain_models_peaks_are_within_15_percent(accelerators, virtual, rows):
    plan, peaks = measured_peaks(accelerators, lambda: stack(8, 192), torch.randn(rows, 192), squared)
    assert [need.peak for need in plan.memory] == pytest.approx(peaks, rel=0.15)


@pytest.mark.parametrize("in_flight", [1, 2, 6])
def test_the_peaks_follow_in_flight(accelerators, virtual, in_flight):
    """The prediction is for the fullest order within the limit, so a real step may stay below it."""
    batch = torch.randn(3072, 192)
    plan, peaks = measured_peaks(accelerators, lambda: stack(8, 192), batch, squared, in_flight=in_flight)
    assert all(peak <= 1.15 * need.peak for need, peak in zip(plan.memory, peaks, strict=True))
    if in_flight <= len(accelerators):  # a step over equal stages has no use for more
        assert plan.memory[0].peak == pytest.approx(peaks[0], rel=0.25)


def test_a_plan_runs_where_the_even_cut_would_not(accelerators, virtual):
    devices, batch = accelerators[:2], torch.randn(48, 128)
    gc.collect()
    virtual.set_capacity(0, torch.accelerator.memory_allocated(0) + 1_800_000)
    plan, _ = measured_peaks(devices, lambda: stack(8, 128), batch, squared)
    assert plan.balance == (2, 6)
    with pytest.raises(torch.OutOfMemoryError):
        measured_peaks(devices, lambda: stack(8, 128), batch, squared, memory="1GiB")


@pytest.mark.parametrize(("rows", "recompute"), [(1, True), (3, False)])
def test_a_sliced_steps_peaks_are_not_underestimated(accelerators, virtual, rows, recompute):
    gc.collect()
    devices, model, batch = accelerators[:2], llama(), tokens(rows, 256)
    before = list(map(torch.accelerator.memory_allocated, devices))
    options = {"chunks": rows, "slices": 4, "recompute": recompute, "optimizer": "sgd"}
    with Pipeline(model, devices, example=batch, **options) as pipe:
        for device in devices:
            torch.accelerator.reset_peak_memory_stats(device)
        pipe.forward_backward(batch)
    for device, start, need in zip(devices, before, pipe.plan.memory, strict=True):
        assert 0.95 < need.peak / (torch.accelerator.max_memory_allocated(device) - start) < 1.3
