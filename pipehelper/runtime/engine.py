"""What outlives a step: the threads, and all that was learnt about the model."""

from __future__ import annotations

import contextvars
import os
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from pipehelper import schedules
from pipehelper.batch.shapes import relative_sizes
from pipehelper.placement import Plan
from pipehelper.runtime.clock import Reading
from pipehelper.runtime.links import Links, at_home
from pipehelper.runtime.notices import Notices
from pipehelper.runtime.passage import others_put_down
from pipehelper.runtime.state import Snapshot
from pipehelper.runtime.survey import Survey
from pipehelper.runtime.tuner import Tuner
from pipehelper.runtime.wiring import Wiring
from pipehelper.runtime.workers import Crew
from pipehelper.schedules import Schedule

_MOST_SURVEYS = 16

# Workers inherit the caller's context, so this holds every engine whose step the present code is part of.
_stepping: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar("stepping", default=frozenset())
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Engine:
    def __init__(self, model: nn.Module, plan: Plan, links: Links, timeout: float | None) -> None:
        modules = set(model.modules())
        for other in list(_engines):
            if other.model in modules or model in set(other.model.modules()):
                other.close("A newer Pipeline has taken over this one's model. Use the newer one.")
        self.model: nn.Module = model
        self.plan: Plan = plan
        self.timeout = timeout
        self.wiring: Wiring = Wiring(model, plan, links)
        self.crew = Crew()
        self.replica: int = 0  # so that replicas with one seed draw different numbers
        self.worker_names = [f"worker {index} ({device})" for index, device in enumerate(plan.devices)]
        self.recordings: list[list[Reading]] = []
        self.sets_attributes = False  # some scout has seen the model do so, if only once
        self.notices = Notices(model)
        self._surveys: dict[Hashable, Survey] = {}
        self._tuners: dict[Hashable, Tuner] = {}
        self._closed: str | None = None
        self._lock, self._process = threading.RLock(), os.getpid()
        weakref.finalize(self, self.crew.close)  # also runs at exit
        _engines.add(self)

    @contextmanager
    def claimed(self, even_if_closed: bool = False) -> Iterator[None]:
        """Calls from several threads take turns."""
        if id(self) in _stepping.get():
            raise RuntimeError(
                "The pipeline was called from inside its own step, and would wait for itself. In "
                "compute_loss, call the model that you are given: model(...), not pipe(...)."
            )
        if self._process != os.getpid():
            self._lock, self._process = threading.RLock(), os.getpid()
        with others_put_down(), self._lock, at_home(self.plan.devices):
            if self._closed and not even_if_closed:
                raise RuntimeError(self._closed)
            if not self.wiring.is_in_place():
                raise RuntimeError(
                    "Weights were moved to other devices after the Pipeline placed them, as .to(), .cuda(), "
                    "tying them and load_state_dict(assign=True) do. Do that first, or build a new Pipeline."
                )
            self.crew.muster()
            self.wiring.notice_compiled_layers()
            token = _stepping.set(_stepping.get() | {id(self)})
            try:
                yield
            finally:
                _stepping.reset(token)
                if self._closed:
                    self.crew.close()

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """While claimed, with the workers idle: let this thread, and no other, begin another step."""
        token = _stepping.set(_stepping.get() - {id(self)})
        try:
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            _stepping.reset(token)

    def close(self, reason: str) -> None:
        if id(self) in _stepping.get():
            raise RuntimeError("A pipeline cannot be closed from inside its own step. Close it afterwards.")
        with self._lock:
            self._closed = reason
            self._surveys.clear()
            self.crew.close()

    # Surveys

    def recall(self, kind: Hashable) -> Survey | None:
        """The survey of such calls, unless an attribute has been set since."""
        if (survey := self._surveys.get(kind)) is None:
            return None
        survey.state.accept_writes()
        if not survey.state.changes():
            return survey
        self._surveys.pop(kind).state = Snapshot(())  # an output that is still about may refer to it
        return None

    def forget(self, kind: Hashable) -> None:
        self._surveys.pop(kind, None)

    def forget_surveys(self) -> None:
        self._surveys = {kind: survey for kind, survey in self._surveys.items() if survey.stateful}

    def remember(self, kind: Hashable, survey: Survey) -> None:
        if survey.stateful:
            survey.state = Snapshot(())  # it would keep a chunk's tensors alive
        self._surveys.pop(kind, None)  # so that it counts as the newest
        self._surveys[kind] = survey
        for table in (self._surveys, self._tuners):
            while len(table) > _MOST_SURVEYS:
                del table[next(iter(table))]

    # Schedules

    def training_schedule(
        self, kind: Hashable, placement: tuple[int, ...], batches: Sequence[Any]
    ) -> Schedule:
        if self.plan.schedule != "auto":
            return schedules.build(self.plan.schedule, placement, len(batches))
        if kind not in self._tuners or self._tuners[kind].placement != placement:
            self._tuners[kind] = Tuner(placement, self.plan.in_flight)
        return self._tuners[kind].schedule(relative_sizes(batches))

    def wants_readings(self, kind: Hashable, trains: bool) -> bool:
        tunes = trains and self.plan.schedule == "auto"
        return bool(self.recordings) or (
            tunes and (kind not in self._tuners or self._tuners[kind].is_measuring)
        )

    def take_readings(self, kind: Hashable | None, readings: Sequence[Reading]) -> None:
        for recording in self.recordings:
            recording += readings
        if kind in self._tuners and self._tuners[kind].is_measuring:
            self._tuners[kind].learn(readings)
