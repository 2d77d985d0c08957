"""Looking at a model's attributes while a chunk is under way, to catch one that is set and later put back."""

from __future__ import annotations

from pipehelper.runtime.context import LayerCall, LayerHook
from pipehelper.runtime.observations import Observations
from pipehelper.runtime.state.snapshot import Snapshot


class LookBeforeLayers(LayerHook):
    """For a chunk that runs alone."""

    def __init__(self, snapshot: Snapshot, observations: Observations) -> None:
        self._snapshot: Snapshot | None = snapshot
        self._changed = observations.changed

    def before_layer(self, call: LayerCall) -> None:
        if call.stage is not None and (cursor := call.context.cursor) is not None:
            # Layers need a look only when a turn ends, because no other chunk can run them until then.
            self._look(in_layers_too=call.stage != cursor.stage)

    def after_forward(self) -> None:
        self._look(in_layers_too=True)
        self._snapshot = None

    def _look(self, in_layers_too: bool) -> None:
        if (snapshot := self._snapshot) is not None:
            changes = snapshot.changes() if in_layers_too else snapshot.changes_outside_layers()
            self._changed.update(dict.fromkeys(changes))


class LookBetweenTurns(LayerHook):
    """For chunks that overlap. It looks only where the end of the step would show nothing."""

    def __init__(self, snapshot: Snapshot, observations: Observations) -> None:
        self._snapshot, self._changed = snapshot, observations.changed
        self._stage: int | None = None

    def before_layer(self, call: LayerCall) -> None:
        if call.stage != self._stage and call.stage is not None:  # which holds for the first layer too
            self._stage = call.stage
            if found := self._snapshot.glance():
                self._changed.update(dict.fromkeys(found))
