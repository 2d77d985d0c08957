"""Turn a model and a user's arguments into a plan, touching nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper._warn import warn
from pipehelper.placement.apply.dispatched import devices_of, is_dispatched, read_placement
from pipehelper.placement.cost.example import CostEstimator
from pipehelper.placement.cost.measure import ComputeLoss
from pipehelper.placement.cost.tokens import TokenCounter
from pipehelper.placement.devices import Device, Memory, resolve_devices, resolve_limits, resolve_speeds
from pipehelper.placement.discover.layers import LayerLists, Recompute, choose_recomputed, find_layers, size
from pipehelper.placement.discover.parts import Part, edges_between, find_parts, tensors_of
from pipehelper.placement.memory import OPTIMIZERS
from pipehelper.placement.plan import Plan, Stage, counted
from pipehelper.placement.quantised import is_quantised, nbytes
from pipehelper.placement.solve.chunks import default_chunks, is_far_off
from pipehelper.placement.solve.problem import Bounds, PartitionProblem
from pipehelper.placement.solve.refusal import refusal
from pipehelper.schedules import layout
from pipehelper.schedules.schedule import check_count
from pipehelper.schedules.traits import traits


def make_plan(
    model: nn.Module,
    devices: Iterable[Device] | None = None,
    *,
    schedule: str = "auto",
    chunks: int | None = None,
    balance: Sequence[int] | None = None,
    layers: LayerLists | None = None,
    recompute: Recompute = False,
    memory: Memory | None = None,
    speeds: Sequence[float] | None = None,
    optimizer: str | None = None,
    example: Any = None,
    compute_loss: ComputeLoss | None = None,
    in_flight: int | Sequence[int] | None = None,
    slices: int | None = None,
    relay: int = 0,
) -> Plan:
    """Choose the cut with the smallest slowest stage that fits. Neither the model nor a device is changed.

    Args:
        model: On any devices, or on the meta device.
        devices: One per worker. By default every accelerator, else two CPU workers.
        schedule: Its name, which decides how many stages a device has and how many chunks it holds.
        chunks: The most chunks in a step. With an example, by default as usual, or more if memory is short.
        balance: The number of layers in each stage, to cut by hand.
        layers: The list of layers, its name, or several. By default the lists with the bulk of the model.
        recompute: True for all layers, k for every k-th, or layers by index, by name or as modules.
        memory: The bytes that a worker may use, as a number or like "24GiB": one for all, or one each. By
            default what each accelerator has free.
        speeds: The relative speed of each worker, if they differ.
        optimizer: What to leave room for: "adam", "fused-adam", "momentum", "sgd", or "none" for inference.
            By default the first of these that fits; an example with a loss rules out "none".
        example: A batch as large as the largest to come. Its work and activations are measured, without the
            memory for them. Otherwise the work is guessed from the weights, and activations are not counted.
        compute_loss: How to run a chunk of the example. By default the model is called with it.
        in_flight: For "auto", how many chunks' activations a worker may hold: one number for all, or one
            each. By default the number of workers, or as few as under 1F1B where memory is short.
        slices: The number of pieces for each row.
        relay: For a replica, the bytes of gradients that one device may send for the others.

    Raises:
        ValueError: An argument is wrong, or the model does not fit.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    dispatched = is_dispatched(model)
    _check_weights(model)
    workers = resolve_devices(devices)
    chunks = None if chunks is None else check_count("chunks", chunks)
    slices = None if slices is None else check_count("slices", slices)
    counts = None if balance is None else _check_balance(balance)
    if optimizer is not None and optimizer not in tuple(OPTIMIZERS):
        raise ValueError(f"Unknown optimizer {optimizer!r}; choose from {', '.join(OPTIMIZERS)}.")
    held: Counter[torch.device] = Counter()
    for tensor in (*model.parameters(), *model.buffers()):
        held[tensor.device] += nbytes(tensor)
    if dispatched and len(held) == 1 and set(workers) == set(held):
        dispatched = False  # with one device no cut moves a weight, so the cut is free to choose
    elif dispatched:
        workers = _keep_devices(model, workers, devices is not None, counts)
    elif devices is None and any(map(is_quantised, model.parameters())) and len(devices_of(model)) > 1:
        workers = devices_of(model)  # they were chosen when it was loaded
    stages = len(layout(schedule, len(workers)))
    limits = resolve_limits(memory, workers, held)
    rates = resolve_speeds(speeds, len(workers))
    most_held = None if in_flight is None else _check_in_flight(in_flight, schedule, len(workers))
    parts = find_parts(model, find_layers(model, layers, stages, sum(counts) if counts else None))

    estimator = CostEstimator(model, parts, example, compute_loss, workers[0])
    optimizers, pieces = [optimizer] if optimizer else list(OPTIMIZERS), 1
    if estimator.measures:
        busy = workers[: len(_layers(parts))]
        pieces = (
            len(estimator.cut(chunks)) if chunks else _usual_chunks(model, parts, estimator, busy, optimizer)
        )
    if seen := estimator.measurement(pieces, training=optimizer != "none"):
        parts = list(seen.costs)  # the measured order of use replaces the guessed one
        if seen.has_loss and not optimizer:
            optimizers.remove("none")

    recomputed = choose_recomputed(model, _layers(parts), recompute)
    fixed: Bounds | None
    if dispatched:
        fixed, homes = read_placement(parts)
        order = tuple(map(workers.index, homes))
    else:
        fixed = None if counts is None else _cut_at(parts, counts)
        order = _layout(schedule, len(workers), len(_layers(parts)), counts)
    request = PartitionProblem(
        parts, (), recomputed, order, rates, limits, schedule, pieces, optimizers[0], fixed, most_held
    )
    request = replace(request, relay=relay)
    problem = _first_that_fits(request, optimizers, estimator, may_cut_finer=chunks is None)
    choices = {"balance": counts, "chunks": chunks, "memory": memory}
    given = frozenset(name for name, value in choices.items() if value)
    chunks = chunks or (problem.chunks if estimator.measures else None)
    plan = replace(to_plan(problem, workers, chunks, estimator.measures, dispatched, given), slices=slices)
    if not problem.fits():
        raise refusal(plan, problem, estimator)
    return plan


