"""One call of a pipeline: scout if need be, run the chunks by a schedule, and tidy up."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pipehelper import _torch, schedules
from pipehelper.runtime import randomness
from pipehelper.runtime.ambient import Ambient
from pipehelper.runtime.batch_norm import update_running_statistics
from pipehelper.runtime.chunk import Chunk
from pipehelper.runtime.clock import Clock
from pipehelper.runtime.gradients import Gradients, can_bypass_autograd
from pipehelper.runtime.itinerary import B, Course, F, W
from pipehelper.runtime.linear import WORTH_FUSING
from pipehelper.runtime.loans import Loans
from pipehelper.runtime.passage import Shared
from pipehelper.runtime.state import Snapshot
from pipehelper.runtime.survey import Survey, Watch, longest_path, path_for
from pipehelper.runtime.turns import Job, Outcome, Turnstile
from pipehelper.schedules import Schedule, Turn

if TYPE_CHECKING:
    from pipehelper.runtime.engine import Engine

_ALONE = Schedule((0,), 1, ((Turn(0, F, 0),),))


class Step:
    """`call(chunk, batch)` runs the model on a worker. It sets `chunk.roots` if a backward pass is to follow.

    Calls with equal `kind` are expected to take the same way through the model. `weighs` asks for what their
    losses' means are over.
    """

    def __init__(
        self,
        engine: Engine,
        batches: Sequence[Any],
        call: Callable[[Chunk, Any], Any],
        kind: Hashable,
        weighs: bool,
    ) -> None:
        self.engine, self.wiring, self.call, self.weighs = engine, engine.wiring, call, weighs
        self.ambient = Ambient(engine.plan.devices)
        self.retains_graph = False
        self.on_worker_done: Callable[[int], None] | None = None  # called in a last turn of each worker
        self._kind = kind, engine.model.training, self.ambient.grad
        known = engine.recall(self._kind)
        self.needs_scout = known is None
        self.survey = known or Survey(Snapshot(engine.model.named_modules()))
        self._watch: Watch | None = None

        self.seed = randomness.peek_seed()
        self._generator_states = [randomness.get_state(device) for device in self.wiring.generators]
        self._ready = {stream.device: stream.record_event() for stream in self.ambient.streams}
        self.gradients = Gradients(self.wiring.links)
        self._fused = self._weights_to_fuse(len(batches))
        casts = bool(self.ambient.autocast)
        self.shared = Shared(
            Loans(self.wiring.links, self._ready), self._fused, casts, casts or bool(self._fused)
        )
        self.pools_statistics = len(batches) > 1
        workers = [stage.worker for stage in engine.plan.stages]
        self.course = Course(
            self._turnstile(_ALONE, 1), workers, self.wiring.stage_devices, None, self.ambient.grad
        )
        if (
            engine.wants_readings(self._kind, weighs and self.ambient.grad and len(batches) > 1)
            or _torch.is_profiling()
        ):
            course = self.course
            self.course.clock = Clock(engine.plan.devices, lambda errand: course.turnstile.ask_caller(errand))
        self.chunks = [Chunk(self, index, batch) for index, batch in enumerate(batches)]

    @property
    def may_draw(self) -> bool:
        """False only if every stretch of the model is known to draw no random numbers."""
        draws = self.survey.draws
        return (
            bool(self.engine.plan.recomputed)
            or any(draws.values())
            or len(draws) <= 2 * len(self.wiring.gates)
        )

    def ready_for(self, given: Tensor, local: Tensor) -> torch.Event | None:
        """What the copy of an input has to wait for: no more than the start of the step, if it is untouched."""
        return None if local.requires_grad else self._ready.get(given.device)

    def scout(self, chunk: Chunk) -> None:
        """Run `chunk`'s forward alone, and learn from it."""
        layers = [gate.module for gate in self.wiring.gates if gate.stages]
        chunk.passage.watch = watch = Watch(self.engine.model, layers)
        self._execute({Turn(0, F, 0): chunk.scout}, ())
        self.survey.path = path_for(chunk.itinerary.visits, len(self.course.workers))
        if watch.changed:  # perhaps only something that is built on first use: the next chunks will tell
            self._watch = Watch(self.engine.model, layers)
        self.survey.state = Snapshot(self.engine.model.named_modules())

    def run(self, chunks: Sequence[Chunk], *, forward: bool = True, backward: bool) -> None:
        """Run the forwards that remain of `chunks`, or their backwards, or both in one schedule."""
        course, survey = self.course, self.survey
        serial = self._is_serial()
        schedule = self._schedule(len(chunks), forward, backward, serial)
        seats = 1 if serial else len(survey.path) + 2 * len(schedule.orders)
        turns = [turn for order in schedule.orders for turn in order]
        course.path, course.has_backward_turns = survey.path, backward
        course.splits = {(turn.stage, turn.chunk) for turn in turns if turn.kind is W}
        self.shared.replays = survey.contends_for_generators

        jobs: dict[Turn, Job] = {
            turn: partial(chunks[turn.chunk].pay, turn) for turn in turns if turn.kind is W
        }
        over: list[Turn] = []
        for number, chunk in enumerate(chunks):
            itinerary = chunk.itinerary
            if not chunk.has_run:
                itinerary.chunk, chunk.passage.watch = number, self._watch
                jobs[Turn(0, F, number)] = chunk.forward
                continue
            itinerary.adopt_path(number)
            for position in range(len(survey.path)):
                if forward:
                    over.append(Turn(position, F, number))
                if position not in itinerary.stops:
                    over += itinerary.skipped(position, position + 1, forward=False)
            if backward:
                jobs[itinerary.backward_turn(-1)] = chunk.backward
        if backward and self.on_worker_done is not None:
            schedule = self._with_last_turns(schedule, jobs, self.on_worker_done)

        course.turnstile = self._turnstile(schedule, seats)
        try:
            if backward:
                self.gradients.adopt(
                    (weight, home) for weight, home in self._fused.items() if home is not None
                )
            self._execute(jobs, over)
        finally:
            self.shared.loans.clear()
            self.gradients.settle()
            self.wiring.links.fence()
        if forward:
            self._conclude(chunks)
        if course.clock is not None:
            readings, course.clock.readings = course.clock.readings, []
            self.engine.take_readings(self._kind if len(chunks) > 1 and not serial else None, readings)
        if survey.replays:  # checkpoints on several threads restore each other's states
            self._restore_generators()
        if forward and any(
            chunk.passage.dice is not None and chunk.passage.dice.drew for chunk in self.chunks
        ):
            randomness.spend_seed()

    def send_gradients_upstream(self) -> None:
        """Carry on into whatever computed the batch, once for all chunks."""
        pairs = [
            (given, local.grad) for c in self.chunks for given, local in c.inputs if local.grad is not None
        ]
        if pairs:
            torch.autograd.backward(*zip(*pairs, strict=True))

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

    def _execute(self, jobs: dict[Turn, Job], over: Sequence[Turn]) -> None:
        try:
            self.course.turnstile.run(jobs, over, self.engine.timeout)
        finally:
            self.ambient.leave()

    def _turnstile(self, schedule: Schedule, seats: int) -> Turnstile:
        return Turnstile(schedule, self.engine.crew, seats, self.engine.worker_names, self._running)

    def _running(self) -> list[str]:
        return [chunk.whereabouts() for chunk in self.chunks if chunk.is_running]

    def _schedule(self, chunks: int, forward: bool, backward: bool, serial: bool) -> Schedule:
        placement = tuple(self.course.workers[stage] for stage in self.survey.path)
        if serial:
            kinds = [F] * forward + [B] * backward
            orders = schedules.build("sequential", placement, chunks).orders
            return Schedule(
                placement, chunks, tuple(tuple(t for t in order if t.kind in kinds) for order in orders)
            )
        if forward and backward:
            return self.engine.training_schedule(self._kind, placement, chunks)
        return (schedules.forward_only if forward else schedules.backward_only)(placement, chunks)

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

    def _weights_to_fuse(self, chunks: int) -> dict[Tensor, int | None]:
        if not self.ambient.grad or chunks == 1:
            return {}
        least = 0 if self.engine.plan.schedule in ("zb-h1", "zb-v", "v-half") else WORTH_FUSING
        return {
            weight: home
            for weight, home in self.wiring.linear_weights().items()
            if weight.numel() >= least
            and can_bypass_autograd(weight)
            and weight.is_floating_point()
            and weight.is_contiguous()
        }

    def _conclude(self, chunks: Sequence[Chunk]) -> None:
        """Learn from a step whose forwards have all run."""
        survey, several = self.survey, len(chunks) > 1
        if several and not survey.stateful and self.engine.plan.schedule != "sequential":
            changed = survey.state.changes() if self._watch is None else list(self._watch.changed)
            if changed:
                overlapped, survey.stateful = not self._is_serial(), True
                self.engine.remember(self._kind, survey)  # first, since warnings may be errors
                self.engine.warn_of_state(changed, overlapped)
        update_running_statistics(chunk.passage.moments or () for chunk in chunks)

        strays = [c.itinerary.visits for c in chunks if len(c.itinerary.visits) > len(survey.path)]
        if strays:
            survey.path = tuple(max(strays, key=len)[: longest_path(len(self.course.workers))])
        undecided = self._watch is not None and not several
        if survey.stateful or not (undecided or (not survey.replays and self._generators_moved())):
            self.engine.remember(self._kind, survey)
        else:
            self.engine.forget(self._kind)
        if several:
            self.engine.warn_of_coupled_rows(survey)

    def _is_serial(self) -> bool:
        return self.survey.stateful or self._watch is not None or self.engine.plan.schedule == "sequential"

    def _generators_moved(self) -> bool:
        """Whether a stretch drew numbers that it did not draw for the scout."""
        states = map(randomness.get_state, self.wiring.generators)
        return not all(map(torch.equal, self._generator_states, states))

    def _restore_generators(self) -> None:
        if randomness.replayed_seed() is not None:
            for device, state in zip(self.wiring.generators, self._generator_states, strict=True):
                randomness.set_state(device, state)
