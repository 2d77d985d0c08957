"""One long row in slices, against the whole row. One card shows what slicing costs, and several the gain."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu import llama
from benchmarks.gpu.hardware import Hardware
from benchmarks.gpu.report import Report, table
from benchmarks.simulation.scripts import first_token, pipelined_step
from benchmarks.speed.timing import WARMUP
from pipehelper import Pipeline

_LENGTH_PER_CARD, _LONGEST, _SLICE = (
    4000,
    16_000,
    1000,
)  # a card keeps its layers' activations of the whole row
_TOLERANCE = 0.1  # bf16 rounds a deep model's gradients by a few percent; a wrong mask does far more


def run(hardware: Hardware, report: Report) -> bool:
    length = 32 if hardware.is_toy else min(_LONGEST, _LENGTH_PER_CARD * len(hardware.cards))
    ids = torch.randint(
        llama.config(hardware).vocab_size, (1, length), generator=torch.Generator().manual_seed(0)
    )
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    slices = 4 if hardware.is_toy else length // _SLICE
    whole, expected, _ = _measure(hardware, batch, 1)
    sliced, found, fallbacks = _measure(hardware, batch, slices)
    error = max(llama.distance(found[name], gradient) for name, gradient in expected.items())
    rows = [
        (task, f"{time:.3f}", f"{sliced[task]:.3f}", f"{time / sliced[task]:.2f}")
        for task, time in whole.items()
    ]
    report.add(
        f"The Llama of the other parts on one row of {length:,} tokens, whole and in {slices} slices. "
        f"The largest relative distance between their gradients is {error:.1e}."
        + " On one device nothing overlaps, so a speed-up under 1 is the cost of slicing."
        * (len(hardware.cards) == 1),
        table(("Task", "Whole, s", "Sliced, s", "Speed-up"), rows),
    )
    if fallbacks:
        report.add("**A call fell back, so these may not be the times of slices.** The warnings say why.")
    if error > _TOLERANCE:
        report.add(f"**A gradient is more than {_TOLERANCE} from the whole row's.**")
    return error <= _TOLERANCE and not fallbacks


def _measure(
    hardware: Hardware, batch: llama.Batch, slices: int
) -> tuple[dict[str, float], dict[str, Tensor], tuple[str, ...]]:
    hardware.free_memory()
    model = llama.build(hardware)
    with Pipeline(model, hardware.cards, chunks=1, slices=slices, optimizer="sgd") as pipe:
        seconds = {"Training step": hardware.seconds(partial(pipelined_step, pipe, batch), WARMUP)}
        gradients = {name: weight.grad.cpu() for name, weight in model.named_parameters()}
        model.eval().generation_config.use_cache = True
        seconds["First token"] = hardware.seconds(
            partial(first_token, pipe, batch, hardware.cards[0]), WARMUP
        )
        return seconds, gradients, pipe.fallbacks
