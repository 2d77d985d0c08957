"""examples/ramp_up_and_resume.py: a ramp-up drives a DataLoader, and a stopped run goes on."""

import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "ramp_up_and_resume.py"


def test_the_batch_grows_and_a_resumed_run_prints_the_same_losses(devices, tmp_path, capsys):
    train = runpy.run_path(str(EXAMPLE))["train"]
    train(tmp_path / "straight.pt", 7, devices[:2])
    straight = capsys.readouterr().out
    for steps in (3, 7, 7):
        train(tmp_path / "stopped.pt", steps, devices[:2])
    assert capsys.readouterr().out == straight

    lines = [line.split() for line in straight.splitlines()]
    assert [int(line[2]) for line in lines] == [4, 4, 8, 12, 16, 16, 16]
    assert float(lines[-1][-1]) < 0.8 * float(lines[0][-1])
