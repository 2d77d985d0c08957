"""One call of a pipeline: probe if need be, run the chunks by a schedule, and learn from what they saw."""

from __future__ import annotations

import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from pipehelper import _torch
from pipehelper.batch import Cut
from pipehelper.batch.shapes import varying_dims
from pipehelper.runtime.chunk import Call, Chunk, Seeds
from pipehelper.runtime.config import StepConfig
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.executor.cursor import Route
from pipehelper.runtime.executor.executor import Executor, Job
from pipehelper.runtime.executor.thread_state import ThreadState
from pipehelper.runtime.executor.timer import TurnTimer, TurnTiming
from pipehelper.runtime.executor.wakeups import FREE_THREADED
from pipehelper.runtime.jobs import first_jobs, seeds_after, with_last_turns
from pipehelper.runtime.layers import generators
from pipehelper.runtime.layers.batch_norm import update_running_statistics
from pipehelper.runtime.layers.checkpoint_rng import intercept_checkpoints
from pipehelper.runtime.layers.kernels import lock_autotuners, without_cudnn_attention
from pipehelper.runtime.layers.linear import worth_fusing
from pipehelper.runtime.layers.replay_state import ReplayState
from pipehelper.runtime.layers.rng import intercept_late_draws
from pipehelper.runtime.memory.clones import InputClones
from pipehelper.runtime.memory.gradients import Gradients, accumulated_by_worker
from pipehelper.runtime.memory.parameters import ParameterStore
from pipehelper.runtime.probe.draws import GeneratorWatch, MissedDraws, rng_policy
from pipehelper.runtime.probe.facts import ModelFacts
from pipehelper.runtime.probe.learner import Learner
from pipehelper.runtime.probe.uncut import note_call
from pipehelper.runtime.probe.workload import WorkMeter
from pipehelper.runtime.run_config import RunConfig
from pipehelper.runtime.state.subject import Shared, Subject
from pipehelper.schedules.patterns import last_slice_first
from pipehelper.schedules.schedule import F, Schedule, Turn, W

_PROBE_TURN = Turn(0, F, 0)


class Slices(NamedTuple):
    """Says that a step's chunks are slices, each of which attends to those before it in its sequence.

    Attributes:
        sequences: The number of slices in each. Forward passes go in order, and backward passes in reverse.
        recomputed: Layers to recompute besides the plan's.
    """

    sequences: Sequence[int] = ()
    recomputed: frozenset[str] = frozenset()


