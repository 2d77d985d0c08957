"""Strategies and checks that the schedule tests share."""

from collections import defaultdict

from hypothesis import strategies as st

from pipehelper.schedules import Costs, Kind

placements = st.lists(st.integers(0, 3), min_size=1, max_size=7).map(tuple)
chunk_counts = st.integers(1, 7)


@st.composite
def costs_for(draw, placement):
    """Unequal costs with many zeros and ties, in a unit from microseconds to hours."""
    unit = draw(st.sampled_from([1e-6, 1, 3600]))
    cost = st.sampled_from([0, 0, 1, 1, 2, 1e-9]) | st.floats(0.01, 3)
    per_stage = st.lists(
        cost.map(lambda value: value * unit), min_size=len(placement), max_size=len(placement)
    )
    return Costs(*(draw(per_stage) for _ in range(5)))


def assert_in_chunk_order(schedule):
    """What the runtime relies on: each stage and kind takes the chunks in order, B and I being one kind."""
    assert len(schedule.orders) == max(schedule.placement) + 1
    lanes = defaultdict(list)
    for order in schedule.orders:
        for stage, kind, chunk in order:
            lanes[stage, Kind.BACKWARD if kind is Kind.INPUT else kind].append(chunk)
    assert all(chunks == list(range(schedule.chunks)) for chunks in lanes.values())


def most_under_way(timeline):
    """The most chunks that have begun and not ended, at any moment."""
    times = defaultdict(list)
    for span in timeline.spans:
        times[span.turn.chunk] += [span.start, span.end]
    lives = [(min(moments), max(moments)) for moments in times.values()]
    return max(sum(start <= moment < end for start, end in lives) for moment, _ in lives)
