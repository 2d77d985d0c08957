"""What a model does with a chunk, learnt by letting one chunk go through it alone.

The scouting chunk is no rehearsal: its result counts. Only its forward runs early, so a step with a scout
adds up its gradients in the same order as one without.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper.batch.tree import Path, named_leaves, tensors
from pipehelper.batch.weights import find_labels
from pipehelper.runtime.randomness import Draws
from pipehelper.runtime.state import Snapshot
from pipehelper.runtime.targets import Scoring, TargetTracer

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")  # their last argument is batch_first


@dataclass
class Survey:
    """Holds for one kind of call, until somebody changes an attribute of the model."""

    state: Snapshot
    path: tuple[int, ...] = (0,)  # the stages in the order visited; a model called twice has each twice
    draws: Draws = field(default_factory=dict)
    first_use: dict[Path, torch.device] = field(default_factory=dict)  # where to send each leaf of the batch
    scoring: Scoring = field(default_factory=Scoring)
    replays: bool = False  # the model has checkpoints of its own
    auxiliary_loss: str | None = None
    cuts_sequences: bool = False  # the dimension that was cut turned up as a sequence's length
    stateful: bool = False
    process_wide: str | None = None  # it uses this state of PyTorch's, which all threads share
    missed_draws: bool = False  # some chunk drew where the scout did not: the next step looks everywhere


class Scout:
    """Fills in a survey from the calls that its chunk makes."""

    def __init__(self, survey: Survey, chunk: Any, rows: int) -> None:
        self._survey, self._rows = survey, rows
        named = named_leaves(chunk)
        self._unused = {id(leaf): (path, leaf) for path, leaf in named if isinstance(leaf, Tensor)}
        self.targets = TargetTracer(named, find_labels(chunk))
        survey.scoring = self.targets.scoring

    def at_gate(self, arguments: Any, device: torch.device) -> None:
        self.before_call(tensors(arguments), device)

    def before_call(self, operands: Sequence[Tensor], device: torch.device) -> None:
        if (block := _torch.process_wide_block()) is not None:
            self._survey.process_wide, self._survey.stateful = block, True
        for operand in operands:
            if id(operand) in self._unused:
                self._survey.first_use[self._unused.pop(id(operand))[0]] = device

    def after_call(
        self, func: Callable[..., Any], args: Any, operands: Sequence[Tensor], result: Any
    ) -> None:
        self.targets.follow(func, operands, result)
        name = getattr(func, "__name__", "")
        is_sequence_first = name == "multi_head_attention_forward" or (
            name in _RECURRENT and args[-1] is False
        )
        if is_sequence_first and args[0].dim() == 3 and args[0].shape[0] == self._rows != args[0].shape[1]:
            self._survey.cuts_sequences = True

    def saw_output(self, output: Any) -> None:
        """Mixtures of experts report a load-balancing loss under this name."""
        if isinstance(output, Mapping):
            for name, value in output.items():
                if str(name).endswith("aux_loss") and isinstance(value, Tensor):
                    self._survey.auxiliary_loss = name


def path_for(visits: Sequence[int], stages: int) -> tuple[int, ...]:
    """The path to plan for. Stages that one chunk skipped, the next may well visit."""
    if all(map(int.__lt__, visits, visits[1:])):
        return tuple(range(stages))
    return tuple(visits[: longest_path(stages)])


def longest_path(stages: int) -> int:
    """A loop that calls the model more often than this goes on without turns."""
    return 8 * stages
