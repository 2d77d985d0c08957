"""The jobs of one chunk: its forward pass, its backward pass, and the weight gradients that it deferred."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from pipehelper import _torch
from pipehelper.batch import tensors
from pipehelper.runtime.context import ChunkContext
from pipehelper.runtime.executor.cursor import ScheduleCursor
from pipehelper.runtime.executor.executor import Cancelled, Outcome
from pipehelper.runtime.executor.wakeups import FREE_THREADED, Sleeper, with_this_thread
from pipehelper.runtime.layers.device_mode import auto_device
from pipehelper.runtime.memory.gradients import WeightGradStore, backward_thread
from pipehelper.runtime.memory.inputs import admit
from pipehelper.runtime.memory.links import Transfer
from pipehelper.runtime.observations import Observations
from pipehelper.runtime.probe.recorder import ProbeRecorder, ProbeReport
from pipehelper.runtime.run_config import RunConfig
from pipehelper.schedules.schedule import F, I, Turn, W

Call = Callable[[int, Any], tuple[Any, Tensor | None]]
"""Runs the model on a chunk, given its index and batch. It returns an output, and the loss if it has one."""

Seeds = Callable[["Chunk"], Sequence[Tensor | None]]
"""The gradients of a chunk's `roots`."""

_PHASES = {"F": "forward", "B": "backward", "I": "backward", "W": "deferred weight gradient"}
_BACKWARD_TWICE = (
    "pipehelper: the pipeline runs each chunk's backward itself, so call no backward() on the loss. A tensor "
    "whose graph all chunks share must come in with the batch, as Whole(tensor)."
)


