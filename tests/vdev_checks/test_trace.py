from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import accelerator


def ones(*shape):
    return torch.ones(shape, device="vdev:1")


def test_a_copy_names_both_ends(virtual):
    x, arriving = torch.ones(4), torch.Stream("vdev:2")
    with virtual.trace() as log, arriving:
        x.to("vdev:1").to("vdev:2").cpu()
    far = f"2/{arriving.stream_id}"
    assert [(e.stream, e.source, e.target, e.nbytes) for e in log if e.kind == "copy"] == [
        ("1/0", "cpu", "1/0", 16),
        ("1/0", "1/0", far, 16),
        (far, far, "cpu", 16),
    ]


def test_waits_name_the_recording_that_they_saw(virtual):
    event = torch.Event("vdev")
    with virtual.trace() as log:
        event.record(accelerator.current_stream(0))
        event.wait(accelerator.current_stream(1))
        event.record(accelerator.current_stream(0))
        event.synchronize()
    assert [(e.kind, e.device) for e in log] == [("record", 0), ("wait", 1), ("record", 0), ("host_sync", 0)]
    assert log[0].event == log[1].event != log[2].event == log[3].event


@pytest.mark.parametrize(
    ("op", "shapes", "flops", "numbers"),
    [
        (torch.mm, [(2, 3), (3, 5)], 60, 6 + 15 + 10),
        (torch.addmm, [(5,), (2, 3), (3, 5)], 60, 5 + 6 + 15 + 10),
        (torch.bmm, [(4, 2, 3), (4, 3, 5)], 240, 24 + 60 + 40),
        (F.conv1d, [(1, 2, 8), (4, 2, 3)], 288, 16 + 24 + 24),
        (torch.Tensor.sin_, [(2, 3)], 0, 6),
    ],
)
def test_an_op_tells_its_work(virtual, op, shapes, flops, numbers):
    arguments = [ones(*shape) for shape in shapes]
    with virtual.trace() as log:
        op(*arguments)
    (entry,) = log
    assert (entry.flops, entry.nbytes) == (flops, 4 * numbers)


@pytest.mark.parametrize(
    ("use", "syncs"),
    [
        (lambda x: x + 1, 0),
        (lambda x: x.to("vdev:2"), 0),
        (lambda x: x[x.long()], 0),
        (lambda x: x[x > 0], 1),
        (lambda x: x.sum().item(), 1),
        (torch.Tensor.cpu, 1),
        (torch.Tensor.nonzero, 1),
    ],
)
def test_host_syncs_are_logged(virtual, use, syncs):
    x = ones(2)
    with virtual.trace() as log:
        use(x)
    assert sum(entry.kind == "host_sync" for entry in log) == syncs


def test_a_copy_says_whether_it_is_pageable(virtual):
    pageable, pinned = torch.ones(4), torch.ones(4).pin_memory()
    with virtual.trace() as log:
        pageable.to("vdev:0"), pinned.to("vdev:0").to("vdev:1").cpu()
    assert [entry.pageable for entry in log if entry.kind == "copy"] == [True, False, False, True]


def test_events_tell_the_time_of_a_given_clock(virtual):
    x, clock = ones(2), virtual.EventClock(lambda entry: 0.5)
    start, end = (torch.Event("vdev:1", enable_timing=True) for _ in range(2))
    with virtual.trace(clock=clock) as log:
        x.sin()
        start.record(accelerator.current_stream(1))
        x.sin().cos(), torch.ones(2, device="vdev:0")
        end.record(accelerator.current_stream(1))
        assert start.elapsed_time(end) == 1000
        x.sin()
    assert sum(entry.kind == "op" for entry in log) == 5


def test_threads_are_told_apart(virtual):
    x = ones(2)
    with virtual.trace() as log, ThreadPoolExecutor(1) as pool:
        x.sin()
        pool.submit(x.sin).result()
        x.sin()
    assert log[0].thread == log[2].thread != log[1].thread


def test_traces_do_not_nest(virtual):
    with virtual.trace(), pytest.raises(RuntimeError, match="already"), virtual.trace():
        pass
