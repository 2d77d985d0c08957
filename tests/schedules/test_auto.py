import math
import random
import runpy
import statistics
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipehelper.schedules import NAMES, Costs, auto, build, simulate, validate
from pipehelper.schedules.costs import StageCosts
from pipehelper.schedules.greedy import GreedyRun, Policy
from pipehelper.schedules.planner import makespan, refit, without_idle_splits
from pipehelper.schedules.search import lower_bound
from tests.schedules.steps import assert_in_chunk_order, chunk_counts, costs_for, most_under_way, placements

limit = st.sampled_from([1, 1, 1.5, 2, 3, math.inf])


@settings(max_examples=60)
@given(placements, chunk_counts, st.data())
def test_fits_the_limit_and_is_no_worse_than_any_name_that_fits(placement, chunks, data):
    costs, devices = data.draw(costs_for(placement)), max(placement) + 1
    in_flight = data.draw(st.none() | limit | st.lists(limit, min_size=devices, max_size=devices))
    named = {name: simulate(build(name, placement, chunks), costs) for name in NAMES}
    limits = (
        in_flight if isinstance(in_flight, list) else [in_flight or max(1, *named["1f1b"].peak)] * devices
    )

    def fits(timeline):
        return all(held <= most + 1e-8 for held, most in zip(timeline.peak, limits, strict=True))

    schedule = auto(placement, chunks, costs, in_flight)
    validate(schedule)
    assert_in_chunk_order(schedule)
    ours = simulate(schedule, costs)
    assert fits(ours)
    assert ours.makespan <= min(rival.makespan for rival in named.values() if fits(rival)) * (1 + 1e-11)
    assert ours.makespan >= lower_bound(StageCosts.of(placement, costs), chunks) * (1 - 1e-11)


@settings(max_examples=150)
@given(placements, chunk_counts, limit, st.randoms(use_true_random=True), st.data())
def test_any_policy_finishes_within_memory_at_the_simulated_time(placement, chunks, most, dice, data):
    costs = data.draw(costs_for(placement))
    policy = Policy(
        windows=tuple(dice.randint(1, 8) for _ in placement),
        ranks=tuple(dice.random() for _ in 3 * placement),
        pace=dice.choice([0, 0.3]),
        patience=tuple(dice.random() for _ in placement),
        eager=dice.random() < 0.5,
    )
    greedy_run = GreedyRun(StageCosts.of(placement, costs), chunks, [most] * (max(placement) + 1), policy)
    validate(greedy_run.schedule())
    timeline = simulate(greedy_run.schedule(), costs)
    assert timeline.makespan == pytest.approx(greedy_run.makespan, rel=1e-12, abs=0)
    assert max(timeline.peak) <= most + 1e-8


def test_removes_a_quarter_of_the_excess_on_the_published_cases():
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "unequal_stages.py"))
    outcomes = [benchmark["measure"](case) for case in benchmark["cases"]([(2, 4), (4, 8)])]
    assert (
        statistics.mean(outcome.removed(outcome.auto) for outcome in outcomes if outcome.has_excess) >= 0.25
    )


def test_the_order_depends_on_the_arguments_alone():
    costs, state = Costs([1, 2.2, 1.3, 0.4], [1, 2, 1.5, 0.6], 0.7, 0.4), random.getstate()
    assert len({auto((0, 1, 2, 0), 6, costs) for _ in range(3)}) == 1
    assert random.getstate() == state


def test_a_stage_with_nothing_to_put_off_runs_whole_backwards():
    costs = Costs(forward=1, input=[0, 0, 1, 1], weight=[0, 0, 1, 1], activation=[0, 0, 1, 1])
    schedule = auto((0, 1, 2, 3), 8, costs)
    assert [{turn.kind for turn in order} for order in schedule.orders] == 2 * [{"F", "B"}] + 2 * [
        {"F", "I", "W"}
    ]


def test_a_frozen_front_does_not_run_away():
    costs = Costs(forward=[0.01, 1, 1], input=[0, 1, 1], weight=[0, 1, 1], activation=[0, 1, 1])
    assert most_under_way(simulate(auto((0, 1, 2), 320, costs), costs)) <= 8


def test_memory_is_spent_only_where_it_pays():
    assert simulate(auto((0, 1), 40, Costs(), in_flight=40)).peak <= (2, 2)
    slow_links = Costs(transfer=3)
    usual, roomy = (simulate(auto((0, 1), 40, slow_links, most), slow_links) for most in (None, 8))
    assert roomy.makespan < 0.75 * usual.makespan


@pytest.mark.parametrize("in_flight", [0, 0.5, -1, math.nan, "2", True, [2, 0], [2, 2, 2]])
def test_bad_limits_are_refused(in_flight):
    with pytest.raises(ValueError, match="in_flight"):
        auto((0, 1), 4, Costs(), in_flight)


def most_held(order, shares, sizes):
    """Counted here, and not by the code under test. A small chunk takes at least half the room."""
    held = most = 0
    for stage, kind, chunk in order:
        held += {"F": 1, "I": 0, "B": -1, "W": -1}[kind] * shares[stage] * max(sizes[chunk], 0.5)
        most = max(most, held)
    return most


@settings(max_examples=60)
@given(placements, st.lists(st.floats(0, 1), min_size=1, max_size=12), st.integers(1, 3), st.data())
def test_an_order_for_unequal_chunks_is_valid_fits_and_is_no_slower(placement, sizes, most, data):
    costs, limits = data.draw(costs_for(placement)), [most] * (max(placement) + 1)
    as_equals = auto(placement, len(sizes), costs, limits)
    schedule = refit(as_equals, costs, limits, sizes)
    validate(schedule)
    assert_in_chunk_order(schedule)
    stages = StageCosts.of(placement, costs)._replace(sizes=tuple(sizes))
    assert all(most_held(order, stages.share, sizes) <= most + 1e-8 for order in schedule.orders)
    assert makespan(schedule, stages) <= makespan(as_equals, stages)


def test_small_chunks_fill_the_waits_for_large_ones():
    dice, line, costs = random.Random(0), (0, 1, 2, 3), Costs(weight=0)
    as_equals, gains = auto(line, 16, costs), []
    for _ in range(6):
        sizes = [dice.uniform(0.125, 1) for _ in range(16)]
        stages = StageCosts.of(line, costs)._replace(sizes=tuple(sizes))
        gains.append(makespan(as_equals, stages) / makespan(refit(as_equals, costs, [4] * 4, sizes), stages))
    assert statistics.mean(gains) > 1.08


@settings(max_examples=40)
@given(placements, chunk_counts, st.data())
def test_merging_the_first_stages_backward_costs_no_time_or_memory(placement, chunks, data):
    costs, split = data.draw(costs_for(placement)), build("zb-h1", placement, chunks)
    before, after = simulate(split, costs), simulate(without_idle_splits(split), costs)
    assert after.makespan == pytest.approx(before.makespan) and after.peak == pytest.approx(before.peak)