class Chunk:
    """One micro-batch.

    Attributes:
        index: Its place in the batch. Its number in a schedule counts only the chunks that run.
        output: What its call returned.
        inputs: Those of its tensors that need a gradient, each with the leaf that takes its place.
        roots: Where its backward pass starts.
        report: What it recorded, if it was the probe.
    """

    _context: ChunkContext
    _cursor: ScheduleCursor
    _owners: tuple[Sleeper, ...] = ()  # on free-threaded Python, the threads that made its tensors

    def __init__(self, index: int, batch: Any, rows: int) -> None:
        self.index, self.batch, self.rows = index, batch, rows
        self.observations = Observations()
        self.output: Any = None
        self.inputs: list[tuple[Tensor, Tensor]] = []
        self.roots: list[Any] = []
        self.report: ProbeReport | None = None
        self.has_started = self.is_running = False
        self._sent: list[Transfer] = []  # parts of the output
        self._variables = contextvars.copy_context()
        self._store: WeightGradStore | None = None  # of the backward turn that it is in
        self._deferred: dict[int, WeightGradStore] = {}  # by position; each is handed to its `W` turn

    # Jobs, which run on worker threads

    def forward(self, run: RunConfig, number: int, call: Call, seeds: Seeds | None) -> Outcome:
        """With `seeds`, the backward pass follows in the same run."""
        self._cursor = cursor = ScheduleCursor(run.route, number, marks=run.thread_state.grad)
        self._context = ChunkContext(run.step, self.observations, run.step.devices[0], cursor)
        self.has_started = True
        if FREE_THREADED:
            self._owners = with_this_thread(())
        self._variables.run(self._forward, run, call)
        if run.route.path is None:  # the probe has a single turn
            return Outcome([Turn(0, F, 0)])
        over = cursor.turns_before(len(run.route.path))
        if seeds is None:
            return Outcome(over)
        return Outcome(over, then=(cursor.backward_turn(-1), partial(self.backward, run, seeds)))

    def backward(self, run: RunConfig, seeds: Seeds) -> Outcome:
        if FREE_THREADED:
            self._owners = with_this_thread(self._owners)
        return Outcome(self._variables.run(self._backward, run, seeds))

    def flush_weight_gradients(self, run: RunConfig, turn: Turn) -> Outcome:
        with self._blamed(turn):
            run.thread_state.apply()
            timer, store = run.route.timer, self._deferred.pop(turn.stage)
            timing = None if timer is None else timer.start(turn, store.worker)
            store.flush(self._cursor.stop_if_cancelled)
            for owner in self._owners:
                owner.wake()
            if timer is not None and timing is not None:
                timer.stop(timing)
        return Outcome([turn])

    # For the caller's thread, between runs

    def resume(self, run: RunConfig, number: int) -> ScheduleCursor:
        """Join a run that has only this chunk's backward turns left, if any."""
        self._cursor.follow(run.route, number)
        return self._cursor

    def await_output(self) -> None:
        while self._sent:
            self._sent.pop().arrive()

    def hand_over_output(self) -> tuple[Any, list[Tensor]]:
        """The output, and those of its tensors that need a gradient, which become the roots."""
        output, self.output = self.output, None
        results = list({id(x): x for x in tensors(output, caches=True) if x.requires_grad}.values())
        self.roots = [get_gradient_edge(result) for result in results]
        return output, results

    def gradients_of(
        self, wanted: Sequence[Tensor], seeds: Seeds, retain_graph: bool
    ) -> Sequence[Tensor | None]:
        """The backward pass, on this thread, without turns and without touching `.grad`."""
        roots, gradients = self._seeded_roots(seeds)
        if not roots or not wanted:
            return [None] * len(wanted)
        # Given tensors instead of edges, `grad` would turn the device mode off for the checkpoints' replays.
        context, edges = self._context, [get_gradient_edge(tensor) for tensor in wanted]
        try:
            context.begin_backward(context.device)
            with context.entered(), auto_device(context.config.moves):
                return torch.autograd.grad(roots, edges, gradients, retain_graph, allow_unused=True)
        finally:
            context.end_backward()

    def whereabouts(self, turn: Turn | None = None) -> str:
        cursor, layer = self._cursor, self._context.layer
        stage = cursor.stage if turn is None else cursor.stage_of(turn)
        inside = f", in {layer.name}" if layer is not None and turn is None else ""
        phase = _PHASES[(turn or cursor.turn).kind]
        return f"the {phase} of chunk {self.index}, stage {stage} on {cursor.route.devices[stage]}{inside}"

    def close(self) -> None:
        self._release_graph()
        self._deferred.clear()
        self.batch = self.output = None
        self.inputs, self._sent = [], []
        self.observations.attributes = {}
        self.observations.changed.clear()
        self.observations.moments.clear()
        self.observations.denominators.clear()

    # Forward

    def _forward(self, run: RunConfig, call: Call) -> None:
        context, cursor = self._context, self._cursor
        with self._blamed(), run.thread_state.forward():
            cursor.begin_turn(cursor.turn, 0)
            batch, self.inputs = admit(
                self.batch, run.step.links, run.device_for, run.ready, run.outlives_call
            )
            recorder = ProbeRecorder(batch, self.rows, run.traces_code) if run.is_probe else None
            context.set_hooks(run.hooks_for(self.index, batch, self.observations, recorder))
            with context.entered(forward=True), auto_device(run.watches_functions):
                self.output, loss = call(self.index, batch)
            if recorder is not None:
                self.report = recorder.finish(self.output, loss)
            if run.step.home is not None:  # so that the copy hides behind the next chunks
                self.output, self._sent = run.step.links.send_ahead(self.output, run.step.home)
            cursor.end_turn()
        if run.step.moves:
            context.activations.synchronize()
            context.activations.drop_graphs()
        self.observations.visits = cursor.visits
        if not run.thread_state.grad:
            self._retire()
        elif loss is not None:
            self.roots = [loss]

    # Backward

    def _backward(self, run: RunConfig, seeds: Seeds) -> list[Turn]:
        # The mode slows every operator down, so it is on only if a checkpoint's replay may need it.
        seen = self.observations
        mixes_devices = run.step.moves and (seen.mixes_in_checkpoint or seen.reentrant)
        try:
            with self._blamed(), self._context.entered(), auto_device(mixes_devices):
                run.thread_state.apply()
                self._begin_turn(run, self._cursor.backward_turn(-1))
                self._cursor.backward(
                    *self._seeded_roots(seeds), run.retains_graph, partial(self._go_back, run)
                )
                over = self._end_turn()
        finally:
            self._store = backward_thread.store = None
            self._context.end_backward()
        if not run.retains_graph:
            self._retire()
        return over

    def _seeded_roots(self, seeds: Seeds) -> tuple[list[Any], list[Tensor]]:
        pairs = [(root, seed) for root, seed in zip(self.roots, seeds(self), strict=True) if seed is not None]
        if (anchor := self._context.anchor) is not None:
            pairs.append((anchor.edge, anchor.zeros()))
        return [root for root, _ in pairs], [seed for _, seed in pairs]

    def _go_back(self, run: RunConfig, stop: int, transfers: Sequence[Transfer]) -> None:
        turn = self._cursor.backward_turn(stop)
        run.route.executor.switch(self._end_turn(), turn)
        for transfer in transfers:
            transfer.await_gradients()
        self._begin_turn(run, turn)

    def _begin_turn(self, run: RunConfig, turn: Turn) -> None:
        stage = self._cursor.stage_of(turn)
        self._context.begin_backward(run.route.devices[stage])
        self._cursor.begin_turn(turn, stage)
        defers = turn.kind is I and run.may_defer(stage, self._replays(run))
        self._store = backward_thread.store = WeightGradStore(run.gradients, run.route.workers[stage], defers)

    def _end_turn(self) -> list[Turn]:
        """The turns that are over: this one, and its `W` turn if it deferred nothing."""
        turn, store = self._cursor.turn, self._store
        over = [turn]
        if turn.kind is I:
            if store is not None and store.close():
                self._deferred[turn.stage] = store
            else:
                over.append(Turn(turn.stage, W, turn.chunk))
        self._cursor.end_turn()
        self._context.end_backward()
        for owner in self._owners:  # the worker's next turn counts on the memory that this one has freed
            owner.wake()
        return over

    def _replays(self, run: RunConfig) -> bool:
        return run.facts.checkpoints or self.observations.checkpoints

    def _retire(self) -> None:
        self._release_graph()
        for view in self.observations.attributes.values():
            view.retire()

    def _release_graph(self) -> None:
        self.roots = []
        if self.has_started:
            self._cursor.release()
            self._context.close()

    @contextmanager
    def _blamed(self, turn: Turn | None = None) -> Iterator[None]:
        """Add to an error where it arose. A `W` turn is named, as it may run beside the chunk's backward."""
        if turn is None:
            self.is_running = True
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Cancelled):
                error.add_note(f"pipehelper: raised in {self.whereabouts(turn)}")
                if "backward through the graph a second time" in str(error):
                    error.add_note(_BACKWARD_TWICE)
            # On this thread, because torch 2.11's checkpoint removes its hooks when its frame is freed.
            _torch.clear_frames(error)
            raise
        finally:
            if turn is None:
                self.is_running = False
