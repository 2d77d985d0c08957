"""`python -m benchmarks.gpu`, rehearsed on virtual devices: that it runs, and that it notices faults."""

import re
import sys

import pytest
import torch
from markdown_it import MarkdownIt

from benchmarks.gpu import cli, gradients, offload, process, scoring, shortened, slices, speed_up
from benchmarks.gpu.device_tests import Tally
from benchmarks.gpu.hardware import Hardware
from benchmarks.gpu.parts import FOUND_PROBLEMS, PARTS, WELL, Part
from benchmarks.gpu.report import Report, verbatim
from pipehelper import Pipeline


@pytest.fixture
def page(tmp_path):
    return tmp_path / "report.md"


@pytest.fixture
def rehearse(virtual, run_python, page):
    def rehearse(count, *parts):
        options = ["--output", page.parent, "--virtual", str(count), "--only", *parts]
        done = run_python(["-m", "benchmarks.gpu", *options], cwd=cli.ROOT, check=False)
        text = page.read_text()
        assert done.returncode == 0, text
        assert text.startswith("# pipehelper on virtual devices") and "GPU" not in text
        assert f"{count} x vdev" in text and torch.__version__ in text
        return text

    return rehearse


def test_one_card(rehearse):
    text = rehearse(1, "tests", "llama")
    assert "a link from the device to itself" in text
    assert re.search(r"\n\| [1-9]\d* \| 0 \| 0 \| 0 \|", text), "some tests passed, and all that ran"
    assert "All 38 gradients agree" in text
    shares = [float(share) for share in re.findall(r"vdev:0 \|.*iB \| ([\d.]+) \|", text)]
    assert shares == pytest.approx([1], abs=0.25)
    assert "| Tokens in a chunk |" in text


def test_several_cards(rehearse):
    text = rehearse(2, "speed-up")
    assert re.findall(r"\n\| `(\w+)` \|", text) == ["device_map", "parallelize", "forward_backward"]


@pytest.mark.parametrize("default", [True, False])
def test_the_limits_add_up_to_less_than_nine_minutes(default):
    parts = [part for name, part in PARTS.items() if part.is_default == default or name == "machine"]
    assert sum(part.seconds + 2 for part in parts) < 9 * 60  # ending a part may take 2 s


@pytest.mark.parametrize(("part", "count", "rows"), [("slices", 2, 2), ("offload", 1, 3)])
def test_the_parts_that_run_on_request(virtual, monkeypatch, page, part, count, rows):
    pytest.importorskip("bitsandbytes")
    pytest.importorskip("peft")
    hardware = Hardware(tuple(torch.device("vdev", index) for index in range(count)), is_toy=True)
    monkeypatch.setattr(
        offload, "_CASES", dict([*offload._CASES.items()][:1])
    )  # it has all that the others do
    with torch.compiler.set_stance("force_eager"):
        assert process.run_part(PARTS[part], hardware, Report(page)) == WELL, page.read_text()
    assert len(re.findall(r"\| \d[\d.,]* \|.*\n", page.read_text())) == rows
    assert "Warnings" not in page.read_text()


@pytest.mark.parametrize(("step", "user"), [(slices, slices), (offload, shortened), (scoring, shortened)])
def test_a_wrong_result_of_slices_or_of_streaming_is_a_problem(step, user, virtual, monkeypatch, page):
    def faulty(model, *args, **options):
        if options.get("slices") != 1:
            model.model.norm.weight.data *= 1.3
        return Pipeline(model, *args, **options)

    monkeypatch.setattr(user, "Pipeline", faulty)
    monkeypatch.setattr(offload, "_CASES", {"8B": ("llama-8b", "full", ())})
    assert not step.run(Hardware((torch.device("vdev:0"),), is_toy=True), Report(page))
    assert re.search(r"\*\*(A gradient is|The logits are) more than", page.read_text())


@pytest.mark.parametrize("step", [gradients, speed_up])
def test_one_wrong_gradient_is_a_problem(step, virtual, monkeypatch, page):
    class Faulty(Pipeline):
        def forward_backward(self, batch):
            super().forward_backward(batch)
            self.model.model.layers[2].mlp.up_proj.weight.grad *= 1.2

    monkeypatch.setattr(step, "Pipeline", Faulty)
    hardware = Hardware((torch.device("vdev:0"), torch.device("vdev:1")), is_toy=True)
    assert not step.run(hardware, Report(page))
    assert re.search(r"\*\*(1 of 38 gradients are|A gradient is) more than", page.read_text())


def test_a_step_that_raises_does_not_hide_the_next(monkeypatch, page):
    monkeypatch.setattr(gradients, "run", lambda *_: torch.ones(2) @ torch.ones(3))
    monkeypatch.setattr(speed_up, "run", lambda _, report: report.add("The next.") or True)
    hardware = Hardware((torch.device("cpu"),), is_toy=True)
    status = process.run_part(Part("", 1, ("gradients", "speed_up")), hardware, Report(page))
    assert status == FOUND_PROBLEMS
    assert re.search(r"(?s)RuntimeError: inconsistent tensor size.*The next", page.read_text())


def test_a_part_that_hangs_or_dies_loses_only_itself(monkeypatch, page):
    programs = {
        "machine": ("import time; time.sleep(600)", 0.1),
        "tests": ("import os; print('illegal access'); os.abort()", 60),
        "llama": ("import sys; open(sys.argv[1], 'a').write('A result.\\n\\n')", 60),
    }
    run_limited = cli.run_limited

    def run(command, _, log):
        program, seconds = programs[log.stem]
        return run_limited([sys.executable, "-c", program, page], seconds, log)

    monkeypatch.setattr(cli, "run_limited", run)
    assert cli.main(["--output", str(page.parent), "--only", "tests", "llama"]) == 1
    story = "ran out of time.*died with status -6.*illegal access.*A result.*found no problem"
    assert re.search(story, page.read_text(), re.DOTALL)


def test_failures_are_saved_as_they_come(page):
    tally = Tally(Report(page))
    tally.pytest_xdist_node_collection_finished(["a", "b", "c"])
    for name, outcome, when in [
        ("a", "passed", "call"),
        ("b", "passed", "call"),
        ("b", "failed", "teardown"),
    ]:
        error = "in teardown\nE   ValueError: first\nE   second" if outcome == "failed" else None
        tally.pytest_runtest_logreport(pytest.TestReport(name, ("", 0, ""), {}, outcome, error, when))
    assert "| 1 | 1 | 0 | 1 |" in page.read_text()
    assert "ValueError: first\n    b\n" in page.read_text()


def test_text_from_an_error_stays_text():
    lines = ["```", "<img src=x> | **bold**", "\x1b[31m````\r# title"]
    (block,) = MarkdownIt().parse(verbatim(lines))
    assert block.content == "```\n<img src=x> | **bold**\n```` # title\n"
