"""Sets the plan's peak memory beside the allocator's."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from benchmarks.gpu import llama
from benchmarks.gpu.hardware import Hardware
from benchmarks.gpu.report import Report, table
from pipehelper import Pipeline
from pipehelper.placement.sizes import format_size

_OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.AdamW}
_CASES = [("adam", False), ("sgd", False), ("sgd", True)]
_STEPS = 3
_HEADS = (
    "Optimizer",
    "Recomputed",
    "Device",
    "Predicted",
    "Allocated",
    "Allocated over predicted",
    "Reserved",
)


def run(hardware: Hardware, report: Report) -> bool:
    chunks = llama.chunks(hardware)
    batch = llama.batch(hardware, 2 * chunks, 1024)
    rows, length = batch["input_ids"].shape
    report.add(
        "### Peak memory",
        f"{_STEPS} training steps on {rows} rows of {length} tokens in {chunks} chunks, with one stage on "
        "each device. Reserved memory includes what the allocator keeps for reuse, and the plan does not.",
    )
    found: list[tuple[object, ...]] = []
    for optimizer, recompute in _CASES[-1:] if hardware.is_toy else _CASES:
        found += _measure(hardware, batch, optimizer, recompute)
        report.draft(table(_HEADS, found))
    report.add(table(_HEADS, found))
    return True


def _measure(
    hardware: Hardware, batch: llama.Batch, name: str, recompute: bool
) -> Iterator[tuple[object, ...]]:
    hardware.free_memory()
    before = {card: torch.accelerator.memory_allocated(card) for card in hardware.cards}
    model = llama.build(hardware)
    options = {"chunks": llama.chunks(hardware), "optimizer": name, "recompute": recompute, "example": batch}
    with Pipeline(model, hardware.cards, **options) as pipe:
        hardware.free_memory()  # the first card has held the whole model
        for card in hardware.cards:
            torch.accelerator.reset_peak_memory_stats(card)
        optimizer = _OPTIMIZERS[name](model.parameters(), lr=1e-5)
        for _ in range(_STEPS):
            pipe.forward_backward(batch)
            optimizer.step()
            optimizer.zero_grad()
    for card, predicted in zip(hardware.cards, pipe.plan.memory, strict=True):
        if predicted.peak:
            peak = torch.accelerator.max_memory_allocated(card) - before[card]
            yield (
                name,
                "all layers" if recompute else "none",
                card,
                format_size(predicted.peak) + ("" if pipe.plan.measured else ", without activations"),
                format_size(peak),
                f"{peak / predicted.peak:.2f}",
                format_size(torch.accelerator.max_memory_reserved(card)),
            )
