"""Work on two streams is reported unless something puts it in order."""

import pytest
import torch
from torch import accelerator


@pytest.mark.parametrize(
    ("omitted", "findings"),
    [
        (None, set()),
        ("wait for the producer", {"missing wait"}),
        ("wait for the copy", {"missing wait"}),
        ("record the source", {"missing record_stream"}),
        ("record the result", {"missing record_stream"}),
    ],
)
def test_each_omission_in_a_side_stream_copy_is_found(virtual, omitted, findings):
    leaving, arriving = torch.Stream("vdev:0"), torch.Stream("vdev:1")
    x = torch.ones(4, device="vdev:0") * 2
    if omitted != "wait for the producer":
        leaving.wait_stream(accelerator.current_stream(0))
    with leaving, arriving:
        y = x.to("vdev:1", non_blocking=True)
    if omitted != "record the source":
        x.record_stream(leaving)
    if omitted != "wait for the copy":
        accelerator.current_stream(1).wait_stream(arriving)
    if omitted != "record the result":
        y.record_stream(accelerator.current_stream(1))
    z = y + 1
    del x, y
    assert {race.partition(":")[0] for race in virtual.take_races()} == findings
    assert z.tolist() == [3] * 4


@pytest.mark.parametrize(("second", "races"), [(slice(2, 4), 0), (slice(1, 3), 1)])
def test_only_writes_to_the_same_bytes_race(virtual, second, races):
    x, side = torch.zeros(4, device="vdev:0"), torch.Stream("vdev:0")
    accelerator.current_stream(0).synchronize()
    x[:2].fill_(1)
    with side:
        x[second].fill_(2)
    side.synchronize()
    assert len(virtual.take_races()) == races


def test_a_download_is_garbage_until_the_host_has_waited_for_it(virtual):
    y = torch.ones(2, device="vdev:1").to("cpu", non_blocking=True)
    accelerator.synchronize(0)
    assert y.isnan().all()
    accelerator.current_stream(1).synchronize()
    assert y.tolist() == [1, 1]


def test_a_stream_may_upload_its_own_download(virtual):
    y = torch.ones(2, device="vdev:1").to("cpu", non_blocking=True)
    assert y.to("vdev:1", non_blocking=True).tolist() == [1, 1]


@pytest.mark.parametrize("engine_threads", [True, False])
def test_backward_runs_on_the_forward_stream_and_joins_the_callers(virtual, engine_threads):
    side = torch.Stream("vdev:1")
    with side:
        weight = torch.zeros(2, device="vdev:1", requires_grad=True)
        loss = weight.sin().sum()
    accelerator.current_stream(1).wait_stream(side)
    with virtual.trace() as log, torch.autograd.set_multithreading_enabled(engine_threads):
        loss.backward()
    assert {entry.stream for entry in log if entry.what == "aten::cos"} == {f"1/{side.stream_id}"}
    assert (weight.grad + 1).tolist() == [2, 2]
