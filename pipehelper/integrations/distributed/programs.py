"""The programs of one rank: each is traced once, and kept for as long as it holds."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pipehelper._warn import warn
from pipehelper.batch.tree import SCALARS, named_leaves
from pipehelper.calls.training import ComputeLoss
from pipehelper.integrations.distributed.capture import capture
from pipehelper.integrations.distributed.program import Program
from pipehelper.placement import Plan
from pipehelper.runtime.state.snapshot import Snapshot

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_MOST = 16


class Programs:
    def __init__(
        self,
        model: nn.Module,
        compute_loss: ComputeLoss,
        plan: Plan,
        group: ProcessGroup,
        device: torch.device,
    ) -> None:
        self._model, self._compute_loss, self._plan = model, compute_loss, plan
        self._group, self._device = group, device
        self._programs: dict[Hashable, Program] = {}
        self._traces = 0
        self.accept_changes()

    def accept_changes(self) -> None:
        """Take the model's present attributes for those that the programs were traced with."""
        self._state = Snapshot(self._model.named_modules())

    def for_chunks(self, chunks: Sequence[Any]) -> list[Program]:
        if changed := [change.name for change in self._state.changes_between_calls()]:
            if not all(name.rpartition(".")[2] == "training" for name in changed):
                self._programs.clear()  # they have the old attributes built in
            self.accept_changes()
        mode = (
            tuple(module.training for module in self._model.modules()),
            tuple((parameter.requires_grad, parameter.dtype) for parameter in self._model.parameters()),
            torch.is_autocast_enabled(self._device.type) and torch.get_autocast_dtype(self._device.type),
            torch.is_grad_enabled(),
        )
        forms = list(map(_form, chunks))
        examples = dict(zip(forms, chunks, strict=True))
        programs = {form: self._program((mode, form), chunk) for form, chunk in examples.items()}
        return [programs[form] for form in forms]

    def _program(self, key: Hashable, chunk: Any) -> Program:
        if (program := self._programs.pop(key, None)) is None:
            traced = capture(self._model, chunk, self._compute_loss, self._device)
            program = Program(traced, self._plan, self._group, self._device)
            self._traces += 1
            if self._traces == _MOST:
                warn(
                    f"The model has been traced {self._traces} times: once for each new shape, plain value "
                    "in the batch, or attribute of the model. Pad batches to a few lengths, and pass values "
                    "that change as tensors."
                )
        self._programs[key] = program  # inserted last, so that it is evicted last
        if len(self._programs) > _MOST:
            del self._programs[next(iter(self._programs))]
        return program


def _form(chunk: Any) -> Hashable:
    """All that a trace may depend on. An object that is no plain value is known by its identity."""
    first: dict[int, int] = {}
    return tuple(
        (path, leaf.shape, leaf.dtype, first.setdefault(id(leaf), len(first)))
        if isinstance(leaf, Tensor)
        else (path, repr(leaf), type(leaf) in SCALARS or id(leaf))
        for path, leaf in named_leaves(chunk)
    )
