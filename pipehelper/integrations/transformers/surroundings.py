"""What a loss depends on, beside its batch, the weights and the trainer's attributes."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from pipehelper import _torch
from pipehelper.check.verdicts import settings_of
from pipehelper.integrations.transformers.pending import unwatched
from pipehelper.pipeline import Pipeline
from pipehelper.runtime.state.snapshot import Snapshot


class Surroundings:
    """With `is_exact`, any change to the model counts, and otherwise only one of its switches."""

    def __init__(self, pipeline: Pipeline, is_exact: bool) -> None:
        self._model, self._kinds = pipeline.model, {device.type for device in pipeline.plan.devices}
        self._is_exact, self._version = is_exact, 0
        self._snapshot: Snapshot | None = None

    def read(self) -> Hashable:
        """Two readings are equal if a loss would be the same at both times."""
        casts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in self._kinds]
        with unwatched():
            model = self._read_exactly() if self._is_exact else settings_of(self._model, ())
            return model, *casts, _torch.function_mode_depth(), _torch.dispatch_mode_depth()

    def _read_exactly(self) -> int:
        if self._snapshot is None or not all(change.is_inert for change in self._snapshot.changes()):
            self._snapshot, self._version = Snapshot(self._model.named_modules()), self._version + 1
        return self._version
