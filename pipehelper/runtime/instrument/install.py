"""Putting wrappers on a placed model, and keeping them there."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.placement import Plan
from pipehelper.placement.discover.layers import companions
from pipehelper.runtime.config import Layer
from pipehelper.runtime.instrument.instrumentation import Instrumentation, device_of
from pipehelper.runtime.instrument.wrappers import rewrap, wrap
from pipehelper.runtime.layers.batch_norm import BatchNormForward
from pipehelper.runtime.layers.embedding import EmbeddingForward, is_plain_embedding
from pipehelper.runtime.layers.forward import Forward, remove_forwards
from pipehelper.runtime.layers.linear import LinearForward, is_plain_linear
from pipehelper.runtime.memory.links import Links, at_home


class _Home(NamedTuple):
    """The first module that holds a parameter, its name there, and that module's worker."""

    module: weakref.ref[nn.Module]
    key: str
    worker: int


class Installation:
    """The wrappers of one pipeline. They replace any that an earlier pipeline left on the model."""

    def __init__(self, model: nn.Module, plan: Plan, links: Links) -> None:
        devices = [stage.device for stage in plan.stages]
        self.instrumentation = Instrumentation(links, devices, bool(plan.recomputed))
        self._fused: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._fusing: list[tuple[weakref.ref[nn.Module], int | None]] = []

        remove_forwards(model)
        for module in model.modules():
            self.instrumentation.add(module)
        self._replace_forwards(model, plan)
        self._note_places(model, plan)
        for reference, device in self.instrumentation.wrapped.items():
            wrap(cast(nn.Module, reference()), self.instrumentation, device)
        self.refresh()

    def follow(self, model: nn.Module, plan: Plan) -> None:
        """Go by another cut of the same layers. The wrappers stay, since others may have wrapped them."""
        self.instrumentation.forget_places()
        self._note_places(model, plan)
        for wrapper in self.instrumentation.wrappers:
            if (module := wrapper.module) is not None:
                wrapper.device = self.instrumentation.wrapped[weakref.ref(module)]
                wrapper.layer, wrapper.weights_on = (
                    self.instrumentation.modules[weakref.ref(module)],
                    device_of(module),
                )

    def refresh(self) -> bool:
        """Wrap again what has lost its wrapper, and say whether any layer is compiled."""
        return rewrap(self.instrumentation)

    def holders(self) -> list[nn.Module]:
        """The model and the modules between it and its layers."""
        modules = self.instrumentation.modules
        found = (reference() for reference in self.instrumentation.wrapped if modules[reference] is None)
        return [module for module in found if module is not None]

    def fusable_weights(self) -> dict[Tensor, int | None]:
        """The weights whose gradients can be added in place, each with its worker, or None if it is tied."""
        return {
            weight: worker
            for reference, worker in self._fusing
            if (module := reference()) is not None
            and (weight := _torch.own_parameters(module).get("weight")) is not None
        }

    def homes(self, only_shared: bool) -> dict[Tensor, int]:
        """The first worker that holds each parameter, or each of those that several workers hold."""
        return {
            parameter: worker
            for reference, key, worker in (self._shared if only_shared else self._homes)
            if (module := reference()) is not None
            and not _torch.is_scripted(module)
            and (parameter := _torch.own_parameters(module).get(key)) is not None
        }

    def _note_places(self, model: nn.Module, plan: Plan) -> None:
        layers = dict(_layers(model, plan))
        places: dict[nn.Module, tuple[torch.device, Layer | None]] = {
            module: (layer.device, layer) for module, layer in layers.items()
        }
        for name, device in _holders(list(layers.values()), plan.stages[0].device).items():
            places.setdefault(model.get_submodule(name), (device, None))
        for module, (device, layer) in places.items():
            self.instrumentation.add(module, layer, device_of(module))
            self.instrumentation.wrapped[weakref.ref(module)] = device
        self._homes, self._shared = _homes(model, plan)
        owners = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        self._fusing = []
        for worker, module in _modules(model, plan):
            weight = _torch.own_parameters(module).get("weight") if module in self._fused else None
            if module in self._fused and not (plan.streamed and weight is not None and weight.is_cpu):
                is_tied = owners[weight] > 1  # type: ignore[index]
                self._fusing.append((weakref.ref(module), None if is_tied else worker))

    def _replace_forwards(self, model: nn.Module, plan: Plan) -> None:
        for _, module in _modules(model, plan):
            if isinstance(module, _torch.BatchNorm) and "forward" not in vars(module):
                BatchNormForward(module)
            elif (fusing_forward := _fusing_forward(module)) is not None:
                fusing_forward(module)
                self._fused.add(module)


