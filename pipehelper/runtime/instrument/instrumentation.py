"""What the wrappers on one model share. The model owns it, so a copy or a pickle of it works on its own."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from pipehelper._pickling import Stored
from pipehelper.placement.devices import CPU
from pipehelper.runtime.config import Layer
from pipehelper.runtime.layers.device_mode import gather_for_functions
from pipehelper.runtime.layers.generators import generators_of
from pipehelper.runtime.memory.links import Links
from pipehelper.runtime.memory.parameters import ParameterStore
from pipehelper.runtime.memory.scaler import let_scalers_span_devices
from pipehelper.runtime.offload.streamer import Streamer
from pipehelper.runtime.probe.cache import FactsCache
from pipehelper.runtime.timing.scheduler import Scheduler


class Router(Protocol):
    """Sends the calls of a parallelized model through its pipeline."""

    @property
    def is_open(self) -> bool: ...

    @property
    def pipeline(self) -> Any: ...

    def call(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
        plainly: Callable[[], Any],
    ) -> Any:
        """Make the call of a module that holds layers. `plainly` makes it as on an ordinary placed model."""

    def generate(self, generate: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...


class Instrumentation(Stored):
    """It refers to modules weakly, so that a dropped model or a replaced layer is freed at once.

    Attributes:
        links: Between the devices.
        stage_devices: The device of each stage.
        recomputes: Whether any layer is recomputed.
        generators: The devices whose random generators the model may use.
        moves: Whether any stage is on an accelerator.
        serves_direct_calls: Whether a call that bypasses the pipeline needs anything from us.
        modules: The model's modules, with the `Layer` of those that have one.
        wrapped: Those that must have a wrapper, each with the device on which its calls begin.
        wrappers: All that were made for them. A library may have put one behind a forward of its own.
        direct_facts: What those calls have learnt.
        draws_directly: Whether any of them has drawn random numbers.
        router: That of a parallelized model.
        streams: Whether some layers keep their weights on the host.
        scheduler: That of the latest pipeline, whose profiles also show the uploads of direct calls.
    """

    def __init__(self, links: Links, stage_devices: Sequence[torch.device], recomputes: bool) -> None:
        self.links, self.stage_devices, self.recomputes = links, stage_devices, recomputes
        self.generators = generators_of(stage_devices)
        self.moves = set(stage_devices) != {CPU}
        if self.moves:
            gather_for_functions()
            let_scalers_span_devices()
        self.serves_direct_calls = self.moves or recomputes
        self.modules: dict[weakref.ref[nn.Module], Layer | None] = {}
        self.wrapped: dict[weakref.ref[nn.Module], torch.device] = {}
        self.wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.direct_facts = FactsCache()
        self.draws_directly = False
        self.router: Router | None = None
        self.streams = False
        self.scheduler: Scheduler | None = None
        self._weights_on: dict[weakref.ref[nn.Module], torch.device] = {}
        self._one_on_each_device: dict[torch.device, weakref.ref[nn.Module]] = {}

    def add(
        self, module: nn.Module, layer: Layer | None = None, weights_on: torch.device | None = None
    ) -> None:
        self.modules[weakref.ref(module)] = layer
        if layer is not None and layer.streamed_by is not None:
            self.streams = True
        if layer is not None and weights_on is not None:
            self._weights_on[weakref.ref(module)] = weights_on
            self._one_on_each_device[weights_on] = weakref.ref(module)

    def forget_places(self) -> None:
        """The layers have been moved on purpose, and are about to be added again."""
        self._one_on_each_device, self.wrapped, self.direct_facts = {}, {}, FactsCache()

    def note_direct_draw(self) -> None:
        self.draws_directly = True

    def layers(self) -> list[tuple[nn.Module, Layer]]:
        return [
            (module, layer)
            for reference, layer in self.modules.items()
            if layer is not None and (module := reference()) is not None
        ]

    def streamer(self, module: nn.Module, parameters: ParameterStore) -> Streamer | None:
        """For one call of `module`, if the model streams."""
        if not self.streams:
            return None
        inside = set(module.modules())
        record = None if self.scheduler is None else self.scheduler.upload_recorder()
        return Streamer((pair for pair in self.layers() if pair[0] in inside), self.links, parameters, record)

    def is_in_place(self) -> bool:
        """False once `model.to(...)` or a `map_location` has undone the placement."""
        return all(
            (module := reference()) is None or device_of(module) == device
            for device, reference in self._one_on_each_device.items()
        )

    def moved_layer(self) -> str | None:
        """The name of one whose weights have changed device. `is_in_place` only looks at a few."""
        for module, layer in self.layers():
            if self._weights_on.get(weakref.ref(module)) not in (None, device_of(module)):
                return layer.name
        return None

    def _fields(self) -> dict[str, Any]:
        # The wrappers add their modules again, so a copy of one layer does not drag the whole model along.
        return {"links": self.links, "stage_devices": self.stage_devices, "recomputes": self.recomputes}

    def _load(self, fields: dict[str, Any]) -> None:
        Instrumentation.__init__(self, **fields)


def device_of(module: nn.Module) -> torch.device | None:
    return next((parameter.device for parameter in module.parameters()), None)
