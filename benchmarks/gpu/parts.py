"""What the command runs, most valuable first. To add a part, write its steps and list it here."""

from __future__ import annotations

from typing import NamedTuple


class Part(NamedTuple):
    """Work that shares a process, and so is lost together if that hangs or its device's context dies.

    Attributes:
        title: Its heading in the report.
        seconds: Its time limit. The default parts together stay under nine minutes, and so do the others.
        steps: Modules of this package. Each has a `run(hardware, report)`, which says whether all was well.
        least_devices: With fewer it does not run.
        is_default: Whether it runs without being named.
    """

    title: str
    seconds: float
    steps: tuple[str, ...]
    least_devices: int = 1
    is_default: bool = True


PARTS = {
    "machine": Part("Machine", 45, ("machine",)),
    "tests": Part("Device tests", 270, ("device_tests",)),
    "llama": Part("A Llama in bf16", 110, ("gradients", "memory", "host_time")),
    "speed-up": Part("Speed-up over `device_map`", 100, ("speed_up",), least_devices=2),
    "slices": Part("One long row in slices", 100, ("slices",), is_default=False),
    "offload": Part("Weights streamed from the host", 380, ("offload", "scoring"), is_default=False),
}

# How a part's process ends. Python itself ends with 1 after an error that nothing has caught.
WELL, FOUND_PROBLEMS, TOO_FEW_DEVICES, NO_DEVICES = 0, 3, 4, 5
