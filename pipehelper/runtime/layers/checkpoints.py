"""Layers inside the model's own checkpoints, which call them again during the backward pass.

Such a replay must have the device, the seed and the state of the call that it repeats. It finds the hooks,
weights and modes that are there at the time, as it would without a pipeline, since it also repeats code that
we never see, such as the layer's own hooks. Libraries provide for that: peft registers its hooks again.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

import torch

from pipehelper import _torch
from pipehelper.runtime.config import Layer
from pipehelper.runtime.context import LayerCall, LayerHook, Proceed
from pipehelper.runtime.layers import generators
from pipehelper.runtime.layers.replay_log import ReplayLog
from pipehelper.runtime.layers.replay_state import ReplayState


class _Record(NamedTuple):
    """A call that lay inside a checkpoint."""

    layer: Layer
    device: torch.device
    seed: int | None
    state: ReplayState


class OwnCheckpoints(LayerHook):
    """`skipped` is for `ReplayState`.

    `always_seeds` is for direct calls of a model that draws. Their backward pass holds no generator.
    """

    only_in_checkpoints = True

    def __init__(self, skipped: Container[int] = (), always_seeds: bool = False) -> None:
        self._skipped, self._always_seeds = skipped, always_seeds
        self._log: ReplayLog[_Record] = ReplayLog()
        self._records: dict[Layer, list[_Record]] = {}
        self._replaying: _Record | None = None

    def before_layer(self, call: LayerCall) -> None:
        if not call.is_replay:
            return
        checkpoints = _torch.checkpoints()
        record = self._log.next(checkpoints)
        if record is None or record.layer is not call.layer:
            record = self._guess(call.layer)
        self._replaying = record
        if record is not None:
            self._log.record(checkpoints, record)  # a checkpoint inside the replayed one is replayed in turn
            call.device, call.seed = record.device, record.seed
        elif not call.context.config.takes_turns:  # a direct call's records ended with its forward pass
            call.seed = generators.restored_seed()

    def run_layer(self, proceed: Proceed, call: LayerCall) -> Any:
        if call.is_replay:
            return self._replay(proceed, call)
        state = ReplayState(call.module, self._skipped, with_code=False)
        record = _Record(call.layer, call.device, call.seed, state)
        self._log.record(_torch.checkpoints(), record)
        self._records.setdefault(call.layer, []).append(record)
        output = proceed(call)
        state.after_call()
        return output

    def _replay(self, proceed: Proceed, call: LayerCall) -> Any:
        # Without a record, the present state is restored afterwards, so that the replay leaves no trace.
        record = self._replaying
        state = ReplayState(call.module, with_code=False) if record is None else record.state
        with state.rewound():
            output = proceed(call)
        if call.seed is not None:
            # The code after the layer may draw too. The checkpoint restores the generators when it is done.
            for device in generators.generators_of(call.context.config.devices):
                if self._always_seeds or generators.is_held(device):
                    generators.set_seed(device, generators.next_seed(call.seed))
        return output

    def _guess(self, layer: Layer) -> _Record | None:
        """For another kind of checkpoint: the call that the restored seed points to, or else the latest."""
        records, seed = self._records.get(layer, []), generators.restored_seed()
        return max(reversed(records), key=lambda record: record.seed == seed, default=None)
