"""Where rows are cut, and the order of their turns."""

import itertools
import math
import random

import pytest

from pipehelper import schedules
from pipehelper.schedules import patterns
from pipehelper.schedules.schedule import F, W
from pipehelper.slices.layout import Attention, even_cuts, slices_of


def ordered(placement, sequences, split=False):
    turns = patterns.sliced(placement, sequences, split)
    return patterns.last_slice_first(patterns.distribute(placement, sum(sequences), turns), sequences)


@pytest.mark.parametrize("window", [math.inf, 3000])
def test_slices_get_equal_work(window):
    edges = [0, *even_cuts(16000, 8, Attention(5000, [window])), 16000]
    work = [sum(1 + min(i + 1, window) / 5000 for i in range(*span)) for span in itertools.pairwise(edges)]
    assert max(work) < 1.002 * min(work)
    assert edges[1] > 1.2 * (edges[-1] - edges[-2])


def test_a_slice_holds_whole_documents_or_a_piece_of_one():
    draw = random.Random(0)
    for _ in range(300):
        sizes = [draw.choice([1, 2, 3, 10, 60]) for _ in range(draw.randint(1, 9))]
        *starts, length = itertools.accumulate(sizes, initial=0)
        cuts = even_cuts(length, draw.randint(1, 40), Attention(draw.choice([1, 100]), [math.inf]))
        slices = slices_of(0, length, cuts, starts)
        assert [token for each in slices for token in range(each.start, each.stop)] == list(range(length))
        for each in slices:
            assert {each.sequence.start, each.sequence.stop} <= {*starts, length}
            if not each.is_whole:
                assert each.stop - each.start >= 2 and not set(starts) & set(each.sequence[1:])


def test_every_order_is_valid_and_goes_back_in_reverse():
    draw = random.Random(0)
    for _ in range(200):
        placement = tuple(draw.randrange(3) for _ in range(draw.randint(1, 6)))
        sequences = [draw.randint(1, 4) for _ in range(draw.randint(1, 4))]
        schedule = ordered(placement, sequences, draw.random() < 0.5)
        schedules.validate(schedule)
        for stage, device in enumerate(placement):
            own = [turn for turn in schedule.orders[device] if turn.stage == stage and turn.kind is not W]
            for first, stop in itertools.pairwise(itertools.accumulate(sequences, initial=0)):
                found = [(turn.kind is F, turn.chunk) for turn in own if first <= turn.chunk < stop]
                chunks = range(first, stop)
                assert found == [(True, i) for i in chunks] + [(False, i) for i in reversed(chunks)]


def test_rows_of_slices_keep_the_devices_busy_with_little_more_than_one_row_in_flight():
    timeline = schedules.simulate(ordered((0, 1, 2, 3), [8] * 4))
    assert timeline.bubble == pytest.approx(3 / 35)
    assert timeline.peak == (11, 10, 9, 8)
