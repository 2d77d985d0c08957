"""The peak memory of this process, or of its accelerators."""

from __future__ import annotations

import ctypes
import gc
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.speed import machine


class Footprint:
    """Resident bytes, which only Linux tells; on accelerators, the bytes allocated there.

    Attributes:
        baseline: What was in use when this was made.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._accelerators = machine.accelerators(devices)
        self.restart()
        self.baseline = self.peak()

    def restart(self) -> None:
        """Return freed memory to the system, and forget the peak so far."""
        gc.collect()
        for device in self._accelerators:
            torch.accelerator.reset_peak_memory_stats(device)
        if not self._accelerators:
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                trim(0)
            Path("/proc/self/clear_refs").write_text("5")

    def peak(self) -> int:
        if self._accelerators:
            return sum(map(torch.accelerator.max_memory_allocated, self._accelerators))
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