def _usual_chunks(
    model: nn.Module,
    parts: Sequence[Part],
    estimator: CostEstimator,
    busy: Sequence[torch.device],
    optimizer: str | None,
) -> int:
    """The default for the example, by its measured work where the guess proves far off."""
    work = TokenCounter(model).count(estimator.tensors()) * _layer_parameters(parts)
    pieces = len(estimator.cut(lambda _: default_chunks(work, busy)))
    if seen := estimator.measurement(pieces, training=optimizer != "none"):
        # A weight costs each token two operations.
        real = pieces * fmean(cost.forward for part, cost in seen.costs.items() if part.is_layer) / 2
        if is_far_off(work, real):
            return len(estimator.cut(lambda _: default_chunks(real, busy)))
    return pieces


def _first_that_fits(
    request: PartitionProblem, optimizers: Sequence[str], estimator: CostEstimator, may_cut_finer: bool
) -> PartitionProblem:
    """Try smaller chunks first, and then lighter optimizers. If nothing fits, return the last attempt."""
    for optimizer in optimizers:
        for chunks in [request.chunks, *(estimator.finer(request.chunks) if may_cut_finer else ())]:
            costs = estimator.costs(request.parts, chunks, training=optimizer != "none")
            problem = replace(request, costs=costs, chunks=chunks, optimizer=optimizer)
            if problem.fits():
                return problem
            if not problem.fits_without_activations():
                break
    return problem


def _layers(parts: Sequence[Part]) -> dict[str, nn.Module]:
    return {part.name: part.module for part in parts if part.is_layer and part.module is not None}


def _layer_parameters(parts: Sequence[Part]) -> float:
    return fmean(map(size, _layers(parts).values()))


def _keep_devices(
    model: nn.Module, workers: Sequence[torch.device], are_given: bool, balance: Sequence[int] | None
) -> tuple[torch.device, ...]:
    """The devices of a model whose weights may not move, in the order of its weights."""
    present = devices_of(model)
    fact = (
        "The model is dispatched by accelerate, or quantised by neither bitsandbytes nor torchao, so it "
        f"stays on {', '.join(map(str, present))}."
    )
    load = "pipehelper.integrations.transformers.load"
    if len(present) == 1 and len(set(workers)) > 1:
        message = f"{fact} To use several devices, load it onto them with {load}."
        if are_given or balance is not None:
            raise ValueError(message)
        warn(message)
    if balance is not None or (are_given and not set(present) <= set(workers)):
        raise ValueError(f"{fact} Leave out devices and balance, or choose them with {load}.")
    return present


