"""What the command runs, most valuable first. To add a part, write its steps and list it here."""

from __future__ import annotations

from typing import NamedTuple


class Part(NamedTuple):
    """Work that shares a process, and so is lost together if that hangs or its device's context dies.

    Attributes:
        title: Its heading in the report.
        seconds: Its time limit. All limits together stay under nine minutes.
        steps: Modules of this package. Each has a `run(hardware, report)`, which says whether all was well.
        least_devices: With fewer it does not run.
    """

    title: str
    seconds: float
    steps: tuple[str, ...]
    least_devices: int = 1


PARTS = {
    "machine": Part("Machine", 45, ("machine",)),
    "tests": Part("Device tests", 270, ("device_tests",)),
    "llama": Part("A Llama in bf16", 110, ("gradients", "memory", "host_time")),
    "speed-up": Part("Speed-up over `device_map`", 100, ("speed_up",), least_devices=2),
}

# How a part's process ends. Python itself ends with 1 after an error that nothing has caught.
WELL, FOUND_PROBLEMS, TOO_FEW_DEVICES, NO_DEVICES = 0, 3, 4, 5