def open_links(plan: Plan) -> Links:
    """Open and check the links that every step will use, before there is anything to corrupt."""
    links, devices = Links(), [stage.device for stage in plan.stages]
    with at_home(devices):
        for source, target in pairwise([*devices, devices[0]]):
            if source != target:
                links.between(source, target)
                links.between(target, source)
    return links


def _layers(model: nn.Module, plan: Plan) -> Iterator[tuple[nn.Module, Layer]]:
    places: dict[nn.Module, tuple[str, torch.device, list[int]]] = {}
    in_step = companions(model, [name for stage in plan.stages for name in stage.layers])
    for index, stage in enumerate(plan.stages):
        for name in (*stage.layers, *stage.others):
            _, _, stages = places.setdefault(model.get_submodule(name), (name, stage.device, []))
            # A module that goes with a layer may be called before it, and in a stage that has only the head
            # something must take the turn. Both are therefore treated as layers.
            if name in stage.layers or name in in_step or not stage.layers:
                stages.append(index)
    opens = {
        name: (before.layers[-1], index)
        for index, (before, stage) in enumerate(pairwise(plan.stages), 1)
        for name in stage.others
        if before.layers
    }
    for module, (name, device, stages) in places.items():
        distinct = tuple(stages[:1] if len(set(stages)) == 1 else stages)
        uncast = any(map(_has_uncast_weights, module.modules()))
        recomputed = name in plan.recomputed
        streamed_by = (
            plan.stages[distinct[0]].worker if plan.streamed and recomputed and len(distinct) == 1 else None
        )
        yield module, Layer(name, device, distinct, opens.get(name), recomputed, uncast, streamed_by)


def _modules(model: nn.Module, plan: Plan) -> Iterator[tuple[int, nn.Module]]:
    """All that the stages hold, each with its worker. One that several hold comes several times."""
    for stage in plan.stages:
        for name in (*stage.layers, *stage.others):
            yield from ((stage.worker, module) for module in model.get_submodule(name).modules())


def _homes(model: nn.Module, plan: Plan) -> tuple[list[_Home], list[_Home]]:
    """Those of all parameters, and those of the parameters that several workers hold."""
    homes: dict[Tensor, _Home] = {}
    shared: dict[Tensor, _Home] = {}
    for worker, module in _modules(model, plan):
        for key, parameter in module.named_parameters(recurse=False):
            home = homes.setdefault(parameter, _Home(weakref.ref(module), key, worker))
            if home.worker != worker:
                shared[parameter] = home
    return list(homes.values()), list(shared.values())


def _holders(layers: list[Layer], first: torch.device) -> dict[str, torch.device]:
    """The names of the model and of the modules between it and its layers, each with its first device."""
    holders = {"": first}
    for layer in layers:
        name = layer.name
        while layer.stages and (name := name.rpartition(".")[0]) not in holders:
            holders[name] = layer.device
    return holders


def _fusing_forward(module: nn.Module) -> type[Forward] | None:
    if _torch.is_scripted(module):
        return None
    if is_plain_linear(module):
        return LinearForward
    return EmbeddingForward if is_plain_embedding(module) else None


def _has_uncast_weights(module: nn.Module) -> bool:
    if isinstance(module, nn.Embedding) or isinstance(vars(module).get("forward"), LinearForward):
        return False
    return any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))
