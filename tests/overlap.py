"""Asserting that a pipeline's chunks really ran at the same time, whoever called it."""

import time
from contextlib import contextmanager
from itertools import combinations
from unittest import mock

from pipehelper import Pipeline
from pipehelper.runtime.executor.timer import TurnTimer


@contextmanager
def recorded(model):
    """Gives a list that, after the block, has the pairs of turns of two chunks that were under way at once.

    Every turn is made to last, since a tiny layer is done before another thread wakes. The check's trial runs
    are not recorded.
    """
    stop, pairs = TurnTimer.stop, []

    def stop_later(timer, timing):
        time.sleep(0.002)
        stop(timer, timing)

    with mock.patch.object(TurnTimer, "stop", stop_later), Pipeline.of(model).profile() as profile:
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
