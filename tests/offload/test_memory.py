"""What streaming moves and holds, as the virtual devices count it."""

import copy

import pytest
import torch

from pipehelper import Pipeline
from pipehelper.placement.quantised import nbytes
from tests.offload.tools import allocated, downloaded, size_of, streamed_weights, streaming, uploaded
from tests.support import LanguageModel, assert_same_gradients, language_loss, tokens
from tests.vdev.replay import Machine, replay

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def wide(layers):
    """Its weights are far larger than its activations."""
    return LanguageModel(layers, width=128)


def test_a_model_ten_times_the_capacity_trains_exactly(accelerators, virtual):
    model, devices, batches = wide(52), accelerators[:1], [tokens(2, 3) for _ in range(2)]
    reference, capacity = copy.deepcopy(model), size_of(model) // 10
    virtual.set_capacity(0, allocated(devices)[0] + capacity)
    options = {"memory": capacity, "example": batches[0], "compute_loss": language_loss}
    pipe = Pipeline(model, devices, offload=True, chunks=2, **options)
    optimizers = [torch.optim.AdamW(each.parameters(), 1e-3, eps=1e-2) for each in (model, reference)]
    for batch in batches:
        language_loss(reference, batch).backward()
        pipe.forward_backward(batch, language_loss)
        assert_same_gradients(model, reference, rtol=1e-3, atol=1e-4)
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("way", ["step", "pipe", "direct", "scoring"])
@pytest.mark.parametrize("frozen", [False, True])
def test_one_upload_serves_all_chunks(accelerators, virtual, way, count, frozen):
    model, batch, devices = wide(8), tokens(4, 2), accelerators[:count]
    model.layers.requires_grad_(not frozen)
    pipe = streaming(model, devices, chunks=4)
    run = {
        "step": lambda: pipe.forward_backward(batch, language_loss),
        "pipe": lambda: language_loss(pipe, batch).backward(),
        "direct": lambda: language_loss(model, batch).backward(),
        "scoring": torch.no_grad()(lambda: pipe(batch["ids"])),
    }[way]
    run()
    between = allocated(devices)
    with virtual.trace() as log:
        run()
    weights, layer = sum(map(nbytes, streamed_weights(pipe))), size_of(model.layers[0])
    assert weights <= uploaded(log) < weights * (1 if way == "scoring" else 2) + layer / 2
    assert downloaded(log) == pytest.approx(weights * (not frozen and way != "scoring"), abs=layer / 2)
    assert allocated(devices) == between
    large = [entry for entry in log if entry.crosses_a_link and entry.nbytes > layer / 4]
    computing = {entry.stream for entry in log if entry.flops}
    assert large and not any(entry.pageable or entry.stream in computing for entry in large)


def machine(link):
    """Only products and copies take time. At a `link` of 1, a weight's upload lasts as long as 32 tokens."""
    return Machine(flops=16e6, link=link * 1e6, memory=1e15, least_kernel=0, launch=0)


@pytest.mark.parametrize("count", [1, 2])
def test_transfers_hide_behind_compute(accelerators, virtual, count):
    model, batch = wide(16), tokens(8, 8)
    pipe = streaming(model, accelerators[:count], chunks=4)
    pipe.forward_backward(batch, language_loss)
    with virtual.trace() as log:
        pipe.forward_backward(batch, language_loss)
    slow, instant = replay(log, machine(1)), replay(log, machine(1e6))
    assert max(slow.links.values()) > 0.25 * instant.makespan
    assert slow.makespan < 1.1 * instant.makespan


@pytest.mark.parametrize(("link", "is_limit"), [(0.1, True), (10, False)])
def test_the_profile_shows_uploads_and_says_when_they_are_the_limit(accelerators, virtual, link, is_limit):
    pipe, batch = streaming(wide(8), accelerators[:2], chunks=2), tokens(4, 8)
    pipe.forward_backward(batch, language_loss)
    with virtual.trace(clock=virtual.EventClock(machine(link).duration)):
        with pipe.profile() as profile:
            pipe.forward_backward(batch, language_loss)
        text = str(profile)
    assert "to vdev:1" in text and "U upload" in text
    assert len(profile.busy) == 2
    assert ("The link is the limit" in text) == is_limit, text
