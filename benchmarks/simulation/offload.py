"""Weights that stream from the host, against devices whose memory has no limit, and against accelerate."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks.simulation.models import Tuning, build, tokens
from benchmarks.simulation.scripts import Batch, offloaded_by_accelerate, score
from benchmarks.simulation.steps import GIB, Simulated, simulate, virtual_gpus
from pipehelper import Pipeline, Plan
from pipehelper.placement.plan import streamed_step
from tests.vdev.replay import Machine

LENGTH = 2000  # of a row
HOST = 256 * GIB  # what the plan is told of the host. The real one holds none of the weights.

# RamTorch reports 33 ms for torch's fused AdamW on 128 million parameters. Each has four numbers in bf16.
MACHINE = Machine(host_optimizer=4 * 2 * 128e6 / 0.033)


class Case(NamedTuple):
    model: str
    tuning: Tuning
    devices: int
    tokens: int  # in a step


CASES = {
    "70b-qlora": Case("llama-70b", "qlora", 1, 16_000),
    "32b-lora": Case("qwen-32b", "lora", 2, 16_000),
    "8b-full": Case("llama-8b", "full", 2, 16_000),
    "32b-scoring": Case("qwen-32b", "frozen", 1, 8_000),
}


def measure(case: Case, memory: float, warmup: int = 1, **changes: Any) -> Iterator[str]:
    """The lines of a case's result, as they come. A device raises if it is asked for more than `memory`."""
    ours, plan = run(case, memory, warmup, changes, offload=True)
    yield f"{len(plan.streamed)} of {sum(plan.balance)} layers streamed; chunks: {plan.chunks}"
    yield f"{case.tokens / ours.seconds:,.0f} tokens a second: {ours}"
    yield from _predictions(case, ours, plan)
    trains = case.tuning != "frozen"
    for recompute in (True, False) if trains else (False,):
        unlimited, _ = run(case, None, warmup, changes, recompute=recompute)
        kind = (", recomputing too" if recompute else ", not recomputing") * trains
        yield f"{unlimited.seconds / ours.seconds:.2f} of the speed with unlimited memory{kind}: {unlimited}"
    if not trains:
        theirs, resident = under_accelerate(case, memory, changes)
        pinned = theirs.seconds_on(replace(MACHINE, pageable=MACHINE.link))
        yield f"{theirs.seconds / ours.seconds:.2f}x accelerate with {resident} layers resident: {theirs}"
        yield f"{pinned / ours.seconds:.2f}x if its pageable weights were uploaded at the link's full rate"


def run(
    case: Case, memory: float | None, warmup: int, changes: dict[str, Any], **options: Any
) -> tuple[Simulated, Plan]:
    """One step of a pipeline with these options. A training step includes the optimizer's."""
    with virtual_gpus(case.devices, memory) as devices:
        model, batch = build(case.model, case.tuning, **changes), _batch(case)
        if memory is not None:
            options["memory"] = {"cpu": HOST}
        if case.tuning == "frozen":
            example = {"input_ids": batch["input_ids"], "use_cache": False}
            pipe = Pipeline(model, devices, example=example, optimizer="none", **options)
            step: Any = partial(score, pipe, batch, devices[0])
        else:
            pipe = Pipeline(model, devices, example=batch, optimizer="fused-adam", **options)
            trained = [weight for weight in model.parameters() if weight.requires_grad]
            step = partial(_train, pipe, batch, torch.optim.AdamW(trained, fused=True))
        with pipe:
            # The auto schedule measures for two steps, where it has an order to choose.
            is_tuned = case.devices > 1 and not pipe.plan.streamed
            return simulate(step, MACHINE, warmup=warmup * (1 + is_tuned)), pipe.plan


def under_accelerate(case: Case, memory: float, changes: dict[str, Any]) -> tuple[Simulated, int]:
    """Scoring under accelerate's CPU offload, and its resident layers, which are as many as fit."""
    with virtual_gpus(1) as (device,):
        model = build(case.model, case.tuning, **changes)
        layers, each = model.config.num_hidden_layers, _size(model.model.layers[0])
        room = memory - (_size(model) - layers * each)
    for resident in range(min(layers, int(room // each)), -1, -1):
        with virtual_gpus(1, memory), suppress(torch.OutOfMemoryError):
            return _scored_with(resident, case, device, changes), resident
    raise torch.OutOfMemoryError("The batch does not fit under accelerate, even with all layers on the host.")


def _scored_with(resident: int, case: Case, device: torch.device, changes: dict[str, Any]) -> Simulated:
    model = offloaded_by_accelerate(build(case.model, case.tuning, **changes), resident, device)
    return simulate(partial(score, model, _batch(case), device), MACHINE, warmup=0)


def _predictions(case: Case, ours: Simulated, plan: Plan) -> Iterator[str]:
    peaks = " ".join(f"{need.peak / GIB:.1f}" for need in plan.memory)
    yield f"the plan predicts a peak of {peaks} GiB, and {plan.host_memory.peak / GIB:.1f} GiB on the host"
    if plan.streamed:
        step, without = streamed_step(plan), ours.seconds_on(replace(MACHINE, host_optimizer=math.inf))
        yield (
            f"the plan predicts {step.seconds(case.tokens):.2f} s and {step.share(case.tokens):.2f} of the "
            f"unlimited speed; without the host's optimizer the step takes {without:.2f} s"
        )


def _train(pipe: Pipeline, batch: Batch, optimizer: torch.optim.Optimizer) -> None:
    pipe.forward_backward(batch)
    optimizer.step()
    optimizer.zero_grad()


def _batch(case: Case) -> Batch:
    return tokens(max(1, case.tokens // LENGTH), min(case.tokens, LENGTH))


def _size(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())
