"""Stages really run at once, in the schedule's order, and as the caller would run them."""

import contextvars
import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pipehelper import Pipeline, schedules
from tests import support
from tests.runtime.probes import Script, numbered, worker_threads


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zb-h1", "auto"])
def test_all_stages_work_at_once(devices, schedule):
    script, batch = Script(), numbered(4)
    pipe = Pipeline(script.model(4), devices, chunks=4, schedule=schedule, balance=[1] * 4)
    pipe.forward_backward(batch, script.loss)
    met = script.meet(*(("forward", layer, 3 - layer) for layer in range(4)))
    pipe.forward_backward(batch, script.loss)
    assert len(met) == 4


def test_a_forward_runs_beside_a_backward(devices):
    script, batch = Script(), numbered(4)
    pipe = Pipeline(script.model(2), devices[:2], chunks=4, schedule="1f1b")
    met = script.meet(("forward", 0, 2), ("backward", 1, 1))
    pipe.forward_backward(batch, script.loss)
    assert len(met) == 2


def test_the_callers_own_backward_overlaps(devices):
    script, (x, y) = Script(), numbered(4)
    model = script.model(4)
    reference = copy.deepcopy(model)
    support.squared_error(reference, (x, y)).backward()
    met = script.meet(*(("backward", layer, layer) for layer in range(4)))
    support.squared_error(Pipeline(model, devices, chunks=4, balance=[1] * 4), (x, y)).backward()
    assert len(met) == 4
    support.assert_same_gradients(model, reference)


@pytest.mark.parametrize("schedule", schedules.NAMES)
def test_layers_run_in_the_schedules_order(devices, schedule):
    placement, script, seen = schedules.layout(schedule, 4), Script(), []
    pipe = Pipeline(
        script.model(len(placement)), devices, chunks=6, schedule=schedule, balance=[1] * len(placement)
    )
    pipe.forward_backward(numbered(6), script.loss)
    script.action = lambda phase, layer, chunk: phase != "loss" and seen.append((layer, phase, chunk))
    pipe.forward_backward(numbered(6), script.loss)
    phases = {"F": "forward", "B": "backward", "I": "backward"}
    for worker, order in enumerate(schedules.build(schedule, placement, 6).orders):
        expected = [(turn.stage, phases[turn.kind], turn.chunk) for turn in order if turn.kind != "W"]
        assert [entry for entry in seen if placement[entry[0]] == worker] == expected


def test_sequential_evaluation_runs_one_chunk_at_a_time():
    script, seen = Script(), []
    script.action = lambda phase, layer, chunk: seen.append((chunk, layer))
    with torch.no_grad():
        Pipeline(script.model(3), ["cpu"] * 3, chunks=5, schedule="sequential")(numbered(5)[0])
    assert seen == [(chunk, layer) for chunk in range(5) for layer in range(3)]


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zb-v"])
def test_threads_do_not_grow_with_the_chunks(schedule):
    before = worker_threads()
    pipe = Pipeline(support.mlp(4), ["cpu", "cpu"], chunks=64, schedule=schedule)
    pipe.forward_backward(support.pairs(64), support.squared_error)
    assert 2 <= len(worker_threads() - before) <= 10


def test_workers_take_on_the_callers_state(devices):
    variable, kind, script, seen = (
        contextvars.ContextVar("variable", default=0),
        devices[0].type,
        Script(),
        set(),
    )

    def state():
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, variable.get()

    script.action = lambda *_: seen.add(state())
    pipe = Pipeline(script.model(4), devices, chunks=4)
    contexts = [
        torch.autocast(kind, torch.bfloat16),
        torch.no_grad(),
        torch.inference_mode(),
        torch.enable_grad(),
    ]
    for number, context in enumerate(contexts):
        variable.set(number)
        seen.clear()
        with context:
            pipe(numbered(4)[0])
            assert seen == {state()}


def test_workers_take_on_the_callers_hooks_and_modes():
    model, x, saved = support.mlp(), torch.randn(8, support.WIDTH), []
    with FlopCounterMode(display=False) as plain:
        model(x)
    pipe = Pipeline(model, ["cpu", "cpu"], chunks=2, schedule="sequential")
    with FlopCounterMode(display=False) as pipelined:
        pipe(x)
    assert pipelined.get_total_flops() == plain.get_total_flops() > 0
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t.detach(), lambda t: t):
        pipe(x)
    assert saved.count((4, support.WIDTH)) == 2 * 2 * 8


def test_work_goes_to_the_callers_streams(virtual, accelerators):
    model, batch = support.LanguageModel(), support.tokens()
    pipe = Pipeline(model, accelerators[:2], chunks=4)
    streams = [torch.Stream(device) for device in accelerators[:2]]
    with streams[0], streams[1]:
        pipe.forward_backward(batch, support.language_loss)
        with virtual.trace() as log:
            pipe.forward_backward(batch, support.language_loss)
    assert {entry.stream for entry in log if entry.kind == "op"} == {
        f"{s.device_index}/{s.stream_id}" for s in streams
    }


def test_cpu_workers_share_out_the_intra_op_threads():
    script, seen = Script(), set()
    script.action = lambda *_: seen.add(torch.get_num_threads())
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(4)
        Pipeline(script.model(2), ["cpu", "cpu"], chunks=2).forward_backward(numbered(2), script.loss)
        assert (seen, torch.get_num_threads()) == ({2}, 4)
    finally:
        torch.set_num_threads(before)