def _check_weights(model: nn.Module) -> None:
    for name, tensor in tensors_of(model):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{name} has no shape yet; run one batch through the model to set its lazy modules."
            )
        if vars(tensor).get("bnb_quantized") is False:
            raise ValueError(f'{name} is not quantised yet; call model.to("cpu") first, which does that.')
    blank = {parameter.is_meta: name for name, parameter in reversed([*model.named_parameters()])}
    if len(blank) > 1:
        raise ValueError(
            f"{blank[True]} is on the meta device, but {blank[False]} has values. Load the missing weights, "
            "or build the whole model on the meta device to have it initialised."
        )


def _check_balance(balance: Sequence[int]) -> list[int]:
    if isinstance(balance, str | bytes) or not isinstance(balance, Iterable):
        raise ValueError(f"balance must list the layers of each stage, as in [3, 5], not {balance!r}.")
    return [check_count("each entry of balance", count, low=0) for count in balance]


def _check_in_flight(in_flight: int | Sequence[int], schedule: str, workers: int) -> tuple[int, ...]:
    if not traits(schedule).is_tuned:
        raise ValueError(f'in_flight limits the "auto" schedule; {schedule!r} has a fixed order. Drop one.')
    counts = tuple(in_flight) if isinstance(in_flight, Iterable) else (in_flight,) * workers
    if len(counts) != workers or not all(type(count) is int and count > 0 for count in counts):
        raise ValueError(
            f"in_flight must be a positive whole number, or {workers} of them, one for each device, "
            f"not {in_flight!r}."
        )
    return counts


def _cut_at(parts: Sequence[Part], balance: list[int]) -> Bounds:
    names = list(_layers(parts))
    if sum(balance) != len(names):
        raise ValueError(
            f"balance={balance} adds up to {sum(balance)}, but the model has {counted(len(names), 'layer')} "
            f"({names[0]} to {names[-1]})."
        )
    edges = edges_between(parts)
    cut = [*(edges[start] for start in (0, *accumulate(balance[:-1]))), len(parts)]
    if len(set(cut)) < len(cut):
        raise ValueError(
            f"balance={balance} leaves a stage empty; only the last may have no layer, if a head follows."
        )
    return cut


def _layout(schedule: str, workers: int, layers: int, balance: Sequence[int] | None) -> tuple[int, ...]:
    """The worker of each stage. Few layers, or a short balance, leave out the last stages."""
    full = layout(schedule, workers)
    if balance is None:
        return full[:layers]
    if traits(schedule).takes_more_stages:
        full = layout(schedule, workers, -(-len(balance) // workers))
    if len(balance) > len(full):
        raise ValueError(
            f"balance={balance} has {len(balance)} stages, but schedule {schedule!r} runs {len(full)} on "
            f"{counted(workers, 'device')}; share {layers} layers among {len(full)}, or use 'interleaved'."
        )
    return full[: len(balance)]


def _stages(problem: PartitionProblem, devices: Sequence[torch.device]) -> Iterator[Stage]:
    homes: dict[Tensor, int] = {}
    for worker, (start, stop) in zip(problem.layout, pairwise(problem.cut), strict=True):
        parts = problem.parts[start:stop]
        owners = {part.name: {homes.setdefault(tensor, worker) for tensor in part.tensors} for part in parts}
        yield Stage(
            worker,
            devices[worker],
            layers=tuple(part.name for part in parts if part.is_layer),
            others=tuple(part.name for part in parts if part.module is not None and not part.is_layer),
            tensors=tuple(part.name for part in parts if part.module is None),
            borrowers=tuple(
                (name, min(at)) for name, at in owners.items() if len(at) == 1 and at != {worker}
            ),
        )


def to_plan(
    problem: PartitionProblem,
    devices: Sequence[torch.device],
    chunks: int | None,
    measured: bool,
    dispatched: bool,
    given: frozenset[str],
) -> Plan:
    in_flight, memory = problem.predict()
    return Plan(
        devices=tuple(devices),
        stages=tuple(_stages(problem, devices)),
        schedule=problem.schedule,
        chunks=chunks,
        recomputed=problem.recomputed,
        in_flight=tuple(in_flight),
        layer_parameters=_layer_parameters(problem.parts),
        costs=problem.stage_costs,
        memory=tuple(memory),
        limits=tuple(problem.limits),
        optimizer=problem.optimizer,
        measured=measured,
        dispatched=dispatched,
        speeds=tuple(problem.speeds),
        _given=given,
    )
