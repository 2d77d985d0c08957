import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipehelper.schedules import (
    NAMES,
    Costs,
    Kind,
    Schedule,
    Turn,
    build,
    forward_only,
    layout,
    simulate,
    validate,
)
from tests.schedules.recorded import PAPER
from tests.schedules.steps import chunk_counts, costs_for, placements


def test_a_step_timed_by_hand():
    schedule = Schedule.parse(["0F0 0F1 0B0 0B1", "1F0 1I0 1F1 1I1 1W0 1W1"])
    timeline = simulate(schedule, Costs(forward=[1, 2], input=[1, 3], weight=[2, 1], transfer=0.5))
    assert {str(span.turn): (span.start, span.end) for span in timeline.spans} == {
        "0F0": (0, 1),
        "0F1": (1, 2),
        "1F0": (1.5, 3.5),
        "1I0": (3.5, 6.5),
        "0B0": (7, 10),
        "1F1": (6.5, 8.5),
        "1I1": (8.5, 11.5),
        "0B1": (12, 15),
        "1W0": (11.5, 12.5),
        "1W1": (12.5, 13.5),
    }
    assert timeline.makespan == 15
    assert timeline.idle == pytest.approx((7 / 15, 3 / 15))
    assert timeline.peak == (2, 2)


def test_stages_on_one_device_pay_no_transfer():
    assert simulate(build("sequential", (0, 0, 1), 1), Costs(transfer=[100, 10])).makespan == 9 + 2 * 10


def test_peaks_weigh_activations_by_size():
    schedule = Schedule.parse("0F0 0F1 1F0 1B0 0B0 1F1 1B1 0B1")
    assert simulate(schedule).peak == (1.5,)
    assert simulate(schedule, Costs(activation=[30, 10])).peak == (1.75,)
    assert simulate(schedule, Costs(activation=0)).peak == (0,)


def test_chunks_may_go_in_any_order():
    assert simulate(Schedule.parse(["0F0 0F1 0B1 0B0", "1F0 1F1 1B1 1B0"])).makespan == 9


@pytest.mark.parametrize("row", PAPER, ids=lambda row: f"{row[0]}x{row[1]}")
def test_the_zero_bubble_table(row):
    devices, chunks, *times, loops, alternating, interleaved, zb_h1 = row

    def makespan(name, stages_per_device=1):
        placement = layout(name, devices, stages_per_device)
        return simulate(build(name, placement, chunks), Costs.per_device(placement, *times)).makespan

    work = chunks * sum(times[:3])
    assert 1 - work / makespan("1f1b") == pytest.approx(alternating, abs=1e-4)
    assert 1 - work / makespan("zb-h1") == pytest.approx(zb_h1, abs=1e-4)
    # The paper's script lets only the first chunk of a convoy wait for the link from the first device to the
    # last. One backward so starts before its gradient has come, which saves one transfer per device.
    skipped = devices * times[3]
    assert 1 - work / (makespan("interleaved", loops) - skipped) == pytest.approx(interleaved, abs=1e-4)


@given(st.sampled_from(NAMES), placements, chunk_counts, st.data())
def test_every_turn_starts_as_early_as_it_can(name, placement, chunks, data):
    costs, schedule = data.draw(costs_for(placement)), build(name, placement, chunks)
    spans = {span.turn: span for span in simulate(schedule, costs).spans}

    def arrival(stage, kinds, chunk, receiver):
        end = sum(spans[stage, kind, chunk].end for kind in kinds if (stage, kind, chunk) in spans)
        crosses = 0 <= stage < len(placement) and placement[stage] != placement[receiver]
        return end + (costs.transfer[min(stage, receiver)] if crosses else 0)

    for order in schedule.orders:
        for before, turn in itertools.pairwise((None, *order)):
            source = {"F": (turn.stage - 1, "F"), "W": (turn.stage, "I")}.get(
                turn.kind, (turn.stage + 1, "BI")
            )
            free = spans[before].end if before else 0
            assert spans[turn].start == max(free, arrival(*source, turn.chunk, turn.stage))


@pytest.mark.parametrize(
    ("orders", "message"),
    [
        (["0F0 0B0", "1F0"], "device 1 omits 1B0"),
        (["0F0 0I0"], "device 0 omits 0W0"),
        (["0F0 0W0"], "device 0 omits 0I0"),
        (["0F0 0F0 0B0"], "device 0 runs 0F0 2 times"),
        (["0F0 0B0 0W0"], "runs 0W0, which is not part of the step"),
        (["0F0", "1F0 1B0 0B0"], "device 1 runs 0B0, which belongs on device 0"),
        (["0F0 0F1"], "device 0 omits 0B0; device 0 omits 0B1"),
        (["0F20"], r"and 33 more.$"),
        (["0B0 0F0"], r"\[0B0\] 0F0, and waits for 0F0 on device 0"),
        (["0F0 0W0 0I0"], r"0F0 \[0W0\] 0I0, and waits for 0I0"),
    ],
)
def test_validate_shows_the_fault(orders, message):
    with pytest.raises(ValueError, match=message):
        validate(Schedule.parse(orders))


def test_a_deadlock_shows_where_each_device_stands():
    with pytest.raises(ValueError, match="deadlocks") as caught:
        simulate(Schedule.parse(["0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1"]))
    assert str(caught.value).splitlines()[1:] == [
        "  device 0 stops at position 1, 0F0 [0B0] 0F1 0B1, and waits for 1B0 on device 1",
        "  device 1 stops at position 1, 1F0 [1F1] 1B0 1B1, and waits for 0F1 on device 0",
    ]


def test_a_schedule_without_its_devices_or_turns_is_refused():
    with pytest.raises(ValueError, match="device 1 omits 1F0"):
        simulate(Schedule((0, 1), 1, ((Turn(0, Kind.FORWARD, 0),),)))
    with pytest.raises(ValueError, match="device 0 omits 0F0"):
        simulate(Schedule((0,), 1, ((),)))


def test_forwards_alone_can_be_timed():
    timeline = simulate(forward_only((0, 1, 2), 5))
    assert (timeline.makespan, timeline.peak) == (7, (0, 0, 0))


@settings(max_examples=30)
@given(st.sampled_from(NAMES), placements, chunk_counts)
def test_notation_round_trips(name, placement, chunks):
    schedule = build(name, placement, chunks)
    assert Schedule.parse(str(schedule)) == schedule


@given(st.text() | st.text("0129FBIW \n"))
def test_any_text_is_a_schedule_or_a_value_error(text):
    try:
        schedule = Schedule.parse(text)
    except ValueError:
        return
    assert sum(map(len, schedule.orders)) == len(text.split())


@pytest.mark.parametrize("cost", [-1, math.nan, math.inf, 10**400, "1", None, True, [1, -1], [[1]], b"1", 1j])
def test_bad_costs_are_refused(cost):
    with pytest.raises(ValueError, match="weight must be"):
        Costs(weight=cost)


def test_costs_must_fit_the_stages():
    with pytest.raises(ValueError, match="forward has 3 values for 2 stages"):
        simulate(build("1f1b", (0, 1), 2), Costs(forward=[1, 1, 1]))
    with pytest.raises(ValueError, match="costs must be a Costs"):
        simulate(build("1f1b", (0, 1), 2), {"forward": 1})


def test_costs_per_device_are_shared_by_its_stages():
    assert Costs.per_device((0, 1, 0), forward=[4, 3]).forward == (2, 3, 2)
