import json
import re
from xml.etree import ElementTree

import pytest

from pipehelper.cli import main
from pipehelper.schedules import NAMES, Schedule, simulate


@pytest.fixture
def command(capsys):
    def run(line):
        assert main(["schedule", *line.split()]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in line else out

    return run


@pytest.mark.parametrize("name", ["auto", *NAMES])
def test_json_figures_are_those_of_its_orders(command, name):
    printed = command(f"{name} --devices 3 --chunks 5 --json")
    timeline = simulate(Schedule.parse(printed["orders"]))
    assert len(printed["orders"]) == 3
    assert (printed["makespan"], printed["peak"]) == (timeline.makespan, list(timeline.peak))
    assert printed["lower_bound"] <= printed["makespan"]


def test_the_chart_and_its_figures(command):
    out = command("1f1b --devices 4 --chunks 8 --width 80")
    assert "device 3  ······F0B0──F1B1──" in out
    assert "makespan 33, idle 27.3%, peak activations 4" in out
    assert "\x1b" not in out


def test_colour_changes_no_figure(command, monkeypatch):
    plain = command("zb-v --width 120")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    coloured = command("zb-v --width 120")
    assert "\x1b[" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == plain


def test_costs_are_per_device_or_per_stage(command):
    per_device = command("interleaved -p 2 -m 1 --forward 2,6 --input 0 --weight 4 --transfer 0.5 --json")
    assert per_device["makespan"] == 8 + 8 + 6 * 0.5
    assert (
        command("interleaved -p 2 -m 1 --forward 1,3,1,3 --input 0 --weight 4 --transfer 0.5 --json")
        == per_device
    )


def test_layout_and_memory_options(command):
    assert command("interleaved -p 2 --stages-per-device 3 --json")["placement"] == [0, 1] * 3
    assert command("1f1b --placement 0,2,0 --json")["orders"][1] == ""
    assert command("auto -p 3 --in-flight 2,2,1 --json")["peak"] == [2, 2, 1]


def test_compare_lists_every_name_and_auto_on_each_layout(command):
    results = command("--compare --forward 1,2,1,1 --json")
    assert sorted(result["schedule"] for result in results) == sorted([*NAMES, "auto", "auto", "auto"])
    rows = [line.split() for line in command("all --forward 1,2,1,1").splitlines() if line.startswith("  ")]
    assert [(row[0], float(row[1])) for row in rows] == [(r["schedule"], r["makespan"]) for r in results]


def test_writes_a_picture_or_a_trace(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("gpipe -o step.svg")
    command("gpipe --output step.json")
    assert ElementTree.parse("step.svg").getroot().tag.endswith("svg")
    assert (
        sum(event["ph"] == "X" for event in json.loads((tmp_path / "step.json").read_text())["traceEvents"])
        == 64
    )
