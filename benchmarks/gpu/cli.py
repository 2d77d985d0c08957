"""Runs each part in a process of its own, under its time limit. This process never touches a device."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu.parts import FOUND_PROBLEMS, NO_DEVICES, PARTS, TOO_FEW_DEVICES, WELL
from benchmarks.gpu.report import Report, table, verbatim

ROOT = Path(__file__).parents[2]

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",  # a crash then leaves a traceback in the log
    "CI": "",  # tests whose packages are absent must skip
}
_ENDINGS = {WELL: "found no problem", FOUND_PROBLEMS: "found problems", TOO_FEW_DEVICES: "did not run"}
_LOG_LINES = 12


def main(argv: Sequence[str] | None = None) -> int:
    """The status is 0 if all went well, 1 if the report names a problem, and 2 if nothing could run."""
    args = _parser().parse_args(argv)
    output = args.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    page = output / "report.md"
    for earlier in (page, *(output / f"{name}.log" for name in PARTS)):
        earlier.unlink(missing_ok=True)
    Report(page).add(*_opening(args.virtual))

    rows, statuses = [], []
    for name, part in PARTS.items():
        if name not in ("machine", *args.only):  # a report always names its hardware
            continue
        print(f"{name}: at most {part.seconds:g} s ... ", end="", flush=True)
        Report(page).add(f"## {part.title}")
        command = [sys.executable, "-m", "benchmarks.gpu.process", name, str(page), str(args.virtual)]
        log, start = output / f"{name}.log", time.monotonic()
        statuses.append(status := run_limited(command, part.seconds, log))
        if status == NO_DEVICES:
            print("torch sees no accelerator. Check the driver and torch's build, or try --virtual 2.")
            return 2
        print(outcome := _outcome(status), flush=True)
        rows.append((part.title, outcome, f"{time.monotonic() - start:.0f}"))
        if status not in _ENDINGS:
            ending = log.read_text("utf-8", "replace").splitlines()[-_LOG_LINES:]
            Report(page).add(f"**This part {outcome}.** `{log.name}` ends:", verbatim(ending))
    Report(page).add("## Summary", table(("Part", "Outcome", "Seconds"), rows))
    print(f"The report is {page}")
    return int(any(status not in (WELL, TOO_FEW_DEVICES) for status in statuses))


def run_limited(command: Sequence[str], seconds: float, log: Path) -> int | None:
    """The command's status, or None if it ran out of time. Whatever it has started ends with it."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with log.open("wb") as file:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            process_group=0,
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver may never end
            process.wait(2)


def _outcome(status: int | None) -> str:
    return "ran out of time" if status is None else _ENDINGS.get(status, f"died with status {status}")


def _opening(virtual: int) -> list[str]:
    if not virtual:
        return ["# pipehelper on real cards", "Measured by `python -m benchmarks.gpu`."]
    return [
        "# pipehelper on virtual devices",
        f"A rehearsal at toy size, with `--virtual {virtual}`. Virtual devices compute with the CPU's "
        "kernels, so no figure here says anything about real cards.",
    ]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description="Try pipehelper on all visible cards, and write a report.",
    )
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="DIR", help="for report.md, and a log of each part")
    usual = [name for name, part in PARTS.items() if part.is_default]
    some = f"some of: {', '.join(PARTS)}; default: {' '.join(usual)}"
    add("--only", nargs="+", choices=list(PARTS), default=usual, metavar="PART", help=some)
    add(
        "--virtual",
        type=int,
        choices=range(1, 9),
        default=0,
        metavar="N",
        help="rehearse at toy size on N virtual devices, from 1 to 8",
    )
    return parser
