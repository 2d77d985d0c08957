"""One call of a pipeline: scout if need be, run the chunks by a schedule, and tidy up."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from pipehelper import _torch, schedules
from pipehelper.batch import Cut
from pipehelper.runtime import randomness
from pipehelper.runtime.ambient import Ambient
from pipehelper.runtime.batch_norm import update_running_statistics
from pipehelper.runtime.chunk import Chunk
from pipehelper.runtime.clock import Clock
from pipehelper.runtime.gradients import Gradients
from pipehelper.runtime.itinerary import Course
from pipehelper.runtime.linear import worth_fusing
from pipehelper.runtime.loans import Loans
from pipehelper.runtime.passage import Shared
from pipehelper.runtime.study import Study
from pipehelper.runtime.turns import Job, Outcome, Turnstile
from pipehelper.schedules.schedule import B, F, Schedule, Turn, W

if TYPE_CHECKING:
    from pipehelper.runtime.engine import Engine
    from pipehelper.runtime.wiring import Wiring

_ALONE = Schedule((0,), 1, ((Turn(0, F, 0),),))


class Step:
    """`call(chunk, batch)` runs the model on a worker, and sets `chunk.roots` if a backward pass follows.

    Calls of equal `kind` are expected to take the same way through the model. `weighs` says that the call
    returns a mean loss, so that it matters what the mean is over.
    """

    def __init__(
        self,
        engine: Engine,
        pieces: Cut,
        call: Callable[[Chunk, Any], Any],
        kind: Hashable,
        weighs: bool,
    ) -> None:
        self.engine, self.call, self.weighs = engine, call, weighs
        batches, self.rows = pieces.chunks, pieces.rows
        self.wiring: Wiring = engine.wiring
        self.retains_graph = False
        self.on_worker_done: Callable[[int], None] | None = None  # called in a last turn of each worker
        self.ambient = ambient = Ambient(engine.plan.devices)
        self.is_cut: bool = len(batches) > 1
        self._kind = kind, engine.model.training, ambient.grad
        self.study = Study(engine, self._kind, batches)
        self.survey = self.study.survey
        self.seed = randomness.peek_seed() + engine.replica
        self.ready = {stream.device: stream.record_event() for stream in ambient.streams}

        self.gradients = Gradients(self.wiring.links)
        fuses = ambient.grad and self.is_cut
        self._fused = worth_fusing(self.wiring.fusable_weights(), engine.plan.schedule) if fuses else {}
        casts, loans = bool(ambient.autocast), Loans(self.wiring.links, self.ready)
        self.shared: Shared = Shared(loans, self._fused, casts, casts or bool(self._fused))

        workers = [stage.worker for stage in engine.plan.stages]
        course = Course(self._turnstile(_ALONE, 1), workers, self.wiring.stage_devices, ambient.grad)
        self.course: Course = course
        if engine.wants_readings(self._kind, trains=weighs and fuses) or _torch.is_profiling():
            course.clock = Clock(engine.plan.devices, lambda errand: course.turnstile.ask_caller(errand))
        self.chunks = [Chunk(self, index, batch) for index, batch in enumerate(batches)]

    @property
    def replays(self) -> bool:
        """Whether the model has checkpoints of its own, which run parts of it again in the backward pass."""
        return self.ambient.grad and (self.survey.replays or self.shared.met_checkpoint)

    @property
    def may_draw(self) -> bool:
        """False only if every stretch of the model is known to draw no random numbers."""
        draws = self.survey.draws
        stretches = 1 + 2 * len(self.wiring.gates)  # the start, and each gate with what follows it
        unseen = len(draws) < stretches or self.survey.missed_draws
        return unseen or bool(self.engine.plan.recomputed) or any(draws.values())

    @property
    def contends_for_generators(self) -> bool:
        """A checkpoint sets the generators without asking, so chunks that use them must not run beside it."""
        return self.replays and (bool(self.engine.plan.recomputed) or any(self.survey.draws.values()))

    @property
    def watches_loss(self) -> bool:
        """Whether the loss may score other targets than it did for the scout."""
        scoring = self.survey.scoring
        return scoring.opaque or (self.weighs and bool(scoring.ignored - {-100}))

    def may_defer(self, stage: int) -> bool:
        """Deferring keeps the activations that recomputing was meant to drop, so it must be asked for."""
        plan = self.engine.plan
        saves_memory = self.replays or not plan.recomputed.isdisjoint(plan.stages[stage].layers)
        return plan.schedule != "auto" or not saves_memory

    def scout(self, chunk: Chunk) -> None:
        """Run `chunk`'s forward alone, and learn from it."""
        chunk.passage.watch = self.study.before_scout()
        self._execute({Turn(0, F, 0): chunk.scout}, ())
        self.study.after_scout(chunk.itinerary.visits)

    def run(self, chunks: Sequence[Chunk], *, forward: bool = True, backward: bool) -> None:
        """Run the forwards that remain of `chunks`, or their backwards, or both in one schedule."""
        course, serial = self.course, self.study.is_serial
        schedule = self._schedule(chunks, forward, backward, serial)
        jobs, over = self._jobs(schedule, chunks, forward, backward)
        if backward and self.on_worker_done is not None:
            schedule = self._with_last_turns(schedule, jobs, self.on_worker_done)
        course.turnstile = self._turnstile(
            schedule, 1 if serial else len(schedule.placement) + 2 * len(schedule.orders)
        )

        generators = randomness.States(self.wiring.generators)
        # A replay leaves the seeds of a chunk that was being watched, which must not pass for draws.
        watched = self.study.needs_scout or self.survey.missed_draws
        try:
            if backward:
                self.gradients.adopt((w, home) for w, home in self._fused.items() if home is not None)
            self._execute(jobs, over)
        finally:
            self.shared.loans.clear()
            self.gradients.settle()
            self.wiring.links.fence()
            if not self.engine.crew.is_stuck:  # or it might hold a generator for ever
                missed_draws = generators.have_moved() and not (watched and backward and self.replays)
                if backward and self.replays:  # checkpoints on several threads restore each other's states
                    generators.restore()

        if course.clock is not None:
            readings, course.clock.readings = course.clock.readings, []
            self.engine.take_readings(self._kind if self.is_cut and not serial else None, readings)
        if forward:
            self._conclude(chunks, missed_draws)

    def send_gradients_upstream(self) -> None:
        """Carry on into whatever computed the batch, once for all chunks."""
        inputs = [pair for chunk in self.chunks for pair in chunk.inputs]
        if pairs := [(given, local.grad) for given, local in inputs if local.grad is not None]:
            with self.engine.between_steps():  # the batch may have come from this very pipeline
                torch.autograd.backward([given for given, _ in pairs], [gradient for _, gradient in pairs])

    def close(self) -> None:
        """Free all that the step holds. Its parts refer to each other, so it would wait for the collector."""
        for chunk in self.chunks:
            chunk.close()
        self.chunks, self.on_worker_done, self.course.clock = [], None, None
        self.shared.loans.clear()
        self.course.turnstile.forget_jobs()

    @contextmanager
    def closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            traceback.clear_frames(error.__traceback__)  # they hold activations, and a retry needs the room
            raise

    def _schedule(self, chunks: Sequence[Chunk], forward: bool, backward: bool, serial: bool) -> Schedule:
        placement = tuple(self.course.workers[stage] for stage in self.survey.path)
        count = len(chunks)
        if serial:
            kinds, whole = [F] * forward + [B] * backward, schedules.build("sequential", placement, count)
            orders = tuple(tuple(turn for turn in order if turn.kind in kinds) for order in whole.orders)
            return Schedule(placement, count, orders)
        if forward and backward:
            return self.engine.training_schedule(self._kind, placement, [chunk.batch for chunk in chunks])
        return (schedules.forward_only if forward else schedules.backward_only)(placement, count)

    def _jobs(
        self, schedule: Schedule, chunks: Sequence[Chunk], forward: bool, backward: bool
    ) -> tuple[dict[Turn, Job], list[Turn]]:
        """The jobs that can be named ahead, by first turn, and the turns that nobody will take."""
        course, path = self.course, self.survey.path
        deferred = [turn for order in schedule.orders for turn in order if turn.kind is W]
        course.path, course.has_backward_turns = path, backward
        course.splits = {(turn.stage, turn.chunk) for turn in deferred}
        jobs: dict[Turn, Job] = {turn: partial(chunks[turn.chunk].pay, turn) for turn in deferred}
        over: list[Turn] = []
        for number, chunk in enumerate(chunks):
            itinerary = chunk.itinerary
            if not chunk.has_run:
                itinerary.chunk, chunk.passage.watch = number, self.study.watch
                jobs[Turn(0, F, number)] = chunk.forward
                continue
            itinerary.adopt_path(number)
            for position in range(len(path)):
                over += [Turn(position, F, number)] * forward
                if position not in itinerary.stops:
                    over += itinerary.skipped(position, position + 1, forward=False)
            if backward:
                jobs[itinerary.backward_turn(-1)] = chunk.backward
        return jobs, over

    def _with_last_turns(
        self, schedule: Schedule, jobs: dict[Turn, Job], done: Callable[[int], None]
    ) -> Schedule:
        def finish(turn: Turn, worker: int) -> Outcome:
            self.ambient.settle_in()
            done(worker)
            return Outcome([turn])

        orders = list(schedule.orders)
        for worker in set(schedule.placement):
            turn = Turn(schedule.placement.index(worker), W, schedule.chunks)
            orders[worker] += (turn,)
            jobs[turn] = partial(finish, turn, worker)
        return Schedule(schedule.placement, schedule.chunks, tuple(orders))

    def _turnstile(self, schedule: Schedule, seats: int) -> Turnstile:
        return Turnstile(schedule, self.engine.crew, seats, self.engine.worker_names, self._running)

    def _running(self) -> list[str]:
        return [chunk.whereabouts() for chunk in self.chunks if chunk.is_running]

    def _execute(self, jobs: dict[Turn, Job], over: Sequence[Turn]) -> None:
        try:
            self.course.turnstile.run(jobs, over, self.engine.timeout)
        finally:
            self.ambient.leave()

    def _conclude(self, chunks: Sequence[Chunk], missed_draws: bool) -> None:
        if missed_draws or any(chunk.passage.dice and chunk.passage.dice.drew for chunk in self.chunks):
            randomness.spend_seed()
        self.survey.replays = self.replays
        try:
            self.study.conclude([chunk.itinerary.visits for chunk in chunks], missed_draws)
        finally:
            update_running_statistics(chunk.passage.moments or () for chunk in chunks)
