"""The simulation of GPUs, on models of real widths and few layers. No test depends on the host's time."""

from xml.etree import ElementTree

import pytest
import torch

from benchmarks.simulation import Machine, build, simulate, tokens, virtual_gpus
from benchmarks.simulation.cli import main
from pipehelper import Pipeline

QUICK_HOST = Machine(launch=0, host_scale=0)
LAYER, HEAD = 218_103_808, 4096 * 128256  # the weights in the matrices of Llama 8B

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
    main(["chunks", *small, "--rows", "4"])
    assert capsys.readouterr().out.count("(simulated)") == 4
    assert len(ElementTree.parse(chart).findall("{*}circle")) == 2
