"""Which schedule a run gets, and who wants to know how long its turns took."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pipehelper import schedules
from pipehelper.batch.shapes import relative_sizes
from pipehelper.placement import Plan
from pipehelper.runtime.executor.timer import TurnTiming
from pipehelper.runtime.timing.profile import Profile
from pipehelper.runtime.timing.tuner import Tuner
from pipehelper.schedules import patterns
from pipehelper.schedules.schedule import B, F, Schedule, Turn
from pipehelper.schedules.traits import traits

_MOST_TUNERS = 16


class Scheduler:
    """A `placement` gives the worker of each position along a path. Each kind of call is tuned by itself."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self._is_tuned = plan, traits(plan.schedule).is_tuned
        self._tuners: dict[Hashable, Tuner] = {}
        self._profiles: tuple[Profile, ...] = ()
        self._profiles_lock = threading.Lock()

    def serial(
        self, placement: tuple[int, ...], chunks: int, forward: bool, backward: bool, is_sliced: bool
    ) -> Schedule:
        """One chunk at a time. Slices all go forward before any goes back."""
        whole = schedules.build("sequential", placement, chunks)
        if forward and backward and not is_sliced:
            return whole
        kinds = [F] * forward + [B] * backward
        orders = tuple(
            tuple(turn for kind in kinds for turn in order if turn.kind is kind) for order in whole.orders
        )
        return Schedule(placement, chunks, orders)

    def one_way(self, placement: tuple[int, ...], chunks: int, forward: bool) -> Schedule:
        """Only the forward passes, or only the backward passes."""
        return (schedules.forward_only if forward else schedules.backward_only)(placement, chunks)

    def training(self, kind: Hashable, placement: tuple[int, ...], batches: Sequence[Any]) -> Schedule:
        """Forward and backward passes together."""
        if not self._is_tuned:
            return schedules.build(self.plan.schedule, placement, len(batches))
        if kind not in self._tuners or self._tuners[kind].placement != placement:
            # The plan has left room by the size of each stage, and a device's two stages may differ in that.
            is_as_planned = placement == tuple(stage.worker for stage in self.plan.stages)
            activation = self.plan.costs.activation if is_as_planned else 1.0
            self._tuners[kind] = Tuner(placement, self.plan.in_flight, activation)
            if len(self._tuners) > _MOST_TUNERS:
                del self._tuners[next(iter(self._tuners))]
        return self._tuners[kind].schedule(relative_sizes(batches))

    def sliced(self, placement: tuple[int, ...], sequences: Sequence[int]) -> Schedule:
        """The same for slices. They are cut for equal work, so there is nothing to tune."""
        split = self._is_tuned or traits(self.plan.schedule).splits_backward
        return patterns.distribute(placement, sum(sequences), patterns.sliced(placement, sequences, split))

    def wants_timings(self, kind: Hashable, trains: bool) -> bool:
        tunes = trains and self._is_tuned
        return bool(self._profiles) or (
            tunes and (kind not in self._tuners or self._tuners[kind].is_measuring)
        )

    def take_timings(self, kind: Hashable | None, timings: Sequence[TurnTiming]) -> None:
        """Those of a run whose chunks did not overlap have no `kind`, as they say little about its order."""
        for profile in self._profiles:
            profile._add(timings)
        if kind in self._tuners and self._tuners[kind].is_measuring:
            self._tuners[kind].learn(timings)

    def upload_recorder(self) -> Callable[[TurnTiming], None] | None:
        """What takes the timings of uploads, while there is a profile."""

        def record(timing: TurnTiming) -> None:
            for profile in self._profiles:
                profile._add_upload(timing)

        return record if self._profiles else None

    @contextmanager
    def recording(self) -> Iterator[Profile]:
        profile = Profile(self.plan.devices)
        with self._profiles_lock:
            self._profiles += (profile,)
        try:
            yield profile
        finally:
            with self._profiles_lock:
                self._profiles = tuple(other for other in self._profiles if other is not profile)
            profile._close()


class BreadthFirstScheduler(Scheduler):
    """For streamed weights: all chunks pass a stage before any goes on, so one upload serves them all."""

    def one_way(self, placement: tuple[int, ...], chunks: int, forward: bool) -> Schedule:
        turns = patterns.breadth_first(len(placement), chunks, F if forward else B)
        return patterns.distribute(placement, chunks, turns)

    def training(self, kind: Hashable, placement: tuple[int, ...], batches: Sequence[Any]) -> Schedule:
        """Each chunk turns back at once in the last stage, which therefore holds the logits of only one."""
        last, chunks = len(placement) - 1, len(batches)
        turns = [
            *patterns.breadth_first(last, chunks, F),
            *(Turn(last, each, chunk) for chunk in range(chunks) for each in (F, B)),
            *patterns.breadth_first(last, chunks, B),
        ]
        return patterns.distribute(placement, chunks, turns)

    def sliced(self, placement: tuple[int, ...], sequences: Sequence[int]) -> Schedule:
        turns = (
            turn for each in (F, B) for turn in patterns.breadth_first(len(placement), sum(sequences), each)
        )
        return patterns.distribute(placement, sum(sequences), turns)

    def wants_timings(self, kind: Hashable, trains: bool) -> bool:
        return bool(self._profiles)


def scheduler_for(plan: Plan) -> Scheduler:
    return (BreadthFirstScheduler if plan.streamed else Scheduler)(plan)
