"""The model's own code on a placed model, with nothing of ours in the way that could share a fault.

No layer is recomputed or fused, and no weight is cast ahead. Tensors must still change device. That cannot
show as long as nothing writes to them, and where something does, `run_without_copies` does without.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper.batch import tensors
from pipehelper.runtime.config import StepConfig
from pipehelper.runtime.context import ChunkContext, LayerCall, LayerHook, Proceed
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.instrument.direct import run_directly
from pipehelper.runtime.layers.device_mode import auto_device
from pipehelper.runtime.memory.activations import ActivationCache
from pipehelper.runtime.memory.parameters import ParameterStore
from pipehelper.runtime.observations import Observations

T = TypeVar("T")


def run_plainly(engine: Engine, watch: WatchCopies | None, function: Callable[[ChunkContext], T]) -> T:
    """Without `watch`, layers are recomputed after all, for a model that does not fit otherwise."""
    with uncompiled(engine):
        return run_directly(
            engine.instrumentation, engine.model, function, seeded=False, instead_of_recompute=watch
        )


def run_without_copies(engine: Engine, function: Callable[[ChunkContext], T]) -> T:
    """Layers get their arguments where they are, and each operator fetches what it reads.

    So every write goes to the one real tensor. A kernel that bypasses torch functions cannot run this way.
    """
    instrumentation, links = engine.instrumentation, engine.links
    devices, parameters = instrumentation.stage_devices, ParameterStore(links, {})
    config = StepConfig(dict.fromkeys(instrumentation.modules), devices, links, parameters, moves=True)
    context = ChunkContext(config, Observations(), devices[0])
    context.activations = _NoCache(links, parameters)
    with uncompiled(engine), context.entered(), auto_device(True):
        return function(context)


def uncompiled(engine: Engine) -> AbstractContextManager[Any]:
    """A block in which compiled layers run as they are written, so that none is compiled for a trial."""
    return torch.compiler.set_stance("force_eager") if engine.installation.refresh() else nullcontext()


class WatchCopies(LayerHook):
    """Keeps an eye on the tensors that are copied for a layer, and on their copies."""

    def __init__(self) -> None:
        self._versions: dict[int, tuple[Tensor, int | None]] = {}
        self._stayed: set[int] = set()

    @property
    def were_written(self) -> bool:
        return any(_torch.version(tensor) != version for tensor, version in self._versions.values())

    def before_layer(self, call: LayerCall) -> None:
        given = tensors((call.args, call.kwargs))
        self._stayed = {id(x) for x in given if call.layer.is_outer or x.device == call.device}
        self._watch(given)

    def run_layer(self, proceed: Proceed, call: LayerCall) -> object:
        self._watch(tensors((call.args, call.kwargs)))
        return proceed(call)

    def _watch(self, given: list[Tensor]) -> None:
        for tensor in given:
            if id(tensor) not in self._stayed:
                self._versions.setdefault(id(tensor), (tensor.detach(), _torch.version(tensor)))


class _NoCache(ActivationCache):
    def fetch(self, tensor: Tensor, device: torch.device) -> Tensor:
        return self._links.move(tensor, device)
