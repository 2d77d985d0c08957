"""Scoring on one card with most layers streamed, against accelerate's CPU offload."""

from __future__ import annotations

from functools import partial

from benchmarks.gpu import llama, shortened
from benchmarks.gpu.hardware import Hardware
from benchmarks.gpu.report import Report, table
from benchmarks.simulation.scripts import offloaded_by_accelerate, score

_MODEL, _TOKENS = "qwen-32b", 8_000
_TOLERANCE = 0.02


def run(hardware: Hardware, report: Report) -> bool:
    hardware.free_memory()
    card, batch = hardware.cards[0], shortened.batch(hardware, _MODEL, _TOKENS)
    example = {"input_ids": batch["input_ids"], "use_cache": False}
    seconds, logits = {}, {}
    model = shortened.build(hardware, _MODEL, "frozen")
    with shortened.streaming(hardware, model, chunks=1, example=example, optimizer="none") as pipe:
        step = partial(score, pipe, batch, card)
        seconds["pipehelper"], logits["pipehelper"] = hardware.seconds(step), step().cpu()
    streamed, layers = len(pipe.plan.streamed), sum(pipe.plan.balance)
    # We hold two streamed layers at a time, and accelerate less than one, so it may keep one more.
    resident = layers - streamed + 1
    model = offloaded_by_accelerate(shortened.build(hardware, _MODEL, "frozen").cpu(), resident, card)
    step = partial(score, model, batch, card)
    seconds["accelerate"], logits["accelerate"] = hardware.seconds(step), step().cpu()

    tokens, error = batch["input_ids"].numel(), llama.distance(logits["pipehelper"], logits["accelerate"])
    rows = [
        (name, f"{tokens / time:,.0f}", f"{seconds['accelerate'] / time:.2f}")
        for name, time in seconds.items()
    ]
    report.add(
        "### Scoring",
        f"{tokens:,} tokens through {layers} layers of 32B. pipehelper streams "
        f"{streamed} of them, and accelerate {streamed - 1}. The relative distance between their logits is "
        f"{error:.1e}.",
        table(("Library", "Tokens a second", "Speed-up"), rows),
    )
    if error > _TOLERANCE:
        report.add(f"**The logits are more than {_TOLERANCE} apart.**")
    return error <= _TOLERANCE
