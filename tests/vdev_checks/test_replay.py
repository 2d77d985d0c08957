"""Small stream programs whose timing can be worked out by hand. A kernel takes 10 and a copy 4."""

import pytest
import torch
from torch import accelerator

from tests.vdev import Entry
from tests.vdev.replay import Machine, replay, steadied


def timed(log, launch=0, **options):
    return replay(log, Machine(launch=launch, **options), lambda entry: 10 if entry.kind == "op" else 4)


def kernel(stream, thread=0, host=0):
    return Entry("op", stream, thread, host=host)


def copy(source, target, **fields):
    return Entry("copy", target if source == "cpu" else source, source=source, target=target, **fields)


def record(stream, event):
    return Entry("record", stream, event=event)


def wait(stream, event):
    return Entry("wait", stream, event=event)


def sync(stream, what, event=None, thread=0):
    return Entry("host_sync", stream, thread, what, event)


def does(thread, kind, number=0, **fields):
    """Something that a thread does to the lock, queue or condition of this number."""
    return Entry(kind, thread=thread, event=number, **fields)


def stalls(thread):
    """The thread stands still for 10, on a device that has its number."""
    return [kernel(f"{thread}/0", thread), sync(f"{thread}/0", "stream", thread=thread)]


def locked(thread, *entries, lock=0):
    return [does(thread, "acquire", lock), *entries, does(thread, "release", lock)]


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
    "uploads and copies from a peer share the way in": ([copy("cpu", "1/1"), copy("0/1", "1/2")], 8),
    "downloads and copies to a peer share the way out": ([copy("0/1", "cpu"), copy("0/2", "1/2")], 8),
    "each device has its own way to the host": ([copy("cpu", "0/0"), copy("cpu", "1/0")], 4),
    "a pinned upload leaves its thread free": ([copy("cpu", "0/0", nbytes=1 << 20), kernel("1/0")], 10),
    "a pageable upload holds it": ([copy("cpu", "0/0", nbytes=1 << 20, pageable=True), kernel("1/0")], 14),
    "unless it is small": ([copy("cpu", "0/0", nbytes=64, pageable=True), kernel("1/0")], 10),
    "the host's time hides behind a kernel": ([kernel("0/0"), kernel("0/0", host=7)], 20),
    "until it is the longer": ([kernel("0/0"), kernel("0/0", host=17)], 27),
    "threads share one interpreter": ([kernel("0/0", 0, host=7), kernel("1/0", 1, host=7)], 24),
    "a stalled thread leaves it to the others": ([*stalls(0), kernel("1/0", 1, host=7)], 17),
    "a host op holds its thread": ([Entry("host_op"), kernel("0/0")], 14),
    "but not the interpreter": ([Entry("host_op"), kernel("0/0", 1, host=1)], 11),
    "the host's last work counts": ([kernel("0/0"), Entry("end", host=15)], 15),
    "a lock keeps others out": ([*locked(0, *stalls(0)), *locked(1, *stalls(1))], 20),
    "two locks do not": ([*locked(0, *stalls(0)), *locked(1, *stalls(1), lock=1)], 10),
    "a lock goes to who asks first": ([*stalls(0), *locked(0), *locked(1), kernel("1/0", 1)], 10),
    "a reentrant lock is held to its last release": (
        [*locked(0, *locked(0), *stalls(0)), *locked(1, *stalls(1))],
        20,
    ),
    "a thread takes no lock before its turn on a stream": (
        [*stalls(0), kernel("3/0", 0), *locked(1, kernel("3/0", 1)), *locked(2, *stalls(2), *stalls(2))],
        30,
    ),
    "a holder may wait for an earlier holder": (
        [
            *stalls(0),
            *locked(0),
            does(1, "acquire"),
            does(0, "put", 5),
            does(1, "get", 5),
            does(1, "release"),
        ],
        10,
    ),
    "a lock that another thread releases is a signal": (
        [does(1, "acquire"), *stalls(0), does(0, "release"), does(1, "acquire"), kernel("1/0", 1)],
        20,
    ),
    "a get waits for its put": ([*stalls(0), does(0, "put"), does(1, "get"), kernel("1/0", 1)], 20),
    "but not for a later one": (
        [does(0, "put"), *stalls(0), does(0, "put"), does(1, "get", backlog=1), kernel("1/0", 1)],
        10,
    ),
    "a condition is heeded after its notice": (
        [*stalls(0), does(0, "notify"), does(1, "heed"), kernel("1/0", 1)],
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


@pytest.mark.parametrize(("queue", "makespan"), [(4, 40), (3, 50), (1, 70)])
def test_a_full_queue_keeps_the_host_from_feeding_another_device(queue, makespan):
    assert timed([*[kernel("0/0")] * 4, *[kernel("1/0")] * 4], queue=queue).makespan == makespan


@pytest.mark.parametrize(("queue", "makespan"), [(3, 30), (1, 50)])
def test_a_thread_keeps_its_lock_while_its_queue_is_full(queue, makespan):
    log = [*locked(0, *[kernel("0/0", 0)] * 3), *locked(1, *[kernel("1/0", 1)] * 3)]
    assert timed(log, queue=queue).makespan == makespan


def test_the_time_of_the_host_and_of_links_is_added_up():
    result = timed([kernel("0/0", host=3), copy("0/0", "1/0"), copy("cpu", "1/0")], launch=1, host_scale=2)
    assert (result.host, result.links) == (9, {(0, "out"): 4, (1, "in"): 8})


def test_roofline_takes_the_slower_of_arithmetic_and_memory():
    duration = Machine(flops=10, memory=4, link=2, pageable=1, host_memory=5, least_kernel=3).duration
    product = Entry("op", "0/0", what="aten::mm", shapes=((2, 3), (3, 5), (2, 5)))
    assert duration(product._replace(nbytes=8)) == 6
    assert duration(product._replace(nbytes=80)) == 20
    assert duration(copy("0/0", "0/0")._replace(nbytes=80)) == 20
    assert duration(copy("0/0", "1/0")._replace(nbytes=80)) == 40
    assert duration(copy("cpu", "1/0", nbytes=80, pageable=True)) == 80
    assert duration(Entry("host_op", nbytes=80)) == 16
    assert duration(kernel("0/0")) == 3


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


def test_only_host_work_that_repeats_is_steadied_and_each_place_by_itself():
    def layer(noise):
        times = {"norm": 50, "mm": 1, "add": 1, "silu": 1, "mul": 1}
        return [Entry("op", "0/0", what=name, host=time * noise) for name, time in times.items()]

    log = [entry for index in range(20) for entry in layer(1 if index % 2 else 3)]
    log.append(Entry("op", "0/0", what="mm", host=1000))
    steady = steadied(log)
    assert [entry.host for entry in steady[50:55]] == [50, 1, 1, 1, 1]
    assert steady[-1].host == 1000
