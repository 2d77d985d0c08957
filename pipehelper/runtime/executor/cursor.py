"""One chunk's turns, through the forward pass and back.

On leaving a stage the chunk leaves a marker in autograd's graph: a root of its own, joined to no activation.
A backward pass on one thread runs nodes newest first, so each marker fires after all that the later stages
did and before anything of its own stage. That is where the chunk takes the stage's backward turn.
Between two layers of one stage, a marker only lets a cancelled step stop there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper.runtime.executor.executor import Cancelled, Executor
from pipehelper.runtime.executor.timer import TurnTimer, TurnTiming
from pipehelper.runtime.memory.links import Transfer
from pipehelper.schedules.schedule import B, F, I, Turn, W


def longest_path(stages: int) -> int:
    """How many stages a chunk may visit in turns. One that calls the model more often stays in its last."""
    return 8 * stages


@dataclass(frozen=True, slots=True)
class Route:
    """What the chunks of one run of a schedule share. The `stage` of a turn is a position along `path`.

    Attributes:
        executor: Hands out the turns.
        timer: Times them, if anybody wants that.
        workers: The worker of each placed stage.
        devices: The device of each placed stage.
        path: The placed stages in the order in which chunks visit them. It is None for the probe, which runs
            alone and finds that order out.
        has_backward: Whether the schedule has backward turns.
        splits: The (position, chunk) pairs whose backward is an `I` turn and a later `W` turn.
    """

    executor: Executor
    timer: TurnTimer | None
    workers: Sequence[int]
    devices: Sequence[torch.device]
    path: Sequence[int] | None = None
    has_backward: bool = False
    splits: frozenset[tuple[int, int]] = frozenset()


class ScheduleCursor:
    """Where one chunk is along its route. `marks` says that a backward pass will follow."""

    def __init__(self, route: Route, chunk: int, marks: bool) -> None:
        self.route, self._chunk, self._marks = route, chunk, marks
        self.turn = Turn(0, F, chunk)
        self.stage = 0  # the placed stage that the chunk is in
        self.visits = [0]  # all the stages that it has been in
        self._stops = [0]  # the positions whose turns it took: fewer than its visits if it left the path
        self._markers: list[Tensor] = []
        self._on_way_back: Callable[[int, Sequence[Transfer]], None] | None = None
        self._timing: TurnTiming | None = None

    def follow(self, route: Route, chunk: int) -> None:
        """After the forward pass: go on as chunk number `chunk` of another run, which has the backward."""
        self.route, self._chunk, self._stops = route, chunk, [0]
        for stage in self.visits[1:]:
            if (position := self._next_position(stage)) is not None:
                self._stops.append(position)

    def reach(self, stage: int, transfers: Sequence[Transfer] = ()) -> None:
        """Wait for the turn of `stage`. If the path has no such turn left, stay in the one that is held."""
        route = self.route
        if route.executor.cancelled:
            raise Cancelled
        if stage == self.stage:
            if self._marks and torch.is_grad_enabled():
                self._markers.append(_mark(self.stop_if_cancelled))
            return
        self.stage = stage
        self.visits.append(stage)
        if (position := self._next_position(stage)) is None:
            if (index := route.devices[stage].index) is not None:
                torch.accelerator.set_device_index(index)
            return
        if self._marks:
            self._markers.append(_mark(partial(self._return_to, len(self._stops) - 1, transfers)))
        self.end_turn()
        turn = Turn(position, F, self._chunk)
        if route.path is not None:
            route.executor.switch(self.turns_before(position), turn)
        self._stops.append(position)
        for transfer in transfers:
            transfer.arrive()  # before the timer starts, because waiting for a copy is idle time
        self.begin_turn(turn, stage)

    def stop_if_cancelled(self) -> None:
        if self.route.executor.cancelled:
            raise Cancelled

    def begin_turn(self, turn: Turn, stage: int) -> None:
        route, self.turn, self.stage = self.route, turn, stage
        if (index := route.devices[stage].index) is not None:
            torch.accelerator.set_device_index(index)  # some kernels launch on whichever device is current
        if route.timer is not None:
            self._timing = route.timer.start(turn, route.workers[stage])

    def end_turn(self) -> None:
        if self._timing is not None and self.route.timer is not None:
            self.route.timer.stop(self._timing)
            self._timing = None

    def stage_of(self, turn: Turn) -> int:
        return (self.route.path or ())[turn.stage]

    def turns_before(self, position: int) -> list[Turn]:
        """The forward turn that is held, and all turns of the positions that going to `position` skips."""
        turns = [self.turn]
        for skipped in range(self.turn.stage + 1, position):
            turns += [Turn(skipped, F, self._chunk), *self._backward_turns(skipped)]
        return turns

    def unused_backward_turns(self) -> list[Turn]:
        """Those of the positions at which the forward pass took no turn."""
        skipped = set(range(len(self.route.path or ()))).difference(self._stops)
        return [turn for position in skipped for turn in self._backward_turns(position)]

    def backward_turn(self, stop: int) -> Turn:
        """The backward turn that matches the chunk's forward turn number `stop`."""
        position = self._stops[stop]
        return Turn(position, I if (position, self._chunk) in self.route.splits else B, self._chunk)

    def backward(
        self,
        roots: Sequence[Any],
        gradients: Sequence[Tensor],
        retain_graph: bool,
        on_way_back: Callable[[int, Sequence[Transfer]], None],
    ) -> None:
        """Run the backward pass. Before each earlier stage, call `on_way_back(stop, what left that stop)`."""
        self._on_way_back = on_way_back
        if roots := [*roots, *self._markers]:
            _torch.backward(roots, [*gradients, *[_MARKER_GRADIENT] * len(self._markers)], retain_graph)

    def release(self) -> None:
        """Drop the markers. They refer to this cursor, so otherwise only the garbage collector would."""
        self._markers, self._on_way_back = [], None

    def _return_to(self, stop: int, transfers: Sequence[Transfer]) -> None:
        if self._on_way_back is None:  # the step was abandoned while this thread was stuck in a layer
            raise Cancelled
        self._on_way_back(stop, transfers)

    def _backward_turns(self, position: int) -> list[Turn]:
        if not self.route.has_backward:
            return []
        kinds = (I, W) if (position, self._chunk) in self.route.splits else (B,)
        return [Turn(position, kind, self._chunk) for kind in kinds]

    def _next_position(self, stage: int) -> int | None:
        path, after = self.route.path, self._stops[-1] + 1
        if path is None:
            return after if after < longest_path(len(self.route.workers)) else None
        return path.index(stage, after) if stage in path[after:] else None


def _mark(on_way_back: Callable[[], None]) -> Tensor:
    if torch.is_grad_enabled() and not _torch.in_transform():
        return _marker(_ANCHOR, on_way_back)
    # Leaving inference mode also turns gradients on, which a reentrant checkpoint's forward has turned off.
    with _torch.outside_transforms(), torch.inference_mode(False):
        return _marker(_ANCHOR, on_way_back)


class _Marker(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, on_way_back: Callable[[], None]) -> Tensor:
        ctx.on_way_back = on_way_back
        return anchor.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, None]:
        ctx.on_way_back()
        return None, None


_marker = _torch.bare_apply(_Marker)
with torch.inference_mode(False):
    _ANCHOR = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
    _MARKER_GRADIENT = _ANCHOR.detach()
