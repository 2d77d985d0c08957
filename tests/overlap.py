"""Asserting that a pipeline's chunks really ran at the same time, whoever called it."""

import time
from contextlib import contextmanager
from itertools import combinations
from unittest import mock

from pipehelper import Pipeline
from pipehelper.runtime.executor.timer import TurnTimer
from pipehelper.schedules.schedule import F


@contextmanager
def recorded(model):
    """Gives a list that, after the block, has the pairs of turns of two chunks that were under way at once.

    A tiny layer is done before another thread wakes, so each kind of turn is made to last until one has had
    company. The check's trial runs are not recorded.
    """
    start, stop, pairs = TurnTimer.start, TurnTimer.stop, []
    running, accompanied, patience = {}, set(), iter([20] * 40)

    def start_and_note(timer, turn, worker):
        running[timer, turn] = timing = start(timer, turn, worker)
        return timing

    def stop_later(timer, timing):
        turn = timing.turn
        kind = timer, turn.kind is F
        for _ in range(0 if kind in accompanied else next(patience, 2)):
            if any(each is timer and other.chunk != turn.chunk for each, other in list(running)):
                accompanied.add(kind)
                break
            time.sleep(0.001)
        stop(timer, timing)
        del running[timer, turn]

    patched = mock.patch.multiple(TurnTimer, start=start_and_note, stop=stop_later)
    with patched, Pipeline.of(model).profile() as profile:
        yield pairs
    pairs += [
        (a.turn, b.turn)
        for a, b in combinations(profile._timings, 2)
        if a.turn.chunk != b.turn.chunk and a.host_start < b.host_end and b.host_start < a.host_end
    ]


@contextmanager
def overlapping(model, backward=False):
    """Fails unless forward passes overlap in the block, or with `backward`, a backward pass does too."""
    with recorded(model) as pairs:
        yield
    kinds = {str(turn.kind) for pair in pairs for turn in pair}
    assert "F" in kinds, "no forward pass overlapped"
    assert not backward or kinds - {"F"}, "no backward pass overlapped"
