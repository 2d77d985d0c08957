"""The ways to run a step in this process. Each has its own model, and starts a step with no gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.speed import machine
from benchmarks.speed.check import Named, gradients
from benchmarks.speed.timing import WARMUP, hold_trial
from benchmarks.speed.transformer import Transformer
from benchmarks.speed.workloads import Batch, Workload, moved
from pipehelper import Chunks, Pipeline, PipelineHelper


class Contender(NamedTuple):
    """`step` returns when the devices are done. `result` is the last step's gradients or scores.

    `traffic` gives the bytes that pass between devices in a step, if they are known. It may run a step.
    `balance` is a pipeline's.
    """

    step: Callable[[], object]
    result: Callable[[], Named]
    note: Callable[[], str] = str
    traffic: Callable[[], float | None] = lambda: None
    balance: Sequence[int] | None = None


class DoesNotApply(Exception):
    """The contender cannot run this workload on these devices. The message says why."""


@contextmanager
def pipelined(
    workload: Workload,
    devices: Sequence[torch.device],
    schedule: str = "auto",
    whole: bool = False,
    measured: bool = False,
    balance: Sequence[int] | None = None,
) -> Iterator[Contender]:
    """A `Pipeline`. `whole` leaves the batch in one piece, and `measured` passes it as an example."""
    model, batch = workload.model(), moved(workload.batch, devices[0])
    cut = Chunks([moved(chunk, devices[0]) for chunk in workload.chunks]) if workload.ragged else batch
    chunks = 1 if whole and not workload.ragged else workload.count
    options = {"example": cut, "optimizer": "sgd" if workload.trains else "none"} if measured else {}
    with Pipeline(model, devices, chunks=chunks, schedule=schedule, balance=balance, **options) as pipe:

        def run() -> Any:
            return pipe.forward_backward(cut) if workload.trains else pipe(**batch)["scores"]

        yield _of_one_model(workload, model, devices, run)._replace(
            note=lambda: f"{schedule}, layers {'+'.join(map(str, pipe.plan.balance))}",
            balance=pipe.plan.balance,
        )


@contextmanager
def tuned(workload: Workload, devices: Sequence[torch.device], rounds: int) -> Iterator[Contender]:
    """pipehelper with the care that torch gets: cut by measured work, under the winner of a trial."""
    with ExitStack() as stack:
        field = {
            schedule: stack.enter_context(pipelined(workload, devices, schedule, measured=True))
            for schedule in ("auto", "interleaved", "zb-v")  # one for each layout
        }
        winner, _ = hold_trial({name: entrant.step for name, entrant in field.items()}, rounds, WARMUP)
        yield field[winner]


@contextmanager
def parlai(workload: Workload, devices: Sequence[torch.device]) -> Iterator[Contender]:
    """ParlAI's loop. One thread runs it, so only accelerators overlap."""
    if getattr(workload.architecture, "func", None) is not Transformer:
        raise DoesNotApply("the model's own forward has no such loop")
    model: Any = PipelineHelper(devices).make_parallel(workload.model())
    batch = moved(workload.batch, devices[0])

    def run() -> Any:
        output = model.forward_as_parlai(**batch, rows=len(batch["labels"]) // workload.count)
        return output.backward() if workload.trains else output

    yield _of_one_model(workload, model, devices, run)


@contextmanager
def plain(workload: Workload, device: torch.device, threads: int | None) -> Iterator[Contender]:
    """The unsplit model on one device, with so many intra-op threads or else as many as are set."""
    loop = _looping(workload, workload.unpipelined, device)
    if threads is None or device.type != "cpu":
        yield loop
        return

    def step() -> None:
        with machine.intra_op_threads(threads):
            loop.step()

    yield Contender(step, loop.result, lambda: f"{threads} threads")


@contextmanager
def ceiling(workload: Workload, devices: Sequence[torch.device]) -> Iterator[Contender]:
    """A thread for each device runs the whole model on its part of the chunks, and meets no other.

    That is a pipeline's work with no wait, no transfer and no unequal stages. The parts' gradients are summed
    for the check alone, outside the time.
    """
    if len(devices) > workload.count:
        raise DoesNotApply("there are more devices than chunks")
    tokens = [chunk["input_ids"].numel() for chunk in workload.chunks]
    hands: list[list[int]] = [[] for _ in devices]
    for index in sorted(range(workload.count), key=lambda index: -tokens[index]):
        min(hands, key=lambda hand: sum(tokens[held] for held in hand)).append(index)
    loops = [
        _looping(workload, [workload.chunks[index] for index in hand], device)
        for hand, device in zip(hands, devices, strict=True)
    ]

    def result() -> Named:
        parts = defaultdict(list)
        for name, tensor in (pair for loop in loops for pair in loop.result()):
            parts[name].append(tensor)
        if workload.trains:
            return [(name, torch.stack(tensors).sum(0)) for name, tensors in parts.items()]
        dealt = torch.tensor([index for hand in hands for index in hand])
        scores = torch.cat(parts["scores"]).unflatten(0, (workload.count, -1))
        return [("scores", scores[dealt.argsort()].flatten(0, 1))]

    with ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in loops]

        def step() -> None:
            for running in [thread.submit(loop.step) for thread, loop in zip(threads, loops, strict=True)]:
                running.result()

        yield Contender(step, result)


def _looping(workload: Workload, chunks: Sequence[Batch], device: torch.device) -> Contender:
    model = workload.model().to(device)
    calls = [(moved(chunk, device), float(workload.shares(chunk).sum())) for chunk in chunks]

    def run() -> Tensor | None:
        if not workload.trains:
            return torch.cat([model(**chunk)["scores"] for chunk, _ in calls])
        for chunk, share in calls:
            (model(**chunk)["loss"] * share).backward()
        return None

    return _of_one_model(workload, model, [device], run)


def _of_one_model(
    workload: Workload, model: nn.Module, devices: Sequence[torch.device], run: Callable[[], Any]
) -> Contender:
    output: Any = None

    def step() -> None:
        nonlocal output
        model.zero_grad()
        with torch.set_grad_enabled(workload.trains):
            output = run()
        machine.synchronize(devices)

    return Contender(step, lambda: gradients(model) if workload.trains else [("scores", output.cpu())])
