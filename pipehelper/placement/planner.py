"""Turn a model and a user's arguments into a plan, touching nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from statistics import fmean
from typing import Any

import torch
from torch import nn

from pipehelper._warn import warn
from pipehelper.placement.apply.dispatched import devices_in_use, devices_of, is_dispatched, read_placement
from pipehelper.placement.apply.offloaded import take_back
from pipehelper.placement.cost.example import CostEstimator
from pipehelper.placement.cost.measure import ComputeLoss
from pipehelper.placement.cost.tokens import TokenCounter
from pipehelper.placement.devices import (
    Device,
    Memory,
    given_for_host,
    resolve_devices,
    resolve_limits,
    resolve_speeds,
)
from pipehelper.placement.discover.layers import LayerLists, Recompute, choose_recomputed, find_layers
from pipehelper.placement.discover.parts import Part, edges_between, find_parts, tensors_of
from pipehelper.placement.host import available_memory, mapped_from_files
from pipehelper.placement.memory import OPTIMIZERS
from pipehelper.placement.plan import Plan, counted
from pipehelper.placement.quantised import is_quantised, nbytes
from pipehelper.placement.solve.chunks import default_chunks, is_far_off
from pipehelper.placement.solve.interleaving import interleaved_if_faster
from pipehelper.placement.solve.offload import Host, Offload, allows_streaming
from pipehelper.placement.solve.problem import Bounds, PartitionProblem, first_that_fits
from pipehelper.placement.solve.refusal import refusal
from pipehelper.placement.solve.slices import slicing_of
from pipehelper.placement.solve.solution import layer_parameters, layers_among, to_plan, with_streaming
from pipehelper.placement.solve.streaming import Ring
from pipehelper.schedules import layout
from pipehelper.schedules.schedule import check_count
from pipehelper.schedules.traits import traits

_ACCELERATOR = torch.device("cuda")  # of another machine; only its not being a CPU matters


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
    offload: bool = False,
    relay: int = 0,
    other_host: float | None = None,
) -> Plan:
    """Choose the cut with the smallest slowest stage that fits. Neither the model nor a device is changed.

    Args:
        model: On any devices, or on the meta device.
        devices: One per worker. By default every accelerator, else two CPU workers.
        schedule: Its name, which decides how many stages a device has and how many chunks it holds. "auto"
            gives each device a second stage where a simulation says that this pays.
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
        slices: The number of pieces for each row. By default, as many as a step on the example would cut.
        offload: Whether the weights of layers that do not fit may wait on the host. An entry for "cpu" in
            `memory` then limits the host.
        relay: For a replica, the bytes of gradients that one device may send for the others.
        other_host: To plan for another machine, the bytes of its host. CPU workers then stand for its
            accelerators.

    Raises:
        ValueError: An argument is wrong, or the model does not fit.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if not isinstance(offload, bool):
        raise ValueError(f"offload must be True or False, not {offload!r}.")
    chunks = None if chunks is None else check_count("chunks", chunks)
    slices = None if slices is None else check_count("slices", slices)
    counts = None if balance is None else _check_balance(balance)
    if optimizer is not None and optimizer not in tuple(OPTIMIZERS):
        raise ValueError(f"Unknown optimizer {optimizer!r}; choose from {', '.join(OPTIMIZERS)}.")
    choices = {"balance": counts, "chunks": chunks, "memory": memory}
    given = frozenset(name for name, value in choices.items() if value)
    with ExitStack() as undo:
        if offload:
            take_back(model, undo)  # only while planning; `place` does it for good
        workers, dispatched = _workers(model, devices, counts)
        limits = resolve_limits(memory, workers, _held(model))
        rates = resolve_speeds(speeds, len(workers))
        stages = len(layout(schedule, len(workers)))
        most_held = None if in_flight is None else _check_in_flight(in_flight, schedule, len(workers))
        parts = find_parts(model, find_layers(model, layers, stages, sum(counts) if counts else None))
        estimator = CostEstimator(model, parts, example, compute_loss, workers[0])
        parts, pieces, optimizers = _first_look(model, parts, estimator, workers, chunks, optimizer)

        recomputed = choose_recomputed(model, layers_among(parts), recompute)
        fixed: Bounds | None
        if dispatched:
            fixed, homes = read_placement(parts)
            order = tuple(map(workers.index, homes))
        else:
            fixed = None if counts is None else _cut_at(parts, counts)
            order = _layout(schedule, len(workers), len(layers_among(parts)), counts, offload)
        request = PartitionProblem(
            parts, (), recomputed, order, rates, limits, schedule, pieces, optimizers[0], fixed, most_held
        )
        streams = [not dispatched and (other_host is not None or device.type != "cpu") for device in workers]
        search = Offload(estimator, chunks is None, streams, lambda: _host(model, memory, other_host))
        request = replace(request, relay=relay)
        # A loss of the user's own keeps every slice, as it would keep the whole chunk.
        if compute_loss is None and (slices or not (chunks == 1 or traits(schedule).is_serial)):
            busy = [workers[at] if other_host is None else _ACCELERATOR for at in dict.fromkeys(order)]
            slicing = slicing_of(model, example, slices, layer_parameters(parts), busy)
            request = replace(request, slicing=slicing)
        if offload and any(streams):
            found = search.solve(request, optimizers)
        else:
            found = first_that_fits(request, optimizers, estimator, may_cut_finer=chunks is None)
        is_open = fixed is None and traits(schedule).is_tuned and len({w.type for w in workers}) == 1
        if is_open and not isinstance(found, Ring) and found.fits():
            targets = workers if other_host is None else [_ACCELERATOR] * len(workers)
            found = interleaved_if_faster(found, targets, chunks, estimator.measures, other_host is None)
        problem = found.problem if isinstance(found, Ring) else found
        chunks = chunks or (problem.chunks if estimator.measures else None)
        plan = replace(to_plan(found, workers, chunks, estimator.measures, dispatched, given), slices=slices)
        if isinstance(found, Ring):
            _check_streamed_order(schedule, in_flight)
            tokens = TokenCounter(model).count(estimator.tensors()) if estimator.measures else 0
            plan = with_streaming(plan, found, search, tokens)
        if not search.fits(found):
            raise refusal(plan, found, search, offload)
        return plan