class Step:
    """Calls of equal `kind` are expected to take the same way through the model.

    `has_loss` says that `call` returns a mean loss, so that it matters what the mean is over.
    `home` is where the outputs will be taken. Without gradients, large ones set out as their chunk ends.
    With `loop`, the chunks are the user's own batches, and not the parts of one.
    The constructor, `probe` and `run` raise `CarriedState` for a call that must not be cut. No gradient has
    been added by then, and a step with a loss does not raise it from `run` in a process group.
    """

    def __init__(
        self,
        engine: Engine,
        pieces: Cut,
        call: Call,
        kind: Hashable,
        has_loss: bool,
        loop: Shared | None = None,
        slices: Slices | None = None,
        home: torch.device | None = None,
    ) -> None:
        self.engine, self._call, self._has_loss, self._is_loop = engine, call, has_loss, loop is not None
        self._sequences, recomputed = slices or Slices()
        plan, instrumentation = engine.plan, engine.instrumentation
        self._plan = plan = replace(plan, recomputed=plan.recomputed | recomputed) if recomputed else plan
        self._guess, self._rows = engine.facts.workloads.take_guess(), sum(pieces.rows)
        note_call(plan, engine.warnings, pieces, self._guess)
        self._any_compiled = engine.installation.refresh()
        self.chunks = [Chunk(i, batch, pieces.rows[i]) for i, batch in enumerate(pieces.chunks)]
        self.thread_state = state = ThreadState(plan.devices)
        self.gradients = Gradients(engine.links, len(plan.devices))

        self._kind = kind, engine.model.training, state.grad, recomputed
        layers, modules = instrumentation.layers(), instrumentation.modules
        if recomputed:
            layers = [(m, replace(layer, recomputed=layer.name in plan.recomputed)) for m, layer in layers]
            modules = modules | {weakref.ref(module): layer for module, layer in layers}
        self._layer_count = len(layers)
        subject = Subject(
            engine.model,
            layers,
            engine.harmless_state,
            pieces.rows,
            self._any_compiled,
            loop or Shared(call, {}),
        )
        self.learner = Learner(
            engine.facts, engine.warnings, plan, subject, self._kind, varying_dims(pieces.chunks), has_loss
        )
        self._seed = generators.peek_seed() + engine.replica
        self._ready = {stream.device: stream.record_event() for stream in state.streams}
        is_cut = len(self.chunks) > 1
        fuses = state.grad and is_cut
        self._fused = worth_fusing(engine.installation.fusable_weights(), plan.schedule) if fuses else {}
        self._config = StepConfig(
            modules,
            instrumentation.stage_devices,
            engine.links,
            ParameterStore(engine.links, self._ready),
            instrumentation.moves,
            takes_turns=True,
            is_cut=is_cut,
            casts=bool(state.autocast),
            fused=self._fused,
            shared=engine.installation.homes(only_shared=True),
            home=None if state.grad or home is None or home.type == "cpu" else home,
        )
        is_wanted = engine.scheduler.wants_timings(self._kind, trains=has_loss and fuses and not slices)
        is_wanted |= is_cut and instrumentation.moves and not engine.facts.workloads.is_reviewed
        self._is_timed = is_wanted or _torch.is_profiling()
        self._timings: list[TurnTiming] = []
        self._streamer = instrumentation.streamer(engine.model, self._config.parameters)
        self._clones = InputClones(parks=instrumentation.streams)
        self._experts: list[ReplayState] = []
        self._probe: Chunk | None = None
        # It is settled once, since a replay in a later backward pass must find the same kernels.
        self._avoids_cudnn = is_cut and instrumentation.moves and engine.shapes.vary(pieces.chunks)

    @property
    def facts(self) -> ModelFacts:
        return self.learner.facts

    @property
    def is_sliced(self) -> bool:
        return bool(self._sequences)

    def probe(self, chunk: Chunk) -> None:
        """Run `chunk`'s forward pass alone, and learn from it."""
        self._probe = chunk
        self.learner.before_probe()
        workloads, guess = self.engine.facts.workloads, self._guess
        counts = not workloads.is_reviewed and (self._config.is_cut or workloads.work is None)
        meter = WorkMeter() if counts or (guess is not None and workloads.is_untested(guess)) else None
        self.learner.giving_up_if_carried(partial(self._run_alone, chunk, meter))
        if meter is not None:
            workloads.work = meter.work(self.thread_state.grad)
            if guess is not None:
                workloads.test(guess, meter.layer_work * self._rows / chunk.rows)
        assert chunk.report is not None
        self.learner.after_probe(chunk.report, chunk.observations, chunk.rows)
        if (name := self.engine.instrumentation.moved_layer()) is not None:
            self.engine.warnings.moved_layer(name)

    def run(
        self,
        chunks: Sequence[Chunk],
        seeds: Seeds | None = None,
        *,
        forward: bool = True,
        retain_graph: bool = False,
        on_worker_done: Callable[[int], None] | None = None,
    ) -> None:
        """Run the forward passes that remain of `chunks`, and with `seeds` their backward passes too.

        `on_worker_done(worker)` is called in a last turn of each worker.
        """
        if forward:
            seeds = self._begin(chunks, seeds)
        engine, backward, serial = self.engine, seeds is not None, self.learner.is_serial
        schedule = self._schedule(chunks, forward, backward, serial)
        if self.is_sliced:
            schedule = last_slice_first(schedule, self._sequences)
        slots = 1 if serial else len(schedule.placement) + 2 * len(schedule.orders)
        last_jobs: dict[Turn, Job] = {}
        if on_worker_done is not None:
            schedule, last_jobs = with_last_turns(schedule, self.thread_state, on_worker_done)
        run = self._configure(schedule, slots, self.facts.path, backward, retain_graph)
        jobs, over = first_jobs(run, chunks, self._call, seeds, forward)

        was_watched = self._probe is not None or self.facts.missed_draws
        watch, missed = GeneratorWatch(run.rng, was_watched), MissedDraws()
        if forward and run.outlives_call and run.skipped:
            self._experts = [ReplayState(m) for m in engine.model.modules() if id(m) in run.skipped]
        try:
            if backward:
                self.gradients.adopt((w, home) for w, home in self._fused.items() if home is not None)
            homes = engine.installation.homes(only_shared=not self.facts.reentrant) if backward else {}
            with (
                nullcontext() if self._streamer is None else self._streamer.running(),
                accumulated_by_worker(homes),
                self.learner.watching() if forward else nullcontext(),
            ):
                self._execute(run, jobs | last_jobs, over)
        except Exception:
            self.learner.after_failure()
            raise
        finally:
            self._config.parameters.clear()
            flushed = self.gradients.flush_to_grad()
            if FREE_THREADED and not engine.pool.is_stuck:  # so that `zero_grad` frees them at once
                engine.pool.disown([parameter.grad for parameter in flushed])
            engine.links.fence()
            if not engine.pool.is_stuck:  # a stuck thread might hold a generator for ever
                missed = watch.finish([chunk.observations for chunk in chunks], backward)

        timings, self._timings = self._timings, []
        if self._is_timed:
            engine.scheduler.take_timings(self._kind if self._config.is_cut and not serial else None, timings)
        if forward:
            if self._config.is_cut and not serial:
                engine.facts.workloads.note_overlap([chunk.observations.visits for chunk in chunks], timings)
            self._conclude(chunks, missed)

    @contextmanager
    def experts_rewound(self) -> Iterator[None]:
        """For a later backward pass: put back what the layers' own records leave out."""
        with ExitStack() as stack:
            stack.enter_context(self.learner.watching())
            for state in self._experts:
                stack.enter_context(state.rewound())
            yield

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
        self.chunks, self._experts = [], []
        self.learner.close()
        if self._streamer is not None:
            self._streamer.close()
        self._config.parameters.clear()

    @contextmanager
    def closed_on_failure(self) -> Iterator[None]:
        """The block for all that the step runs."""
        try:
            with without_cudnn_attention() if self._avoids_cudnn else nullcontext():
                yield
        except BaseException as error:
            if any(chunk.observations.device_error for chunk in self.chunks):
                self.engine.facts.note_device_error()
            self.close()
            traceback.clear_frames(error.__traceback__)  # they hold activations, and a retry needs the room
            raise

    def _run_alone(self, chunk: Chunk, meter: WorkMeter | None = None) -> None:
        run = self._configure(Schedule((0,), 1, ((_PROBE_TURN,),)), slots=1, path=None, meter=meter)
        with self.learner.watching():
            self._execute(run, {_PROBE_TURN: partial(chunk.forward, run, 0, self._call, None)}, ())

    def _begin(self, chunks: Sequence[Chunk], seeds: Seeds | None) -> Seeds | None:
        """Give the chunks their views of the model's state. Returns the seeds to go on with."""
        learner, ordered = self.learner, sorted(chunks, key=lambda chunk: not chunk.has_started)
        learner.begin([(chunk.observations, chunk.rows) for chunk in ordered])
        alternates = seeds is not None and not self.is_sliced
        if (study := learner.study) is None or not study.needs_second_chunk(backward=alternates):
            return seeds
        # Only a second chunk shows whether the rows that the probe left are read, and no gradient exists yet.
        learner.giving_up_if_carried(partial(self._run_alone, ordered[1]))
        if seeds is None or not alternates:
            return seeds
        return partial(seeds_after, study.back_to_probe(), ordered[1], seeds)

    def _schedule(self, chunks: Sequence[Chunk], forward: bool, backward: bool, serial: bool) -> Schedule:
        stages, scheduler = self.engine.plan.stages, self.engine.scheduler
        placement = tuple(stages[stage].worker for stage in self.facts.path)
        if serial:
            return scheduler.serial(placement, len(chunks), forward, backward, self.is_sliced)
        if forward and backward and self.is_sliced:
            return scheduler.sliced(placement, self._sequences)
        if forward and backward:
            # State must see the chunks in a loop's order, and only chunks of unequal size are reordered.
            batches = [
                (chunks[0] if self.facts.harmless or self._is_loop else chunk).batch for chunk in chunks
            ]
            return scheduler.training(self._kind, placement, batches)
        return scheduler.one_way(placement, len(chunks), forward)

    def _configure(
        self,
        schedule: Schedule,
        slots: int,
        path: Sequence[int] | None,
        backward: bool = False,
        retain_graph: bool = False,
        meter: WorkMeter | None = None,
    ) -> RunConfig:
        plan, grad, facts = self._plan, self.thread_state.grad, self.facts
        executor = Executor(schedule, self.engine.pool, slots, plan.devices)
        timer = TurnTimer(plan.devices, executor.call_on_caller) if self._is_timed else None
        workers = [stage.worker for stage in plan.stages]
        deferred = (turn for order in schedule.orders for turn in order if turn.kind is W)
        splits = frozenset((turn.stage, turn.chunk) for turn in deferred if turn.chunk < schedule.chunks)
        return RunConfig(
            step=self._config,
            plan=plan,
            thread_state=self.thread_state,
            ready=self._ready,
            gradients=self.gradients,
            clones=self._clones,
            seed=self._seed,
            has_loss=self._has_loss,
            route=Route(executor, timer, workers, self._config.devices, path, backward, splits),
            facts=facts,
            rng=rng_policy(plan, facts, self._layer_count, grad, self._any_compiled, is_probe=path is None),
            study=self.learner.study,
            glanced_at=self.learner.glanced_at,
            skipped=self._skipped(),
            traces_code=self.learner.traces_code,
            retains_graph=retain_graph,
            meter=meter,
            streamer=self._streamer,
        )

    def _skipped(self) -> frozenset[int]:
        """Experts need no record where the model writes no attribute, and we would notice if it did."""
        is_watched = self._config.is_cut and not self.learner.is_serial
        if not is_watched or self.facts.writes_attributes:
            return frozenset()
        return self.facts.expert_holders

    def _execute(self, run: RunConfig, jobs: dict[Turn, Job], over: Sequence[Turn]) -> None:
        lock_autotuners()
        if self.thread_state.grad:
            intercept_checkpoints()
        if run.rng.intercepts:
            intercept_late_draws()
        try:
            run.route.executor.run(jobs, over, self.engine.timeout, self._describe_running)
        finally:
            self.thread_state.restore_thread_count()
        if run.route.timer is not None:
            self._timings += run.route.timer.timings

    def _describe_running(self) -> list[str]:
        return [chunk.whereabouts() for chunk in self.chunks if chunk.is_running]

    def _conclude(self, chunks: Sequence[Chunk], missed: MissedDraws) -> None:
        if missed.happened or any(chunk.observations.drew for chunk in self.chunks):
            generators.spend_seed()
        probe = self._probe.observations if self._probe is not None and self._probe in chunks else None
        others = [chunk.observations for chunk in chunks if chunk is not self._probe]
        try:
            self.learner.conclude(probe, others, missed.happened)
            if len(chunks) > 1 and not self._is_loop:
                self.engine.warnings.coupled_rows(self.facts.probe)
            if missed.may_be_replayed:
                self.engine.warnings.unrepeatable_draw()
        finally:  # a warning may have been turned into an error
            for batch in [[chunk] for chunk in chunks] if self._is_loop else [chunks]:
                update_running_statistics(chunk.observations.moments for chunk in batch)
