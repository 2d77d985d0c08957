"""What outlives a step: the threads, the wrappers on the model, and all that was learnt about it."""

from __future__ import annotations

import contextvars
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

from pipehelper.placement import Plan, Spread, place, spread_of
from pipehelper.runtime import balance
from pipehelper.runtime.executor.threads import ThreadPool
from pipehelper.runtime.executor.wakeups import FREE_THREADED
from pipehelper.runtime.instrument.install import Installation
from pipehelper.runtime.interrupts import restoring_thread_state
from pipehelper.runtime.layers import generators
from pipehelper.runtime.layers.kernels import BatchShapes
from pipehelper.runtime.memory.links import Links, at_home
from pipehelper.runtime.probe.cache import FactsCache
from pipehelper.runtime.probe.warn_once import WarnOnce
from pipehelper.runtime.timing.scheduler import scheduler_for

T = TypeVar("T")

# Workers inherit the caller's context, so this holds every engine whose step the present code is part of.
_stepping: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar("stepping", default=frozenset())
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_engines_lock = threading.Lock()


class Engine:
    """`replica` is this pipeline's rank among its replicas, which draw different numbers from one seed.

    `may_recut` lets the first call end by moving layers to a better cut, where that is safe.
    """

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        links: Links,
        timeout: float | None,
        replica: int = 0,
        harmless_state: Sequence[str] = (),
        may_recut: bool = False,
    ) -> None:
        for engine in _engines_of(model):
            engine.close("A newer Pipeline has taken over this one's model. Use the newer one.")
        self.model, self.plan, self.links = model, plan, links
        self.timeout, self.replica, self.harmless_state = timeout, replica, harmless_state
        self.installation = Installation(model, plan, links)
        self.instrumentation = self.installation.instrumentation
        self.pool = ThreadPool()
        self.facts, self.shapes = FactsCache(), BatchShapes()
        self.scheduler = self.instrumentation.scheduler = scheduler_for(plan)
        self.warnings = WarnOnce(model)
        self._may_recut = may_recut
        self._spreads: weakref.WeakKeyDictionary[nn.Module, Spread] = weakref.WeakKeyDictionary()
        self._closed: str | None = None
        self._lock, self._process = threading.RLock(), os.getpid()
        weakref.finalize(self, self.pool.close)  # this also runs at exit
        with _engines_lock:
            _engines.add(self)

    @property
    def is_closed(self) -> bool:
        return self._closed is not None

    @property
    def is_stepping(self) -> bool:
        """Whether the present code is part of one of its calls."""
        return id(self) in _stepping.get()

    def exclusively(self, function: Callable[[], T], even_if_closed: bool = False) -> T:
        """Run one call of the pipeline. Calls from several threads take turns."""
        if self.is_stepping:
            raise RuntimeError(
                "The pipeline was called from inside its own step, and would wait for itself. In "
                "compute_loss, call the model that you are given: model(...), not pipe(...)."
            )
        if self._process != os.getpid():  # the thread that held the lock did not survive the fork
            self._lock, self._process = threading.RLock(), os.getpid()

        def run() -> T:
            with generators.released(), self._lock, at_home(self.plan.devices):
                self._check_ready(even_if_closed)
                may_recut, self._may_recut = self._may_recut and not _stepping.get(), False
                _stepping.set(_stepping.get() | {id(self)})
                try:
                    result = function()
                    self._review_balance(result, may_recut)
                    return result
                finally:
                    if self._closed:
                        self.pool.close()
                    elif FREE_THREADED:
                        self.pool.free_dropped()

        # In a context of its own, so that no interrupt can leave `_stepping` set for the caller.
        return contextvars.copy_context().run(restoring_thread_state, run, self.plan.devices)

    def spread(self, module: nn.Module | None = None) -> Spread:
        """How the model lies on the workers, or one of its modules."""
        module = self.model if module is None else module
        if module not in self._spreads:
            self._spreads[module] = spread_of(self.model, self.plan, module)
        return self._spreads[module]

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Within `exclusively`, with the workers idle: let this thread, and no other, begin another step."""
        token = _stepping.set(_stepping.get() - {id(self)})
        try:
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            _stepping.reset(token)

    def close(self, reason: str) -> None:
        if self.is_stepping:
            raise RuntimeError("A pipeline cannot be closed from inside its own step. Close it afterwards.")
        with self._lock:
            self._closed, self.facts = reason, FactsCache()
            self.pool.close()

    def _review_balance(self, result: object, may_recut: bool) -> None:
        """Once, after the first call whose chunks have overlapped."""
        workloads, plan = self.facts.workloads, self.plan
        if workloads.is_reviewed or not workloads.has_overlapped:
            return
        timings, workloads.timings, workloads.is_reviewed = workloads.timings, (), True
        if plan.streamed or len({stage.worker for stage in plan.stages}) == 1:
            return
        found = balance.review(self.model, plan, workloads.work, timings)
        better = found.better if may_recut and self._is_undisturbed() else None
        if not (better and balance.may_move(self.model, plan, better, result) and self._move_to(better)):
            balance.report(plan, found, self.warnings)

    def _is_undisturbed(self) -> bool:
        """Whether the call has left no graph, and no state on the model, and no other pipeline shares it."""
        work, own = self.facts.workloads.work, set(self.model.parameters())
        with _engines_lock:
            others = [engine for engine in _engines if engine is not self and not engine.is_closed]
        is_shared = any(not own.isdisjoint(engine.model.parameters()) for engine in others)
        return not (work is None or work.training or self.facts.writes_attributes or is_shared)

    def _move_to(self, plan: Plan) -> bool:
        try:
            with torch.inference_mode(False):  # or the weights could never be trained or loaded again
                place(self.model, plan, self.links.carry)
        except torch.OutOfMemoryError:
            return False  # `place` has put everything back
        self.installation.follow(self.model, plan)
        workloads, self.facts = self.facts.workloads, FactsCache()
        self.plan, self.facts.workloads = plan, workloads
        self._spreads.clear()
        return True

    def _check_ready(self, even_if_closed: bool) -> None:
        if self._closed and not even_if_closed:
            raise RuntimeError(self._closed)
        if not self.instrumentation.is_in_place():
            raise RuntimeError(
                "Weights were moved to other devices after the Pipeline placed them, as .to(), .cuda(), "
                "tying them, load_state_dict(assign=True) and another Pipeline on shared layers do. Do that "
                "first, or build a new Pipeline."
            )
        self.pool.check_idle()


def refuse_takeover_from_inside(model: nn.Module) -> None:
    """A new pipeline closes the model's old one, which cannot be done during that one's step."""
    if any(engine.is_stepping for engine in _engines_of(model)):
        raise RuntimeError("A Pipeline cannot be built from inside a step of its model. Build it afterwards.")


def open_engine_of(model: nn.Module) -> Engine | None:
    """That of the pipeline which runs `model`, a part of it or a holder of it."""
    return next((engine for engine in _engines_of(model) if not engine.is_closed), None)


def _engines_of(model: nn.Module) -> list[Engine]:
    """Those whose model is `model`, a part of it or a holder of it. Others may still share layers with it."""
    modules = set(model.modules())
    with _engines_lock:
        engines = list(_engines)
    return [engine for engine in engines if engine.model in modules or model in set(engine.model.modules())]
