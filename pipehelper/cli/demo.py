"""`pipehelper demo`: train a small language model in a pipeline, and measure what that did."""

from __future__ import annotations

import argparse
import copy
import statistics
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # nothing here needs it
    import torch
    from torch import Tensor

from pipehelper import Pipeline
from pipehelper._text import read_text
from pipehelper.cli.arguments import count, device_list
from pipehelper.cli.demo_model import (
    TOLERANCE,
    LanguageModel,
    gradient_difference,
    next_token_loss,
    sample,
    without_tf32,
)
from pipehelper.cli.demo_screen import Screen
from pipehelper.cli.demo_size import LAYERS_PER_DEVICE, size_for
from pipehelper.cli.demo_text import Corpus, help_topics
from pipehelper.placement.devices import resolve_devices
from pipehelper.placement.plan import counted
from pipehelper.placement.solve.chunks import CHUNKS_PER_DEVICE

STEPS, SAMPLE_TOKENS = 50, 48

_MOST_DEVICES = 16
_PAIRS = 5  # of timed steps
_SHORTEST_TEXT, _LONGEST_TEXT = 200, 2_000_000  # the demo never gets through more


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add("--steps", type=count, default=STEPS, metavar="N", help=f"optimizer steps; default: {STEPS}")
    add("--text", metavar="FILE", help="a plain text file to learn; default: Python's help topics")
    add(
        "--devices",
        type=device_list,
        metavar="LIST",
        help="such as cuda:0,cuda:1 or cpu,cpu; default: the accelerators if there are several, else cpu,cpu",
    )


def run(args: argparse.Namespace) -> int:
    """Run the demo. The status is 1 if the pipeline's gradient is not the unsplit model's."""
    present = resolve_devices()[:_MOST_DEVICES]
    devices = args.devices or (present if len(present) > 1 else resolve_devices(["cpu", "cpu"]))
    if len(devices) > _MOST_DEVICES:
        raise ValueError(f"the demo runs on at most {_MOST_DEVICES} devices, not {len(devices)}; name fewer")
    if args.text is None:
        source, text = "Python's help topics", help_topics()
    else:
        source, text = args.text, read_text(args.text, at_least=_SHORTEST_TEXT, max_bytes=_LONGEST_TEXT)
    with _one_core_each(devices), without_tf32():
        return _demonstrate(Screen(), Corpus(text), source, devices, args.steps)


def _demonstrate(
    screen: Screen, corpus: Corpus, source: str, devices: Sequence[torch.device], steps: int
) -> int:
    size = size_for(devices)
    chunks = CHUNKS_PER_DEVICE * len(devices)
    torch.manual_seed(0)
    model = LanguageModel(len(corpus.vocabulary), size.length, size.width, LAYERS_PER_DEVICE * len(devices))
    unsplit = copy.deepcopy(model)
    batches = iter(lambda: corpus.batch(chunks * size.rows, size.length), None)

    screen.section("pipehelper demo")
    screen.say(
        f"A transformer of {sum(p.numel() for p in model.parameters()):,} parameters, in plain PyTorch, "
        f"learns {len(corpus.tokens):,} tokens of {source}. One call spreads it over {_named(devices)}:"
    )
    screen.code(f"pipe = Pipeline(model, {[str(device) for device in devices]}, chunks={chunks})")
    with Pipeline(model, devices, chunks=chunks) as pipe:
        screen.section("Placement")
        screen.placement(pipe.plan)

        screen.section("Gradient")
        difference = gradient_difference(pipe, unsplit, corpus.batch(chunks + 1, size.length))
        agrees = difference <= TOLERANCE
        screen.verdict(
            f"{'Matches' if agrees else 'DIFFERS from'} the unsplit model:",
            f"the largest relative difference in any parameter is {difference:.1e}.",
            good=agrees,
        )
        if not agrees:
            screen.say("That is more than rounding. Run `pipehelper doctor`, and report what it prints.")
            return 1

        screen.section("Training")
        screen.training(_train(pipe, batches, steps, rate=0.5 / size.width), steps)

        screen.section("Speed")
        _show_speed(screen, pipe, unsplit, next(batches))
        if size.is_cut_short:
            screen.note("The chunks are small so that they fit in memory, and the host may be the limit.")

        screen.section("One step, as it ran")
        with pipe.profile() as profile:
            pipe.forward_backward(next(batches), next_token_loss)
        screen.timeline(profile)

        screen.section(f"What it writes after {counted(steps, 'step')}")
        prompt = corpus.tokens[:3]
        written = sample(model, prompt, SAMPLE_TOKENS, context=size.length)
        screen.sample(corpus.decode(prompt.tolist()).lstrip(), corpus.decode(written))
    return 0


def _train(
    pipe: Pipeline, batches: Iterator[Mapping[str, Tensor]], steps: int, rate: float
) -> Iterator[float]:
    """An ordinary training loop, with one line changed. It yields each step's loss."""
    optimizer = torch.optim.AdamW(pipe.model.parameters(), rate, betas=(0.9, 0.95))
    # A short warm-up, and a decay over the last third.
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min((i + 1) / 5, 1, 3 * (1 - i / steps)))
    for _ in range(steps):
        loss = pipe.forward_backward(next(batches), next_token_loss).loss
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
        yield float(loss)


def _show_speed(screen: Screen, pipe: Pipeline, unsplit: LanguageModel, batch: Mapping[str, Tensor]) -> None:
    plan = pipe.plan
    if len(plan.devices) == 1:
        screen.say("One device has nothing to overlap with. Name several with --devices.")
        return
    unsplit.load_state_dict(pipe.model.state_dict())
    with Pipeline(
        unsplit, plan.devices, chunks=plan.chunks, balance=plan.balance, schedule="sequential"
    ) as slow:
        _seconds(slow, batch)  # its first step starts threads and learns the model
        # The two alternate, so that whatever else the machine is doing slows both alike.
        pairs = [(_seconds(slow, batch), _seconds(pipe, batch)) for _ in range(_PAIRS)]
    alone, together = map(statistics.median, zip(*pairs, strict=True))
    ratios = [one / other for one, other in pairs]
    screen.bars({"one device at a time": alone, "pipelined": together})
    screen.verdict(
        f"Speed-up {alone / together:.2f}x",
        f"on the same {len(plan.devices)} workers: medians of {_PAIRS} alternating steps, whose ratios "
        f"ran from {min(ratios):.2f} to {max(ratios):.2f}.",
        good=alone > together,
    )
    if all(device.type == "cpu" for device in plan.devices):
        screen.note("CPU workers stand in for accelerators here, and each needs an idle core to itself.")


def _seconds(pipe: Pipeline, batch: Mapping[str, Tensor]) -> float:
    pipe.model.zero_grad()
    start = time.perf_counter()
    pipe.forward_backward(batch, next_token_loss)
    for device in pipe.plan.devices:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
    return time.perf_counter() - start


def _named(devices: Sequence[torch.device]) -> str:
    return counted(len(devices), "CPU worker" if all(d.type == "cpu" for d in devices) else "device")


@contextmanager
def _one_core_each(devices: Sequence[torch.device]) -> Iterator[None]:
    """CPU workers share torch's threads, and a model this small gains nothing from more than one each."""
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, sum(device.type == "cpu" for device in devices) or threads))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
