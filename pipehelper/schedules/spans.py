"""Spans, and what the code that draws or exports a timeline reads from one."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from pipehelper.schedules.schedule import Turn


class Span(NamedTuple):
    """One turn on one device (an index), from `start` to `end`."""

    turn: Turn
    device: int
    start: float
    end: float


class Drawable(Protocol):
    """The figures of a `Timeline`, which documents them.

    A timeline calls the modules that draw it, so those depend on this protocol instead of importing it back.
    """

    spans: tuple[Span, ...]
    labels: tuple[str, ...]
    unit: str

    @property
    def rows(self) -> tuple[tuple[Span, ...], ...]: ...
    @property
    def start(self) -> float: ...
    @property
    def makespan(self) -> float: ...
    @property
    def busy(self) -> tuple[float, ...]: ...
    @property
    def idle(self) -> tuple[float, ...]: ...
    @property
    def bubble(self) -> float: ...
    @property
    def peak(self) -> tuple[float, ...]: ...
