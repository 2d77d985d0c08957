"""One training step on several cards: under `device_map`, after `parallelize`, and by `forward_backward`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from accelerate import dispatch_model
from torch import nn

from benchmarks.gpu import llama
from benchmarks.gpu.hardware import Hardware
from benchmarks.gpu.report import Report, table
from benchmarks.speed.machine import synchronize
from benchmarks.speed.timing import WARMUP, alternate, ratio, spread
from pipehelper import Pipeline, parallelize

_LENGTH, _ROWS_PER_CARD = 1024, 8
_TOLERANCE = 0.1  # bf16 rounds a deep model's gradients by a few percent; a wrong weight or cut does far more
_HEADS = ("Script", "Seconds", "Tokens a second", "Speed-up", "Largest distance of a gradient")


def run(hardware: Hardware, report: Report) -> bool:
    cards, rounds = hardware.cards, 2 if hardware.is_toy else 5
    batch = llama.batch(hardware, _rows_that_fit(hardware), _LENGTH)
    options = {"chunks": 2} if hardware.is_toy else {}  # a toy's batch would not be cut by default
    pipe = Pipeline(llama.build(hardware), cards, **options)
    mapped = dispatch_model(llama.build(hardware), pipe.plan.device_map)
    parallelized = parallelize(llama.build(hardware), cards, **options)
    scripts = {
        "device_map": (mapped, lambda: mapped(**batch).loss.backward()),
        "parallelize": (parallelized, lambda: parallelized(**batch).loss.backward()),
        "forward_backward": (pipe.model, lambda: pipe.forward_backward(batch)),
    }
    rows, length = batch["input_ids"].shape
    report.add(
        f"The forward and backward pass of {mapped.num_parameters():,} random parameters in bf16, on {rows} "
        f"rows of {length} tokens. All three put {pipe.plan.balance} layers on the {len(cards)} devices, and "
        f"the first two run the same line, `model(**batch).loss.backward()`. Figures are medians of {rounds} "
        "alternating rounds, with quartiles."
    )
    # A parallelized model's first call runs whole, so it needs one more before the times settle.
    steps = {name: partial(_step, hardware, *script) for name, script in scripts.items()}
    seconds = alternate(steps, rounds, warmup=WARMUP + 1)
    errors = {name: _error(model, mapped) for name, (model, _) in scripts.items()}
    found = [
        (
            f"`{name}`",
            f"{spread(times):.3f}",
            f"{rows * length / spread(times).median:,.0f}",
            f"{ratio(seconds['device_map'], times):.2f}",
            f"{errors[name]:.1e}",
        )
        for name, times in seconds.items()
    ]
    report.add(table(_HEADS, found))
    if not (agree := max(errors.values()) <= _TOLERANCE):
        report.add(
            f"**A gradient is more than {_TOLERANCE} from `device_map`'s, so these times do not count.**"
        )
    return agree


def _step(hardware: Hardware, model: nn.Module, script: Callable[[], object]) -> None:
    model.zero_grad()
    script()
    synchronize(hardware.cards)


def _error(model: nn.Module, reference: nn.Module) -> float:
    expected = dict(reference.named_parameters())
    return max(llama.distance(found.grad, expected[name].grad) for name, found in model.named_parameters())


def _rows_that_fit(hardware: Hardware) -> int:
    """Under `device_map` a card keeps the whole batch's activations, and one has all its logits too."""
    config, count = llama.config(hardware), len(hardware.cards)
    in_a_layer = 2 * (12 * config.hidden_size + 4 * config.intermediate_size)  # bytes for a token
    row = _LENGTH * (in_a_layer * -(-config.num_hidden_layers // count) + 14 * config.vocab_size)
    free = min(torch.accelerator.get_memory_info(card)[0] for card in hardware.cards)
    return max(1, min(_ROWS_PER_CARD * count, free // 2 // row))  # half is left for the three models
