"""The jobs of one chunk: its forward, its backward, and the weight gradients that it put off."""

from __future__ import annotations

import contextvars
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper.batch import map_tensors, named_leaves
from pipehelper.runtime import randomness
from pipehelper.runtime.itinerary import MARKER_GRADIENT, Itinerary
from pipehelper.runtime.linear import Account
from pipehelper.runtime.links import Parcel
from pipehelper.runtime.passage import Passage
from pipehelper.runtime.survey import Scout
from pipehelper.runtime.turns import Cancelled, Outcome
from pipehelper.schedules.schedule import F, I, Turn, W

if TYPE_CHECKING:
    from pipehelper.runtime.step import Step

_PHASES = {"F": "forward", "B": "backward", "I": "backward", "W": "deferred weight gradient"}
_BACKWARD_TWICE = (
    "pipehelper: the pipeline runs each chunk's backward itself, so call no backward() on the loss. A tensor "
    "whose graph all chunks share must come in with the batch, as Whole(tensor)."
)


class Chunk:
    """`index` counts along the batch. The itinerary's number counts only the chunks that run."""

    def __init__(self, step: Step, index: int, batch: Any) -> None:
        self.index, self.batch = index, batch
        self.output: Any = None
        self.has_run = self.is_running = False
        self.inputs: list[tuple[Tensor, Tensor]] = []  # those that need a gradient, each with its stand-in
        self.roots: list[Any] = []
        self.seeds: Callable[[], Sequence[Tensor | None]] = list  # the gradients of the roots
        self.itinerary = Itinerary(step.course, index)
        self.passage = passage = Passage(step.wiring, step.shared, step.wiring.stage_devices[0])
        passage.itinerary = self.itinerary
        passage.moments = [] if step.is_cut else None
        self._step = step
        self._context = contextvars.copy_context()
        self._markers: list[Tensor] = []
        self._deferred: dict[int, Account] = {}

    def scout(self) -> Outcome:
        """The forward, alone."""
        self._context.run(self._forward, scouting=True)
        return Outcome([Turn(0, F, 0)])

    def forward(self) -> Outcome:
        self._context.run(self._forward)
        itinerary, course = self.itinerary, self._step.course
        over = [itinerary.turn, *itinerary.skipped(itinerary.turn.stage + 1, len(course.path or ()))]
        return Outcome(
            over, (itinerary.backward_turn(-1), self.backward) if course.has_backward_turns else None
        )

    def backward(self) -> Outcome:
        return Outcome(self._context.run(self._backward))

    def pay(self, turn: Turn) -> Outcome:
        with self._blamed(turn):
            self._step.ambient.settle_in()
            clock, account = self._step.course.clock, self._deferred.pop(turn.stage)
            reading = None if clock is None else clock.start(turn, account.worker)
            account.pay(self.itinerary.stop_if_cancelled)
            if clock is not None and reading is not None:
                clock.stop(reading)
        return Outcome([turn])

    def gradients_of(self, wanted: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """The backward on the calling thread, without turns and without touching `.grad`."""
        roots, seeds = self._seeded_roots()
        if not roots or not wanted:
            return [None] * len(wanted)
        self.passage.open_account = None
        with self.passage.entered(glued=False):
            return torch.autograd.grad(roots, wanted, seeds, self._step.retains_graph, allow_unused=True)

    def release(self) -> None:
        """Let go of the graph."""
        self.roots, self._markers, self.seeds = [], [], list
        self.itinerary.take_markers()
        self.itinerary.on_way_back = None
        self.passage.close()

    def close(self) -> None:
        self.release()
        self._deferred.clear()
        self.batch = self.output = None
        self.inputs = []
        self.passage.moments = self.passage.denominators = None

    def _forward(self, scouting: bool = False) -> None:
        step, passage, itinerary = self._step, self.passage, self.itinerary
        with self._blamed(), step.ambient.forward():
            itinerary.begin(Turn(0, F, itinerary.chunk), 0)
            batch = self._admit()
            if scouting or step.may_draw:
                seed = randomness.chunk_seed(step.seed, self.index)
                passage.dice = randomness.Dice(seed, step.wiring.generators, step.survey.draws)
                passage.dice.learning = scouting or step.survey.missed_draws
                passage.dice.exclusive = step.contends_for_generators
            if scouting or step.survey.scoring.opaque:
                passage.denominators = []
            passage.scout = Scout(step.survey, batch, step.rows[self.index]) if scouting else None
            glued = scouting or step.wiring.moves or step.shared.casts or step.watches_loss
            with passage.entered(glued, forward=True):
                self.output = step.call(self, batch)
            itinerary.end()
        if passage.watch is not None:
            passage.watch.look(everywhere=True)
        if passage.porter is not None:
            passage.porter.relay.write_back()
            passage.porter.relay.drop_graphs()
        passage.scout = passage.watch = None
        self._markers, self.has_run = itinerary.take_markers(), True
        if not step.course.marks:
            self.release()

    def _admit(self) -> Any:
        """The batch, cut off from the caller's graph, each tensor on the device that first uses it."""
        step = self._step
        stand_ins: dict[int, Tensor] = {}

        def stand_in(tensor: Tensor) -> Tensor:
            # Ids that are given again as labels part ways, or the labels would queue behind the first stage.
            if id(tensor) not in stand_ins or not tensor.is_floating_point():
                local = tensor.data  # it has a version counter of its own, and a chunk may write in place
                if tensor.requires_grad and step.course.marks:
                    self.inputs.append((tensor, local.requires_grad_()))
                    local = local.clone()
                stand_ins[id(tensor)] = local
            return stand_ins[id(tensor)]

        batch = map_tensors(stand_in, self.batch)
        moved: dict[int, Tensor] = {}
        for path, leaf in named_leaves(batch):
            if isinstance(leaf, Tensor) and id(leaf) not in moved:
                target = step.survey.first_use.get(path, step.wiring.stage_devices[0])
                ready = None if leaf.requires_grad else step.ready.get(leaf.device)
                moved[id(leaf)] = step.wiring.links.move(leaf, target, ready)
                if moved[id(leaf)] is leaf and step.course.marks and not (step.weighs or leaf.requires_grad):
                    moved[id(leaf)] = leaf.clone()  # the caller may refill it before its backward pass
        return map_tensors(lambda tensor: moved[id(tensor)], batch)

    def _backward(self) -> list[Turn]:
        step, itinerary = self._step, self.itinerary
        if step.contends_for_generators:
            self.passage.guard = randomness.Dice(0, step.wiring.generators, {})
        itinerary.on_way_back = self._go_back
        try:
            with self._blamed(), self.passage.entered(glued=step.replays and step.wiring.moves):
                step.ambient.settle_in()
                self._begin_backward(-1)
                self._differentiate()
                over = self._end_backward()
        finally:
            if self.passage.guard is not None:
                self.passage.guard.end()
        if not step.retains_graph:
            self.release()
        return over

    def _differentiate(self) -> None:
        roots, seeds = self._seeded_roots()
        roots += self._markers
        seeds += [MARKER_GRADIENT] * len(self._markers)
        if roots:
            _torch.backward(roots, seeds, self._step.retains_graph)

    def _seeded_roots(self) -> tuple[list[Any], list[Tensor]]:
        pairs = [
            (root, seed) for root, seed in zip(self.roots, self.seeds(), strict=True) if seed is not None
        ]
        return [root for root, _ in pairs], [seed for _, seed in pairs]

    def _go_back(self, stop: int, parcels: Sequence[Parcel]) -> None:
        itinerary = self.itinerary
        itinerary.course.turnstile.switch(self._end_backward(), itinerary.backward_turn(stop))
        for parcel in parcels:
            parcel.await_gradients()
        self._begin_backward(stop)

    def _begin_backward(self, stop: int) -> None:
        itinerary, course = self.itinerary, self._step.course
        turn = itinerary.backward_turn(stop)
        stage = (course.path or ())[turn.stage]
        if self.passage.guard is not None:
            self.passage.guard.hold_all()
        itinerary.begin(turn, stage)
        self.passage.device = course.devices[stage]
        defers = turn.kind is I and self._step.may_defer(stage)
        self.passage.open_account = Account(self._step.gradients, course.workers[stage], defers)

    def _end_backward(self) -> list[Turn]:
        """The turns that are over: this one, and its weight turn if it put nothing off."""
        turn, account = self.itinerary.turn, self.passage.open_account
        over = [turn]
        if turn.kind is I:
            if account is not None and account.seal():
                self._deferred[turn.stage] = account
            else:
                over.append(Turn(turn.stage, W, turn.chunk))
        self.itinerary.end()
        if self.passage.guard is not None:
            self.passage.guard.end()
        return over

    def whereabouts(self, turn: Turn | None = None) -> str:
        course = self._step.course
        stage = self.itinerary.stage if turn is None else (course.path or ())[turn.stage]
        phase = _PHASES[(turn or self.itinerary.turn).kind]
        layer = f", in {self.passage.layer.name}" if self.passage.layer is not None and turn is None else ""
        return f"the {phase} of chunk {self.index}, stage {stage} on {course.devices[stage]}{layer}"

    @contextmanager
    def _blamed(self, turn: Turn | None = None) -> Iterator[None]:
        if turn is None:  # a deferred gradient may be computed beside the chunk's own backward
            self.is_running = True
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Cancelled):
                error.add_note(f"pipehelper: raised in {self.whereabouts(turn)}")
                if "backward through the graph a second time" in str(error):
                    error.add_note(_BACKWARD_TWICE)
            # On this thread: torch 2.11's checkpoint takes its hooks off only when its frame is freed.
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            if turn is None:
                self.is_running = False
