"""The checkpointing of transformers drops the cache, so a sliced step recomputes those layers instead."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from pipehelper.placement import Plan

_SWITCH = "gradient_checkpointing"


@contextmanager
def checkpointing_off(model: nn.Module, plan: Plan) -> Iterator[frozenset[str]]:
    """Gives the names of the layers that would have been checkpointed."""
    found = {module for module in model.modules() if vars(module).get(_SWITCH) is True}
    on = {module for module in found if module.training}
    layers = {name: model.get_submodule(name) for stage in plan.stages for name in stage.layers} if on else {}
    # An older model has the switch only on the module that holds the layers.
    names = [name for name, layer in layers.items() if not on.isdisjoint(layer.modules())] or layers
    try:
        for module in found:
            vars(module)[_SWITCH] = False
        yield frozenset(names)
    finally:
        for module in found:
            vars(module)[_SWITCH] = True
