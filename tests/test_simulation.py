"""The simulation of GPUs, on models of real widths and few layers. No test depends on the host's time."""

import math
import re
from dataclasses import replace
from operator import attrgetter
from xml.etree import ElementTree

import pytest
import torch

from benchmarks.simulation import Machine, build, long_rows, offload, simulate, tokens, virtual_gpus
from benchmarks.simulation.cli import main
from benchmarks.simulation.scripts import first_token
from pipehelper import Pipeline
from pipehelper.calls.sliced import SlicedCall
from tests.integrations import tiny

QUICK_HOST = Machine(launch=0, host_scale=0)
LAYER, HEAD = 218_103_808, 4096 * 128256  # the weights in the matrices of Llama 8B
NARROW = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "vocab_size": 1000}

pytestmark = pytest.mark.usefixtures("virtual")


def train(tuning, count, machine=QUICK_HOST, memory=None):
    with virtual_gpus(count, memory) as devices:
        model = build("llama-8b", tuning, num_hidden_layers=2)
        with Pipeline(model, devices, chunks=2, slices=1, schedule="1f1b") as pipe:
            return simulate(lambda: pipe.forward_backward(tokens(2, 1024)), machine, warmup=1)


def test_a_step_has_the_arithmetic_and_the_memory_of_its_model():
    step = train("full", 1)
    products = 6 * 2048 * (2 * LAYER + HEAD)
    attention = 2 * 2 * 14 * 4096 * (1024 * 1025 // 2)
    assert sum(entry.flops for entry in step.log) == pytest.approx(products + attention, rel=1e-6)
    assert 1 < step.seconds * QUICK_HOST.flops / products < 1.5
    assert 1 < step.peak[0] / (4 * (2 * LAYER + 2 * HEAD)) < 1.6  # weights and gradients, and activations


def test_a_slow_host_becomes_the_limit():
    step = train("full", 2, Machine(launch=1e-2, host_scale=0))
    assert step.host > 0.95 and max(step.busy.values()) < 0.1


def test_4_bit_layers_are_dequantised_for_each_product():
    pytest.importorskip("bitsandbytes")
    pytest.importorskip("peft")
    unpacked = [e for e in train("qlora", 2).log if e.what == "bitsandbytes::dequantize_4bit"]
    # Backward, the first layer's queries, keys and values need no gradient of their input.
    assert len(unpacked) == 2 * (2 * 14 - 3)
    assert {entry.shapes[0] for entry in unpacked} >= {(4096 * 14336 // 2, 1)}


def test_a_race_is_no_result():
    with virtual_gpus(1) as (device,), pytest.raises(RuntimeError, match="races"):
        x = torch.ones(4, device=device)

        def step():
            x.add_(1)
            with torch.Stream(device):
                x.add_(1)
            torch.accelerator.synchronize(device)

        simulate(step, warmup=0)


def test_no_model_is_built_in_real_memory():
    with pytest.raises(RuntimeError, match="inside virtual_gpus"):
        build("llama-70b", num_hidden_layers=1, vocab_size=8)


def test_the_commands_print_each_point_and_chart_them(tmp_path, capsys):
    chart, small = tmp_path / "chart.svg", ["--workload", "8b-full", "--devices", "2", "--layers", "2"]
    main(["speed-up", *small, "--tokens", "512", "1024", "--chart", str(chart)])
    main(["chunks", *small, "--rows", "2", "--length", "1024"])
    assert capsys.readouterr().out.count("(simulated)") == 3
    assert len(ElementTree.parse(chart).findall("{*}circle")) == 2


@pytest.mark.parametrize("task", ["training", "first-token"])
def test_slices_overlap_and_are_made_as_for_a_model_with_real_weights(task, monkeypatch):
    methods, step = [], SlicedCall._step
    monkeypatch.setattr(SlicedCall, "_step", lambda x, *a, **k: methods.append(x.method) or step(x, *a, **k))
    result = long_rows.measure(task, 2, 2048, 4, warmup=1, num_hidden_layers=2, **NARROW)
    assert result.slices == 4 and 1.3 < result.speed_up(host_scale=0) <= 1.6  # 4 slices take 5 turns, not 8
    ours, theirs = (sum(entry.flops for entry in each.log) for each in (result.ours, result.baseline))
    assert ours == pytest.approx(theirs, rel=0.001)  # a dense mask would add to the attention's work

    blind, ids = methods[-1], torch.randint(3, tiny.VOCABULARY, (1, 64))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    pipe = Pipeline(tiny.llama(use_cache=task != "training"), ["cpu", "cpu"], slices=4)
    pipe.forward_backward(batch) if task == "training" else first_token(pipe, batch, torch.device("cpu"))
    assert methods[-1] is not blind
    choices = attrgetter("replaces_attention", "separates_documents", "scoring", "fills_cache")
    assert choices(methods[-1]) == choices(blind)


def test_a_streamed_step_keeps_to_its_capacity_and_pays_for_the_hosts_optimizer():
    case, memory = offload.Case("llama-8b", "full", 2, 256), 400 << 20
    step, plan = offload.run(case, memory, 1, NARROW | {"num_hidden_layers": 8}, offload=True)
    assert max(step.peak.values()) <= max(need.peak for need in plan.memory) <= memory
    streamed = plan.host_memory.weights / 2
    quick = replace(offload.MACHINE, launch=0, host_scale=0)
    saved = step.seconds_on(quick) - step.seconds_on(replace(quick, host_optimizer=math.inf))
    assert streamed and saved == pytest.approx(streamed * 0.033 / 128e6, rel=0.1)


def test_the_commands_for_slices_and_offload(capsys):
    main(
        [
            "slices",
            "--task",
            "first-token",
            "--devices",
            "2",
            "--length",
            "64",
            "--slices",
            "2",
            "--layers",
            "2",
        ]
    )
    main(["offload", "--case", "32b-scoring", "--layers", "4", "--memory", "5.5", "--tokens", "64"])
    story = "first-token in 2 slices.* 4 of 4 layers streamed.*x accelerate with 2 layers resident"
    assert re.search(story, capsys.readouterr().out, re.DOTALL)
