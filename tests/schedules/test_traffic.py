from collections import deque

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipehelper.schedules import NAMES, Kind, auto, backward_only, build, forward_only, layout, workload
from tests.schedules.steps import chunk_counts, costs_for, placements

SIZES = {"hidden_size": 16, "seq_length": 8}


def aicb(devices, chunks, device):
    """The label and phase of each event of AICB 23eec3c4's 1F1B workload, by its three phases."""

    def message(label, phase):
        absent = device == (0 if label.endswith("prev") else devices - 1)
        return [] if absent else [(label, f"{phase}_step")]

    forward = [("", "forward_step"), ("", "forward_step"), ("FORWARD", "forward_step")]
    backward = [("BACKWARD", "backward_step"), *message("send_prev", "backward")]
    warm_up = min(devices - 1 - device, chunks)
    events = warm_up * [*message("recv_prev", "forward"), *forward, *message("send_next", "forward")]
    for index in range(chunks - warm_up):
        events += message("recv_prev", "backward" if index else "forward")
        events += [*forward, *message("recv_next", "forward"), *message("send_next", "forward"), *backward]
    return events + warm_up * [*message("recv_next", "backward"), *backward]


def replay(ranks):
    """Run the lists with blocking, unbuffered messages, and return the events that are left over."""
    queues = {rank: deque(events) for rank, events in ranks.items()}
    received = {rank: set() for rank in ranks}
    computed = {rank: set() for rank in ranks}
    moved = True
    while moved:
        moved = False
        for rank, queue in queues.items():
            while queue and queue[0].peer is None:
                event, moved = queue.popleft(), True
                if event.type == "computation":
                    computed[rank].add(
                        (event.turn.stage, event.turn.kind.replace("I", "B"), event.turn.chunk)
                    )
                    received[rank].discard(event.turn)
            if queue and queue[0].type == "isend" and queues[queue[0].peer]:
                send, receive = queue[0], queues[queue[0].peer][0]
                if (receive.type, receive.peer) == ("irecv", rank):
                    assert (send.turn, send.bytes) == (receive.turn, receive.bytes)
                    stage, kind, chunk = send.turn
                    source = (stage - 1, "F", chunk) if kind is Kind.FORWARD else (stage + 1, "B", chunk)
                    assert source in computed[rank], "sent before it was computed"
                    received[send.peer].add(receive.turn)
                    queue.popleft(), queues[send.peer].popleft()
                    moved = True
    assert not any(received.values()), "received after the turn that needs it"
    return [event for queue in queues.values() for event in queue]


@pytest.mark.parametrize("devices", range(2, 9))
def test_1f1b_is_aicbs_event_for_event(devices):
    for chunks in (1, 2, 3, devices - 1, devices, devices + 1, 16):
        schedule = build("1f1b", range(devices), chunks)
        for device in range(devices):
            events = workload(schedule, device, **SIZES)
            assert [(event.label, event.stage) for event in events] == aicb(devices, chunks, device)


def test_sizes_and_groups_are_aicbs():
    sizes = {
        "hidden_size": 1024,
        "seq_length": 128,
        "micro_batch": 2,
        "tensor_parallel": 2,
        "data_parallel": 2,
    }
    events = workload(build("1f1b", range(3), 3), 6, **sizes)
    assert [(*event[:3], *event[5:9]) for event in events[:5]] == [
        ("irecv", "pp_group", 524288, 1, None, None, 2),
        ("broadcast", "tp_group", 40, 2, 0, None, None),
        ("broadcast", "tp_group", 2144, 2, 0, None, None),
        ("computation", None, 0, None, None, None, None),
        ("isend", "pp_group", 524288, 1, None, None, 10),
    ]


@settings(max_examples=80)
@given(st.sampled_from([*NAMES, "auto", forward_only, backward_only]), placements, chunk_counts, st.data())
def test_a_blocking_replay_finishes(name, placement, chunks, data):
    if name == "auto":
        schedule = auto(placement, chunks, data.draw(costs_for(placement)))
    else:
        schedule = name(placement, chunks) if callable(name) else build(name, placement, chunks)
    ranks = {
        2 * d + 1: workload(schedule, 2 * d + 1, data_parallel=2, **SIZES) for d in range(max(placement) + 1)
    }
    assert replay(ranks) == []
    for events, order in zip(ranks.values(), schedule.orders, strict=True):
        assert tuple(event.turn for event in events if event.type == "computation") == order
    crossings = sum(placement[stage] != placement[stage + 1] for stage in range(len(placement) - 1))
    sends = sum(event.type == "isend" for events in ranks.values() for event in events)
    assert sends == crossings * chunks * (1 if callable(name) else 2)


def test_the_replay_sees_a_deadlock():
    ranks = {rank: workload(build("1f1b", (0, 1), 2), rank, **SIZES) for rank in (0, 1)}
    at = [event.label for event in ranks[0]].index("recv_next")
    ranks[0][at : at + 2] = reversed(ranks[0][at : at + 2])
    assert replay(ranks)


def test_a_peer_that_the_label_does_not_imply_is_spelled_out():
    events = workload(build("zb-v", layout("zb-v", 3), 1), 1, **SIZES)
    sends = [(event.label, event.peer, event.dst) for event in events if event.type == "isend"]
    assert sends == [("send_next", 2, None), ("send_next", 0, 0), ("send_prev", 2, 2), ("send_prev", 0, None)]


@pytest.mark.parametrize(
    "name", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
)
def test_the_element_size_follows_the_dtype(name):
    dtype = getattr(torch, name)
    for given_as in (name, dtype, str(dtype)):
        assert workload(build("1f1b", (0, 1), 1), 1, dtype=given_as, **SIZES)[0].bytes == 128 * dtype.itemsize


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rank": 2}, "rank must be from 0 to 1, not 2"),
        ({"hidden_size": 0}, "hidden_size must be from 1"),
        ({"micro_batch": 1.5}, "micro_batch must be a whole number"),
        ({"dtype": "float7"}, "Unknown dtype 'float7'"),
        ({"dtype": float}, "Unknown dtype"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        workload(build("1f1b", (0, 1), 2), **{"rank": 0, **SIZES, **change})
