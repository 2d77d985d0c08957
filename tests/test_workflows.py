"""The benchmark of whole workflows runs, and would not report a time for a wrong result."""

import pytest

from benchmarks.workflows import cli
from pipehelper.placement.solve import chunks

TINY = ["--width", "16", "--layers", "4", "--length", "16", "--rounds", "1", "--warmup", "0"]


def printed_rows(capsys):
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    head, *rows = (line.strip("| ").split(" | ") for line in lines)
    return {row[0]: dict(zip(head, row, strict=True)) for row in rows}


def test_each_workflow_gets_a_figure(capsys):
    cli.main([*TINY, "--devices", "cpu,cpu"])
    assert list(printed_rows(capsys)) == list(cli.WORKFLOWS)


@pytest.mark.usefixtures("virtual")
def test_a_trainer_and_a_checked_call_run_on_simulated_gpus(capsys, monkeypatch):
    monkeypatch.setattr(cli.training, "_WINDOW", 2)
    monkeypatch.setattr(chunks, "most_chunks", lambda _: 2)
    monkeypatch.setattr(chunks, "_LEAST_WORK_ON_ACCELERATOR", 1)  # or so small a call would not be checked
    sizes = ["--width", "128", "--layers", "2", "--length", "16", "--warmup", "0"]
    cli.main(["--simulated", *sizes, "--workflow", "sft", "scoring"])
    rows = printed_rows(capsys)
    assert list(rows) == ["sft", "scoring"]
    for row in rows.values():
        assert float(row["With a free host"]) > 0 and len(row["Devices busy"].split()) == 2


def test_a_wrong_result_is_no_figure(monkeypatch):
    def doubled(setup):
        contest = cli.training.padded_loop(setup)
        ours = contest.ours._replace(once=lambda: [(name, 2 * x) for name, x in contest.ours.once()])
        return contest._replace(ours=ours)

    monkeypatch.setitem(cli.WORKFLOWS, "padded", doubled)
    with pytest.raises(SystemExit, match="differs"):
        cli.main([*TINY, "--devices", "cpu,cpu", "--workflow", "padded"])
