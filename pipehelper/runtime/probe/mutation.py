"""Noticing that a model keeps per-call state on its modules, which overlapping chunks would share."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from pipehelper.runtime.context import LayerCall, LayerHook
from pipehelper.runtime.observations import Observations
from pipehelper.runtime.probe.snapshot import Snapshot


class MutationDetector:
    """The model's attributes as a run found them. Its chunks share it, and only read it.

    Where chunks overlap, buffers are left out, since a replay on another thread swaps them for a moment.
    """

    def __init__(self, model: nn.Module, layers: Iterable[nn.Module], overlapping: bool = False) -> None:
        self.overlapping = overlapping
        inside = {module for layer in layers for module in layer.modules()}
        self._all = Snapshot(model.named_modules(), buffers=not overlapping)
        outer = (item for item in model.named_modules() if item[1] not in inside)
        self._outer = Snapshot(outer, buffers=not overlapping)

    def changes(self, in_layers_too: bool) -> list[str]:
        return (self._all if in_layers_too else self._outer).changes()


class DetectMutations(LayerHook):
    """Looks before every layer, to catch an attribute that a chunk sets and later puts back."""

    def __init__(self, detector: MutationDetector, observations: Observations) -> None:
        self._detector: MutationDetector | None = detector
        self._changed = observations.changed

    def before_layer(self, call: LayerCall) -> None:
        if call.stage is not None and (cursor := call.context.cursor) is not None:
            # Layers need a look only when a turn ends, because no other chunk can run them until then.
            self._look(in_layers_too=call.stage != cursor.stage)

    def after_forward(self) -> None:
        self._look(in_layers_too=True)
        self._detector = None

    def _look(self, in_layers_too: bool) -> None:
        if self._detector is not None:
            self._changed.update(dict.fromkeys(self._detector.changes(in_layers_too)))
