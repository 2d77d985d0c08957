"""Turn a model and a user's wishes into a plan, touching nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..schedules import Costs, layout
from ..schedules.schedule import check_count
from .costs import estimate
from .devices import Device, Memory, resolve_devices, resolve_limits, resolve_speeds
from .layers import LayerLists, Recompute, choose_recomputed, find_layers, size
from .memory import OPTIMIZERS, nbytes
from .parts import Part, edges_between, survey, tensors_of
from .plan import Plan, Stage, counted
from .problem import Cut, Problem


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
    compute_loss: Callable[[Any, Any], Any] | None = None,
) -> Plan:
    """Decide what goes where."""
    _check_model(model)
    workers = resolve_devices(devices)
    order = layout(schedule, len(workers))
    chunks = None if chunks is None else check_count("chunks", chunks)
    counts = None if balance is None else _check_balance(balance)
    if optimizer is not None and optimizer not in tuple(OPTIMIZERS):
        raise ValueError(f"unknown optimizer {optimizer!r}; choose from {', '.join(OPTIMIZERS)}")
    held: Counter[torch.device] = Counter()
    for tensor in (*model.parameters(), *model.buffers()):
        held[tensor.device] += nbytes(tensor)
    limits = resolve_limits(memory, workers, held)
    rates = resolve_speeds(speeds, len(workers))
    parts = survey(model, find_layers(model, layers, len(order), counts and sum(counts)))
    found = {part.name: part.module for part in parts if part.is_layer and part.module is not None}
    recomputed = choose_recomputed(model, found, recompute)
    cut = None if counts is None else _cut_at(parts, counts)
    order = _layout(schedule, len(workers), len(found), counts)
    for name in [optimizer] if optimizer else OPTIMIZERS:
        costs = estimate(parts, name != "none")
        problem = Problem(parts, costs, recomputed, order, rates, limits, schedule, chunks or 1, name)
        chosen = cut or problem.solve()
        if not any(problem.shortfalls(chosen)):
            return _write_up(problem, chosen, workers, chunks)
    raise ValueError("the model does not fit")


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    for name, tensor in tensors_of(model):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{name} has no shape yet; run one batch through the model to set its lazy modules"
            )


def _check_balance(balance: Sequence[int]) -> list[int]:
    if isinstance(balance, str | bytes) or not isinstance(balance, Iterable):
        raise ValueError(f"balance must list the layers of each stage, as in [3, 5], not {balance!r}")
    return [check_count("each entry of balance", count, low=0) for count in balance]


def _cut_at(parts: Sequence[Part], balance: list[int]) -> Cut:
    names = [part.name for part in parts if part.is_layer]
    if sum(balance) != len(names):
        raise ValueError(
            f"balance={balance} adds up to {sum(balance)}, but the model has {counted(len(names), 'layer')} "
            f"({names[0]} to {names[-1]})"
        )
    edges = edges_between(parts)
    cut = [*(edges[start] for start in (0, *accumulate(balance[:-1]))), len(parts)]
    if len(set(cut)) < len(cut):
        raise ValueError(
            f"balance={balance} leaves a stage empty; only the last may have no layer, if a head follows them"
        )
    return cut


def _layout(schedule: str, workers: int, layers: int, balance: Sequence[int] | None) -> tuple[int, ...]:
    """The worker of each stage. Few layers, or a short balance, leave out the last stages."""
    full = layout(schedule, workers)
    if balance is None:
        return full[:layers]
    if schedule == "interleaved":
        full = layout(schedule, workers, -(-len(balance) // workers))
    if len(balance) > len(full):
        raise ValueError(
            f"balance={balance} has {len(balance)} stages, but schedule {schedule!r} runs {len(full)} on "
            f"{counted(workers, 'device')}; share the {layers} layers among {len(full)}, or use 'interleaved'"
        )
    return full[: len(balance)]


def _write_up(problem: Problem, cut: Cut, devices: Sequence[torch.device], chunks: int | None) -> Plan:
    stages, work = [], []
    homes: dict[Tensor, torch.device] = {}
    for worker, (start, stop) in zip(problem.layout, pairwise(cut), strict=True):
        parts, costs, device = problem.parts[start:stop], problem.paid[start:stop], devices[worker]
        lenders = {part.name: {homes.setdefault(t, device) for t in part.tensors} for part in parts}
        stages.append(
            Stage(
                worker,
                device,
                layers=tuple(part.name for part in parts if part.is_layer),
                others=tuple(part.name for part in parts if part.module is not None and not part.is_layer),
                tensors=tuple(part.name for part in parts if part.module is None),
                borrowers=tuple(
                    (name, *at) for name, at in lenders.items() if len(at) == 1 and device not in at
                ),  # type: ignore[misc]
            )
        )
        kinds = [(cost.forward, cost.input, cost.weight) for cost in costs]
        work.append([sum(kind) / problem.speeds[worker] for kind in zip(*kinds, strict=True)])
    in_flight = problem.in_flight(cut)
    automatic = problem.schedule == "auto" and problem.optimizer != "none"
    layers = [part.module for part in problem.parts if part.is_layer and part.module is not None]
    return Plan(
        devices=tuple(devices),
        stages=tuple(stages),
        schedule=problem.schedule,
        chunks=chunks,
        recomputed=problem.recomputed,
        in_flight=tuple(in_flight),
        layer_parameters=sum(map(size, layers)) / len(layers),
        costs=Costs(*zip(*work, strict=True)),
        memory=tuple(problem.footprint(cut, w, n if automatic else None) for w, n in enumerate(in_flight)),
        limits=tuple(problem.limits),
        optimizer=problem.optimizer,
        measured=False,
        dispatched=False,
    )