def _held(model: nn.Module) -> Counter[torch.device]:
    held: Counter[torch.device] = Counter()
    for tensor in (*model.parameters(), *model.buffers()):
        held[tensor.device] += nbytes(tensor)
    return held


def _workers(
    model: nn.Module, devices: Iterable[Device] | None, balance: Sequence[int] | None
) -> tuple[tuple[torch.device, ...], bool]:
    """The device of each worker, and whether the weights must stay where they are."""
    dispatched = is_dispatched(model)
    _check_weights(model)
    workers = resolve_devices(devices)
    if dispatched and len(set(workers)) == 1 and set(workers) == set(_held(model)):
        return workers, False  # with one device no cut moves a weight, so the cut is free to choose
    if dispatched:
        return _keep_devices(model, workers, devices is not None, balance), True
    if devices is None and any(map(is_quantised, model.parameters())) and len(devices_in_use(model)) > 1:
        return devices_in_use(model), False  # they were chosen when it was loaded
    return workers, False


def _host(model: nn.Module, memory: Memory | None, other_host: float | None) -> Host:
    """What the host can give the model. That includes what the model takes there already."""
    weights = [weight for weight in model.parameters() if weight.device.type == "cpu"]
    mapped = mapped_from_files(weights)
    held = [*(w for w in weights if w not in mapped), *(w.grad for w in weights if w.grad is not None)]
    free = other_host or available_memory() + sum(map(nbytes, held))
    return Host(given_for_host(memory) or free, mapped)


def _first_look(
    model: nn.Module,
    parts: list[Part],
    estimator: CostEstimator,
    workers: Sequence[torch.device],
    chunks: int | None,
    optimizer: str | None,
) -> tuple[list[Part], int, list[str]]:
    """The parts in order of use, the number of chunks to try first, and the optimizers to try."""
    optimizers, pieces = [optimizer] if optimizer else list(OPTIMIZERS), 1
    if estimator.measures:
        busy = workers[: len(layers_among(parts))]
        pieces = (
            len(estimator.cut(chunks)) if chunks else _usual_chunks(model, parts, estimator, busy, optimizer)
        )
    if seen := estimator.measurement(pieces, training=optimizer != "none"):
        parts = list(seen.costs)  # the measured order of use replaces the guessed one
        if seen.has_loss and not optimizer:
            optimizers.remove("none")
    return parts, pieces, optimizers


def _usual_chunks(
    model: nn.Module,
    parts: Sequence[Part],
    estimator: CostEstimator,
    busy: Sequence[torch.device],
    optimizer: str | None,
) -> int:
    """The default for the example, by its measured work where the guess proves far off."""
    work = TokenCounter(model).count(estimator.tensors()) * layer_parameters(parts)
    pieces = len(estimator.cut(lambda _: default_chunks(work, busy)))
    if seen := estimator.measurement(pieces, training=optimizer != "none"):
        # A weight costs each token two operations.
        real = pieces * fmean(cost.forward for part, cost in seen.costs.items() if part.is_layer) / 2
        if is_far_off(work, real):
            return len(estimator.cut(lambda _: default_chunks(real, busy)))
    return pieces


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


def _check_streamed_order(schedule: str, in_flight: int | Sequence[int] | None) -> None:
    if not allows_streaming(schedule) or in_flight is not None:
        option = f"schedule={schedule!r}" if in_flight is None else "in_flight"
        raise ValueError(
            "The model fits only with streamed weights. All chunks then pass a stage before the next, so "
            f"that one upload serves them all. Leave out {option}."
        )


def _cut_at(parts: Sequence[Part], balance: list[int]) -> Bounds:
    names = list(layers_among(parts))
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


def _layout(
    schedule: str, workers: int, layers: int, balance: Sequence[int] | None, offload: bool
) -> tuple[int, ...]:
    """The worker of each stage. Few layers, or a short balance, leave out the last stages."""
    full = layout(schedule, workers)
    if balance is None:
        return full[:layers]
    if traits(schedule).takes_more_stages or (offload and allows_streaming(schedule)):
        full = layout(schedule, workers, -(-len(balance) // workers))
    if len(balance) > len(full):
        raise ValueError(
            f"balance={balance} has {len(balance)} stages, but schedule {schedule!r} runs {len(full)} on "
            f"{counted(workers, 'device')}; share {layers} layers among {len(full)}, or use 'interleaved'."
        )
    return full[: len(balance)]
