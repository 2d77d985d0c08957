"""One chunk's turns, there and back.

On leaving a stage the chunk leaves a marker in autograd's graph: a root of its own, joined to no activation.
A backward pass on one thread runs nodes newest first, so each marker fires after all that the later stages
did and before anything of its own stage. That is where the chunk takes the stage's backward turn.
Between two layers of one stage, a marker only lets a cancelled step stop there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper.runtime.clock import Clock, Reading
from pipehelper.runtime.links import Parcel
from pipehelper.runtime.survey import longest_path
from pipehelper.runtime.turns import Cancelled, Turnstile
from pipehelper.schedules.schedule import B, F, I, Turn, W


@dataclass(slots=True)
class Course:
    """What the itineraries of one step share. The `stage` of a turn is a position along `path`."""

    turnstile: Turnstile
    workers: Sequence[int]  # of each placed stage
    devices: Sequence[torch.device]  # of each placed stage
    marks: bool  # a backward pass will follow
    clock: Clock | None = None
    path: Sequence[int] | None = None  # None while a chunk scouts, alone and without turns
    splits: set[tuple[int, int]] = field(default_factory=set)  # the (position, chunk) that have I and W turns
    has_backward_turns: bool = False


class Itinerary:
    def __init__(self, course: Course, chunk: int) -> None:
        self.course, self.chunk = course, chunk
        self.stage = 0  # the placed stage that it is in
        self.visits = [0]  # all the stages that it has been in
        self.stops = [0]  # the positions whose turns it took; fewer than the visits if it left the path
        self.turn = Turn(0, F, chunk)
        self.on_way_back: Callable[[int, Sequence[Parcel]], None] | None = None
        self._markers: list[Tensor] = []
        self._reading: Reading | None = None

    def reach(self, stage: int, parcels: Sequence[Parcel] = ()) -> None:
        """Go to a layer of `stage`. A chunk that strays from the path stays in the turn that it has."""
        course = self.course
        self.stop_if_cancelled()
        if stage == self.stage:
            if course.marks and torch.is_grad_enabled():
                self._markers.append(_mark(self.stop_if_cancelled))
            return
        self.stage = stage
        self.visits.append(stage)
        if (position := self._next_position(stage)) is None:
            _make_current(course.devices[stage])
            return
        if course.marks:
            self._markers.append(_mark(partial(self._return_to, len(self.stops) - 1, parcels)))
        self.end()
        turn = Turn(position, F, self.chunk)
        if course.path is not None:
            course.turnstile.switch([self.turn, *self.skipped(self.turn.stage + 1, position)], turn)
        self.stops.append(position)
        for parcel in parcels:
            parcel.arrive()  # before the clock starts: waiting for a copy is idle time
        self.begin(turn, stage)

    def stop_if_cancelled(self) -> None:
        if self.course.turnstile.cancelled:
            raise Cancelled

    def begin(self, turn: Turn, stage: int) -> None:
        course = self.course
        self.turn, self.stage = turn, stage
        _make_current(course.devices[stage])
        if course.clock is not None:
            self._reading = course.clock.start(turn, course.workers[stage])

    def end(self) -> None:
        if self._reading is not None and self.course.clock is not None:
            self.course.clock.stop(self._reading)
            self._reading = None

    def take_markers(self) -> list[Tensor]:
        """They refer to the itinerary, so it must not keep them."""
        markers, self._markers = self._markers, []
        return markers

    def backward_turn(self, stop: int) -> Turn:
        position = self.stops[stop]
        return Turn(position, I if (position, self.chunk) in self.course.splits else B, self.chunk)

    def skipped(self, start: int, stop: int, forward: bool = True) -> list[Turn]:
        """All turns of the positions from `start` up to `stop`."""
        turns = []
        for position in range(start, stop):
            kinds = [F] if forward else []
            if self.course.has_backward_turns:
                kinds += (I, W) if (position, self.chunk) in self.course.splits else (B,)
            turns += [Turn(position, kind, self.chunk) for kind in kinds]
        return turns

    def adopt_path(self, chunk: int) -> None:
        """After scouting: become chunk number `chunk`, and find the stops along the path now known."""
        self.chunk, self.stops = chunk, [0]
        for stage in self.visits[1:]:
            if (position := self._next_position(stage)) is not None:
                self.stops.append(position)

    def _return_to(self, stop: int, parcels: Sequence[Parcel]) -> None:
        assert self.on_way_back is not None  # markers are roots of the chunk's own backward pass alone
        self.on_way_back(stop, parcels)

    def _next_position(self, stage: int) -> int | None:
        path, after = self.course.path, self.stops[-1] + 1
        if path is None:
            return after if after < longest_path(len(self.course.workers)) else None
        return path.index(stage, after) if stage in path[after:] else None


def _make_current(device: torch.device) -> None:
    if device.index is not None:  # for kernels that launch on whichever device is current
        torch.accelerator.set_device_index(device.index)


def _mark(on_way_back: Callable[[], None]) -> Tensor:
    if torch.is_grad_enabled() and not _torch.in_transform():
        return _marker(_ANCHOR, on_way_back)
    # This turns gradients on: a reentrant checkpoint runs its forward without.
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
    MARKER_GRADIENT = _ANCHOR.detach()
