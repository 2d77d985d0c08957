"""What GPUs would make of a step: its log, replayed with modelled times and CUDA's fences."""

import pytest
import torch
from torch import nn

from pipehelper import Pipeline, schedules
from pipehelper.runtime.memory.links import Link
from tests import support
from tests.runtime.test_transformers import llama
from tests.vdev.replay import Machine, replay

WIDTH, LENGTH = 16, 8
MATRIX_PRODUCT = 2 * LENGTH * WIDTH * WIDTH  # flops, and our unit of time: a layer's forward has about ten
QUICK_HOST = Machine(launch=0)  # these tests are about the order on the devices


def duration(entry):
    """Matrix products dominate, as in a large model. A copy between devices takes 1% of a layer's forward."""
    if entry.kind == "copy":
        return 0.1 * entry.nbytes / (4 * LENGTH * WIDTH) if entry.source != entry.target else 0.0
    return entry.flops / MATRIX_PRODUCT


def steady_step(virtual, devices, schedule):
    chunks = 2 * devices
    balance = [2 * devices // len(schedules.layout(schedule, devices))] * len(
        schedules.layout(schedule, devices)
    )
    model = llama(2 * devices, WIDTH)
    model.resize_token_embeddings(4)  # a head that weighs as little beside the layers as a large model's
    pipe = Pipeline(
        model, [f"vdev:{i}" for i in range(devices)], chunks=chunks, schedule=schedule, balance=balance
    )
    ids = torch.randint(4, (chunks, LENGTH))
    batch = {"input_ids": ids, "labels": ids}
    pipe.forward_backward(batch)
    with virtual.trace() as log:
        pipe.forward_backward(batch)
    return log, chunks


def share_of_ideal(log, devices, chunks, schedule):
    """The ideal is the same schedule with the same work on each device, and free transfers."""
    replayed = replay(log, QUICK_HOST, duration)
    work = [
        sum(duration(e) for e in log if e.kind == "op" and e.device == d) / chunks for d in range(devices)
    ]
    placement = schedules.layout(schedule, devices)
    thirds = [amount / 3 for amount in work]
    costs = schedules.Costs.per_device(placement, thirds, thirds, thirds)
    return (
        schedules.simulate(schedules.build(schedule, placement, chunks), costs).makespan / replayed.makespan
    )


@pytest.mark.parametrize(("devices", "schedule"), [(4, "1f1b"), (8, "1f1b"), (4, "gpipe"), (4, "zb-h1")])
def test_a_llama_step_keeps_to_its_schedule(virtual, devices, schedule):
    log, chunks = steady_step(virtual, devices, schedule)
    assert 0.95 <= share_of_ideal(log, devices, chunks, schedule) <= 1.02


def test_it_would_not_with_copies_on_the_compute_streams(virtual, monkeypatch):
    def on_compute_streams(link, tensors, ready):
        copies = [tensor.to(link.target, non_blocking=True) for tensor in tensors]
        return copies, torch.accelerator.current_stream(
            link.target if link.target.index is not None else link.source
        ).record_event()

    monkeypatch.setattr(Link, "start", on_compute_streams)
    log, chunks = steady_step(virtual, 4, "1f1b")
    assert share_of_ideal(log, 4, chunks, "1f1b") < 0.95


@pytest.mark.parametrize("schedule", support.SCHEDULES)
def test_a_steady_step_never_waits_for_a_device(virtual, accelerators, schedule):
    pipe = Pipeline(
        support.LanguageModel(dropout=0.1), accelerators, chunks=4, schedule=schedule, recompute=2
    )
    scaler = torch.amp.GradScaler("vdev")
    for _ in range(3):
        with virtual.trace() as log, torch.autocast("vdev"):
            pipe.forward_backward(support.tokens(), support.language_loss, scaler=scaler)
    assert any(entry.kind == "copy" for entry in log)
    assert not [entry for entry in log if entry.kind == "host_sync"]


def between_devices(log):
    moved = {}
    for entry in log:
        if (
            entry.kind == "copy"
            and "cpu" not in (entry.source, entry.target)
            and entry.source != entry.target
        ):
            moved.setdefault((int(entry.source[0]), int(entry.target[0])), []).append(entry.nbytes)
    return moved


def test_side_inputs_are_relayed_and_a_tied_weight_crosses_once(virtual, accelerators):
    pipe = Pipeline(support.LanguageModel(), accelerators, chunks=3, schedule="1f1b", balance=[2] * 4)
    batch = support.tokens(rows=3, length=6)
    for _ in range(2):
        with virtual.trace() as log:
            pipe.forward_backward(batch, support.language_loss)
    activation, mask, weight = 6 * support.WIDTH * 4, 6 * 4, support.VOCABULARY * support.WIDTH * 4
    assert between_devices(log) == {
        **{(stage, stage + 1): [activation, mask] * 3 for stage in range(3)},
        **{(stage + 1, stage): [activation] * 3 for stage in range(3)},
        (0, 3): [weight],
        (3, 0): [weight],
    }


def test_a_second_model_keeps_the_devices_as_busy_as_a_second_call_does(accelerators, virtual):
    model, other, x = support.mlp(), support.mlp(), torch.randn(16, support.WIDTH)
    pipe, _ = Pipeline(model, accelerators, chunks=8, schedule="1f1b"), Pipeline(other, accelerators)

    def time_with(second):
        for _ in range(2):
            with virtual.trace() as log:
                pipe.forward_backward(x, lambda model, x: second(model(x)).mean())
        return replay(log, QUICK_HOST, lambda entry: float(bool(entry.flops))).makespan

    assert time_with(other) < 1.1 * time_with(model)


@torch.no_grad()
@pytest.mark.parametrize("check", [False, True])
def test_large_outputs_travel_while_later_chunks_compute(virtual, check):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2**12)), torch.randn(4, 64, 8)
    expected, x = model(x), x.to("vdev:0")
    pipe = Pipeline(model, ["vdev:0", "vdev:1"], chunks=4, check=check, balance=[1, 1])
    pipe(x)
    with virtual.trace() as log:
        found = pipe(x)
    torch.testing.assert_close(found.cpu(), expected)
    order = "".join(
        "c" if e.kind == "copy" else "p" for e in log if e.nbytes >= 2**20 and (e.kind == "copy" or e.flops)
    )
    assert order == "pc" * 4 and found.device == x.device
