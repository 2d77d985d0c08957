"""Names the hardware and the versions, and checks each link with `pipehelper doctor`."""

from __future__ import annotations

import io
import subprocess
from contextlib import redirect_stdout, suppress

from benchmarks.gpu.hardware import Hardware
from benchmarks.gpu.report import Report, verbatim
from benchmarks.speed.machine import describe
from pipehelper import cli


def run(hardware: Hardware, report: Report) -> bool:
    facts = [describe(hardware.visible), *_asked("commit", "git describe --always --dirty")]
    if not hardware.is_toy:
        facts += _asked("driver", "nvidia-smi --id=0 --query-gpu=driver_version --format=csv,noheader")
    report.add(verbatim(facts))
    with redirect_stdout(io.StringIO()) as printed:
        status = cli.main(["doctor", "--devices", ",".join(map(str, hardware.cards))])
    report.add(verbatim(printed.getvalue().splitlines()))
    return status == 0


def _asked(subject: str, command: str) -> list[str]:
    """A line with the answer, or none if the program is absent or has no answer."""
    with suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.run(command.split(), capture_output=True, text=True, timeout=5, check=True)
        return [f"{subject} {answer.stdout.strip()}"]
    return []
