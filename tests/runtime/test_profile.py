"""Seeing a real run, and the `auto` schedule that learns from one."""

import copy
import itertools
import json
import time

import pytest
import torch
from torch import nn

from pipehelper import Chunks, Pipeline, schedules
from pipehelper.runtime.executor.timer import TurnTiming
from pipehelper.runtime.timing.profile import Profile
from tests import support
from tests.runtime.probes import Script, numbered


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
def test_a_profile_holds_every_turn_in_order(devices, schedule, tmp_path):
    pipe = Pipeline(support.mlp(), devices, chunks=4, schedule=schedule)
    pipe.forward_backward(support.pairs(), support.squared_error)
    with pipe.profile() as profile:
        pipe.forward_backward(support.pairs(), support.squared_error)
        with pytest.raises(RuntimeError, match="still recording"):
            profile.timeline  # noqa: B018
    pipe.forward_backward(support.pairs(), support.squared_error)

    expected = schedules.build(schedule, schedules.layout(schedule, 4), 4).orders
    assert tuple(tuple(span.turn for span in row) for row in profile.timeline.rows) == expected
    assert all(
        0 < busy <= 1 and idle == pytest.approx(1 - busy)
        for busy, idle in zip(profile.busy, profile.idle, strict=True)
    )
    assert str(devices[3]) in str(profile)
    assert "<svg" in profile._repr_svg_()
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" for event in events) == sum(map(len, expected))


def test_turns_are_labelled_in_torchs_profiler():
    pipe = Pipeline(support.mlp(), ["cpu", "cpu"], chunks=2, schedule="1f1b")
    with torch.profiler.profile() as profiler:
        pipe.forward_backward(support.pairs(), support.squared_error)
    turns = {f"pipehelper {stage}{kind}{chunk} on cpu" for stage in "01" for kind in "FB" for chunk in "01"}
    assert {event.name for event in profiler.events() if event.name.startswith("pipehelper")} == turns


@pytest.mark.parametrize(
    ("spans", "processor_share", "advice"),
    [
        ([(0, 10), (0, 10)], 1.0, []),
        ([(0, 10), (0, 10)], 0.5, ["The host is the limit", "fits one device"]),
        ([(0, 5), (5, 10)], 1.0, ["fits one device"]),
        ([(0, 10), (0, 4)], 1.0, ["away from cpu #0"]),
        ([(0, 7), (3, 10)], 1.0, ["idle for 30%"]),
    ],
)
def test_the_profile_says_what_holds_a_step_back(spans, processor_share, advice):
    profile = Profile([torch.device("cpu")] * 2)
    for worker, (start, end) in enumerate(spans):
        turn = schedules.Turn(worker, schedules.Kind.FORWARD, worker)
        profile._timings.append(TurnTiming(turn, worker, start, end, (end - start) * processor_share))
    profile._is_open = False
    assert len(profile.advice) == len(advice)
    assert all(words in note for words, note in zip(advice, profile.advice, strict=True))


def test_the_profile_says_when_a_batch_stayed_whole():
    pipe = Pipeline(support.mlp(), ["cpu", "cpu"])
    with pipe.profile() as profile:
        pipe.forward_backward(support.pairs(), support.squared_error)
    assert "one chunk" in profile.advice[0]


def test_auto_measures_two_steps_and_plans_once(monkeypatch):
    planned, plan = [], schedules.auto
    monkeypatch.setattr(schedules, "auto", lambda *given: planned.append(given[2]) or plan(*given))
    script = Script()
    script.action = lambda phase, layer, _: (phase, layer) == ("forward", 1) and time.sleep(0.02)
    pipe = Pipeline(script.model(2), ["cpu", "cpu"], chunks=4)
    for _ in range(5):
        pipe.forward_backward(numbered(4), script.loss)
    assumed, measured = planned
    assert assumed.forward[0] == assumed.forward[1]
    assert measured.forward[1] >= 0.02


def test_once_it_has_measured_auto_splits_the_first_stages_backward_only_to_defer(devices):
    model, batch = nn.Sequential(*(nn.Linear(200, 200) for _ in range(4))), support.pairs(8, 200)
    pipe = support.assert_trains_like_unsplit(model, devices[:2], batch, support.squared_error, steps=4)
    with pipe.profile() as profile:
        pipe.forward_backward(batch, support.squared_error)
    turns = [span.turn for span in profile.timeline.rows[0]]
    assert not any((a.kind, b.kind, a.chunk) == ("I", "W", b.chunk) for a, b in itertools.pairwise(turns))


@pytest.mark.parametrize(("in_flight", "most"), [(None, 4), (1, 1), ([6, 2, 2, 1], 6)])
def test_auto_keeps_to_its_memory(in_flight, most):
    model = nn.Sequential(*(nn.Linear(200, 200) for _ in range(4)))
    pipe = Pipeline(model, ["cpu"] * 4, chunks=12, in_flight=in_flight)
    for _ in range(4):
        with pipe.profile() as profile:
            pipe.forward_backward(support.pairs(12, 200), support.squared_error)
        assert all(
            peak <= limit for peak, limit in zip(profile.timeline.peak, pipe.plan.in_flight, strict=True)
        )
    assert max(pipe.plan.in_flight) == most


@pytest.mark.parametrize(
    ("constant", "most"), [(None, 3), (torch.zeros(2), 3), (torch.zeros(2, 50), 2), (torch.zeros(50), 2)]
)
def test_auto_holds_more_chunks_if_all_of_their_inputs_are_small(constant, most):
    model = support.LanguageModel(2)
    reference = copy.deepcopy(model)
    pieces = [support.tokens(2, length) | {"other": constant} for length in (4, 4, 4, 16, 4, 4, 4, 4)]
    for piece in pieces:
        (support.language_loss(reference, piece) * (piece["labels"] != -100).sum()).backward()
    pipe = Pipeline(model, ["cpu", "cpu"], balance=[1, 1])
    with pipe.profile() as profile:
        pipe.forward_backward(Chunks(pieces), support.language_loss, normalizer=1)
    support.assert_same_gradients(model, reference)
    assert min(3, max(profile.timeline.peak)) == most


@pytest.mark.parametrize(("rows", "length", "chunks"), [(8, 2, 1), (8, 50, 3), (32, 64, 8), (3, 1024, 3)])
def test_small_batches_are_not_shredded(rows, length, chunks):
    pipe = Pipeline(support.LanguageModel(2, width=200), ["cpu", "cpu"])
    with torch.no_grad():
        assert (
            len(pipe.forward_backward(support.tokens(rows, length), support.language_loss).extras) == chunks
        )
