"""The order of turns in which chunks disturb each other most, for a trial that must not depend on timing."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from pipehelper.runtime.timing.scheduler import Scheduler
from pipehelper.schedules.patterns import breadth_first
from pipehelper.schedules.schedule import B, F, Schedule


class LockstepScheduler(Scheduler):
    """All chunks finish a stage before any begins the next. As one worker has every turn, none can race."""

    def training(self, kind: Hashable, placement: tuple[int, ...], batches: Sequence[Any]) -> Schedule:
        return _lockstep(len(placement), len(batches), forward=True, backward=True)

    def sliced(self, placement: tuple[int, ...], sequences: Sequence[int]) -> Schedule:
        return _lockstep(len(placement), sum(sequences), forward=True, backward=True)

    def one_way(self, placement: tuple[int, ...], chunks: int, forward: bool) -> Schedule:
        return _lockstep(len(placement), chunks, forward, not forward)

    def wants_timings(self, kind: Hashable, trains: bool) -> bool:
        return False


def _lockstep(stages: int, chunks: int, forward: bool, backward: bool) -> Schedule:
    kinds = [F] * forward + [B] * backward
    turns = tuple(turn for kind in kinds for turn in breadth_first(stages, chunks, kind))
    return Schedule((0,) * stages, chunks, (turns,))
