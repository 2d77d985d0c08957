"""What one step takes from the survey of its kind of call, and what it adds to it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from pipehelper.batch.shapes import varying_dims
from pipehelper.runtime.state import Snapshot, Watch
from pipehelper.runtime.survey import Survey, longest_path, path_for

if TYPE_CHECKING:
    from pipehelper.runtime.engine import Engine


class Study:
    def __init__(self, engine: Engine, kind: Hashable, batches: Sequence[Any]) -> None:
        self._engine = engine
        self._ragged = varying_dims(batches)
        self._kind = kind, self._ragged  # a size kept on the model does no harm until it varies
        known = engine.recall(self._kind)
        self.needs_scout = known is None
        self.survey = known or Survey(Snapshot(()))
        self.watch: Watch | None = None

    @property
    def is_serial(self) -> bool:
        """Whether the chunks must run one at a time."""
        under_suspicion = self.watch is not None and not self.watch.overlapping
        return self.survey.stateful or under_suspicion or self._engine.plan.schedule == "sequential"

    def before_scout(self) -> Watch:
        self.watch = self._new_watch()
        return self.watch

    def after_scout(self, visits: Sequence[int]) -> None:
        engine, changed = self._engine, self.watch is not None and bool(self.watch.changed)
        self.survey.path = path_for(visits, len(engine.plan.stages))
        self.survey.state = Snapshot(engine.model.named_modules())
        engine.notices.strays(engine.model, engine.wiring.devices)
        engine.sets_attributes = engine.sets_attributes or changed
        if changed or (self._ragged and engine.sets_attributes):
            self.watch = self._new_watch()  # perhaps only built on first use: the next chunks will tell
        else:
            self.watch = self._new_watch(overlapping=True) if self._ragged else None

    def conclude(self, visits: Sequence[Sequence[int]], missed_draws: bool) -> None:
        """Learn from a step whose forwards have all run. `visits` has the stages of each chunk."""
        engine, survey, several = self._engine, self.survey, len(visits) > 1
        survey.missed_draws = missed_draws
        if len(longest := max(visits, key=len)) > len(survey.path):
            survey.path = tuple(longest[: longest_path(len(engine.plan.stages))])
        changed: list[str] = []
        if several and not survey.stateful and engine.plan.schedule != "sequential":
            changed = survey.state.changes() if self.watch is None else list(self.watch.changed)
        overlapped, survey.stateful = not self.is_serial, survey.stateful or bool(changed)

        if survey.stateful or not (survey.scoring.undecided or (self.watch is not None and not several)):
            engine.remember(self._kind, survey)
        self.watch = None  # it holds the attributes' old values
        if changed:
            engine.notices.state(changed, overlapped)
        if several and survey.process_wide and engine.plan.schedule != "sequential":
            engine.notices.process_wide(survey.process_wide)
        if several:
            engine.notices.coupled_rows(survey)

    def discard(self) -> None:
        """The survey has proved wrong: have the next such call scout again."""
        self._engine.forget(self._kind)

    def _new_watch(self, overlapping: bool = False) -> Watch:
        layers = [
            gate.module for gate in self._engine.wiring.gates if gate.stages and gate.module is not None
        ]
        return Watch(self._engine.model, layers, overlapping)
