"""The benchmark of whole workflows runs, and would not report a time for a wrong result."""

import pytest

from benchmarks.workflows import cli

TINY = ["--width", "16", "--layers", "4", "--length", "16", "--rounds", "1", "--warmup", "0"]


def test_each_workflow_gets_a_figure(capsys):
    cli.main([*TINY, "--devices", "cpu,cpu"])
    rows = [
        line.split("|")[1].strip()
        for line in capsys.readouterr().out.splitlines()
        if "(" in line and "|" in line
    ]
    assert rows == list(cli.WORKFLOWS)


def test_a_wrong_result_is_no_figure(monkeypatch):
    def doubled(setup):
        contest = cli.training.padded(setup)
        return contest._replace(ours=lambda: [(name, 2 * x) for name, x in contest.ours()])

    monkeypatch.setitem(cli.WORKFLOWS, "padded", doubled)
    with pytest.raises(SystemExit, match="differs"):
        cli.main([*TINY, "--devices", "cpu,cpu", "--workflow", "padded"])
