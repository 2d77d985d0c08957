import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipehelper.schedules import (
    NAMES,
    Costs,
    Kind,
    backward_only,
    build,
    forward_only,
    layout,
    simulate,
    validate,
)
from pipehelper.schedules.traits import traits
from tests.schedules.recorded import PEERS, RIVAL_OF
from tests.schedules.steps import assert_in_chunk_order, chunk_counts, costs_for, most_under_way, placements

ODD_PATHS = [(0, 1, 0, 1), (0, 1, 2, 0), (0, 2), (0, 1, 2, 2, 1), (1, 0, 0, 2), (0, 1, 2, 3, 3, 2, 1, 0)]


def timeline(name, devices, chunks, stages_per_device=None):
    return simulate(build(name, layout(name, devices, stages_per_device), chunks))


@pytest.mark.parametrize(("devices", "chunks"), PEERS)
def test_no_worse_than_the_peers(devices, chunks):
    for name, peer in zip(RIVAL_OF, PEERS[devices, chunks], strict=True):
        ours = timeline(name, devices, chunks)
        if peer:
            assert ours.makespan <= peer[0], name
            assert max(ours.peak) <= peer[1], name


@pytest.mark.parametrize(("devices", "chunks"), PEERS)
def test_gpipe_and_1f1b_follow_their_closed_forms(devices, chunks):
    gpipe, alternating = timeline("gpipe", devices, chunks), timeline("1f1b", devices, chunks)
    assert gpipe.makespan == alternating.makespan == 3 * (chunks + devices - 1)
    assert gpipe.peak == (chunks,) * devices
    assert alternating.peak == tuple(min(chunks, devices - device) for device in range(devices))


@pytest.mark.parametrize("devices", [*range(1, 10), 13, 20])
def test_zb_v_meets_the_bound(devices):
    for chunks in (2 * devices - 1, 2 * devices, 4 * devices + 1):
        ours = timeline("zb-v", devices, chunks)
        assert ours.makespan == 3 * chunks + (devices - 1) / 2
        assert max(ours.peak) <= devices


@pytest.mark.parametrize(("devices", "loops"), list(itertools.product([1, 2, 3, 5], [1, 2, 3, 4])))
def test_interleaved_keeps_its_bubble_when_devices_do_not_divide_chunks(devices, loops):
    for chunks in range(devices, 3 * devices + 2):
        ours = timeline("interleaved", devices, chunks, loops)
        assert ours.makespan == pytest.approx(3 * chunks + 3 * (devices - 1) / loops)


@pytest.mark.parametrize(
    ("name", "orders"),
    [
        ("sequential", ["0F0 0B0 0F1 0B1 0F2 0B2", "1F0 1B0 1F1 1B1 1F2 1B2"]),
        ("gpipe", ["0F0 0F1 0F2 0B0 0B1 0B2", "1F0 1F1 1F2 1B0 1B1 1B2"]),
        ("1f1b", ["0F0 0F1 0B0 0F2 0B1 0B2", "1F0 1B0 1F1 1B1 1F2 1B2"]),
        ("zb-h1", ["0F0 0F1 0I0 0W0 0F2 0I1 0W1 0I2 0W2", "1F0 1I0 1F1 1I1 1W0 1F2 1I2 1W1 1W2"]),
        (
            "interleaved",
            [
                "0F0 0F1 0F2 2F0 2F1 2F2 2B0 2B1 2B2 0B0 0B1 0B2",
                "1F0 1F1 1F2 3F0 3B0 3F1 3B1 3F2 3B2 1B0 1B1 1B2",
            ],
        ),
    ],
)
def test_canonical_orders(name, orders):
    assert str(build(name, layout(name, 2), 3)).splitlines() == orders


def test_layouts():
    assert layout("auto", 3) == layout("zb-h1", 3) == (0, 1, 2)
    assert layout("interleaved", 2) == (0, 1, 0, 1)
    assert layout("interleaved", 2, 3) == (0, 1, 0, 1, 0, 1)
    assert layout("zb-v", 3) == layout("v-half", 3) == (0, 1, 2, 2, 1, 0)
    assert layout("zb-v", 2, 3) == (0, 1, 1, 0, 0, 1)


