"""The pipelines of a trainer's models: the one that it trains, and a reference, a teacher or the like."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, Trainer

from pipehelper.parallel import parallelize, route_calls
from pipehelper.pipeline import Pipeline, find_pipeline
from pipehelper.placement import Plan
from pipehelper.placement.apply.dispatched import is_dispatched, remove_dispatch_hooks
from pipehelper.placement.devices import resolve_devices
from pipehelper.placement.solve.chunks import chunks_to_fill_a_ring
from pipehelper.runtime.instrument.instrumentation import Instrumentation
from pipehelper.runtime.instrument.wrappers import ModuleWrapper

_MOST_ITEMS = 64  # a longer list on a trainer holds data
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # transformers has renamed it


def pipeline_for(
    trainer: Trainer, devices: Iterable[str | int | torch.device] | None, options: Mapping[str, Any]
) -> Pipeline:
    """That of the trainer's model, which is parallelized. It is a new one unless nothing needs to change."""
    model: Any = trainer.model
    present, check = find_pipeline(model), options.get("check", True)
    if present is not None and present.model is model and devices is None and set(options) <= {"check"}:
        route_calls(present, check)
        return present
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    options, placed = dict(options), _instrumentation_of(model)
    if placed is not None and placed.scheduler is not None:
        plan = placed.scheduler.plan if present is None else present.plan
        keeps_cut = devices is None and not {"layers", "schedule"} & set(options)
        options = _options_of(placed, plan, present, keeps_cut) | options
        devices = plan.devices if devices is None else devices
    elif placed is not None and placed.moves and devices is None:  # the model was unpickled
        devices = list(dict.fromkeys(placed.stage_devices))
    # The plan cannot see that the trainer will turn checkpointing on, after which a chunk keeps little.
    is_open = (
        options.get("schedule", "auto") == "auto" and not options.get("offload") and "example" not in options
    )
    if is_open and any(vars(trainer.args).get(name) for name in _CHECKPOINTING):
        workers = resolve_devices(devices)
        options.setdefault("in_flight", chunks_to_fill_a_ring(len(workers)))
        if devices is not None:  # an iterator of them is used up by now
            devices = workers
    return Pipeline.of(parallelize(model, devices, **options))


def other_models(trainer: Trainer) -> dict[str, nn.Module]:
    """The models of transformers that it holds beside its own, by name."""
    model: Any = trainer.model
    own = set(model.modules())
    return {name: each for name, each in _named_models(trainer) if own.isdisjoint(each.modules())}


def place_beside(model: nn.Module, pipeline: Pipeline, check: bool) -> None:
    """Parallelize another model on the same devices, and layer for layer if it has as many."""
    if (present := find_pipeline(model)) is not None and present.model is model:
        route_calls(present, check)
        return
    plan = pipeline.plan
    options: dict[str, Any] = {
        "chunks": plan.chunks,
        "optimizer": "none",
        "timeout": pipeline._engine.timeout,
        "check": check,
    }
    with suppress(ValueError):  # part of it is offloaded
        if is_dispatched(model) and not plan.dispatched:  # TRL loads a reference with device_map="auto"
            remove_dispatch_hooks(model, pin=False)
    same_cut = {"devices": plan.devices, "balance": plan.balance, "schedule": plan.schedule}
    places: list[dict[str, Any]] = [same_cut, {"devices": plan.devices}]
    if plan.streamed:  # the devices look free, but the first model will need all that its plan says
        rest = [max(1, limit - need.peak) for limit, need in zip(plan.limits, plan.memory, strict=True)]
        places = [{"devices": plan.devices, "offload": True, "memory": each} for each in (rest, plan.limits)]
    if plan.dispatched:
        places.append({})  # where accelerate has put it
    for place in places:
        with suppress(ValueError):  # where none of these can be had, it works as it is
            parallelize(model, **place, **options)
            return


def _named_models(trainer: Trainer) -> Iterator[tuple[str, nn.Module]]:
    for name, value in vars(trainer).items():
        is_few = isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS
        items = (value.items() if isinstance(value, dict) else enumerate(value)) if is_few else ()
        named = [(name, value), *((f"{name}[{key!r}]", item) for key, item in items)]
        yield from (each for each in named if isinstance(each[1], PreTrainedModel))


def _instrumentation_of(model: nn.Module) -> Instrumentation | None:
    """It outlives the model's pipeline, as after `load(...).model`."""
    forwards = (vars(module).get("forward") for module in model.modules())
    return next((each.instrumentation for each in forwards if isinstance(each, ModuleWrapper)), None)


def _options_of(
    placed: Instrumentation, plan: Plan, pipeline: Pipeline | None, keeps_cut: bool
) -> dict[str, Any]:
    """What a new pipeline takes over from the last, whose model its own may wrap, as peft's does."""
    options: dict[str, Any] = {
        "chunks": plan.chunks,
        "schedule": plan.schedule,
        "recompute": [module for module, layer in placed.layers() if layer.recomputed],
        "slices": plan.slices,
        "offload": bool(plan.streamed),
    }
    if pipeline is not None:
        engine = pipeline._engine
        options |= {"timeout": engine.timeout, "harmless_state": [f"*{x}" for x in engine.harmless_state]}
    chosen = {"balance": plan.balance, "memory": plan.limits} if keeps_cut else {}
    return options | {name: value for name, value in chosen.items() if name in plan._given}
