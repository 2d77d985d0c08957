"""apex's separate stages as one model, whose layers they are, so that a `Pipeline` can run them. Private."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from pipehelper.integrations.apex import state
from pipehelper.pipeline import Pipeline

Visit = Callable[[state.Place, nn.Module, int, Any], Any]
"""Runs the user's code on a stage, given the micro-batch's number and data."""

_ATTRIBUTE = "_pipehelper_pipeline"
_ABSENT = object()


class Stage(nn.Module):
    def __init__(self, module: nn.Module, place: state.Place, device: torch.device, decodes: bool) -> None:
        super().__init__()
        self.module, self.place, self.device, self.decodes = module, place, device, decodes
        self.input_set = _InputSetter(module)

    def forward(self, inputs: list[Any], visit: Visit, number: int, batch: Any) -> Any:
        with state.as_stage(self.place, self.device), self.input_set(inputs):
            output = visit(self.place, self.module, number, batch)
        if self.place.is_last:
            return output
        return [output, inputs[-1]] if self.decodes else [output]  # a decoder passes on the encoder's output


class Chain(nn.Module):
    def __init__(self, stages: Sequence[Stage]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)

    def forward(self, visit: Visit, chunk: dict[str, Any]) -> Any:
        passed = [None]
        for stage in self.stages:
            passed = stage(passed, visit, chunk["number"], chunk["batch"])
        return passed


class _InputSetter:
    """Calls `set_input_tensor`, and takes back what that set before the stage's turn ends.

    A device runs one turn at a time, so no other micro-batch can meet the attribute. The pipeline therefore
    finds no state on the model and lets the stages overlap, and no activation outlives its step.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module: Any = module
        self._input_holders = list(module.modules())  # later only those that were seen to store the input

    @contextmanager
    def __call__(self, inputs: list[Any]) -> Iterator[None]:
        before = [(holder, dict(vars(holder))) for holder in self._input_holders]
        self._module.set_input_tensor(list(inputs))
        changes = [
            (holder, name, old.get(name, _ABSENT))
            for holder, old in before
            for name, value in vars(holder).items()
            if value is not old.get(name, _ABSENT)
        ]
        if changes:
            self._input_holders = list(dict.fromkeys(holder for holder, _, _ in changes))
        try:
            yield
        finally:
            for holder, name, value in changes:
                if value is _ABSENT:
                    vars(holder).pop(name, None)
                else:
                    vars(holder)[name] = value


class KeptPipeline:
    """Makes the stages' pipeline and keeps it between steps. It lives and dies with the first stage."""

    def __init__(self, replicated: bool) -> None:
        self.replicated = replicated
        self._pipeline: Pipeline | None = None
        self._made_for: object = None

    @classmethod
    def of(cls, first_stage: nn.Module, replicated: bool) -> KeptPipeline:
        return vars(first_stage).setdefault(_ATTRIBUTE, cls(replicated))

    def __call__(self, modules: Sequence[nn.Module], has_decoder: bool) -> Pipeline:
        layout = state.get_layout()
        group = state.data_parallel_group() if self.replicated else None
        # Scripts tie weights, or add adapters, after the model is built.
        weights = [id(weight) for module in modules for weight in module.parameters()]
        wanted = layout, group, has_decoder, list(map(id, modules)), weights
        if self._pipeline is None or wanted != self._made_for:
            self._pipeline, self._made_for = _build(modules, layout, group, has_decoder), wanted
        return self._pipeline

    def __reduce__(self) -> tuple[type[KeptPipeline], tuple[bool]]:
        return KeptPipeline, (self.replicated,)  # a copy of the stage makes a pipeline of its own


def _build(modules: Sequence[nn.Module], layout: state.Layout, group: Any, has_decoder: bool) -> Pipeline:
    ranks, split = len(layout.devices), layout.decoder_start if has_decoder else None
    stages = []
    for index, module in enumerate(modules):
        if not callable(getattr(module, "set_input_tensor", None)):
            raise TypeError(
                f"Stage {index} ({type(module).__name__}) has no set_input_tensor method, through which it "
                "would get the previous stage's output. Add one, or give the whole model to Pipeline."
            )
        place = state.Place(index, len(modules), ranks)
        stages.append(Stage(module, place, layout.devices[place.rank], split is not None and index >= split))
    return Pipeline(
        Chain(stages),
        layout.devices,
        schedule="interleaved" if len(stages) > ranks else "1f1b",
        layers="stages",
        balance=[1] * len(stages),
        process_group=group if group is not None and group.size() > 1 else None,
    )