@settings(max_examples=150)
@given(st.sampled_from(NAMES), placements, chunk_counts)
def test_every_name_runs_on_every_placement(name, placement, chunks):
    schedule = build(name, placement, chunks)
    validate(schedule)
    assert_in_chunk_order(schedule)
    kinds = {turn.kind for order in schedule.orders for turn in order}
    assert kinds == ({"F", "I", "W"} if name in ("zb-h1", "zb-v", "v-half") else {"F", "B"})


@pytest.mark.parametrize("placement", ODD_PATHS)
@pytest.mark.parametrize("name", NAMES[2:])
def test_odd_paths_overlap_in_bounded_memory(name, placement):
    devices = len(set(placement))
    ours = simulate(build(name, placement, 36))
    assert ours.makespan < (1.4 if name == "v-half" else 1.25) * 3 * 36  # the work of one device is 3 * 36
    assert max(ours.peak) <= {"v-half": devices // 2 + 1, "interleaved": devices + 0.5}.get(name, devices)


@given(placements, chunk_counts)
def test_sequential_never_overlaps(placement, chunks):
    spans = simulate(build("sequential", placement, chunks)).spans
    assert all(first.end <= second.start for first, second in itertools.pairwise(spans))


@settings(max_examples=60)
@given(placements, st.integers(1, 30), st.booleans(), st.data())
def test_one_way_orders_keep_the_busiest_device_fed(placement, chunks, forward, data):
    schedule = (forward_only if forward else backward_only)(placement, chunks)
    validate(schedule, forward=forward, backward=not forward)
    assert_in_chunk_order(schedule)
    assert {turn.kind for order in schedule.orders for turn in order} == {
        Kind.FORWARD if forward else Kind.BACKWARD
    }
    times = data.draw(costs_for(placement)).forward
    busiest = max(sum(t for t, home in zip(times, placement, strict=True) if home == d) for d in placement)
    makespan = simulate(schedule, Costs(times, times, 0)).makespan
    assert makespan <= (chunks + len(placement) - 1) * busiest * (1 + 1e-9)


@pytest.mark.parametrize("placement", ODD_PATHS)
def test_forward_only_finishes_chunks_as_it_goes(placement):
    assert most_under_way(simulate(forward_only(placement, 100))) <= len(placement)


def test_results_are_cached_whatever_holds_the_placement():
    assert build("zb-v", [0, 1, 1, 0], 4) is build("zb-v", (0, 1, 1, 0), 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: build("2f2b", (0, 1), 2), "Unknown schedule '2f2b'; choose from sequential, gpipe, 1f1b"),
        (lambda: build(None, (0, 1), 2), "Unknown schedule None"),
        (lambda: build("1f1b", (), 2), "number of stages must be from 1"),
        (lambda: build("1f1b", 4, 2), "placement must list each stage's device"),
        (lambda: build("1f1b", (0, -1), 2), "device index must be from 0"),
        (lambda: build("1f1b", (0, 10**12), 2), "device index must be from 0"),
        (lambda: build("1f1b", (0, 1), 0), "chunks must be from 1"),
        (lambda: build("1f1b", (0, 1), 2.0), "chunks must be a whole number"),
        (lambda: build("1f1b", (0, 1), True), "chunks must be a whole number"),
        (lambda: build("1f1b", range(4000), 10**6), "above the limit"),
        (lambda: layout("1f1b", 10**12), "devices must be from 1"),
        (lambda: layout("interleaved", 2, 0), "stages per device must be from 1"),
        (lambda: layout("interleaved", 4000, 4000), "devices times stages per device"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("name", NAMES)
def test_the_traits_describe_the_order(name):
    spans = simulate(build(name, layout(name, 3), 6)).spans
    assert traits(name).splits_backward == any(span.turn.kind == "W" for span in spans)
    assert traits(name).is_serial == all(a.end <= b.start for a, b in itertools.pairwise(spans))
    assert traits("auto").is_tuned and not traits(name).is_tuned
