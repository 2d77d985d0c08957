"""Fitting a placed model with gates. The model owns them, so a copy or a pickle of it works on its own."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.placement import Plan
from pipehelper.placement.devices import CPU
from pipehelper.placement.discover.layers import companions
from pipehelper.runtime import forwards, randomness
from pipehelper.runtime.batch_norm import BatchNormForward
from pipehelper.runtime.embedding import EmbeddingForward, is_plain_embedding
from pipehelper.runtime.gates import Door, Gate
from pipehelper.runtime.linear import LinearForward, is_plain_linear
from pipehelper.runtime.links import Links, at_home


class Wiring:
    """What all the gates of one model share."""

    def __init__(self, model: nn.Module, plan: Plan, links: Links) -> None:
        self.links = links
        self.stage_devices = [stage.device for stage in plan.stages]
        self.devices = frozenset(self.stage_devices)
        self.generators = randomness.generators_of(self.devices)
        self.is_spread = len(self.devices) > 1
        self.moves = self.devices != {CPU}
        self.is_needed_directly = self.moves or bool(plan.recomputed)
        self.direct_draws: randomness.Draws = {}
        self.gates: list[Gate] = []
        self._sentinels: dict[torch.device, Gate] = {}  # one gate on each device
        self._fusing: list[tuple[forwards.Forward, int | None]] = []

        forwards.remove_all(model)
        self._fit_weighted_modules(model, plan)
        self._fit_gates(model, plan)
        self._fit_doors(model)

    def __getstate__(self) -> dict[str, Any]:
        """Without the gates, which enlist again: a copy of one layer must not drag the whole model along."""
        return {**vars(self), "gates": [], "_sentinels": {}, "_fusing": []}

    def enlist(self, gate: Gate) -> None:
        self.gates.append(gate)
        if gate.weights_on is not None:
            self._sentinels[gate.weights_on] = gate

    def is_in_place(self) -> bool:
        return all(gate.is_in_place() for gate in self._sentinels.values())

    def notice_compiled_layers(self) -> None:
        for gate in self.gates:
            if gate.module is not None:
                gate.stay_in_front()

    def fusable_weights(self) -> dict[Tensor, int | None]:
        """The weights whose gradients can be added in place, each with its worker, or None if it is tied."""
        weights: dict[Tensor, int | None] = {}
        for forward, worker in self._fusing:
            weight = (
                _torch.own_parameters(forward.module).get("weight") if forward.module is not None else None
            )
            if weight is not None:
                weights[weight] = worker
        return weights

    def _fit_weighted_modules(self, model: nn.Module, plan: Plan) -> None:
        owners = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        for stage in plan.stages:
            for name in (*stage.layers, *stage.others):
                for module in model.get_submodule(name).modules():
                    if isinstance(module, _torch.BatchNorm) and "forward" not in vars(module):
                        BatchNormForward(module)
                    elif (kind := _fusing_forward(module)) is not None:
                        tied = owners[_torch.own_parameters(module).get("weight")] > 1  # type: ignore[index]
                        self._fusing.append((kind(module), None if tied else stage.worker))

    def _fit_gates(self, model: nn.Module, plan: Plan) -> None:
        places: dict[nn.Module, tuple[str, torch.device, list[int]]] = {}
        in_step = companions(model, [name for stage in plan.stages for name in stage.layers])
        for index, stage in enumerate(plan.stages):
            for name in (*stage.layers, *stage.others):
                _, _, stages = places.setdefault(model.get_submodule(name), (name, stage.device, []))
                # A layer's companion may be called before it, and a stage that is all head needs a way in.
                if name in stage.layers or name in in_step or not stage.layers:
                    stages.append(index)
        opens = {
            name: (before.layers[-1], index)
            for index, (before, stage) in enumerate(pairwise(plan.stages), 1)
            for name in stage.others
            if before.layers
        }
        for module, (name, device, stages) in places.items():
            gate = Gate(module, self, device, name, tuple(stages[:1] if len(set(stages)) == 1 else stages))
            gate.opens, gate.recomputed = opens.get(name), name in plan.recomputed
            gate.has_uncast_weights = any(map(_has_uncast_weights, module.modules()))
        self.notice_compiled_layers()

    def _fit_doors(self, model: nn.Module) -> None:
        doors = {"": Door(model, self, self.stage_devices[0])}
        for gate in self.gates:
            name = gate.name
            while gate.stages and (name := name.rpartition(".")[0]) not in doors:
                doors[name] = Door(model.get_submodule(name), self, gate.device)


def open_links(plan: Plan) -> Links:
    """Open and check the links that every step will use, before there is anything to corrupt."""
    links, devices = Links(), [stage.device for stage in plan.stages]
    with at_home(devices):
        for source, target in pairwise([*devices, devices[0]]):
            if source != target:
                links.between(source, target)
                links.between(target, source)
    return links


def _fusing_forward(module: nn.Module) -> type[forwards.Forward] | None:
    if _torch.is_scripted(module):
        return None
    return (
        LinearForward if is_plain_linear(module) else EmbeddingForward if is_plain_embedding(module) else None
    )


def _has_uncast_weights(module: nn.Module) -> bool:
    """Whether autocast would cast a matrix of this module for every chunk, were the glue mode off."""
    if isinstance(module, nn.Embedding) or isinstance(vars(module).get("forward"), LinearForward):
        return False
    return any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))
