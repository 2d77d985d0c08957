"""Gates: where the runtime meets a model's own forward."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from pipehelper import _torch
from pipehelper._warn import warn
from pipehelper.placement import is_measuring
from pipehelper.runtime.direct import call_directly
from pipehelper.runtime.forwards import Forward
from pipehelper.runtime.here import here

if TYPE_CHECKING:
    from pipehelper.runtime.wiring import Wiring

COMPILE_THE_LAYERS = (
    "A pipelined model cannot be compiled as a whole, because its chunks change device and wait between "
    "layers. Compile each layer instead: `for layer in layers: layer.compile()`."
)


class Door(Forward):
    """On the modules that hold the layers, so that they work when called without the pipeline."""

    def __init__(self, module: nn.Module, wiring: Wiring, device: torch.device) -> None:
        super().__init__(module)
        self.wiring, self.device = wiring, device
        self.weights_on = _device_of(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # not is_compiling(), which is true on all threads while one compiles
            return _call_uncompiled(self, args, kwargs)
        passage = here.passage
        if passage is None or passage.wiring is not self.wiring:
            return self._from_outside(args, kwargs)
        output = self.inner(*args, **kwargs)
        if passage.scout is not None:
            passage.scout.saw_output(output)
        return output

    def is_in_place(self) -> bool:
        """False once `model.to(...)` or a `map_location` has undone the placement."""
        return self.module is None or _device_of(self.module) == self.weights_on

    def _from_outside(self, args: Any, kwargs: Any) -> Any:
        if self.wiring.is_needed_directly and not is_measuring() and self.wiring.is_in_place():
            return call_directly(self, args, kwargs)
        return self.inner(*args, **kwargs)


class Gate(Door):
    """On each layer, and on each module outside them that has weights.

    `stages` has an entry for each place that a layer has in the lists. It is empty for an outer module, which
    runs in whichever turn calls it.
    """

    def __init__(
        self, module: nn.Module, wiring: Wiring, device: torch.device, name: str, stages: tuple[int, ...]
    ) -> None:
        super().__init__(module, wiring, device)
        self.name, self.stages = name, stages
        self.after = f"after {name}"
        self.opens: tuple[str, int] | None = None  # called next after that layer, it begins this stage
        self.recomputed = False
        self.compiled = _torch.is_compiled(self.replaced)
        # Learnt from its calls; None until then.
        self.needs_glue: bool | None = True if len(set(stages)) > 1 else None
        self.loses_inputs: bool | None = None
        self.has_uncast_weights = False
        wiring.enlist(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # the gate is in front of the compiled code too: see `stay_in_front`
            return self.inner(*args, **kwargs)
        passage = here.passage
        if passage is None or passage.wiring is not self.wiring:
            return self._from_outside(args, kwargs)
        return passage.through(self, args, kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.wiring.enlist(self)

    def stay_in_front(self) -> None:
        """If compiling the module has wrapped this gate, put a twin in front of the compiled code."""
        attributes = vars(self.module)
        slot = "forward" if attributes.get(_torch.COMPILED_CALL) is None else _torch.COMPILED_CALL
        outermost = attributes.get(slot)
        if not isinstance(outermost, Gate) and _torch.is_compiled(outermost):
            attributes[slot] = twin = object.__new__(Gate)
            vars(twin).update(vars(self), replaced=outermost, compiled=True)


@_torch.uncompiled
def _call_uncompiled(door: Door, args: Any, kwargs: Any) -> Any:
    warn(f"{COMPILE_THE_LAYERS} It runs uncompiled for now.")
    return door(*args, **kwargs)


def _device_of(module: nn.Module) -> torch.device | None:
    return next((parameter.device for parameter in module.parameters()), None)
