"""The process of one part: `python -m benchmarks.gpu.process PART REPORT VIRTUAL_DEVICES`."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
import warnings
from pathlib import Path

import torch

from benchmarks.gpu.hardware import Hardware
from benchmarks.gpu.parts import FOUND_PROBLEMS, NO_DEVICES, PARTS, TOO_FEW_DEVICES, WELL, Part
from benchmarks.gpu.report import Report, first_line, verbatim
from pipehelper.placement.devices import accelerators


def run_part(part: Part, hardware: Hardware, report: Report) -> int:
    if not hardware.cards:
        report.add("torch sees no accelerator.")
        return NO_DEVICES
    if len(hardware.cards) < part.least_devices:
        report.add(f"Not run: it needs {part.least_devices} devices.")
        return TOO_FEW_DEVICES
    outcomes = [_run_step(step, hardware, report) for step in part.steps]
    return WELL if all(outcomes) else FOUND_PROBLEMS


def _run_step(step: str, hardware: Hardware, report: Report) -> bool:
    with warnings.catch_warnings(record=True) as caught:
        try:
            is_well = importlib.import_module(f"benchmarks.gpu.{step}").run(hardware, report)
        except Exception as error:  # one failure must not hide the steps that follow
            traceback.print_exc()
            line = f"{type(error).__name__}: {first_line(str(error))}"
            report.add("**Failed.** The log has the traceback.", verbatim([line]))
            is_well = False
    # A warning often explains a figure, as when a call ran uncut or an example could not be measured.
    if said := dict.fromkeys(str(each.message) for each in caught if issubclass(each.category, UserWarning)):
        print(*said, sep="\n")
        report.add("Warnings:", verbatim(map(first_line, said)))
    return is_well


def main(name: str, page: str, virtual: str) -> int:
    if count := int(virtual):
        from tests import vdev

        vdev.install(count)
        torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its kernels for these devices
    return run_part(PARTS[name], Hardware(accelerators(), is_toy=bool(count)), Report(Path(page)))


if __name__ == "__main__":
    # All is saved, and the log is unbuffered. An orderly end takes seconds, or hangs on a dead context.
    os._exit(main(*sys.argv[1:]))
