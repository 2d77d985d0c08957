"""Training steps on one card with most layers streamed, against the same steps with all layers resident."""

from __future__ import annotations

from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from benchmarks.gpu import llama, shortened
from benchmarks.gpu.hardware import Hardware
from benchmarks.gpu.report import Report, table
from benchmarks.simulation.models import Tuning
from benchmarks.simulation.scripts import pipelined_step
from pipehelper import Pipeline
from pipehelper.placement.sizes import format_size

_CASES: dict[str, tuple[str, Tuning, tuple[str, ...]]] = {
    "70B in 4 bits with LoRA": ("llama-70b", "qlora", ("peft", "bitsandbytes")),
    "32B with LoRA": ("qwen-32b", "lora", ("peft",)),
    "8B in full": ("llama-8b", "full", ()),
}
_TOKENS = 16_000
_TOLERANCE = 0.02  # the chunks and the kernels are the same, so only the order of some sums differs
_HEADS = ("Model", "Streamed", "Tokens a second", "Share, recomputing", "Share, not recomputing")
_HEADS += ("Predicted peak", "Allocated peak", "Optimizer, s", "Largest distance of a gradient")


def run(hardware: Hardware, report: Report) -> bool:
    report.add(
        "### Training",
        "A few layers of each model on the first device, with a vocabulary "
        "that is shortened too. A share is the streamed step's speed, where that with all layers resident "
        "is 1. Times are the forward and backward pass, and the step of the fused AdamW comes on top.",
    )
    rows, errors, absent = [], [0.0], set()
    for title, (name, tuning, packages) in _CASES.items():
        if missing := {package for package in packages if find_spec(package) is None}:
            absent |= missing
            continue
        hardware.free_memory()
        row, error = _measure(hardware, name, tuning)
        rows.append((title, *row, f"{error:.1e}"))
        errors.append(error)
        report.draft(table(_HEADS, rows))
    report.add(table(_HEADS, rows))
    if absent:
        report.add(f"The other models need {' and '.join(sorted(absent))}.")
    if not (agree := max(errors) <= _TOLERANCE):
        report.add(f"**A gradient is more than {_TOLERANCE} from the resident model's.**")
    return agree


def _measure(hardware: Hardware, name: str, tuning: Tuning) -> tuple[list[object], float]:
    card, batch = hardware.cards[0], shortened.batch(hardware, name, _TOKENS)
    before = torch.accelerator.memory_allocated(card)
    model, resident = shortened.build(hardware, name, tuning), []
    options = {"chunks": len(batch["labels"]), "example": batch, "optimizer": "fused-adam"}
    for recompute in (True, False):
        with Pipeline(model, [card], recompute=recompute, **options) as pipe:
            resident.append(hardware.seconds(partial(pipelined_step, pipe, batch)))
    expected = _take_gradients(model)

    with shortened.streaming(hardware, model, **options) as pipe:
        hardware.free_memory()
        torch.accelerator.reset_peak_memory_stats(card)
        pipelined_step(pipe, batch)
        found = dict(model.named_parameters())
        error = max(llama.distance(found[key].grad, gradient) for key, gradient in expected.items())
        # The optimizer comes first, so that its state counts in the peak of the steps that follow.
        optimizer = torch.optim.AdamW([found[key] for key in expected], 1e-6, fused=True)
        update = hardware.seconds(optimizer.step)
        seconds = hardware.seconds(partial(pipelined_step, pipe, batch))
    return [
        f"{len(pipe.plan.streamed)} of {sum(pipe.plan.balance)} layers",
        f"{batch['labels'].numel() / seconds:,.0f}",
        *(f"{each / seconds:.2f}" for each in resident),
        format_size(pipe.plan.memory[0].peak),
        format_size(torch.accelerator.max_memory_allocated(card) - before),
        f"{update:.2f}",
    ], error


def _take_gradients(model: nn.Module) -> dict[str, Tensor]:
    gradients = {key: x.grad.cpu() for key, x in model.named_parameters() if x.grad is not None}
    model.zero_grad()
    return gradients
