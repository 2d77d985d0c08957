"""Small stream programs whose timing can be worked out by hand. A kernel takes 10 and a copy 4."""

import pytest
import torch
from torch import accelerator

from tests.vdev import Entry
from tests.vdev.replay import replay, roofline


def timed(log, **options):
    return replay(log, lambda entry: 10 if entry.kind == "op" else 4, **options)


def kernel(stream, thread=0):
    return Entry("op", stream, thread)


def copy(source, target):
    return Entry("copy", target if source == "cpu" else source, source=source, target=target)


def record(stream, event):
    return Entry("record", stream, event=event)


def wait(stream, event):
    return Entry("wait", stream, event=event)


def sync(stream, what, event=None):
    return Entry("host_sync", stream, what=what, event=event)


PROGRAMS = {
    "nothing": ([], 0),
    "a stream keeps its order": ([kernel("0/0"), kernel("0/0")], 20),
    "devices overlap": ([kernel("0/0"), kernel("1/0")], 10),
    "streams share their device": ([kernel("0/0"), kernel("0/1")], 20),
    "a wait ends at the record": (
        [kernel("0/0"), record("0/0", 0), kernel("0/0"), wait("1/0", 0), kernel("1/0")],
        20,
    ),
    "an event from before the log has happened": ([wait("0/0", 7), kernel("0/0")], 10),
    "a waiting stream leaves its device to the others": (
        [kernel("0/0"), record("0/0", 0), wait("1/1", 0), kernel("1/1"), kernel("1/0")],
        20,
    ),
    "a copy waits for its target, and holds its source": (
        [kernel("1/0"), copy("0/0", "1/0"), kernel("0/0")],
        24,
    ),
    "a copy waits for its source, and holds its target": (
        [kernel("0/0"), copy("0/0", "1/0"), kernel("1/0")],
        24,
    ),
    "a copy on side streams overlaps": ([kernel("0/0"), kernel("1/0"), copy("0/1", "1/1")], 10),
    "copies share their link": ([copy("0/1", "1/1"), copy("0/2", "1/2")], 8),
    "a link works both ways at once": ([copy("0/1", "1/1"), copy("1/2", "0/2")], 4),
    "a copy within a device is a kernel": ([kernel("0/0"), copy("0/1", "0/1")], 14),
    "host copies hold only their stream": ([copy("cpu", "0/0"), copy("1/0", "cpu"), kernel("0/0")], 14),
    "a sync holds its thread": ([kernel("0/0"), sync("0/0", "stream"), kernel("1/0")], 20),
    "a sync holds no other thread": ([kernel("0/0"), sync("0/0", "stream"), kernel("1/0", thread=1)], 10),
    "a stream sync ignores other streams": ([kernel("0/1"), sync("0/0", "stream"), kernel("1/0")], 10),
    "a device sync covers every stream": ([kernel("0/1"), sync("0/0", "device"), kernel("1/0")], 20),
    "an event sync ends at the record": (
        [kernel("0/0"), record("0/0", 0), kernel("0/0"), sync("0/0", "event", 0), kernel("1/0")],
        20,
    ),
    "a late thread delays the next on its stream": (
        [kernel("0/0"), sync("0/0", "stream"), record("1/0", 0), kernel("1/0", 1), kernel("2/0", 1)],
        20,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_makespan(name):
    log, makespan = PROGRAMS[name]
    assert timed(log).makespan == makespan


def test_busy_time_and_spans():
    result = timed([kernel("0/0"), copy("0/0", "1/0"), kernel("1/0"), copy("1/0", "1/0")])
    assert result.busy == {0: 10, 1: 14}
    assert [(start, end) for _, start, end in result.spans] == [(0, 10), (10, 14), (14, 24), (24, 28)]


def test_launches_run_ahead_of_a_device_but_one_at_a_time():
    assert timed([kernel("0/0")] * 3, launch=1).makespan == 31
    assert timed([kernel(f"{i}/0", thread=i) for i in range(3)], launch=20).makespan == 70


def test_roofline_takes_the_slower_of_arithmetic_and_memory():
    duration = roofline(flops=10, memory=4, link=2)
    product = Entry("op", "0/0", what="aten::mm", shapes=((2, 3), (3, 5), (2, 5)))
    assert duration(product._replace(nbytes=8)) == 6
    assert duration(product._replace(nbytes=80)) == 20
    assert duration(copy("0/0", "0/0")._replace(nbytes=80)) == 20
    assert duration(copy("0/0", "1/0")._replace(nbytes=80)) == 40


@pytest.mark.parametrize(("link_streams", "makespan"), [(True, 10 + 4 + 4 * 10), (False, 4 * 14 + 10)])
def test_a_traced_pipeline_hides_its_copies_only_on_link_streams(virtual, link_streams, makespan):
    producer, consumer = accelerator.current_stream(0), accelerator.current_stream(1)
    leaving, arriving = (torch.Stream(s.device) if link_streams else s for s in (producer, consumer))
    x = torch.ones(4, device="vdev:0")
    with virtual.trace() as log:
        for _ in range(4):
            sent = x.sin()
            leaving.wait_stream(producer)
            with leaving, arriving:
                received = sent.to("vdev:1")
            sent.record_stream(leaving)
            received.record_stream(consumer)
            consumer.wait_stream(arriving)
            received.cos()
    result = timed(log)
    assert (result.makespan, result.busy) == (makespan, {0: 40, 1: 40})
